//! What a slot publishes about its owner: its key, its wait record and its error.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use super::layout::{AtomicBytes, Slot, WaitRecord};
use super::segments::Segments;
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
