//! Telling `leancomm run` which rank has caused this rank's failure.
//!
//! A failing rank drops its contexts before it exits, so its peers can exit sooner than it does.
//! With their notices the launcher still reports the right rank. A notice is one line, the
//! sender's `RANK`, the lost rank and the kind of error, on a pipe that the launcher names in a
//! private variable.

use std::path::PathBuf;

use rustix::fs::{self, FileType, Mode, OFlags};

use crate::os::Environment;
use crate::types::{Error, ErrorKind, MAX_LOCAL_RANKS};

/// The pipe and this process's rank, under `leancomm run`.
#[derive(Default)]
pub(super) struct LauncherNotices(Option<(PathBuf, String)>);

impl LauncherNotices {
    pub fn from_env(env: &Environment) -> Self {
        let found = env.get("_LEANCOMM_NOTICES").zip(env.get("RANK"));
        Self(found.map(|(pipe, rank)| (pipe.into(), rank.to_owned())))
    }

    /// A notice that cannot be delivered is dropped: it only improves a report.
    pub fn send(&self, error: &Error) {
        let (Some((path, rank)), ErrorKind::PeerLost | ErrorKind::Timeout) =
            (&self.0, error.kind())
        else {
            return;
        };
        // Opened for reading too, so that writing cannot raise SIGPIPE.
        let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC | OFlags::NOCTTY;
        if fs::stat(path).is_ok_and(|file| FileType::from_raw_mode(file.st_mode) == FileType::Fifo)
            && let Ok(pipe) = fs::open(path, flags, Mode::empty())
        {
            for lost in error.ranks().iter().take(MAX_LOCAL_RANKS) {
                let _ = rustix::io::write(
                    &pipe,
                    format!("{rank} {lost} {:?}\n", error.kind()).as_bytes(),
                );
            }
        }
    }
}
