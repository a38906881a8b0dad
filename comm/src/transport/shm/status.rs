//! What a slot publishes about its owner: its key, its wait record, its progress and its error.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use super::layout::{AtomicBytes, Slot, Votes, WaitRecord};
use super::segments::Segments;
use crate::op::Call;
use crate::types::{RemoteError, SegmentIndex, decode, encode};

/// The end of a slot's `fault` field holds its invitation, for as long as the slot invites.
const INVITATION_BYTES: usize = 384;
const INVITATION_START: usize = RemoteError::MAX_BYTES - INVITATION_BYTES;

fn store(words: &[AtomicU64], bytes: &[u8]) {
    assert!(bytes.len() <= size_of_val(words));
    for (word, chunk) in words.iter().zip(bytes.chunks(8)) {
        let mut padded = [0; 8];
        padded[..chunk.len()].copy_from_slice(chunk);
        word.store(u64::from_le_bytes(padded), Release);
    }
}

fn load(words: &[AtomicU64], len: usize) -> Vec<u8> {
    words.iter().flat_map(|word| word.load(Acquire).to_le_bytes()).take(len).collect()
}

impl<const WORDS: usize> AtomicBytes<WORDS> {
    pub(super) fn write(&self, bytes: &[u8]) {
        store(&self.words, bytes);
        self.len.store(bytes.len(), Release);
    }

    pub fn read(&self) -> Vec<u8> {
        load(&self.words, self.len.load(Acquire))
    }
}

/// Milliseconds since a time that is the same for all processes of the host.
fn milliseconds() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000 + 1
}

fn age_of(time: u64) -> Duration {
    Duration::from_millis(milliseconds().saturating_sub(time))
}

/// A transfer that has been moving for some time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Movement {
    /// Since its first bytes moved.
    pub age: Duration,
    /// Since its latest bytes moved.
    pub idle: Duration,
}

impl Votes {
    /// For the owner, one thread at a time for each `lineage`.
    pub fn record(&self, lineage: u64, membership: u64) {
        let known = self.entries.iter().find(|[of, _]| of.load(Relaxed) == lineage);
        let next = || &self.entries[self.count.fetch_add(1, Relaxed) % self.entries.len()];
        let [of, vote] = known.unwrap_or_else(next);
        vote.store(membership, Release);
        of.store(lineage, Release);
    }

    pub fn last_in(&self, lineage: u64) -> Option<u64> {
        let [_, vote] = self.entries.iter().find(|[of, _]| of.load(Acquire) == lineage)?;
        Some(vote.load(Acquire))
    }
}

fn is_within(time: u64, freshness: Duration) -> bool {
    time != 0 && u128::from(milliseconds().abs_diff(time)) <= freshness.as_millis()
}

impl WaitRecord {
    pub fn publish(&self, awaited: impl Iterator<Item = usize>) {
        let stored =
            self.awaited.iter().zip(awaited).map(|(place, rank)| place.store(rank as u16, Relaxed));
        self.count.store(stored.count(), Release);
        self.published.store(milliseconds(), Release);
    }

    /// How long ago it was published. `None` once the wait has ended.
    pub(super) fn age(&self) -> Option<Duration> {
        Some(self.published.load(Acquire)).filter(|&time| time != 0).map(age_of)
    }

    pub fn end(&self) {
        self.published.store(0, Release);
    }

    pub fn read(&self, freshness: Duration) -> Vec<usize> {
        if !is_within(self.published.load(Acquire), freshness) {
            return Vec::new();
        }
        self.awaited
            .iter()
            .take(self.count.load(Acquire))
            .map(|rank| rank.load(Relaxed).into())
            .collect()
    }
}

impl Slot {
    /// Says whom `call` waits for. This wait, of which a call may have several, has lasted for `waited`.
    pub fn publish_wait(&self, call: Call, waited: Duration, awaited: impl Iterator<Item = usize>) {
        let (activity, count) = (&self.activity, self.recorder.count.load(Relaxed));
        let is_later = activity.call_count.swap(count, Relaxed) != count;
        let is_first = activity.waiting_since.load(Relaxed) == 0;
        if is_first || activity.call.load() != call || is_later && call.is_message() {
            activity.call.store(call);
            let since = milliseconds().saturating_sub(waited.as_millis() as u64).max(1);
            activity.waiting_since.store(since, Relaxed);
        }
        self.wait_record.publish(awaited);
    }

    /// The call that the wait record is about, and how long ago it first waited.
    pub fn waiting_call(&self) -> (Call, Duration) {
        (self.activity.call.load(), age_of(self.activity.waiting_since.load(Relaxed)))
    }

    pub fn note_movement(&self) {
        let (activity, count) = (&self.activity, self.recorder.count.load(Relaxed));
        let now = milliseconds();
        let is_later = activity.moved_count.swap(count, Relaxed) != count;
        if is_later || activity.first_moved.load(Relaxed) == 0 {
            activity.first_moved.store(now, Relaxed);
        }
        activity.last_moved.store(now, Release);
    }

    /// The latest slow transfer. Bytes that come all at once, after a wait for a late peer, are none.
    pub fn movement(&self) -> Option<Movement> {
        const SHORTEST_MILLIS: u64 = 100;
        let last = self.activity.last_moved.load(Acquire);
        let first = self.activity.first_moved.load(Relaxed);
        (first != 0 && last >= first + SHORTEST_MILLIS)
            .then(|| Movement { age: age_of(first), idle: age_of(last) })
    }

    pub(super) fn clear_activity(&self) {
        self.wait_record.end();
        self.activity.waiting_since.store(0, Relaxed);
        self.activity.first_moved.store(0, Relaxed);
    }

    pub(super) fn set_invitation(&self, invitation: &[u8]) {
        store(&self.fault.words[INVITATION_START / 8..], invitation);
    }

    /// It is valid only if the slot is seen to be inviting afterwards.
    pub fn invitation(&self) -> Vec<u8> {
        load(&self.fault.words[INVITATION_START / 8..], INVITATION_BYTES)
    }

    pub(super) fn record(&self, report: &RemoteError, is_inviting: bool) {
        let limit = if is_inviting { INVITATION_START } else { RemoteError::MAX_BYTES };
        self.fault.write(&encode(&report.clone().within(limit)));
    }

    pub fn has_report(&self) -> bool {
        self.fault.len.load(Acquire) > 0
    }

    pub fn report(&self) -> Option<RemoteError> {
        decode(&self.fault.read())
    }
}

impl Segments {
    /// Shows that this process is not stopped, and so that all its waits still stand.
    pub fn heartbeat(&self) {
        self.own.header().heartbeat.0.store(milliseconds(), Release);
    }

    pub fn note_gpu_order_wait(&self) {
        self.own.header().gpu_order_wait.store(milliseconds(), Release);
    }

    pub fn has_gpu_order_wait(&self, index: SegmentIndex, freshness: Duration) -> bool {
        is_within(self.segments[index].header().gpu_order_wait.load(Acquire), freshness)
    }

    pub fn has_heartbeat(&self, index: SegmentIndex, freshness: Duration) -> bool {
        is_within(self.segments[index].header().heartbeat.0.load(Acquire), freshness)
    }
}
