//! Host memory that queued work can keep alive.

#![allow(unsafe_code)]

use std::any::Any;
use std::sync::{Arc, Mutex};

use super::timeline::{StreamPosition, Tail};
use crate::os::lock;
use crate::types::{Error, Result};

/// The only handle to some owned host memory.
///
/// Work that writes the memory can only be issued through `&mut Storage`, and all work on it runs
/// in the order of its tail. So once the tail is done, a borrow of the handle is as good as the
/// same borrow of the memory.
pub struct Storage(pub(super) Arc<Block>);

pub(super) struct Block {
    start: *mut u8,
    len: usize,
    /// The `Vec` that `start` points into.
    owner: Mutex<Option<Box<dyn Any + Send>>>,
    pub tail: Mutex<Tail>,
    /// The failure that has poisoned the contents, if any.
    failure: Mutex<Option<Error>>,
}

// SAFETY: the memory is plain data, and the tail orders all accesses to it.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    /// # Safety
    ///
    /// No work that writes the block may run while the slice lives.
    pub unsafe fn bytes(&self) -> &[u8] {
        // SAFETY: `owner` keeps the memory alive, and the caller rules out writers.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }

    /// # Safety
    ///
    /// Nothing else may access the block while the slice lives.
    #[expect(clippy::mut_from_ref)]
    pub unsafe fn bytes_mut(&self) -> &mut [u8] {
        // SAFETY: `owner` keeps the memory alive, and the caller rules out other accesses.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }

    pub fn check_poison(&self) -> Result<()> {
        lock(&self.failure).clone().map_or(Ok(()), Err)
    }

    /// Records how the work that wrote the block ended. A failure poisons the block.
    pub fn written(&self, outcome: Result<()>) -> Result<()> {
        *lock(&self.failure) = outcome.as_ref().err().cloned();
        outcome
    }
}

impl Storage {
    pub(crate) fn new<T: bytemuck::Pod + Send>(mut elements: Vec<T>) -> Self {
        let (start, len) = (elements.as_mut_ptr().cast(), size_of_val(elements.as_slice()));
        let owner = Mutex::new(Some(Box::new(elements) as Box<dyn Any + Send>));
        Self(Arc::new(Block {
            start,
            len,
            owner,
            tail: Mutex::default(),
            failure: Mutex::default(),
        }))
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len
    }

    /// The last work on the memory, unless it is done.
    pub(crate) fn pending(&self) -> Option<StreamPosition> {
        lock(&self.0.tail).pending()
    }

    fn settle(&self) -> Result<()> {
        self.pending().map_or(Ok(()), |position| position.wait())
    }

    /// Waits for the queued work and returns its failure.
    pub(crate) fn read(&self) -> Result<&[u8]> {
        self.settle()?;
        self.0.check_poison()?;
        // SAFETY: earlier work is done, and work that writes cannot be issued during the borrow.
        Ok(unsafe { self.0.bytes() })
    }

    /// As `read`, but a failure is forgotten once it has been returned.
    pub(crate) fn write(&mut self) -> Result<&mut [u8]> {
        self.settle()?;
        lock(&self.0.failure).take().map_or(Ok(()), Err)?;
        // SAFETY: earlier work is done, and none can be issued during the borrow.
        Ok(unsafe { self.0.bytes_mut() })
    }

    /// Takes back the `Vec<T>` that `new` was given.
    pub(crate) fn into_vec<T: 'static>(self) -> Result<Vec<T>> {
        self.read()?;
        let owner = lock(&self.0.owner).take().and_then(|owner| owner.downcast().ok());
        Ok(*owner.expect("the storage was made from a Vec of this type"))
    }
}
