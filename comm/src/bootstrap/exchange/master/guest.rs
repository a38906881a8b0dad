//! The side of every rank but 0.

use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::Errno;

use super::Occasion;
use super::line::{Closed, Line, Message};
use crate::bootstrap::setbacks::{check_deadline, lost};
use crate::os::{Patience, await_events};
use crate::transport::tcp::{Dial, Dialled, Setback};
use crate::types::{Error, ErrorKind, Report, Result, other_protocol};

/// How long rank 0's host may be unknown or down, as while a cluster is still starting it.
const TIME_TO_APPEAR: Duration = Duration::from_secs(30);

pub(super) struct Guest {
    occasion: Occasion,
    line: Option<Line>,
}

impl Guest {
    pub fn new(occasion: Occasion) -> Self {
        Self { occasion, line: None }
    }

    pub fn round(&mut self, own: &[u8]) -> Result<Vec<u8>> {
        let Occasion { rank, size, timeout, .. } = self.occasion;
        let mut patience = Patience::new(timeout);
        let line = match &mut self.line {
            Some(line) => line,
            none => none.insert(call(&self.occasion, &mut patience)?),
        };
        line.send(&Message::Card { world_size: size, card: own.to_vec() }.encode());
        let mut absent = Vec::new();
        loop {
            match line.receive() {
                Ok(Some(Message::All(all))) => return Ok(all),
                Ok(Some(Message::Absent(ranks))) => absent = ranks,
                Ok(Some(Message::Failed(report))) => return Err(report.to_error()),
                Ok(Some(Message::Card { .. })) | Err(Closed) => return Err(lost(0)),
                Ok(None) => {
                    absent.retain(|&other| other != rank);
                    let awaited = || {
                        (if absent.is_empty() { vec![0] } else { absent.clone() }, String::new())
                    };
                    // Rank 0 passes this rank's reason on to the others.
                    check_deadline(&mut patience, (rank, size), awaited).inspect_err(|error| {
                        line.send(&Message::Failed(Report::of(error, rank, 0)).encode())
                    })?;
                    await_events(line.event(PollFlags::IN).as_mut_slice(), Patience::TICK);
                }
            }
        }
    }
}

/// Calls until rank 0 is there.
fn call(
    Occasion { master, rank, size, pass, timeout }: &Occasion,
    patience: &mut Patience,
) -> Result<Line> {
    let (start, mut account) = (Instant::now(), String::new());
    let is_overdue = || start.elapsed() >= TIME_TO_APPEAR.min(*timeout / 2);
    let unreachable = |account: &str| {
        Error::blaming(
            ErrorKind::Unavailable,
            vec![0],
            format!("cannot reach rank 0 at {master} ({account})"),
        )
    };
    let mut wait = |account: &str| {
        check_deadline(patience, (*rank, *size), || (vec![0], format!(" at {master} ({account})")))
    };
    loop {
        match master.addresses() {
            Err(error) if is_overdue() => return Err(error),
            Err(error) => account = error.to_string(),
            Ok(addresses) => {
                let mut dial = Dial::new(*rank, 0, addresses);
                let has_failed = |dial: &Dial, how: fn(&Setback) -> bool| {
                    dial.setbacks.iter().any(|(_, setback)| how(setback))
                };
                // A silent address must not keep the others from being tried again.
                let is_stale = |dial: &Dial| {
                    !dial.has_said_hello()
                        && !dial.setbacks.is_empty()
                        && dial.last_start.elapsed() > Duration::from_secs(2)
                };
                while !dial.is_exhausted() && !is_stale(&dial) {
                    if let Dialled::Connected(stream) = dial.advance(pass) {
                        return Ok(Line::new(stream));
                    }
                    wait(&if dial.setbacks.is_empty() && !account.is_empty() {
                        account.clone()
                    } else {
                        dial.account()
                    })?;
                    await_events(&mut dial.events().collect::<Vec<_>>(), Patience::TICK);
                }
                account = dial.account();
                if let Some(theirs) =
                    dial.setbacks.iter().find_map(|(_, setback)| setback.other_protocol())
                {
                    return Err(other_protocol(theirs));
                }
                if has_failed(&dial, Setback::is_other_secret) {
                    let message = format!(
                        "rank 0 at {master} has another secret; give all ranks the same LEANCOMM_SECRET, and each job its own MASTER_PORT"
                    );
                    return Err(Error::blaming(ErrorKind::Mismatch, vec![*rank], message));
                }
                let is_up = has_failed(&dial, |setback| {
                    setback.is(Errno::CONNREFUSED) || matches!(setback, Setback::Stranger(_))
                });
                let has_no_route = dial.setbacks.iter().all(|(_, setback)| {
                    setback.is(Errno::NETUNREACH) || setback.is(Errno::ADDRNOTAVAIL)
                });
                if has_no_route || !is_up && is_overdue() {
                    return Err(unreachable(&account));
                }
            }
        }
        wait(&account)?;
        std::thread::sleep((start.elapsed() / 10).min(Duration::from_millis(500)));
    }
}
