//! What the vendors' raw buffers and streams have in common.

use crate::device::Stream;
use crate::device::accel::{Device, DeviceOperand, DeviceStream, HazardTracking};
use crate::types::{Element, Error, MAX_MEMORY_BYTES, Place, Result};
use crate::vendor::RawStream;

/// Fails unless `place` is of the same vendor as `like`.
fn check_vendor(what: &str, place: Place, like: Place) -> Result<()> {
    if place.kind() == like.kind() {
        return Ok(());
    }
    Err(Error::invalid(format!("{what} cannot be on {place}")))
}

impl Stream {
    /// # Safety
    ///
    /// `raw` is a stream, and is not destroyed while the result or a clone of it is in use.
    pub(super) unsafe fn from_raw(
        (what, like): (&str, Place),
        place: Place,
        raw: *mut std::ffi::c_void,
    ) -> Result<Self> {
        check_vendor(what, place, like)?;
        let (device, raw) = (Device::at(place)?, RawStream(raw.expose_provenance()));
        // SAFETY: the caller's promise.
        Ok(Self::on_device(place, Ok(unsafe { DeviceStream::wrap(device, raw, None)? })))
    }

    pub(super) fn as_raw(&self, (what, like): (&str, Place)) -> Result<*mut std::ffi::c_void> {
        let raw = self.device()?.raw();
        check_vendor(what, self.place(), like)?;
        Ok(std::ptr::with_exposed_provenance_mut(raw.0))
    }
}

/// Device memory that something else owns.
pub(super) struct RawMemory {
    pub device: &'static Device,
    pub pointer: u64,
    pub bytes: usize,
}

impl RawMemory {
    pub fn new<T: Element>(
        (what, like): (&str, Place),
        place: Place,
        pointer: u64,
        len: usize,
    ) -> Result<Self> {
        if len > MAX_MEMORY_BYTES / size_of::<T>() {
            return Err(Error::invalid("a device buffer cannot be larger than 1 TiB"));
        }
        if len > 0 && (pointer == 0 || !pointer.is_multiple_of(size_of::<T>() as u64)) {
            let element = T::LEANCOMM_TYPE;
            return Err(Error::invalid(format!("{pointer:#x} is not an address for {element}")));
        }
        check_vendor(what, place, like)?;
        Ok(Self { device: Device::at(place)?, pointer, bytes: len * size_of::<T>() })
    }

    pub fn operand(&self) -> DeviceOperand<'_> {
        let Self { device, pointer, bytes } = *self;
        DeviceOperand { device, pointer, bytes, tracking: HazardTracking::Nobody }
    }
}

/// The methods and traits of a raw buffer, whose fields are `memory` and a `PhantomData<T>`.
#[allow(unused_macros, reason = "no vendor may be built")]
macro_rules! raw_buffer {
    ($name:ident) => {
        const _: () = {
            use $crate::device::{Buf, BufMut, Readable, Source, Target, Writable};

            impl<T: Element> $name<T> {
                /// The number of elements.
                pub fn len(&self) -> usize {
                    self.memory.bytes / size_of::<T>()
                }

                /// Whether there are no elements.
                pub fn is_empty(&self) -> bool {
                    self.memory.bytes == 0
                }

                /// The device that has the memory.
                pub fn place(&self) -> Place {
                    self.memory.device.place()
                }
            }

            impl<T: Element> std::fmt::Debug for $name<T> {
                fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                    let (name, element) = (stringify!($name), T::LEANCOMM_TYPE);
                    let (len, pointer, place) = (self.len(), self.memory.pointer, self.place());
                    write!(f, "{name}({len} x {element} at {pointer:#x} on {place})")
                }
            }

            impl<T: Element> Buf for $name<T> {
                type Element = T;
            }

            impl<T: Element> BufMut for $name<T> {}

            impl<T: Element> Readable for $name<T> {
                fn as_source(&self) -> Result<Source<'_>> {
                    Ok(Source::Device(self.memory.operand()))
                }
            }

            impl<T: Element> Writable for $name<T> {
                fn as_target(&mut self) -> Result<Target<'_>> {
                    Ok(Target::Device(self.memory.operand()))
                }
            }
        };
    };
}
pub(super) use raw_buffer;
