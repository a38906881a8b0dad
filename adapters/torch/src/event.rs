//! Waiting for queued work.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::Thread;
use std::time::{Duration, Instant};

use leancomm::CommContext;
use pyo3::prelude::*;

use crate::interrupt;

#[pyclass(frozen)]
pub struct Event {
    pub event: leancomm::Event,
    pub comm: CommContext,
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Event {
    fn wait_at_most(&self, limit: Duration) -> leancomm::Result<bool> {
        let (start, waker) =
            (Instant::now(), Waker::from(Arc::new(Unpark(std::thread::current()))));
        let mut future = pin!(self.event.clone().into_future());
        loop {
            if let Poll::Ready(outcome) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
                return outcome.map(|()| true);
            }
            let Some(rest) = limit.checked_sub(start.elapsed()) else { return Ok(false) };
            std::thread::park_timeout(rest);
        }
    }
}

#[pymethods]
impl Event {
    fn is_done(&self, py: Python<'_>) -> bool {
        py.detach(|| self.event.is_done())
    }

    /// Returns whether the work has ended within `limit`, and raises its failure.
    fn wait(&self, py: Python<'_>, limit: Option<Duration>) -> PyResult<bool> {
        interrupt::wait(py, &self.comm, || match limit {
            Some(limit) => self.wait_at_most(limit),
            None => self.event.synchronize().map(|()| true),
        })
    }
}
