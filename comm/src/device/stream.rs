//! Streams.

use std::fmt;
use std::sync::Arc;

use super::HostBuffer;
use super::accel::{Device, DeviceStream};
use super::event::{Event, EventInner};
use super::host::{CpuStream, launch_on};
use super::task_buffers::{self, BufferShape, TaskBuffers};
use crate::os::ProcessLocal;
use crate::types::{Element, Error, Place, Result};

/// A queue of work that runs in order. Clones are the same stream.
///
/// A CPU stream starts its thread when work is first queued on it. When the last handle is
/// dropped, that thread finishes the queue and ends.
///
/// ```
/// use leancomm::{HostBuffer, Place, Stream};
///
/// let (first, second) = (Stream::new(Place::Cpu)?, Stream::new(Place::Cpu)?);
/// let mut data = HostBuffer::from(vec![1u32, 2, 3]);
/// first.launch_with(&mut data, |data| data.reverse())?;
/// second.wait_stream(&first)?;
/// second.launch(|| println!("reversed"))?;
/// second.synchronize()?;
/// # Ok::<(), leancomm::Error>(())
/// ```
#[derive(Clone)]
pub struct Stream {
    queue: ProcessLocal<StreamInner>,
    place: Place,
}

#[derive(Clone)]
enum StreamInner {
    Cpu(Arc<CpuStream>),
    /// Holds the error of a `From` conversion, which cannot return it. Every use then fails.
    Device(Result<Arc<DeviceStream>>),
}

impl Stream {
    /// A new stream on `place`.
    ///
    /// # Errors
    ///
    /// `Unavailable` if there is no such device, no driver, or not its vendor's feature.
    pub fn new(place: Place) -> Result<Self> {
        match place {
            Place::Cpu => {
                Ok(Self { queue: ProcessLocal::new(StreamInner::Cpu(Arc::default())), place })
            }
            accelerator => Ok(Self::on_device(
                place,
                Ok(DeviceStream::create(Device::at(accelerator)?, false)?),
            )),
        }
    }

    /// Where the stream's work runs.
    #[inline]
    pub fn place(&self) -> Place {
        self.place
    }

    /// Queues a task on a CPU stream. If it panics, the next sync fails, and later work still runs.
    ///
    /// If a task waits for its own stream, in any way, the call that waits returns an error.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` on a GPU's stream, and `Io` if the stream's thread cannot be started.
    pub fn launch(&self, task: impl FnOnce() + Send + 'static) -> Result<()> {
        launch_on(self.cpu()?, None, None, |_, _| task())
    }

    /// Queues a task on the elements of `buf`, behind the buffer's earlier work on any stream.
    pub fn launch_with<T: Element>(
        &self,
        buf: &mut HostBuffer<T>,
        task: impl FnOnce(&mut [T]) + Send + 'static,
    ) -> Result<()> {
        launch_on(self.cpu()?, Some(buf.view_mut()?), None, |data, _| {
            task(bytemuck::cast_slice_mut(data))
        })
    }

    /// Queues a task on several buffers or slices, behind their earlier work on any stream. It reads
    /// those that are borrowed with `&`, and may write those with `&mut`.
    ///
    /// ```
    /// # use leancomm::{HostBuffer, Place, Stream};
    /// let (mut weights, gradients) = (HostBuffer::from(vec![1.0f32; 8]), HostBuffer::from(vec![2.0f32; 4]));
    /// Stream::new(Place::Cpu)?.launch_on((&mut weights.slice_mut(4..)?, &gradients), |(shard, gradients)| {
    ///     shard.iter_mut().zip(gradients).for_each(|(weight, gradient)| *weight -= 0.25 * gradient);
    /// })?;
    /// assert_eq!(weights.read()?[3..5], [1.0, 0.5]);
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    pub fn launch_on<B: TaskBuffers>(
        &self,
        buffers: B,
        task: impl FnOnce(<B::Shape as BufferShape>::Elements<'_>) + Send + 'static,
    ) -> Result<()> {
        let mut views = Vec::new();
        let shape = buffers.list(&mut views)?;
        task_buffers::launch(self.cpu()?, views, shape, task)
    }

    /// Records an event that stands for all the work queued so far.
    pub fn record(&self) -> Result<Event> {
        Ok(Event::new(match self.queue.get()? {
            StreamInner::Cpu(stream) => EventInner::Cpu(stream.record()),
            StreamInner::Device(_) => EventInner::Device(self.device()?.record()?),
        }))
    }

    /// Makes later work on this stream wait for `event`. It never blocks the caller.
    ///
    /// If the work before the event fails, this stream's next sync returns that failure too. A CPU
    /// stream can wait only for CPU streams, a CUDA stream for the streams of any GPU, and an XPU's
    /// stream for those of the same XPU.
    pub fn wait_event(&self, event: &Event) -> Result<()> {
        match event.inner()? {
            EventInner::Cpu(event) => self.cpu()?.wait_event(event),
            EventInner::Device(event) => self.device()?.wait_event(event),
        }
    }

    /// Makes later work on this stream wait for all that is queued on `other` now.
    pub fn wait_stream(&self, other: &Stream) -> Result<()> {
        self.wait_event(&other.record()?)
    }

    /// Blocks until all the work queued so far is done, and returns the first failure since the
    /// last sync. The stream stays usable.
    pub fn synchronize(&self) -> Result<()> {
        match self.queue.get()? {
            StreamInner::Cpu(stream) => stream.synchronize(),
            StreamInner::Device(_) => self.device()?.synchronize(),
        }
    }

    #[inline]
    pub(crate) fn cpu(&self) -> Result<&CpuStream> {
        match self.queue.get()? {
            StreamInner::Cpu(stream) => Ok(stream),
            StreamInner::Device(_) => Err(self.misplaced("the CPU")),
        }
    }

    pub(crate) fn is_same_as(&self, other: &Self) -> Result<bool> {
        match self.queue.get()? {
            StreamInner::Cpu(stream) => Ok(std::ptr::eq(&**stream, other.cpu()?)),
            StreamInner::Device(_) => Ok(self.device()?.raw() == other.device()?.raw()),
        }
    }

    pub(crate) fn on_device(place: Place, stream: Result<DeviceStream>) -> Self {
        Self { queue: ProcessLocal::new(StreamInner::Device(stream.map(Arc::new))), place }
    }

    #[inline]
    pub(crate) fn device(&self) -> Result<&DeviceStream> {
        match self.queue.get()? {
            StreamInner::Device(stream) => stream.as_deref().map_err(Error::clone),
            StreamInner::Cpu(_) => Err(self.misplaced("a GPU or an XPU")),
        }
    }

    #[cold]
    fn misplaced(&self, needed: &str) -> Error {
        Error::invalid(format!(
            "this needs a stream on {needed}, but the stream is on {}",
            self.place
        ))
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("place", &self.place()).finish_non_exhaustive()
    }
}
