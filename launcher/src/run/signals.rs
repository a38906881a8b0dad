//! The signals that the job takes from its user.

use signal_hook::consts::{SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2};

use crate::procfs;

/// The signals that ask the job to end.
pub(super) const ENDING: [i32; 4] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM];

/// The signals that go on to the ranks. One that the user has had ignored, as with `nohup`, stays
/// ignored.
pub(super) fn forwarded_signals() -> impl Iterator<Item = i32> {
    let ignored = procfs::field("/proc/self/status", "SigIgn");
    let ignored = ignored.and_then(|mask| u64::from_str_radix(&mask, 16).ok()).unwrap_or(0);
    let all = ENDING.into_iter().chain([SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT]);
    all.filter(move |signal| ignored >> (signal - 1) & 1 == 0)
}
