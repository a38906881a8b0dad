//! The running ranks, and the steps by which they are ended.

use std::time::{Duration, Instant};

use rustix::event::Timespec;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, kill_process_group, wait};

use super::blame::{Blame, Failure};
use super::front::ENDING;
use super::{Options, children, output, ranks};
use crate::report;

/// After a failure, the time for the other ranks to notice and to print their own errors. After
/// the last rank, the time for its helpers, such as a `tee`, to finish.
const LINGER: Duration = Duration::from_secs(1);

pub struct Job {
    first_rank: usize,
    /// By local rank, `None` once it has ended. Until then its id cannot be reused.
    running: Vec<Option<Pid>>,
    pub blame: Blame,
    grace: Duration,
    terminate_at: Option<Instant>,
    kill_at: Option<Instant>,
    /// When to end what the ranks have left running.
    sweep_at: Option<Instant>,
    swept: usize,
    /// We have asked the ranks to end, so their failures are no news.
    terminated: bool,
    /// The signal with which the user asked the job to end, and when.
    ended_by: Option<(i32, Instant)>,
}

impl Job {
    pub fn new(first_rank: usize, pids: Vec<Pid>, grace: Duration) -> Self {
        let (running, blame) = (pids.into_iter().map(Some).collect(), Blame::default());
        Self {
            first_rank,
            running,
            blame,
            grace,
            terminate_at: None,
            kill_at: None,
            sweep_at: None,
            swept: 0,
            terminated: false,
            ended_by: None,
        }
    }

    /// Collects the processes that have ended. Returns whether none is left.
    pub fn reap(&mut self) -> bool {
        loop {
            let (pid, status) = match wait(WaitOptions::NOHANG) {
                Ok(Some(ended)) => ended,
                other => return other.err() == Some(Errno::CHILD),
            };
            let Some(rank) = self.running.iter().position(|&running| running == Some(pid)) else {
                continue;
            };
            self.running[rank] = None;
            let code = status
                .exit_status()
                .filter(|&code| code != 0)
                .map(|code| Failure::Code(code as u8));
            if let Some(failure) = code.or(status.terminating_signal().map(Failure::Signal))
                && !self.terminated
            {
                self.blame.record(self.first_rank + rank, failure);
                // After the user's signal, the others have their grace to end in.
                if self.ended_by.is_none() {
                    self.terminate_at.get_or_insert(Instant::now() + LINGER);
                }
            }
            if self.running.iter().all(Option::is_none) {
                self.sweep_at = Some(Instant::now() + LINGER);
            }
        }
    }

    pub fn forward(&mut self, signal: i32) {
        self.signal(Signal::from_named_raw(signal).expect("the front forwards only named signals"));
        if ENDING.contains(&signal) {
            self.ended_by.get_or_insert((signal, Instant::now()));
            self.let_end();
        }
    }

    fn signal(&self, signal: Signal) {
        for &pid in self.running.iter().flatten() {
            let _ = kill_process_group(pid, signal);
        }
    }

    /// Gives the ranks their grace, in which a stopped one has to run.
    fn let_end(&mut self) {
        self.signal(Signal::CONT);
        self.kill_at.get_or_insert(Instant::now() + self.grace);
    }

    /// Returns whether it has killed all processes.
    pub fn enforce_deadlines(&mut self) -> bool {
        let now = Instant::now();
        if self.terminate_at.take_if(|at| *at <= now).is_some() {
            self.terminated = true;
            self.signal(Signal::TERM);
            self.let_end();
        }
        let mut kill = self.kill_at.take_if(|at| *at <= now).is_some();
        if self.sweep_at.take_if(|at| *at <= now).is_some() {
            // A helper that only waits for our reader still has output to deliver.
            if output::is_held_up() {
                self.sweep_at = Some(now + LINGER);
            } else {
                self.swept = children::list().len();
                kill = true;
            }
        }
        if kill {
            children::kill_all_but(&[]);
            for rank in (0..self.running.len())
                .filter(|&rank| self.running[rank].is_some() && !self.terminated)
            {
                self.blame.record(self.first_rank + rank, Failure::Signal(Signal::KILL.as_raw()));
            }
            self.running.fill(None);
        }
        kill
    }

    /// The exit code, once the user's signal has ended the job and the time for output is over too.
    pub fn given_up(&self) -> Option<u8> {
        let (signal, sent) = self.ended_by?;
        (sent.elapsed() >= self.grace + LINGER).then(|| Failure::Signal(signal).exit_code())
    }

    pub fn time_to_deadline(&self) -> Option<Timespec> {
        let give_up_at = self.ended_by.map(|(_, sent)| sent + self.grace + LINGER);
        let next = [self.terminate_at, self.kill_at, self.sweep_at, give_up_at]
            .into_iter()
            .flatten()
            .min()?;
        next.saturating_duration_since(Instant::now()).try_into().ok()
    }

    pub fn report(&self, options: &Options) -> u8 {
        if self.swept > 0 {
            report(&format!("killed processes that the ranks had left running: {}", self.swept));
        }
        let Some((rank, failure)) = self.blame.first_failure() else { return 0 };
        // The user's own signal, or a reader that has had enough, is nobody's failure.
        let expected = [self.ended_by.map(|(signal, _)| signal), Some(Signal::PIPE.as_raw())];
        if expected.into_iter().flatten().any(|signal| failure == Failure::Signal(signal)) {
            return failure.exit_code();
        }
        let mut message = format!("rank {rank} failed first: it {failure}");
        if let Some(lost) = self.blame.lost_by(rank) {
            message += &format!(", after rank {lost} had left it waiting");
        }
        if let Some(dir) = &options.log_dir {
            message += &format!("; see {}", ranks::log_path(dir, rank).display());
        }
        report(&message);
        failure.exit_code()
    }
}
