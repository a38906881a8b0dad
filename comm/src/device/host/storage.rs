//! Host memory that queued work can keep alive.

#![allow(unsafe_code)]

use std::any::Any;
use std::ops::RangeBounds;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::timeline::{Dependencies, StreamPosition};
use crate::device::hazards::{Hazards, Usage};
use crate::device::span::Span;
use crate::os::lock;
use crate::types::{Error, RangeMap, Result};

/// The only handle to some owned host memory.
///
/// Work that writes some bytes can only be issued through a [`ViewMut`] of them, and runs in the
/// order of the hazards. So once the earlier work is done, a view is as good as the same borrow of
/// the memory.
pub struct Storage(Arc<Block>);

pub(super) struct Block {
    start: *mut u8,
    len: usize,
    /// What keeps the memory alive: a `Vec`, or a `Foreign`.
    owner: Mutex<Option<Box<dyn Any + Send>>>,
    pub hazards: Mutex<Hazards<StreamPosition>>,
    /// The failures that have poisoned the contents.
    poison: Mutex<RangeMap<Option<Error>>>,
    /// Until then nobody needs to look at them.
    has_ever_failed: AtomicBool,
}

/// Keeps a user's `Vec` from being taken for ours.
struct Foreign<O>(O);

// SAFETY: the memory is plain data, and the hazards order all accesses to it.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    /// # Safety
    ///
    /// The span comes from a view of this block, and nothing writes it while the slice lives.
    pub unsafe fn bytes(&self, span: Span) -> &[u8] {
        // SAFETY: `owner` keeps the memory alive, and the caller rules out writers.
        unsafe { std::slice::from_raw_parts(self.start.wrapping_add(span.start), span.len()) }
    }

    /// # Safety
    ///
    /// The span comes from a view of this block, and nothing else accesses it while the slice lives.
    #[expect(clippy::mut_from_ref)]
    pub unsafe fn bytes_mut(&self, span: Span) -> &mut [u8] {
        // SAFETY: `owner` keeps the memory alive, and the caller rules out other accesses.
        unsafe { std::slice::from_raw_parts_mut(self.start.wrapping_add(span.start), span.len()) }
    }

    /// The work that wrote the span must be done.
    #[inline]
    pub fn check_poison(&self, span: Span) -> Result<()> {
        if !self.has_ever_failed.load(Relaxed) {
            return Ok(());
        }
        let (poison, mut first) = (lock(&self.poison), None);
        poison.visit(span.to_read(), |failure| first = first.or(failure.as_ref()));
        first.cloned().map_or(Ok(()), Err)
    }

    /// Records how the work that wrote the span ended. A failure poisons the span.
    #[inline]
    pub fn written(&self, span: Span, outcome: &Result<()>) {
        if outcome.is_err() || self.check_poison(span).is_err() {
            self.has_ever_failed.store(true, Relaxed);
            lock(&self.poison).set(span.to_write(), outcome.clone().err());
        }
    }
}

impl Storage {
    pub(crate) fn new<T: bytemuck::Pod + Send>(mut elements: Vec<T>) -> Self {
        let (start, len) = (elements.as_mut_ptr().cast(), size_of_val(elements.as_slice()));
        Self::around(start, len, Box::new(elements))
    }

    /// # Safety
    ///
    /// As `HostBuffer::from_raw_parts`, and `start` is not null.
    pub(crate) unsafe fn foreign(start: *mut u8, len: usize, owner: impl Send + 'static) -> Self {
        Self::around(start, len, Box::new(Foreign(owner)))
    }

    fn around(start: *mut u8, len: usize, owner: Box<dyn Any + Send>) -> Self {
        let (owner, hazards, poison) =
            (Mutex::new(Some(owner)), Mutex::default(), Mutex::default());
        Self(Arc::new(Block { start, len, owner, hazards, poison, has_ever_failed: false.into() }))
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len
    }

    #[inline]
    pub(crate) fn view(&self) -> View<'_> {
        View { block: &self.0, span: Span::whole(self.0.len) }
    }

    #[inline]
    pub(crate) fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut(self.view())
    }

    /// Takes back the `Vec` that `new` was given, or copies foreign memory.
    pub(crate) fn into_vec<T: bytemuck::Pod>(self) -> Result<Vec<T>> {
        self.view().read()?;
        let ours = lock(&self.0.owner).take_if(|owner| owner.is::<Vec<T>>());
        if let Some(elements) = ours.and_then(|owner| owner.downcast().ok()) {
            return Ok(*elements);
        }
        let (elements, mut copy) = (bytemuck::cast_slice(self.view().read()?), Vec::new());
        copy.try_reserve_exact(elements.len())
            .map_err(|_| Error::io("allocate a copy of a buffer", rustix::io::Errno::NOMEM))?;
        copy.extend_from_slice(elements);
        Ok(copy)
    }
}

/// A shared borrow of some bytes of a [`Storage`].
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub(super) block: &'a Arc<Block>,
    pub(super) span: Span,
}

/// An exclusive borrow of some bytes of a [`Storage`].
pub struct ViewMut<'a>(pub(super) View<'a>);

impl<'a> View<'a> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.span.len()
    }

    pub(crate) fn address(&self) -> usize {
        self.block.start.addr() + self.span.start
    }

    pub(crate) fn slice<T>(self, range: impl RangeBounds<usize>) -> Result<Self> {
        Ok(Self { span: self.span.slice::<T>(range)?, ..self })
    }

    /// The unfinished work that an access has to wait for.
    pub(crate) fn pending(&self, writes: bool) -> Dependencies {
        let mut pending = Dependencies::new();
        lock(&self.block.hazards)
            .unfinished(Usage::of(self.span, writes), |position| pending.push(position.clone()));
        pending
    }

    /// Waits for the queued work and returns its failure.
    pub(crate) fn read(self) -> Result<&'a [u8]> {
        self.pending(false).iter().try_for_each(StreamPosition::wait)?;
        self.block.check_poison(self.span)?;
        // SAFETY: earlier writers are done, and none can be issued during the borrow.
        Ok(unsafe { self.block.bytes(self.span) })
    }
}

impl<'a> ViewMut<'a> {
    #[inline]
    pub(crate) fn as_view(&self) -> View<'_> {
        self.0
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn address(&self) -> usize {
        self.0.address()
    }

    #[inline]
    pub(crate) fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut(self.0)
    }

    pub(crate) fn slice<T>(self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.0.slice::<T>(range).map(Self)
    }

    pub(crate) fn split_at<T>(self, mid: usize) -> Result<(Self, Self)> {
        let (front, back) = self.0.span.split_at::<T>(mid)?;
        Ok((Self(View { span: front, ..self.0 }), Self(View { span: back, ..self.0 })))
    }

    /// As `read`, but a failure is forgotten once it has been returned.
    pub(crate) fn write(self) -> Result<&'a mut [u8]> {
        let View { block, span } = self.0;
        self.0.pending(true).iter().try_for_each(StreamPosition::wait)?;
        block.check_poison(span).inspect_err(|_| block.written(span, &Ok(())))?;
        // SAFETY: earlier work on the span is done, and none can be issued during the borrow.
        Ok(unsafe { block.bytes_mut(span) })
    }
}
