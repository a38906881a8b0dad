//! Streams and events.

use std::fmt;
use std::sync::Arc;

use super::HostBuffer;
use super::cpu::{CpuEvent, CpuStream, launch_on};
use crate::os::ProcessLocal;
use crate::vocabulary::{Element, Place, Result};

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
pub struct Stream(ProcessLocal<Arc<CpuStream>>);

impl Stream {
    /// A new stream on `place`.
    pub fn new(place: Place) -> Result<Self> {
        match place {
            Place::Cpu => Ok(Self(ProcessLocal::new(Arc::default()))),
            other => Err(other.unavailable()),
        }
    }

    /// Where the stream's work runs.
    pub fn place(&self) -> Place {
        Place::Cpu
    }

    /// Queues a task. If it panics, the stream's next sync fails, and later work still runs.
    ///
    /// A task that waits for its own stream, in any way, gets an error from that call.
    pub fn launch(&self, task: impl FnOnce() + Send + 'static) -> Result<()> {
        launch_on(self.cpu()?, None, None, |_, _| task())
    }

    /// Queues a task on the elements of `buf`, behind the buffer's earlier work on any stream.
    pub fn launch_with<T: Element>(
        &self,
        buf: &mut HostBuffer<T>,
        task: impl FnOnce(&mut [T]) + Send + 'static,
    ) -> Result<()> {
        launch_on(self.cpu()?, Some(buf.storage()?), None, |data, _| {
            task(bytemuck::cast_slice_mut(data))
        })
    }

    /// An event that stands for all the work queued so far.
    pub fn record(&self) -> Result<Event> {
        Ok(Event(ProcessLocal::new(self.cpu()?.record())))
    }

    /// Makes later work on this stream wait for `event`. It never blocks the caller.
    ///
    /// If the event has a failure, this stream's next sync returns it too.
    pub fn wait_event(&self, event: &Event) -> Result<()> {
        self.cpu()?.wait_event(event.0.get()?)
    }

    /// Makes later work on this stream wait for all that is queued on `other` now.
    pub fn wait_stream(&self, other: &Stream) -> Result<()> {
        self.wait_event(&other.record()?)
    }

    /// Blocks until all the work queued so far is done, and returns the first failure since the
    /// last sync. The stream stays usable.
    pub fn synchronize(&self) -> Result<()> {
        self.cpu()?.synchronize()
    }

    #[inline]
    pub(crate) fn cpu(&self) -> Result<&CpuStream> {
        Ok(self.0.get()?)
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("place", &self.place()).finish_non_exhaustive()
    }
}

/// A point in a stream, from [`Stream::record`].
#[derive(Clone)]
pub struct Event(ProcessLocal<CpuEvent>);

impl Event {
    /// Whether the work before the event has ended, well or badly. It never blocks.
    ///
    /// In a forked child it is `true`, and [`synchronize`](Self::synchronize) has the error.
    pub fn is_done(&self) -> bool {
        self.0.get().map_or(true, CpuEvent::is_done)
    }

    /// Blocks until the work before the event is done. Returns that work's first failure, unless
    /// a sync of the stream had reported it before the event was recorded.
    pub fn synchronize(&self) -> Result<()> {
        self.0.get()?.synchronize()
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event").field("is_done", &self.is_done()).finish()
    }
}
