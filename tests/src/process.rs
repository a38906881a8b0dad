//! Signalling and watching the ranks' processes.

use std::time::Duration;

use leancomm::CommContext;
use rustix::process::{Pid, Signal, test_kill_process};

/// Sends a signal to this very thread. One to the process would let it run on for a moment.
#[allow(unsafe_code)]
pub fn raise(signal: Signal) {
    // SAFETY: the tests set no handler that could do harm.
    assert_eq!(unsafe { libc::raise(signal.as_raw()) }, 0);
}

/// Strikes wherever the rank's other threads happen to be.
pub fn raise_soon(signal: Signal, seed: u64) {
    let delay = Duration::from_micros(fastrand::Rng::with_seed(seed).u64(..20_000));
    std::thread::spawn(move || {
        std::thread::sleep(delay);
        raise(signal);
    });
}

/// It is a collective.
pub fn pid_of(comm: &CommContext, rank: usize) -> Pid {
    let mut pid = [std::process::id() as i32];
    comm.broadcast(&mut pid, rank).unwrap();
    Pid::from_raw(pid[0]).unwrap()
}

/// Returns once the process has ended and been reaped.
pub fn await_end_of(process: Pid) {
    while test_kill_process(process).is_ok() {
        std::thread::sleep(Duration::from_millis(10));
    }
}
