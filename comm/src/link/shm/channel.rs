//! The slots of one context's members, and the verdict when one of them is missing.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::Link;
use super::layout::{Phase, Slot};
use super::seat::{Report, Seat, Standing};
use crate::os::{Patience, Verdict, warn};
use crate::vocabulary::{Error, ErrorKind, Ranks, Result};

/// Why this rank stops waiting on a channel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Interrupt {
    /// The context is going away. To the peers, this rank has simply left.
    Abandon,
    /// The deadline of `remove` has passed, so that of a waiting operation has too.
    Overdue,
    /// The user has called `abort`.
    Abort,
}

/// One rank's view of one context. *Members* are numbered by their place in `seats`.
pub(crate) struct Channel {
    pub(super) link: Arc<Link>,
    pub(super) seats: Box<[Seat]>,
    /// This rank's number as a member.
    pub(super) own: usize,
    pub(super) timeout: Duration,
    interrupt: OnceLock<Interrupt>,
}

impl Channel {
    pub(super) fn new(link: Arc<Link>, seats: Box<[Seat]>, own: usize, timeout: Duration) -> Self {
        Self { link, seats, own, timeout, interrupt: OnceLock::new() }
    }

    /// This rank's number among the members.
    #[inline]
    pub fn own(&self) -> usize {
        self.own
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.seats.len()
    }

    /// The numbers of the other members.
    #[inline]
    pub fn peers(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        let own = self.own;
        (0..self.size()).filter(move |&member| member != own)
    }

    /// How much of a lane an operation may use.
    #[inline]
    pub fn lane_bytes(&self) -> usize {
        self.link.staging.usable_bytes
    }

    pub fn heap_bytes(&self) -> usize {
        size_of_val(&*self.seats)
    }

    #[inline]
    pub(super) fn slot(&self, member: usize) -> &Slot {
        self.seats[member].slot(&self.link)
    }

    /// Makes the running session, and any later one, end with `Aborted` instead of waiting.
    pub fn interrupt(&self, reason: Interrupt) {
        if self.interrupt.set(reason).is_ok() {
            self.ring_every_bell();
        }
    }

    #[inline]
    pub(super) fn check_interrupt(&self) -> Result<()> {
        if self.interrupt.get().is_some() { Err(self.interrupted()) } else { Ok(()) }
    }

    pub(super) fn is_overdue(&self) -> bool {
        self.interrupt.get() == Some(&Interrupt::Overdue)
    }

    /// The end of an operation that was interrupted, or had not started by then.
    #[cold]
    pub fn interrupted(&self) -> Error {
        if self.interrupt.get() == Some(&Interrupt::Abort) {
            let rank = self.link.rank;
            return Error::blaming(
                ErrorKind::Aborted,
                vec![rank],
                format!("rank {rank} aborted the context"),
            );
        }
        Error::new(ErrorKind::Aborted, "abandoned, as the context was removed or dropped")
    }

    /// Tells the peers that this rank has stopped, and why. No session may run afterwards.
    pub fn fail(&self, error: &Error, sequence: u64) {
        let is_abandoned = error.kind() == ErrorKind::Aborted && error.ranks().is_empty();
        if !is_abandoned {
            self.slot(self.own).fault.record(error, sequence);
        }
        if let (ErrorKind::PeerLost, [lost, ..]) = (error.kind(), error.ranks()) {
            let _ =
                self.link.own.header().first_loss.compare_exchange(0, lost + 1, Relaxed, Relaxed);
        }
        self.seats[self.own].enter(&self.link, Phase::Failed);
        self.ring_every_bell();
    }

    /// Leaves the context. To be called once, with no session running or to come.
    pub fn close(&self) {
        self.link.slots.retire(&self.link, self.seats[self.own], &self.seats);
        self.link.reclaim();
    }

    /// A sleeper lies on the bell of whichever member it awaits.
    fn ring_every_bell(&self) {
        (0..self.size()).for_each(|member| self.slot(member).bell.ring());
    }

    /// Fails if one of `needed` is gone or has failed.
    ///
    /// Those that went without a word are at fault. One that failed was itself let down, so its
    /// report is passed on in place of its name.
    pub(super) fn check_standing(&self, needed: impl Iterator<Item = usize>) -> Result<()> {
        let (mut dead, mut left, mut reported) = (Vec::new(), Vec::new(), None);
        for seat in needed.map(|member| self.seats[member]) {
            match seat.standing(&self.link) {
                Standing::Active => {}
                Standing::Dead => dead.push(seat.rank()),
                Standing::Left => left.push(seat.rank()),
                Standing::Failed(report) => _ = reported.get_or_insert((seat.rank(), report)),
            }
        }
        check_lost(&self.link, dead, left, "removed or dropped the context")?;
        reported.map_or(Ok(()), |(rank, report)| Err(relay(rank, report)))
    }
}

/// `PeerLost` if any rank is `dead`, or has `left` in the way that `how` describes.
pub(super) fn check_lost(
    link: &Link,
    mut dead: Vec<usize>,
    mut left: Vec<usize>,
    how: &str,
) -> Result<()> {
    if dead.is_empty() && left.is_empty() {
        return Ok(());
    }
    // Those that went because they had lost another of them, in any context, are not to blame.
    let gone = [&dead[..], &left[..]].concat();
    let is_cause = |&rank: &usize| {
        let first_loss = link.segments[rank].header().first_loss.load(Relaxed);
        first_loss.checked_sub(1).is_none_or(|lost| !gone.contains(&lost))
    };
    if gone.iter().any(is_cause) {
        dead.retain(is_cause);
        left.retain(is_cause);
    }
    let fates = [(&dead, "exited or died"), (&left, how)];
    let fates = fates.iter().filter(|(ranks, _)| !ranks.is_empty());
    let fates: Vec<_> = fates.map(|(ranks, fate)| format!("{} {fate}", Ranks(ranks))).collect();
    let message = format!("{} while still needed", fates.join(", and "));
    Err(Error::blaming(ErrorKind::PeerLost, [dead, left].concat(), message))
}

pub(super) fn relay(witness: usize, Report { kind, culprits, .. }: Report) -> Error {
    let message = match kind {
        ErrorKind::Timeout if culprits.is_empty() => {
            format!("rank {witness} gave up waiting for NCCL")
        }
        ErrorKind::PeerLost => format!("{} was lost, as rank {witness} found", Ranks(&culprits)),
        ErrorKind::Timeout => format!("rank {witness} gave up waiting for {}", Ranks(&culprits)),
        ErrorKind::Backend => {
            format!("NCCL or the driver failed on {}, whose own error says how", Ranks(&culprits))
        }
        ErrorKind::Aborted => format!("{} aborted the context", Ranks(&culprits)),
        _ => format!("rank {witness} failed with {kind:?}"),
    };
    Error::blaming(kind, culprits, message)
}

/// Warns or fails with `Timeout` when it is time. `absent` gives the ranks and a text about them,
/// and `scope` says where they are missed.
pub(super) fn check_deadline(
    patience: &mut Patience,
    scope: impl FnOnce() -> String,
    absent: impl FnOnce() -> (Vec<usize>, String),
) -> Result<()> {
    let verdict = patience.look();
    if verdict == Verdict::Wait {
        return Ok(());
    }
    match absent() {
        (ranks, _) if ranks.is_empty() => {}
        (_, whom) if verdict == Verdict::Warn => {
            warn(&format!("{}: {}", scope(), patience.warning(&whom)))
        }
        (ranks, whom) => {
            return Err(Error::blaming(ErrorKind::Timeout, ranks, patience.complaint(&whom)));
        }
    }
    Ok(())
}
