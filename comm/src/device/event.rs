//! Events, and awaiting them.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use super::accel::{DeviceEvent, PendingEvent};
use super::host::{CpuEvent, WakerKey};
use crate::os::ProcessLocal;
use crate::types::Result;

/// A point in a stream, from [`Stream::record`](crate::Stream::record), or the end of an
/// [`isend`](crate::CommContext::isend) or [`irecv`](crate::CommContext::irecv).
///
/// It can be awaited on any executor, with the result of [`synchronize`](Self::synchronize).
/// Dropping it cancels nothing.
///
/// ```
/// use leancomm::{Place, Stream};
///
/// let (first, second) = (Stream::new(Place::Cpu)?, Stream::new(Place::Cpu)?);
/// first.launch(|| println!("first"))?;
/// let event = first.record()?;
/// second.wait_event(&event)?;
/// second.launch(|| println!("second"))?;
/// second.synchronize()?;
/// assert!(event.is_done());
/// # Ok::<(), leancomm::Error>(())
/// ```
#[derive(Clone)]
pub struct Event(ProcessLocal<EventInner>);

#[derive(Clone)]
pub(crate) enum EventInner {
    Cpu(CpuEvent),
    Device(DeviceEvent),
}

impl Event {
    #[inline]
    pub(crate) fn new(inner: EventInner) -> Self {
        Self(ProcessLocal::new(inner))
    }

    pub(super) fn inner(&self) -> Result<&EventInner> {
        self.0.get()
    }

    /// Whether the work before the event has ended, with success or failure. It never blocks.
    ///
    /// In a forked child it is `true`, and [`synchronize`](Self::synchronize) returns the error.
    #[must_use]
    pub fn is_done(&self) -> bool {
        self.0.get().map_or(true, |event| match event {
            EventInner::Cpu(event) => event.position.poll(),
            EventInner::Device(event) => event.poll(),
        })
    }

    /// Blocks until the work before the event is done. Returns that work's first failure, unless
    /// a sync of the stream had reported it before the event was recorded.
    pub fn synchronize(&self) -> Result<()> {
        match self.0.get()? {
            EventInner::Cpu(event) => event.synchronize(),
            EventInner::Device(event) => event.synchronize(),
        }
    }

    /// As `is_done`, but it does not count as the user's interest in a message.
    pub(crate) fn has_ended(&self) -> bool {
        self.0.get().map_or(true, |event| match event {
            EventInner::Cpu(event) => event.position.is_done(),
            EventInner::Device(event) => event.recorded.is_over(),
        })
    }

    /// As `synchronize`, but it leaves any failure for the user's own call.
    pub(crate) fn await_end(&self) {
        let _ = self.0.get().and_then(|event| match event {
            EventInner::Cpu(event) => event.position.wait(),
            EventInner::Device(event) => event.await_end(),
        });
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event").field("is_done", &self.has_ended()).finish()
    }
}

impl IntoFuture for Event {
    type Output = Result<()>;
    type IntoFuture = EventFuture;

    fn into_future(self) -> EventFuture {
        EventFuture { event: self, waiting: None }
    }
}

/// An [`Event`] as a future. A message's deadline runs while its future is pending.
///
/// ```
/// # use leancomm::{CommContext, HostBuffer, ReduceOp, Result};
/// async fn sum(comm: &CommContext, buffer: &mut HostBuffer<f32>) -> Result<f32> {
///     comm.allreduce(buffer, ReduceOp::Sum)?;
///     comm.stream().record()?.await?;
///     Ok(buffer.read()?[0]) // does not block
/// }
/// ```
#[must_use = "a future does nothing until it is awaited"]
pub struct EventFuture {
    event: Event,
    /// The waker of the last poll, and where it is kept.
    waiting: Option<(Waker, Waiting)>,
}

enum Waiting {
    Cpu(WakerKey),
    Device(ProcessLocal<PendingEvent>),
}

impl EventFuture {
    fn stop(&self, waiting: Option<(Waker, Waiting)>) {
        if let (Ok(EventInner::Cpu(event)), Some((_, Waiting::Cpu(key)))) =
            (self.event.inner(), waiting)
        {
            event.position.remove_waker(key);
        }
    }
}

impl Future for EventFuture {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let (this, waker) = (self.get_mut(), context.waker());
        let is_known = this.waiting.as_ref().is_some_and(|(known, _)| known.will_wake(waker));
        let waiting = match this.event.inner()? {
            EventInner::Cpu(event) if event.position.poll() => return Poll::Ready(event.report()),
            EventInner::Cpu(_) if is_known => return Poll::Pending,
            EventInner::Cpu(event) => match event.position.add_waker(waker.clone()) {
                Some(key) => Waiting::Cpu(key),
                None => return Poll::Ready(event.report()),
            },
            EventInner::Device(event) => {
                let woken = match &this.waiting {
                    Some((_, Waiting::Device(pending))) => Some(pending.get()?.is_over()),
                    _ => None,
                };
                match woken {
                    Some(false) if is_known => return Poll::Pending,
                    Some(true) => return Poll::Ready(event.synchronize()),
                    None if event.has_outcome() => return Poll::Ready(event.synchronize()),
                    _ => Waiting::Device(ProcessLocal::new(event.add_waker(waker.clone())?)),
                }
            }
        };
        // Only now, so that the deadline goes on.
        let earlier = this.waiting.replace((waker.clone(), waiting));
        this.stop(earlier);
        Poll::Pending
    }
}

impl Drop for EventFuture {
    fn drop(&mut self) {
        let waiting = self.waiting.take();
        self.stop(waiting);
    }
}

impl fmt::Debug for EventFuture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("EventFuture").field(&self.event).finish()
    }
}
