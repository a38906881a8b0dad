//! The process that the user started.

use std::io::{self, PipeWriter, Write};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, WaitOptions, waitpid};
use signal_hook::consts::{SIGCHLD, SIGINT, SIGTSTP};
use signal_hook::iterator::Signals;

use super::options::Options;
use super::signals::forwarded_signals;
use super::{children, supervisor};
use crate::console::exit_code;

/// Runs the job and returns its exit code. The process must have no other thread yet.
#[allow(unsafe_code)]
pub fn launch(options: Options) -> Result<u8> {
    let options = &options.prepare()?;
    // A shell that ran us with `exec` may have left children that are none of our business.
    let foreign = children::list();
    children::adopt_orphans()?;
    let (from_front, to_supervisor) = io::pipe()?;
    // Before any rank can run, so that no signal meant for the ranks kills this process instead.
    let signals = Signals::new(forwarded_signals().chain([SIGCHLD]))?;
    // SAFETY: there is only one thread, so the child may do anything.
    let supervisor = match unsafe { libc::fork() } {
        ..0 => return Err(io::Error::last_os_error()).context("cannot start the supervisor"),
        pid => Pid::from_raw(pid),
    };
    let Some(supervisor) = supervisor else {
        drop((to_supervisor, signals));
        std::process::exit(exit_code(supervisor::supervise(options, from_front)).into());
    };
    drop(from_front);
    forward_signals(signals, supervisor, to_supervisor)
        .inspect_err(|_| children::kill_all_but(&foreign))
}

fn forward_signals(mut signals: Signals, supervisor: Pid, mut pipe: PipeWriter) -> Result<u8> {
    let mut interrupted = false;
    loop {
        if let Some((_, status)) = waitpid(Some(supervisor), WaitOptions::NOHANG)? {
            let Some(code) = status.exit_status() else {
                bail!("the supervisor was killed, and so were the ranks")
            };
            if interrupted && code == 128 + SIGINT {
                // A shell leaves its loop only if its child has died of the signal.
                signal_hook::low_level::emulate_default_handler(SIGINT)?;
            }
            return Ok(code as u8);
        }
        for signal in signals.wait().filter(|&signal| signal != SIGCHLD) {
            // If the supervisor has gone, its exit code comes next.
            let _ = pipe.write_all(&[signal as u8]);
            interrupted |= signal == SIGINT;
            if signal == SIGTSTP {
                signal_hook::low_level::emulate_default_handler(signal)?;
            }
        }
    }
}
