//! The process that starts the ranks, watches them, and ends the job.

use std::io::{self, PipeReader, Read, Write};
use std::os::fd::AsRawFd;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::ioctl_fionbio;
use rustix::process::{getpgrp, setsid};
use rustix::stdio::dup2_stdin;
use rustix::termios::tcgetpgrp;
use signal_hook::consts::SIGCHLD;

use super::blame::Failure;
use super::hosts::{Heartbeat, Host, HostState, Verdict};
use super::job::{Ending, Job};
use super::options::Options;
use super::ranks::{self, CannotStart};
use super::signals::{ENDING, forwarded_signals};
use super::{children, output};
use crate::console::report;
use crate::procfs::SUPERVISOR_NAME;

/// How long a host whose ranks have failed waits for the others to hear of that.
const TIME_TO_TELL: Duration = Duration::from_secs(5);

/// Runs the job, with signals arriving from the `front`. Returns the exit code.
pub fn supervise(options: &Options, front: PipeReader) -> Result<u8> {
    // A job in the background must not take the keys that are meant for the shell.
    if tcgetpgrp(io::stdin()).is_ok_and(|foreground| foreground != getpgrp()) {
        dup2_stdin(std::fs::File::open("/dev/null")?)?;
    }
    // Out of reach of whoever kills the front by name or by process group. The ranks then have no
    // controlling terminal, so they get each signal once, and rank 0 may still read from it.
    rustix::thread::set_name(SUPERVISOR_NAME)?;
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
        (ranks::job_variables(options, &notices_path)?, [front, wake_ups, notices]);
    let (mut restarts, mut node_rank, mut last_code) = (0, None, 1);
    loop {
        let (placement, hosts) = if options.nodes.do_hosts_meet() {
            let (host, (done, met), mut waker) =
                (Host::new(options, node_rank, restarts), mpsc::channel(), waker.try_clone()?);
            std::thread::Builder::new().spawn(move || {
                let _ = done.send(host.meet());
                let _ = waker.write_all(&[0]);
            })?;
            match wait_without_ranks(&mut pipes, || met.try_recv().ok()) {
                Ok(Ok(met)) => met,
                Ok(Err(error)) => {
                    report(&format!("{error:#}"));
                    return Ok(last_code);
                }
                Err(code) => return Ok(code),
            }
        } else {
            (options.nodes.placement(options.ranks, restarts, options.max_restarts), None)
        };
        let heartbeat = hosts.map(|comm| Heartbeat::start(comm, waker.try_clone()?)).transpose()?;
        let (pids, sources) = ranks::start(options, &variables, &placement).inspect_err(|_| {
            heartbeat.iter().for_each(|heartbeat| {
                _ = settle_with_hosts(Ending::Final(1), heartbeat, &mut pipes)
            });
        })?;
        let job = Job::new(options, placement.first_rank, pids);
        let ending = watch(job, sources, heartbeat.as_ref(), &mut pipes)?;
        match heartbeat
            .map_or(ending, |heartbeat| settle_with_hosts(ending, &heartbeat, &mut pipes))
        {
            Ending::Failed(code) if placement.restarts < placement.max_restarts => last_code = code,
            Ending::Failed(code) | Ending::Final(code) => return Ok(code),
            Ending::Finished => return Ok(0),
        }
        (restarts, node_rank) = (placement.restarts + 1, Some(placement.node_rank));
        report(&format!(
            "starting the ranks again: restart {restarts} of {}",
            placement.max_restarts
        ));
    }
}

/// How the whole job has ended, given this host's `ending`.
fn settle_with_hosts(ending: Ending, heartbeat: &Heartbeat, pipes: &mut [PipeReader; 3]) -> Ending {
    let (state, code) = match ending {
        Ending::Final(code) => (HostState::Ended, code),
        Ending::Failed(code) => (HostState::Failed, code),
        Ending::Finished => (HostState::Succeeded, 1),
    };
    heartbeat.set(state);
    let (start, has_succeeded) = (Instant::now(), state == HostState::Succeeded);
    let gives_up = || (!has_succeeded && start.elapsed() >= TIME_TO_TELL).then_some(Verdict::Lost);
    match wait_without_ranks(pipes, || heartbeat.verdict().or_else(gives_up)) {
        _ if state == HostState::Ended => ending,
        Err(code) => Ending::Final(code),
        Ok(Verdict::EndedOn(host)) => {
            report(&format!("the command on host {host} has ended the job"));
            Ending::Final(code)
        }
        Ok(Verdict::FailedOn(host)) if has_succeeded => {
            report(&format!("the ranks on host {host} have failed"));
            Ending::Failed(code)
        }
        Ok(_) => ending,
    }
}

/// Waits for an `outcome`. Fails with the exit code if the user ends the job first.
fn wait_without_ranks<T>(
    [front, wake_ups, _]: &mut [PipeReader; 3],
    mut outcome: impl FnMut() -> Option<T>,
) -> Result<T, u8> {
    loop {
        drain(wake_ups);
        let signals = drain(front).ok_or(1)?;
        if let Some(signal) =
            signals.into_iter().map(i32::from).find(|signal| ENDING.contains(signal))
        {
            return Err(Failure::Signal(signal).exit_code());
        } else if let Some(outcome) = outcome() {
            return Ok(outcome);
        }
        let mut polled = [&*front, wake_ups].map(|pipe| PollFd::new(pipe, PollFlags::IN));
        let _ = poll(&mut polled, Some(&Timespec { tv_sec: 1, tv_nsec: 0 }));
    }
}

/// Returns once the ranks and all their descendants have ended.
fn watch(
    mut job: Job<'_>,
    sources: Vec<output::Source>,
    heartbeat: Option<&Heartbeat>,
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
        if let Some(heartbeat) = heartbeat {
            heartbeat.set(job.state());
            if let Some(Verdict::FailedOn(_) | Verdict::EndedOn(_)) = heartbeat.verdict()
                && job.state() == HostState::Running
            {
                job.fail_with_other_host();
            }
        }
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
