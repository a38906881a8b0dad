//! The running ranks, and the steps by which they are ended.

use std::time::{Duration, Instant};

use rustix::event::Timespec;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, kill_process_group, wait};

use super::blame::{Blame, Failure};
use super::hosts::HostState;
use super::options::Options;
use super::signals::ENDING;
use super::{children, output, ranks};
use crate::console::report;
use crate::{procfs, status};

/// After a failure, the time for the other ranks to notice and to print their own errors. After
/// the last rank, the time for its helpers, such as a `tee`, to finish.
const LINGER: Duration = Duration::from_secs(1);

/// How the ranks have ended, with the exit code.
#[derive(Clone, Copy)]
pub enum Ending {
    /// In a way that a restart may mend.
    Failed(u8),
    Final(u8),
    /// With no failure of their own, and no signal from the user.
    Finished,
}

pub struct Job<'a> {
    options: &'a Options,
    first_rank: usize,
    has_success: bool,
    /// By local rank, `None` once it has ended. Until then its id cannot be reused.
    running: Vec<Option<Pid>>,
    pub blame: Blame,
    grace: Duration,
    terminate_at: Option<Instant>,
    kill_at: Option<Instant>,
    /// When to end what the ranks have left running.
    sweep_at: Option<Instant>,
    swept: usize,
    reports: Vec<std::thread::JoinHandle<()>>,
    /// We have asked the ranks to end, so their failures are no news.
    terminated: bool,
    has_failed_elsewhere: bool,
    /// The signal with which the user asked the job to end, and when.
    ended_by: Option<(i32, Instant)>,
}

impl<'a> Job<'a> {
    pub fn new(options: &'a Options, first_rank: usize, pids: Vec<Pid>) -> Self {
        let grace = Duration::from_secs(options.grace.into());
        let (running, blame) = (pids.into_iter().map(Some).collect(), Blame::default());
        Self {
            options,
            first_rank,
            has_success: false,
            running,
            blame,
            grace,
            terminate_at: None,
            kill_at: None,
            sweep_at: None,
            swept: 0,
            reports: Vec::new(),
            terminated: false,
            has_failed_elsewhere: false,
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
            self.has_success |= status.exit_status() == Some(0) && !self.terminated;
            if let Some(failure) = code.or(status.terminating_signal().map(Failure::Signal))
                && !self.terminated
            {
                self.blame.record(self.first_rank + rank, failure);
                // After the user's signal, the others have their grace to end in.
                match self.ended_by {
                    Some(_) => {}
                    None if !self.options.keep_going => {
                        _ = self.terminate_at.get_or_insert(Instant::now() + LINGER)
                    }
                    None if self.running.iter().all(Option::is_none) => {}
                    // On a thread, as a reader that is slow must not hold signals up.
                    None => {
                        let news =
                            format!("rank {} {failure}; the others go on", self.first_rank + rank);
                        self.reports
                            .extend(std::thread::Builder::new().spawn(move || report(&news)));
                    }
                }
            }
            if self.running.iter().all(Option::is_none) {
                self.sweep_at = Some(Instant::now() + LINGER);
            }
        }
    }

    /// Ends the ranks as after a failure of their own.
    pub fn fail_with_other_host(&mut self) {
        if !self.terminated && self.ended_by.is_none() {
            self.has_failed_elsewhere = true;
            self.terminate_at.get_or_insert(Instant::now() + LINGER);
        }
    }

    /// What the other hosts are to know.
    pub fn state(&self) -> HostState {
        match self.blame.first_failure() {
            _ if self.ended_by.is_some() => HostState::Ended,
            Some(_) => HostState::Failed,
            None => HostState::Running,
        }
    }

    pub fn forward(&mut self, signal: i32) {
        // Before the signal takes the evidence away.
        let is_first_end = ENDING.contains(&signal) && self.ended_by.is_none();
        if let Some(status) = is_first_end.then(status::of_stuck_job).flatten() {
            let news = format!("ending a job that seems stuck: {}", status.trim_end());
            self.reports.extend(std::thread::Builder::new().spawn(move || report(&news)));
        }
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

    fn running_ranks(&self) -> impl Iterator<Item = usize> {
        (0..self.running.len())
            .filter(|&rank| self.running[rank].is_some())
            .map(|rank| self.first_rank + rank)
    }

    /// A stopped rank would otherwise keep a job open whose survivors have finished. One that runs
    /// may only have been late.
    fn are_only_stopped_ranks_left(&self) -> bool {
        let is_stopped = |pid: &Pid| {
            procfs::field(&format!("/proc/{}/status", pid.as_raw_pid()), "State")
                .is_some_and(|state| state.starts_with('T'))
        };
        (1..self.running.len()).contains(&self.running_ranks().count())
            && self.running_ranks().all(|rank| self.blame.was_silent(rank))
            && self.running.iter().flatten().all(is_stopped)
    }

    /// Returns whether it has killed all processes.
    pub fn enforce_deadlines(&mut self) -> bool {
        let now = Instant::now();
        if self.options.keep_going && !self.terminated {
            let at = self.terminate_at.unwrap_or(now + self.grace);
            self.terminate_at = self.are_only_stopped_ranks_left().then_some(at);
        }
        if self.terminate_at.take_if(|at| *at <= now).is_some() {
            for rank in self.running_ranks().filter(|_| self.options.keep_going).collect::<Vec<_>>()
            {
                self.blame.record(rank, Failure::Silence);
            }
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
            for rank in self.running_ranks().filter(|_| !self.terminated).collect::<Vec<_>>() {
                self.blame.record(rank, Failure::Signal(Signal::KILL.as_raw()));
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

    pub fn report(mut self) -> Ending {
        self.reports.drain(..).for_each(|thread| _ = thread.join());
        if self.swept > 0 {
            report(&format!("killed processes that the ranks had left running: {}", self.swept));
        }
        let Some((rank, failure)) = self.blame.first_failure() else {
            return match self.ended_by {
                Some((signal, _)) if self.has_failed_elsewhere => {
                    Ending::Final(Failure::Signal(signal).exit_code())
                }
                Some(_) => Ending::Final(0),
                None => Ending::Finished,
            };
        };
        // The user's own signal, or a reader that has had enough, is nobody's failure.
        let expected = [self.ended_by.map(|(signal, _)| signal), Some(Signal::PIPE.as_raw())];
        if expected.into_iter().flatten().any(|signal| failure == Failure::Signal(signal)) {
            return Ending::Final(failure.exit_code());
        }
        let mut message = format!("rank {rank} failed first: it {failure}");
        if let Some(lost) = self.blame.lost_by(rank) {
            message += &format!(", after rank {lost} had left it waiting");
        }
        if let Some(dir) = &self.options.routing.log_dir {
            message += &format!("; see {}", ranks::log_path(dir, rank).display());
        }
        report(&message);
        let is_final = self.ended_by.is_some() || self.options.keep_going && self.has_success;
        if is_final {
            Ending::Final(failure.exit_code())
        } else {
            Ending::Failed(failure.exit_code())
        }
    }
}
