//! Hazard guards, which keep the stream order of buffers fixed while their operations are queued.

use std::sync::MutexGuard;

use smallvec::SmallVec;

use crate::backend::operation::Operation;
use crate::device::accel::{
    Causes, DeviceMemory, DeviceOperand, DeviceStream, DeviceView, HazardTracking, LatestEvents,
    MemoryState, StreamEvent, Window,
};
use crate::device::{Source, Target, Usage};
use crate::os::lock;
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

/// One operation's use of an owned buffer.
struct OwnedUse {
    operation: usize,
    /// Its index among the locked buffers.
    buffer: usize,
    usage: Usage,
    is_input: bool,
}

/// Meanwhile no other work can be issued on the owned buffers.
pub(super) struct HazardGuards<'a> {
    stream: &'a DeviceStream,
    /// The slices' own streams, once each, except for the operations' stream.
    homes: SmallVec<[&'a DeviceStream; 2]>,
    /// Sorted by address, the order in which all callers lock them.
    buffers: SmallVec<[(*const DeviceMemory, MutexGuard<'a, MemoryState>); 2]>,
    /// In the order of the operations.
    uses: SmallVec<[OwnedUse; 2]>,
    are_all_owned: bool,
}

impl<'a> HazardGuards<'a> {
    #[inline]
    pub fn new(stream: &'a DeviceStream) -> Self {
        let (homes, buffers, uses) = Default::default();
        Self { stream, homes, buffers, uses, are_all_owned: true }
    }

    /// To be called once. It is apart from `new`, as moving the filled lists would slow a small call.
    #[inline]
    pub fn lock(&mut self, operations: &'a [Operation<'a>]) {
        let mut owned = SmallVec::<[&DeviceMemory; 2]>::new();
        for buffer in operations.iter().flat_map(buffers_of).flatten() {
            self.are_all_owned &= matches!(buffer.tracking, HazardTracking::Owned(_));
            match &buffer.tracking {
                HazardTracking::Nobody => {}
                HazardTracking::Owned(view) => owned.push(view.memory),
                HazardTracking::Stream(slice) => {
                    let is_other = |known: &&DeviceStream| known.raw() != slice.home.raw();
                    if is_other(&self.stream) && self.homes.iter().all(is_other) {
                        self.homes.push(&slice.home);
                    }
                }
            }
        }
        owned.sort_unstable_by_key(|&memory| std::ptr::from_ref(memory));
        owned.dedup_by_key(|memory| std::ptr::from_ref(*memory));
        for &memory in &owned {
            self.buffers.push((std::ptr::from_ref(memory), lock(&memory.state)));
        }
        for (index, operation) in operations.iter().enumerate() {
            for (buffer, writes) in buffers_of(operation).into_iter().zip([false, true]) {
                if let Some(DeviceOperand { tracking: HazardTracking::Owned(view), .. }) = buffer {
                    self.add(index, operation, view, writes);
                }
            }
        }
    }

    #[inline]
    fn add(
        &mut self,
        index: usize,
        operation: &Operation<'_>,
        view: &DeviceView<'_>,
        writes: bool,
    ) {
        let buffer =
            self.buffers.partition_point(|(memory, _)| *memory < std::ptr::from_ref(view.memory));
        let is_message =
            operation.request.op.message().is_some_and(|message| message.is_nonblocking);
        let (usage, is_input) = (
            Usage { span: view.span(), writes, is_message },
            !writes || operation.operands.reads_target,
        );
        self.uses.push(OwnedUse { operation: index, buffer, usage, is_input });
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
        self.buffers.iter().try_for_each(|(_, state)| state.check_usable())?;
        let mut inputs = self.uses.iter().filter(|each| each.is_input);
        inputs.try_for_each(|each| self.buffers[each.buffer].1.check_poison(each.usage.span))
    }

    /// Fails if the stream or a buffer's earlier work is behind a stuck kernel.
    pub fn check_stuck(&self) -> Result<()> {
        let mut events = Vec::new();
        for each in &self.uses {
            self.buffers[each.buffer].1.hazards.earlier(each.usage, |event| events.push(event));
        }
        events.into_iter().try_for_each(StreamEvent::check_stuck).and(self.stream.check_stuck())
    }

    /// Orders the stream after `earlier` and the buffers' work so far, with one wait per stream.
    #[inline]
    pub fn begin(&self, earlier: Option<&StreamEvent>) -> Result<()> {
        let mut latest = LatestEvents::default();
        let mut add = |event| {
            if !self.stream.has(event) {
                latest.add(event);
            }
        };
        earlier.map(&mut add); // edge: after earlier NCCL work
        for each in &self.uses {
            self.buffers[each.buffer].1.hazards.earlier(each.usage, &mut add); // edge: after a buffer's earlier work
        }
        latest.precede(self.stream)?;
        for home in &self.homes {
            self.stream.follow(&home.event()?)?; // edge: after a slice's own stream
        }
        Ok(())
    }

    /// Orders the buffers' later work, and their freeing, after `done`.
    #[inline]
    pub fn end(&mut self, done: &StreamEvent) -> Result<()> {
        for each in &self.uses {
            self.buffers[each.buffer].1.hazards.record(each.usage, done); // edge: before a buffer's later work
        }
        for home in &self.homes {
            home.follow_or_wait(done)?; // edge: before a slice's own stream
        }
        Ok(())
    }

    /// Leaks the memory and the stream, for a kernel that may start at any time. Returns whether it
    /// could: they may belong to the application, which leaks its own only if its vendor may leave
    /// kernels anyway.
    #[cold]
    pub fn leak(&mut self, failure: &Error) -> bool {
        let can_leak = self.stream.can_be_leaked() && self.are_all_owned
            || self.stream.device.vendor.may_leave_kernels;
        if can_leak {
            self.stream.leak(); // edge: a stream for a late kernel
            for each in &self.uses {
                let state = &mut self.buffers[each.buffer].1;
                state.is_leaked = true; // edge: no free under a late kernel
                if each.usage.writes {
                    state.late_write = Some(failure.clone()); // edge: no use under a late kernel
                }
            }
        }
        can_leak
    }

    /// Records that the peers write those targets whose window `is_registered`.
    pub fn note_remote_writes(
        &mut self,
        operations: &[Operation<'_>],
        causes: &Causes,
        is_registered: impl Fn(&Window) -> bool,
    ) {
        for target in operations.iter().filter_map(|operation| buffers_of(operation)[1]) {
            if let HazardTracking::Owned(DeviceView { memory, .. }) = &target.tracking
                && memory.window().is_some_and(|window| is_registered(window))
            {
                let index =
                    self.buffers.partition_point(|(other, _)| *other < std::ptr::from_ref(*memory));
                self.buffers[index].1.remote_writes.merge(causes);
            }
        }
    }

    /// Records that the targets' contents now come from the operations, which are these `causes`, and
    /// from what those have read. The stream depends on all of that too.
    #[inline]
    pub fn depend_on(&mut self, causes: &Causes) {
        let mut on_stream = lock(&self.stream.causes);
        on_stream.merge(causes);
        for uses in self.uses.chunk_by(|one, next| one.operation == next.operation) {
            // In place on a whole buffer, the usual call, there is nothing to copy.
            if let [
                OwnedUse {
                    buffer, usage: Usage { span, writes: true, .. }, is_input: true, ..
                },
            ] = uses
                && let Some(own) =
                    self.buffers[*buffer].1.causes.only_value().filter(|_| span.is_whole)
            {
                own.merge(causes);
                on_stream.merge(own);
                continue;
            }
            let mut origin = causes.clone();
            for input in uses.iter().filter(|each| each.is_input) {
                self.buffers[input.buffer].1.add_causes(input.usage.span, &mut origin);
            }
            on_stream.merge(&origin);
            if let Some(target) = uses.last().filter(|each| each.usage.writes) {
                self.buffers[target.buffer].1.causes.set(target.usage.span.to_write(), origin);
            }
        }
    }
}
