//! Hazard guards, which keep the stream order of buffers fixed while their operations are queued.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::backend::operation::Operation;
use crate::device::accel::{
    DeviceOperand, DeviceStream, HazardGuard, HazardTracking, Outcomes, StreamEvent,
};
use crate::device::{Source, Target};
use crate::types::{Error, Result};

/// An operation's source and its target, where it has them on the GPU.
#[inline]
pub(super) fn buffers_of<'a>(
    Operation { operands, .. }: &'a Operation<'a>,
) -> [Option<&'a DeviceOperand<'a>>; 2] {
    let source =
        if let Some(Source::Device(source)) = &operands.source { Some(source) } else { None };
    [source, if let Some(Target::Device(target)) = &operands.target { Some(target) } else { None }]
}

/// A key that tells buffers apart. An owned buffer may be the source of several operations.
#[inline]
fn identity(buffer: &DeviceOperand<'_>) -> usize {
    match buffer.tracking {
        HazardTracking::Owned(memory) => std::ptr::from_ref(memory).addr(),
        _ => std::ptr::from_ref(buffer).addr(),
    }
}

pub(super) struct HazardGuards<'a> {
    operations: &'a [Operation<'a>],
    stream: &'a DeviceStream,
    /// The slices' own streams, once each.
    homes: SmallVec<[&'a DeviceStream; 2]>,
    /// Sorted by `identity`, the order in which all callers lock them.
    sources: SmallVec<[(usize, HazardGuard<'a>); 1]>,
    /// One for each operation. Nobody else can be using these buffers.
    targets: SmallVec<[Option<HazardGuard<'a>>; 1]>,
}

impl<'a> HazardGuards<'a> {
    #[inline]
    pub fn new(operations: &'a [Operation<'a>], stream: &'a DeviceStream) -> Self {
        let mut sources: SmallVec<[_; 1]> =
            operations.iter().filter_map(|operation| buffers_of(operation)[0]).collect();
        sources.sort_unstable_by_key(|source| identity(source));
        sources.dedup_by_key(|source| identity(source));
        let sources =
            sources.into_iter().map(|source| (identity(source), source.guard(stream))).collect();
        let targets = operations
            .iter()
            .map(|operation| buffers_of(operation)[1].map(|target| target.guard(stream)))
            .collect();
        let mut guards = Self { operations, stream, homes: SmallVec::new(), sources, targets };
        let sources = guards.sources.iter().map(|(_, guard)| guard);
        for home in sources.chain(guards.targets.iter().flatten()).filter_map(|guard| guard.home) {
            if guards.homes.iter().all(|known| known.raw() != home.raw()) {
                guards.homes.push(home);
            }
        }
        guards
    }

    /// Fails if a buffer cannot be used now, or a failure is known to have poisoned an input.
    #[inline]
    pub fn check_poison(&self) -> Result<()> {
        for home in &self.homes {
            // Waiting for this stream would pull the operation's stream into its graph.
            if home.is_capturing()? {
                return Err(Error::invalid(
                    "a slice's own stream is capturing a graph, but the operation is on another stream; use `on` to put it on that one",
                ));
            }
        }
        self.all().try_for_each(HazardGuard::check_usable)?;
        let read = self
            .targets
            .iter()
            .zip(self.operations)
            .filter(|(_, operation)| operation.operands.reads_target);
        self.sources
            .iter()
            .map(|(_, guard)| guard)
            .chain(read.filter_map(|(target, _)| target.as_ref()))
            .try_for_each(HazardGuard::check_poison)
    }

    #[inline]
    fn all(&self) -> impl Iterator<Item = &HazardGuard<'a>> {
        self.sources.iter().map(|(_, guard)| guard).chain(self.targets.iter().flatten())
    }

    /// Orders the stream after `earlier` and the buffers' work so far, with one wait per stream.
    #[inline]
    pub fn begin(&self, earlier: Option<&StreamEvent>) -> Result<()> {
        let mut latest = SmallVec::<[&StreamEvent; 4]>::new();
        let mut add = |event| {
            if !self.stream.has(event) && !latest.iter().any(|later| later.covers(event)) {
                latest.retain(|other| !event.covers(other));
                latest.push(event);
            }
        };
        earlier.map(&mut add); // edge: after earlier NCCL work
        self.all().filter_map(HazardGuard::last_work).for_each(add); // edge: after a buffer's earlier work
        latest.into_iter().try_for_each(|event| self.stream.follow(event))?;
        for home in &self.homes {
            self.stream.follow(&home.event()?)?; // edge: after a slice's own stream
        }
        Ok(())
    }

    /// Orders the buffers' later work, and their freeing, after `done`.
    #[inline]
    pub fn end(&mut self, done: &StreamEvent) -> Result<()> {
        let sources = self.sources.iter_mut().map(|(_, guard)| guard);
        sources.chain(self.targets.iter_mut().flatten()).for_each(|guard| guard.end(done));
        for home in &self.homes {
            home.follow_or_wait(done)?; // edge: before a slice's own stream
        }
        Ok(())
    }

    /// Leaks the memory and the stream, for a kernel that may start at any time. Returns whether it
    /// could: they may belong to the application.
    #[cold]
    pub fn leak(&mut self, failure: &Error) -> bool {
        let can_leak = self.stream.can_be_leaked() && self.all().all(HazardGuard::can_be_leaked);
        if can_leak {
            self.stream.leak(); // edge: a stream for a late kernel
            self.sources.iter_mut().for_each(|(_, source)| source.leak(None));
            self.targets.iter_mut().flatten().for_each(|target| target.leak(Some(failure)));
        }
        can_leak
    }

    /// Makes the buffers and the stream depend on the operation `number` among the `outcomes`.
    #[inline]
    pub fn depend_on(&mut self, outcomes: &Arc<dyn Outcomes>, number: u64) {
        for (operation, target) in self.operations.iter().zip(&mut self.targets) {
            let place = buffers_of(operation)[0].and_then(|source| {
                self.sources.binary_search_by_key(&identity(source), |entry| entry.0).ok()
            });
            match (place.map(|place| &self.sources[place].1), target) {
                (source, Some(target)) => {
                    target.written(outcomes, number, source, operation.operands.reads_target)
                }
                (Some(source), None) => source.only_read(outcomes, number),
                (None, None) => {}
            }
        }
    }
}
