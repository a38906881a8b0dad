//! A job's manager, which holds a context for each process group.

use std::time::Duration;

use leancomm::{CommContextManager, ContextOptions, Place};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::context::Context;
use crate::error::{OrRaise, exception};
use crate::interrupt;

#[pyclass(frozen)]
pub struct Manager(Option<CommContextManager>);

impl Manager {
    fn get(&self) -> &CommContextManager {
        self.0.as_ref().expect("only a drop takes it")
    }
}

/// The last handle waits for queued work, whose callbacks need the GIL.
impl Drop for Manager {
    fn drop(&mut self) {
        let manager = self.0.take();
        Python::try_attach(|py| py.detach(|| drop(manager)));
    }
}

#[pymethods]
impl Manager {
    /// Finds the peers through `allgather`, which takes and returns bytes, or else through the launcher.
    #[new]
    fn new(py: Python<'_>, timeout: Duration, allgather: Option<Py<PyAny>>) -> PyResult<Self> {
        let mut raised = None;
        let built = py.detach(|| {
            let builder = CommContextManager::builder().timeout(timeout);
            let Some(allgather) = &allgather else { return builder.build() };
            let exchange = |own: &[u8]| {
                let all =
                    Python::attach(|py| allgather.call1(py, (PyBytes::new(py, own),))?.extract(py));
                all.map_err(|error: PyErr| raised.get_or_insert(error).to_string())
            };
            builder.exchange(exchange).build()
        });
        raised.map_or_else(|| built.or_raise(py).map(|it| Self(Some(it))), Err)
    }

    /// The rank and the number of ranks, in the job and on this host.
    fn position(&self) -> [usize; 4] {
        let manager = self.get();
        [manager.rank(), manager.world_size(), manager.local_rank(), manager.local_size()]
    }

    /// A context of these `ranks` on a `gpu`, or else on the CPU.
    fn create(
        &self,
        py: Python<'_>,
        key: &str,
        gpu: Option<usize>,
        ranks: Vec<usize>,
        timeout: Duration,
    ) -> PyResult<Context> {
        // PyTorch's groups run side by side, and their messages do not wait for their collectives.
        let options = ContextOptions::new(gpu.map_or(Place::Cpu, Place::Cuda)).concurrent(true);
        let options = options.ranks(ranks).timeout(timeout);
        let created = py.detach(|| self.get().create_with(key, options));
        created.map(Context).map_err(|error| exception(py, error, Some(key)))
    }

    fn remove(&self, py: Python<'_>, context: &Context) -> PyResult<()> {
        interrupt::wait(py, &context.0, || self.get().remove(context.0.key()))
    }
}
