//! The operation log of a context whose data goes another way, as through NCCL.
//!
//! A rank of such a context does not wait for its peers in each collective. It writes its calls,
//! numbered from 1, into a ring in its slot, and publishes *counters* of how far it has come. Peers
//! read both later. The ring lies in the payloads of the inline messages, which only `create` uses.

use std::time::Duration;

use super::channel::Channel;
use crate::op::Call;
use crate::os::Counter;
use crate::transport::PeerStatus;
use crate::transport::shm::{PAYLOAD_BYTES, Region};
use crate::types::{LocalRank, Result};

/// A log entry: a call and a balance.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct LogEntry {
    pub call: Call,
    pub balance: u64,
}

impl LogEntry {
    #[inline]
    pub fn words(self) -> [u64; 4] {
        let [sequence, tag, count] = self.call.words();
        [sequence, tag, count, self.balance]
    }

    #[inline]
    pub fn from_words([sequence, tag, count, balance]: [u64; 4]) -> Self {
        Self { call: Call::from_words([sequence, tag, count]), balance }
    }
}

const ENTRY_BYTES: usize = size_of::<[u64; 4]>();
const ENTRIES_PER_MESSAGE: u64 = (PAYLOAD_BYTES / ENTRY_BYTES) as u64;

/// A rank's counters. Most hold the number of the last collective that has reached some stage.
#[derive(Clone, Copy)]
pub(crate) enum LogCounter {
    /// Its call is in the ring.
    Posted,
    /// The rank has read the others' calls.
    Checked,
    /// The rank's stream has reached it.
    Started,
    /// Its kernel has ended, before the rank has failed.
    Ended,
    /// It has succeeded, and no longer depends on this rank.
    Finished,
    /// From a leader: the calls on all nodes agree.
    Cleared,
    /// From a leader: the calls agree, and it has ended on all nodes.
    Confirmed,
    /// From a leader: the calls differ in their lists, and the coordinator awaits call records.
    Mismatched,
    /// The collectives captured in a graph, which are counted apart from the others.
    Captured,
    /// 1 while the rank's driver does not answer, so that `Started` may be behind.
    DriverBlocked,
}

#[derive(Clone, Copy)]
pub(crate) struct OperationLog<'a>(pub &'a Channel);

impl<'a> OperationLog<'a> {
    /// How many calls a member can post before the oldest is read.
    pub const RING: u64 = 2 * ENTRIES_PER_MESSAGE;

    #[inline]
    fn counter(self, member: LocalRank, counter: LogCounter) -> &'a Counter {
        &self.0.slot(member).progress.counters[counter as usize]
    }

    #[inline]
    pub fn read(self, member: LocalRank, counter: LogCounter) -> u64 {
        self.counter(member, counter).lead_over(0) as u64
    }

    #[inline]
    pub fn publish(self, counter: LogCounter, collective: u64) {
        self.counter(self.0.own, counter).publish(collective);
    }

    /// Shows that this process is not stopped.
    pub fn heartbeat(self) {
        self.0.shm().heartbeat();
    }

    /// Rings a member's doorbell, to wake its sleeping threads.
    pub fn wake(self, member: LocalRank) {
        self.0.shm().segments[self.0.handles[member].owner()].header().doorbell.0.ring();
    }

    pub fn has_heartbeat(self, member: LocalRank, freshness: Duration) -> bool {
        self.0.shm().has_heartbeat(self.0.handles[member].owner(), freshness)
    }

    /// The counter's minimum over all members.
    pub fn of_all(self, counter: LogCounter) -> u64 {
        self.0.members().map(|member| self.read(member, counter)).min().unwrap_or(0)
    }

    #[inline]
    fn entry(self, member: LocalRank, collective: u64) -> Region<'a> {
        let message = self.0.slot(member).mailbox.message(collective / ENTRIES_PER_MESSAGE);
        message.payload().at((collective % ENTRIES_PER_MESSAGE) as usize * ENTRY_BYTES)
    }

    /// Posts the next collective, for which there must be room.
    #[inline]
    pub fn post(self, collective: u64, entry: LogEntry) {
        self.entry(self.0.own, collective).write(bytemuck::bytes_of(&entry.words()));
        self.publish(LogCounter::Posted, collective);
    }

    /// What each member has posted, for a collective that this rank has not checked yet.
    pub fn entries(self, collective: u64) -> impl Iterator<Item = LogEntry> + Clone + 'a {
        self.0.members().map(move |member| {
            let mut words = [0; 4];
            self.entry(member, collective).read(bytemuck::bytes_of_mut(&mut words));
            LogEntry::from_words(words)
        })
    }

    /// The last collective that no peer has aborted. A peer that aborts its kernel can let ours end
    /// with wrong data. It records that here first, so call this after our kernel has ended.
    pub fn last_not_aborted(self) -> u64 {
        let (handles, shm) = (&self.0.handles, self.0.shm());
        let has_quit = |&peer: &LocalRank| {
            !handles[peer].is_open(shm)
                && matches!(handles[peer].status(shm), PeerStatus::Failed(_) | PeerStatus::Left)
        };
        self.0
            .peers()
            .filter(has_quit)
            .map(|peer| self.read(peer, LogCounter::Finished))
            .min()
            .unwrap_or(u64::MAX)
    }

    /// Fails if a peer has gone without finishing `collective`.
    pub fn check_peers(self, collective: u64) -> Result<()> {
        let gone = self.0.peers().filter(|&peer| self.0.handles[peer].has_stopped(self.0.shm()));
        self.0.check_status(gone.filter(|&peer| self.read(peer, LogCounter::Finished) < collective))
    }

    /// Whether a peer that is still there has yet to finish `collective`.
    pub fn is_awaited(self, collective: u64) -> bool {
        let is_there = |peer: LocalRank| !self.0.handles[peer].has_stopped(self.0.shm());
        self.0
            .peers()
            .any(|peer| is_there(peer) && self.read(peer, LogCounter::Finished) < collective)
    }
}
