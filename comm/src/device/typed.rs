//! Bytes whose element type is known at run time.

use std::fmt;
use std::ops::{Deref, DerefMut};

use super::buffer::{Buf, BufMut, Readable, Source, Target, Writable};
use crate::types::{DataType, ElementType, Error, Result};

/// Any buffer of bytes, as elements of a [`DataType`]. `B` is a reference to the buffer, and a
/// mutable one for a call that writes it.
///
/// Counts are in those elements, and the peers may use a plain buffer of the same type. A call
/// whose source and target differ in type is refused.
///
/// ```
/// # use leancomm::{CommContextManager, DataType, Place, ReduceOp, Typed};
/// # let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
/// let mut has_overflowed = [u8::from(comm.rank() == 0)];
/// comm.allreduce(&mut Typed::new(&mut has_overflowed, DataType::Bool)?, ReduceOp::Max)?;
/// assert_eq!(has_overflowed, [1]);
/// # Ok::<(), leancomm::Error>(())
/// ```
pub struct Typed<B> {
    bytes: B,
    data_type: DataType,
}

impl<B: Deref<Target: Buf<Element = u8>>> Typed<B> {
    /// Views `bytes` as elements of `data_type`.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the bytes are no whole number of elements, or their address is no
    /// multiple of the element's size.
    pub fn new(bytes: B, data_type: DataType) -> Result<Self> {
        let typed = Self { bytes, data_type };
        typed.as_source()?;
        Ok(typed)
    }
}

#[inline]
fn check(data_type: DataType, address: usize, bytes: usize) -> Result<()> {
    let unit = data_type.bytes();
    if !bytes.is_multiple_of(unit) {
        return Err(Error::invalid(format!("{bytes} bytes are no whole number of {data_type}")));
    }
    if bytes > 0 && !address.is_multiple_of(unit) {
        return Err(Error::invalid(format!(
            "the bytes at {address:#x} are misaligned: {data_type} needs a multiple of {unit}"
        )));
    }
    Ok(())
}

impl<B> fmt::Debug for Typed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Typed({})", self.data_type)
    }
}

impl<B: Deref<Target: Buf<Element = u8>>> Buf for Typed<B> {
    type Element = u8;

    #[inline]
    fn leancomm_type(&self) -> ElementType {
        self.data_type.element()
    }
}

impl<B: DerefMut<Target: BufMut<Element = u8>>> BufMut for Typed<B> {}

// Each use is checked, since a user's `Deref` may give other bytes each time.

impl<B: Deref<Target: Buf<Element = u8>>> Readable for Typed<B> {
    fn as_source(&self) -> Result<Source<'_>> {
        let source = (*self.bytes).as_source()?;
        check(self.data_type, source.address(), source.bytes()).map(|()| source)
    }
}

impl<B: DerefMut<Target: BufMut<Element = u8>>> Writable for Typed<B> {
    fn as_target(&mut self) -> Result<Target<'_>> {
        let target = (*self.bytes).as_target()?;
        check(self.data_type, target.address(), target.bytes()).map(|()| target)
    }
}
