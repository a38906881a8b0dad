//! What collectives accept as a buffer.

use super::accel::DeviceOperand;
use super::host::{Batch, Memory, View, ViewMut, Writing};
use crate::types::{Element, ElementType, Place, Result, Sealed};

/// A buffer that an operation can read: `[T]`, `[T; N]`, `Vec<T>`, `Box<[T]>`,
/// [`HostBuffer<T>`](crate::HostBuffer) or [`DeviceBuffer<T>`](crate::DeviceBuffer), their slices,
/// or [`Typed`](crate::Typed) bytes. The feature `cuda` adds `RawCudaBuffer<T>`, `bkcl` adds
/// `RawXpuBuffer<T>`, and `cudarc-0_19` adds that crate's slices and views. The trait is sealed.
///
/// ```
/// use leancomm::{BufMut, CommContext, CommContextManager, HostBuffer, Place, ReduceOp};
///
/// fn average(comm: &CommContext, buf: &mut (impl BufMut<Element = f32> + ?Sized)) -> leancomm::Result<()> {
///     comm.allreduce(buf, ReduceOp::Avg)
/// }
///
/// let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
/// average(&comm, &mut [1.0, 2.0, 3.0][1..])?;
/// average(&comm, &mut HostBuffer::from(vec![1.0; 8]))?;
/// comm.sync_comm_stream()?;
/// # Ok::<(), leancomm::Error>(())
/// ```
pub trait Buf: Readable {
    /// The type of the elements.
    type Element: Element;

    #[doc(hidden)]
    #[inline(always)]
    fn leancomm_type(&self) -> ElementType {
        Self::Element::LEANCOMM_TYPE
    }
}

/// A buffer that an operation can also write. The trait is sealed.
pub trait BufMut: Buf + Writable {}

pub trait Readable {
    #[doc(hidden)]
    fn as_source(&self) -> Result<Source<'_>>;
}

pub trait Writable {
    #[doc(hidden)]
    fn as_target(&mut self) -> Result<Target<'_>>;
}

/// A buffer to read, without its element type.
pub enum Source<'a> {
    Borrowed(&'a [u8]),
    Owned(View<'a>),
    Device(DeviceOperand<'a>),
}

/// A buffer to write, without its element type.
pub enum Target<'a> {
    Borrowed(&'a mut [u8]),
    Owned(ViewMut<'a>),
    Device(DeviceOperand<'a>),
}

macro_rules! operand_facts {
    ($($ty:ident),*) => {$(
        impl $ty<'_> {
            #[inline]
            pub(crate) fn bytes(&self) -> usize {
                match self {
                    Self::Borrowed(bytes) => bytes.len(),
                    Self::Owned(view) => view.len(),
                    Self::Device(operand) => operand.bytes,
                }
            }

            pub(crate) fn address(&self) -> usize {
                match self {
                    Self::Borrowed(bytes) => bytes.as_ptr().addr(),
                    Self::Owned(view) => view.address(),
                    Self::Device(operand) => operand.pointer as usize,
                }
            }

            #[inline]
            pub(crate) fn place(&self) -> Place {
                match self {
                    Self::Borrowed(_) | Self::Owned(_) => Place::Cpu,
                    Self::Device(operand) => operand.device.place(),
                }
            }
        }
    )*};
}
operand_facts!(Source, Target);

/// The buffers of one operation.
pub(crate) struct Operands<'a> {
    /// `None` if the operation works in place, or reads nothing.
    pub source: Option<Source<'a>>,
    pub target: Option<Target<'a>>,
    /// Whether the target's old contents are an input.
    pub reads_target: bool,
}

impl Operands<'_> {
    #[inline]
    pub fn has_borrowed(&self) -> bool {
        matches!(self.source, Some(Source::Borrowed(_)))
            || matches!(self.target, Some(Target::Borrowed(_)))
    }

    /// The buffers, if they are all borrowed, and there is one.
    #[inline(always)]
    pub fn only_borrowed(&mut self) -> Option<Memory<'_>> {
        match (&self.source, &mut self.target) {
            (None, Some(Target::Borrowed(target))) => Some((None, target)),
            (Some(Source::Borrowed(source)), None) => Some((Some(source), &mut [])),
            (Some(Source::Borrowed(source)), Some(Target::Borrowed(target))) => {
                Some((Some(source), target))
            }
            _ => None,
        }
    }

    /// Adds the owned host buffers to `batch`, as those of this `operation`. Returns the borrowed ones.
    #[inline(always)]
    pub fn split<'a>(&'a mut self, operation: usize, batch: &mut Batch<'a>) -> Memory<'a> {
        let mut borrowed = Memory::default();
        match &self.source {
            None => {}
            Some(Source::Borrowed(bytes)) => borrowed.0 = Some(bytes),
            Some(Source::Owned(view)) => batch.add_source(operation, *view),
            Some(Source::Device(_)) => unreachable!("the API layer checks places"),
        }
        let writing = if self.reads_target { Writing::Update } else { Writing::Overwrite };
        match &mut self.target {
            None => {}
            Some(Target::Borrowed(bytes)) => borrowed.1 = bytes,
            Some(Target::Owned(view)) => batch.add_target(operation, view.reborrow(), writing),
            Some(Target::Device(_)) => unreachable!("the API layer checks places"),
        }
        borrowed
    }
}

macro_rules! borrowed_buffers {
    ($($ty:ty $(where const $n:ident)?),*) => {$(
        impl<T: Element $(, const $n: usize)?> Buf for $ty {
            type Element = T;
        }

        impl<T: Element $(, const $n: usize)?> BufMut for $ty {}

        impl<T: Element $(, const $n: usize)?> Readable for $ty {
            fn as_source(&self) -> Result<Source<'_>> {
                Ok(Source::Borrowed(bytemuck::cast_slice(self)))
            }
        }

        impl<T: Element $(, const $n: usize)?> Writable for $ty {
            fn as_target(&mut self) -> Result<Target<'_>> {
                Ok(Target::Borrowed(bytemuck::cast_slice_mut(self)))
            }
        }
    )*};
}
borrowed_buffers!([T], [T; N] where const N, Vec<T>, Box<[T]>);
