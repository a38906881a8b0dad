//! A context, on the CPU or a GPU.

use std::borrow::Cow;
use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;
use std::time::Duration;

use leancomm::{CommContext, Stream};
use pyo3::prelude::*;

use crate::error::OrRaise;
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

    fn event(&self, py: Python<'_>, event: leancomm::Result<leancomm::Event>) -> PyResult<Event> {
        Ok(Event { event: event.or_raise(py)?, comm: self.0.clone() })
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

    /// `stream` is one of PyTorch's, which it never destroys.
    fn queue_on_gpu(
        &self,
        py: Python<'_>,
        label: &str,
        steps: Vec<Step>,
        stream: usize,
    ) -> PyResult<()> {
        let place = self.0.place();
        interrupt::wait(py, &self.0, || {
            // SAFETY: see above.
            let stream =
                unsafe { Stream::from_raw_cuda(place, with_exposed_provenance_mut(stream))? };
            step::launch(&self.labelled(label).on(&stream), &steps, &OnGpu(place))
        })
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
