//! The process that starts the ranks, watches them, and ends the job.

use std::io::{self, PipeReader, Read};
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::ioctl_fionbio;
use rustix::process::{getpgrp, setsid};
use rustix::stdio::dup2_stdin;
use rustix::termios::tcgetpgrp;
use signal_hook::consts::SIGCHLD;

use super::job::{Ending, Job};
use super::options::Options;
use super::ranks::{self, CannotStart};
use super::signals::forwarded_signals;
use super::{children, output};
use crate::console::report;

/// Runs the job, with signals arriving from the `front`. Returns the exit code.
pub fn supervise(options: &Options, front: PipeReader) -> Result<u8> {
    // A job in the background must not take the keys that are meant for the shell.
    if tcgetpgrp(io::stdin()).is_ok_and(|foreground| foreground != getpgrp()) {
        dup2_stdin(std::fs::File::open("/dev/null")?)?;
    }
    // Out of reach of whoever kills the front by name or by process group. The ranks then have no
    // controlling terminal, so they get each signal once, and rank 0 may still read from it.
    rustix::thread::set_name(c"rank-supervisor")?;
    setsid()?;
    children::adopt_orphans()?;
    let outcome = run_job(options, front);
    children::kill_all_but(&[]);
    outcome.or_else(|error| {
        let error: CannotStart = error.downcast()?;
        report(&error.to_string());
        Ok(error.exit_code())
    })
}

fn run_job(options: &Options, front: PipeReader) -> Result<u8> {
    // The front's signals only wake us here: `pkill -f` sends them to both, and the front forwards.
    let (wake_ups, waker) = io::pipe()?;
    for signal in forwarded_signals().chain([SIGCHLD]) {
        signal_hook::low_level::pipe::register(signal, waker.try_clone()?)?;
    }
    // Named through `/proc`, which lets only our own user open it, and needs no inheriting.
    let (notices, notices_in) = io::pipe()?;
    let notices_path = format!("/proc/{}/fd/{}", std::process::id(), notices_in.as_raw_fd());
    for pipe in [&front, &wake_ups, &notices] {
        ioctl_fionbio(pipe, true)?;
    }

    let (variables, mut pipes) =
        (ranks::job_variables(options, &notices_path), [front, wake_ups, notices]);
    let mut restarts = 0;
    loop {
        let (pids, sources) = ranks::start(options, &variables, restarts)?;
        match watch(Job::new(options, pids), sources, &mut pipes)? {
            Ending::Failed(_) if restarts < options.max_restarts => restarts += 1,
            Ending::Failed(code) | Ending::Final(code) => return Ok(code),
        }
        report(&format!(
            "starting the ranks again: restart {restarts} of {}",
            options.max_restarts
        ));
    }
}

/// Returns once the ranks and all their descendants have ended.
fn watch(
    mut job: Job<'_>,
    sources: Vec<output::Source>,
    [front, wake_ups, notices]: &mut [PipeReader; 3],
) -> Result<Ending> {
    // On a thread of its own, so that a slow reader of our output cannot hold signals up.
    let (mut pumping, until_pumped) = io::pipe()?;
    ioctl_fionbio(&pumping, true)?;
    let pump = std::thread::Builder::new().spawn(move || {
        let _open = until_pumped;
        output::pump(sources)
    })?;

    let mut pumped = false;
    loop {
        drain(wake_ups);
        let childless = job.reap();
        job.blame.read_notices(&drain(notices).unwrap_or_default());
        // The front was killed. Nobody is left to hear a report.
        let Some(signals) = drain(front) else { return Ok(Ending::Final(1)) };
        signals.into_iter().for_each(|signal| job.forward(signal.into()));
        let killed = job.enforce_deadlines();

        pumped = pumped || drain(&mut pumping).is_none();
        if (childless || killed) && pumped {
            break;
        }
        if let Some(code) = job.given_up() {
            // Only output is left, which nobody reads. A report would block as well.
            return Ok(Ending::Final(code));
        }
        let pipes = [&*front, wake_ups, notices].into_iter().chain((!pumped).then_some(&pumping));
        let mut polled: Vec<_> = pipes.map(|pipe| PollFd::new(pipe, PollFlags::IN)).collect();
        let _ = poll(&mut polled, job.time_to_deadline().as_ref());
    }

    let ending = job.report();
    pump.join().expect("the pump does not panic").context("cannot write the ranks' output")?;
    Ok(ending)
}

/// What a non-blocking pipe holds, or `None` once it is closed.
fn drain(pipe: &mut PipeReader) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    pipe.read_to_end(&mut bytes).is_err().then_some(bytes)
}
