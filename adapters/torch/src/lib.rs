//! The module `leancomm._native`, which the Python package alone uses.
//!
//! It knows nothing of PyTorch, so one build serves all versions. Tensors come as addresses, for which
//! the Python side vouches as `step::Span` says.

mod context;
mod error;
mod event;
mod interrupt;
mod manager;
mod step;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        context::Context, event::Event, interrupt::interrupt_this_thread, manager::Manager,
    };
}
