//! A channel for a context whose data goes another way, as through NCCL.
//!
//! Such a rank does not wait for its peers in each operation. It writes its calls, numbered from 1,
//! into a ring in its slot, and publishes *tallies* of how far it has come. Peers read both when
//! they get round to it. The ring lies in the payloads of the letters, which only `create` uses.

use std::time::Duration;

use super::layout::PAYLOAD_BYTES;
use super::seat::Standing;
use super::{Channel, Region};
use crate::os::{Counter, Patience, Verdict, warn};
use crate::vocabulary::{Call, Error, ErrorKind, Ranks, Result};

type Words = [u64; 3];

const CALLS_PER_LETTER: u64 = (PAYLOAD_BYTES / size_of::<Words>()) as u64;
const RING: u64 = 2 * CALLS_PER_LETTER;

/// The last operation of which something is true.
#[derive(Clone, Copy)]
pub(crate) enum Tally {
    /// Its call is in the ring.
    Posted,
    /// Its call was compared with the peers'.
    Checked,
    /// Its stream has reached it.
    Started,
    /// It has ended well, and the rank no longer matters to it.
    Finished,
    /// Not an operation: it rises for as long as the process runs.
    Pulse,
}

pub(crate) struct Journal(pub Channel);

/// The deadline of one wait.
pub(crate) struct Vigil {
    patience: Patience,
    /// The members' pulses when the warning was given.
    pulses: Vec<u64>,
}

impl Vigil {
    pub fn new(timeout: Duration) -> Self {
        Self { patience: Patience::new(timeout), pulses: Vec::new() }
    }

    pub fn run_out(&mut self) {
        self.patience.run_out();
    }
}

impl Journal {
    #[inline]
    fn counter(&self, member: usize, tally: Tally) -> &Counter {
        &self.0.slot(member).tallies[tally as usize]
    }

    #[inline]
    fn read(&self, member: usize, tally: Tally) -> u64 {
        self.counter(member, tally).lead_over(0) as u64
    }

    #[inline]
    pub fn publish(&self, tally: Tally, operation: u64) {
        self.counter(self.0.own, tally).publish(operation);
    }

    pub fn beat(&self) {
        self.publish(Tally::Pulse, self.read(self.0.own, Tally::Pulse) + 1);
    }

    /// The least tally among the peers.
    pub fn of_all_peers(&self, tally: Tally) -> u64 {
        self.0.peers().map(|peer| self.read(peer, tally)).min().unwrap_or(u64::MAX)
    }

    /// The last operation for which the ring has room.
    pub fn room(&self) -> u64 {
        self.of_all_peers(Tally::Checked).saturating_add(RING)
    }

    #[inline]
    fn entry(&self, member: usize, operation: u64) -> Region<'_> {
        let letter = self.0.slot(member).mailbox.letter(operation / CALLS_PER_LETTER);
        Region::payload_of(letter).at((operation % CALLS_PER_LETTER) as usize * size_of::<Words>())
    }

    /// Posts the next operation, for which there must be room.
    #[inline]
    pub fn post(&self, operation: u64, Call { sequence, signature: [tag, count] }: Call) {
        self.entry(self.0.own, operation)
            .write(bytemuck::bytes_of::<Words>(&[sequence, tag, count]));
        self.publish(Tally::Posted, operation);
    }

    /// Compares an operation that all members have posted, and this rank has not checked yet.
    pub fn compare(&self, operation: u64, own: Call) -> Result<()> {
        let call_of = |member| {
            let mut words = Words::default();
            self.entry(member, operation).read(bytemuck::bytes_of_mut(&mut words));
            Call { sequence: words[0], signature: [words[1], words[2]] }
        };
        if self.0.peers().all(|peer| call_of(peer) == own) {
            return Ok(());
        }
        Err(Call::mismatch(
            self.0.seats.iter().enumerate().map(|(member, seat)| (seat.rank(), call_of(member))),
        ))
    }

    /// The last operation that no peer has broken off. One that aborts its kernel can let ours end,
    /// with wrong data. It says so here first, so this is to be asked after ours has ended.
    pub fn unbroken(&self) -> u64 {
        let Channel { link, seats, .. } = &self.0;
        let has_quit = |&peer: &usize| {
            !seats[peer].is_open(link)
                && matches!(seats[peer].standing(link), Standing::Failed(_) | Standing::Left)
        };
        self.0
            .peers()
            .filter(has_quit)
            .map(|peer| self.read(peer, Tally::Finished))
            .min()
            .unwrap_or(u64::MAX)
    }

    /// Fails if a peer has gone without finishing `operation`.
    pub fn check_peers(&self, operation: u64) -> Result<()> {
        self.0.link.deaths.refresh();
        let gone = self.0.peers().filter(|&peer| self.0.seats[peer].has_stopped(&self.0.link));
        self.0.check_standing(gone.filter(|&peer| self.read(peer, Tally::Finished) < operation))
    }

    /// Whether a peer that is still there has yet to finish `operation`.
    pub fn is_awaited(&self, operation: u64) -> bool {
        self.0.link.deaths.refresh();
        let is_there = |peer: usize| !self.0.seats[peer].has_stopped(&self.0.link);
        self.0.peers().any(|peer| is_there(peer) && self.read(peer, Tally::Finished) < operation)
    }

    /// Warns, or fails with `Timeout`, when it is time. `operation` is 0 during `create`.
    pub fn check_deadline(
        &self,
        vigil: &mut Vigil,
        operation: u64,
        scope: impl FnOnce() -> String,
    ) -> Result<()> {
        let verdict = vigil.patience.look();
        if verdict == Verdict::Wait {
            return Ok(());
        }
        let members = 0..self.0.size();
        let behind = |tally| {
            members
                .clone()
                .filter(|&member| self.read(member, tally) < operation)
                .collect::<Vec<_>>()
        };
        let pulses: Vec<_> =
            members.clone().map(|member| self.read(member, Tally::Pulse)).collect();
        let stopped =
            self.0.peers().filter(|&peer| vigil.pulses.get(peer) == Some(&pulses[peer])).collect();
        let suspects = [
            (behind(Tally::Posted), "to make this call"),
            (stopped, "(a stopped process)"),
            (behind(Tally::Started), "(held up by earlier work on the GPU)"),
        ];
        let (ranks, whom) = match suspects.into_iter().find(|(members, _)| !members.is_empty()) {
            Some((members, why)) => {
                let ranks: Vec<_> =
                    members.into_iter().map(|member| self.0.seats[member].rank()).collect();
                (ranks.clone(), format!("{} {why}", Ranks(&ranks)))
            }
            None => (
                Vec::new(),
                "NCCL, which all ranks have entered (NCCL_DEBUG=WARN may say more)".to_owned(),
            ),
        };
        if verdict == Verdict::GiveUp {
            return Err(Error::blaming(ErrorKind::Timeout, ranks, vigil.patience.complaint(&whom)));
        }
        vigil.pulses = pulses;
        warn(&format!("{}: {}", scope(), vigil.patience.warning(&whom)));
        Ok(())
    }
}
