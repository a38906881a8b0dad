//! A context, on the CPU or a GPU.

use std::borrow::Cow;
use std::mem::ManuallyDrop;
use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;
use std::time::Duration;

use leancomm::{CommContext, Stream};
use pyo3::prelude::*;

use crate::error::{OrRaise, exception};
use crate::event::Event;
use crate::interrupt;
use crate::step::{self, Borrowed, OnGpu, Owned, Span, Step};

/// All methods that may block release the GIL.
#[pyclass(frozen)]
pub struct Context(pub CommContext);

impl Context {
    fn labelled(&self, label: &str) -> Cow<'_, CommContext> {
        if label.is_empty() { Cow::Borrowed(&self.0) } else { Cow::Owned(self.0.labelled(label)) }
    }

    fn on(&self, stream: usize) -> leancomm::Result<CommContext> {
        // SAFETY: the stream is PyTorch's or from `new_stream`, and neither is ever destroyed.
        let stream =
            unsafe { Stream::from_raw_cuda(self.0.place(), with_exposed_provenance_mut(stream))? };
        Ok(self.0.on(&stream))
    }

    fn or_raise<T>(&self, py: Python<'_>, outcome: leancomm::Result<T>) -> PyResult<T> {
        outcome.map_err(|error| exception(py, error, Some(self.0.key())))
    }

    fn event(&self, py: Python<'_>, event: leancomm::Result<leancomm::Event>) -> PyResult<Event> {
        Ok(Event { event: self.or_raise(py, event)?, comm: self.0.clone() })
    }
}

#[pymethods]
impl Context {
    fn run(&self, py: Python<'_>, label: &str, steps: Vec<Step>) -> PyResult<()> {
        interrupt::wait(py, &self.0, || step::launch(&self.labelled(label), &steps, &Borrowed))
    }

    /// `owner` holds the tensors.
    fn queue(
        &self,
        py: Python<'_>,
        label: &str,
        steps: Vec<Step>,
        owner: Py<PyAny>,
    ) -> PyResult<Event> {
        let (comm, memory) = (self.labelled(label), Owned(Arc::new(owner)));
        let queue = || step::launch(&comm, &steps, &memory).and_then(|()| comm.stream().record());
        self.event(py, py.detach(queue))
    }

    fn queue_on_gpu(
        &self,
        py: Python<'_>,
        label: &str,
        steps: Vec<Step>,
        stream: usize,
    ) -> PyResult<()> {
        let memory = OnGpu(self.0.place());
        interrupt::wait(py, &self.0, || {
            step::launch(&self.on(stream)?.labelled(label), &steps, &memory)
        })
    }

    /// Unlike a step's, this message holds up only `stream`, and none of the context's other calls.
    fn post_on_gpu(
        &self,
        py: Python<'_>,
        is_send: bool,
        span: Span,
        peer: usize,
        tag: u32,
        stream: usize,
    ) -> PyResult<()> {
        let memory = OnGpu(self.0.place());
        interrupt::wait(py, &self.0, || {
            let comm = self.on(stream)?;
            let event = match is_send {
                true => comm.isend(&span.source(&memory)?, peer, tag),
                false => comm.irecv(&mut span.target(&memory)?, peer, tag),
            };
            comm.stream().wait_event(&event?)
        })
    }

    /// The end of the collectives that are queued on the CPU.
    fn record(&self, py: Python<'_>) -> PyResult<Event> {
        self.event(py, self.0.stream().record())
    }

    fn isend(
        &self,
        py: Python<'_>,
        span: Span,
        peer: usize,
        tag: u32,
        owner: Py<PyAny>,
    ) -> PyResult<Event> {
        let memory = Owned(Arc::new(owner));
        self.event(py, py.detach(|| self.0.isend(&span.source(&memory)?, peer, tag)))
    }

    fn irecv(
        &self,
        py: Python<'_>,
        span: Span,
        peer: usize,
        tag: u32,
        owner: Py<PyAny>,
    ) -> PyResult<Event> {
        let memory = Owned(Arc::new(owner));
        self.event(py, py.detach(|| self.0.irecv(&mut span.target(&memory)?, peer, tag)))
    }

    /// Waits for a message from any rank, and returns that rank.
    fn probe(&self, py: Python<'_>, tag: u32) -> PyResult<usize> {
        interrupt::wait(py, &self.0, || Ok(self.0.probe(None, tag)?.peer()))
    }

    fn try_probe(&self, py: Python<'_>, tag: u32) -> PyResult<Option<usize>> {
        let found = py.detach(|| self.0.try_probe(None, tag));
        Ok(self.or_raise(py, found)?.map(|message| message.peer()))
    }

    /// A stream on the context's GPU. It is never destroyed, as PyTorch's allocator may still use it.
    fn new_stream(&self, py: Python<'_>) -> PyResult<usize> {
        let stream = ManuallyDrop::new(Stream::new(self.0.place()).or_raise(py)?);
        Ok(stream.as_raw_cuda().or_raise(py)?.expose_provenance())
    }

    /// Raises the failure of a context on a GPU. Its own stream has no work, so this does not wait.
    fn check(&self, py: Python<'_>) -> PyResult<()> {
        self.or_raise(py, py.detach(|| self.0.sync_comm_stream()))
    }

    /// The bytes of rank 0.
    fn broadcast_bytes(&self, py: Python<'_>, mut bytes: Vec<u8>) -> PyResult<Vec<u8>> {
        interrupt::wait(py, &self.0, || self.0.broadcast_vec(&mut bytes, 0).map(|()| bytes))
    }

    /// Waits for all calls so far, on whichever streams they are.
    fn barrier(&self, py: Python<'_>) -> PyResult<()> {
        interrupt::wait(py, &self.0, || self.0.barrier())
    }

    fn skip(&self) {
        step::skip(&self.0);
    }

    fn set_timeout(&self, py: Python<'_>, timeout: Duration) -> PyResult<()> {
        self.0.set_timeout(timeout).or_raise(py)
    }

    fn abort(&self, py: Python<'_>) {
        py.detach(|| self.0.abort());
    }
}
