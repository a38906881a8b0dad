//! Noticing that a peer's process has ended.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI64};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{PidfdFlags, getpid, pidfd_open};
use rustix::time::{ClockId, clock_gettime};

use crate::types::{Error, Result, SegmentIndex};

/// A descriptor to keep open, if any, and a *notice*: a descriptor that becomes ready when this
/// process ends.
///
/// The notice is a pidfd, which forked children cannot keep alive. Where the kernel or a sandbox
/// has none, it is a Unix pipe, and a death with surviving children shows only as a timeout.
pub(super) fn exit_watch() -> Result<(Option<OwnedFd>, OwnedFd)> {
    match pidfd_open(getpid(), PidfdFlags::empty()) {
        Ok(pidfd) => Ok((None, pidfd)),
        Err(_) => pipe_exit_watch(),
    }
}

fn pipe_exit_watch() -> Result<(Option<OwnedFd>, OwnedFd)> {
    let (notice, kept) =
        pipe_with(PipeFlags::CLOEXEC).map_err(|errno| Error::io("create a pipe", errno))?;
    Ok((Some(kept), notice))
}

/// Which ranks have died. The default, for ranks within one process, is none ever.
#[derive(Default)]
pub(crate) struct Deaths {
    epoll: Option<OwnedFd>,
    dead: Vec<AtomicBool>,
    /// When `refresh_now_and_then` last asked.
    period: AtomicI64,
    _open: Vec<OwnedFd>,
}

impl Deaths {
    /// Watches a notice for each rank. Keeps the write end of this rank's Unix pipe open, if any.
    pub fn watch(mut notices: Vec<OwnedFd>, exit_watch: Option<OwnedFd>) -> Result<Self> {
        let failed = |errno| Error::io("watch the peers' processes", errno);
        let epoll = epoll::create(CreateFlags::CLOEXEC).map_err(failed)?;
        for (rank, notice) in notices.iter().enumerate() {
            let once = EventFlags::IN | EventFlags::ONESHOT;
            epoll::add(&epoll, notice, EventData::new_u64(rank as u64), once).map_err(failed)?;
        }
        let dead = notices.iter().map(|_| AtomicBool::new(false)).collect();
        notices.extend(exit_watch);
        Ok(Self { epoll: Some(epoll), dead, period: AtomicI64::new(0), _open: notices })
    }

    /// Asks the kernel for new deaths: one system call, whatever the number of ranks.
    pub fn refresh(&self) {
        let Some(epoll) = &self.epoll else { return };
        let mut events = [MaybeUninit::uninit(); 32];
        while let Ok((ended @ [_, ..], _)) =
            epoll::wait(epoll, &mut events, Some(&Timespec::default()))
        {
            for event in ended {
                self.dead[{ event.data }.u64() as usize].store(true, Release);
            }
        }
    }

    /// As `refresh`, every 34 ms at most, for callers that never wait.
    #[inline]
    pub fn refresh_now_and_then(&self) {
        let now = clock_gettime(ClockId::MonotonicCoarse);
        let period = now.tv_sec << 5 | now.tv_nsec >> 25;
        if self.period.load(Relaxed) != period {
            self.period.store(period, Relaxed);
            self.refresh();
        }
    }

    /// As of the last refresh.
    #[inline]
    pub fn has_died(&self, index: SegmentIndex) -> bool {
        self.dead.get(index.0).is_some_and(|dead| dead.load(Acquire))
    }
}

#[test]
fn a_pipe_serves_where_there_is_no_pidfd() {
    let (kept, notice) = pipe_exit_watch().unwrap();
    let deaths = Deaths::watch(vec![exit_watch().unwrap().1, notice], None).unwrap();
    deaths.refresh();
    assert!(!deaths.has_died(SegmentIndex(1)));
    drop(kept);
    deaths.refresh();
    assert!(deaths.has_died(SegmentIndex(1)) && !deaths.has_died(SegmentIndex(0)));
}
