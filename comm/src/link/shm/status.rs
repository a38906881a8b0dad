//! What a slot tells about its owner in words: its key, its wait and its failure.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use super::Host;
use super::layout::{Slot, Text, Vigil};
use crate::types::{Reader, Report, Writer};

impl<const WORDS: usize> Text<WORDS> {
    pub(super) fn write(&self, bytes: &[u8]) {
        for (word, chunk) in self.words.iter().zip(bytes.chunks(8)) {
            let mut padded = [0; 8];
            padded[..chunk.len()].copy_from_slice(chunk);
            word.store(u64::from_le_bytes(padded), Release);
        }
        self.len.store(bytes.len(), Release);
    }

    pub(super) fn read(&self) -> Vec<u8> {
        let len = self.len.load(Acquire);
        self.words.iter().flat_map(|word| word.load(Acquire).to_le_bytes()).take(len).collect()
    }
}

/// Since a time that is the same for all processes of the host.
fn milliseconds() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000 + 1
}

fn is_within(time: u64, freshness: Duration) -> bool {
    time != 0 && u128::from(milliseconds().abs_diff(time)) <= freshness.as_millis()
}

impl Vigil {
    pub fn publish(&self, awaited: impl Iterator<Item = usize>) {
        let stored =
            self.awaited.iter().zip(awaited).map(|(place, rank)| place.store(rank as u16, Relaxed));
        self.count.store(stored.count(), Release);
        self.published.store(milliseconds(), Release);
    }

    pub fn end(&self) {
        self.published.store(0, Release);
    }

    pub(super) fn read(&self, freshness: Duration) -> Vec<usize> {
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
    pub(super) fn record(&self, report: &Report) {
        self.fault.write(&report.write(Writer::default()).0);
    }

    pub(super) fn has_report(&self) -> bool {
        self.fault.len.load(Acquire) > 0
    }

    pub(super) fn report(&self) -> Option<Report> {
        Report::read(&mut Reader(&self.fault.read()))
    }
}

impl Host {
    /// Shows that this process is not stopped, and so that all its waits still stand.
    pub(in crate::link) fn beat(&self) {
        self.own.header().heartbeat.0.store(milliseconds(), Release);
    }

    pub(in crate::link) fn note_gpu_order_wait(&self) {
        self.own.header().gpu_order_wait.store(milliseconds(), Release);
    }

    pub(super) fn has_gpu_order_wait(&self, index: usize, freshness: Duration) -> bool {
        is_within(self.segments[index].header().gpu_order_wait.load(Acquire), freshness)
    }

    pub(super) fn has_beaten(&self, index: usize, freshness: Duration) -> bool {
        is_within(self.segments[index].header().heartbeat.0.load(Acquire), freshness)
    }
}
