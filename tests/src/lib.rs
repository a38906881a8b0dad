//! What the tests share: running a test's body in real processes, and watching what they use.

mod gate;
mod job;
mod process;
pub mod sabotage;
mod simulator;
pub mod usage;

pub use gate::Gate;
pub use job::{Job, LAYOUTS, WIDE_LAYOUTS, hosts_in, layout_variables, processes};
pub use leancomm_suite as suite;
pub use process::{await_end_of, pid_of, raise, raise_soon};
pub use simulator::Simulator;

use leancomm::{CommContext, CommContextManager, Error, ErrorKind, Place, ReduceOp, Result};

#[cfg(doctest)]
#[doc = include_str!("compile_fail.md")]
struct ProgramsThatMustNotCompile;

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../../docs/guide.md")]
struct Guide;

#[cfg(doctest)]
#[doc = include_str!("../../docs/streams.md")]
struct Streams;

#[cfg(doctest)]
#[doc = include_str!("../../docs/recipes.md")]
struct Recipes;

#[cfg(doctest)]
#[doc = include_str!("../../docs/gpus.md")]
struct Gpus;

#[cfg(doctest)]
#[doc = include_str!("../../docs/xpus.md")]
struct Xpus;

#[cfg(doctest)]
#[doc = include_str!("../../docs/failures.md")]
struct Failures;

#[cfg(doctest)]
#[doc = include_str!("../../docs/hosts.md")]
struct Hosts;

/// The context "world" on the CPU.
pub fn world(manager: &CommContextManager) -> CommContext {
    manager.create("world", Place::Cpu).unwrap()
}

/// Asserts a failure of this kind that blames exactly `ranks`, and returns it.
#[track_caller]
pub fn fails<T>(outcome: Result<T>, kind: ErrorKind, ranks: &[usize]) -> Error {
    let error =
        outcome.err().unwrap_or_else(|| panic!("expected {kind:?}, but the call succeeded"));
    assert_eq!((error.kind(), error.ranks()), (kind, ranks), "{error}");
    error
}

/// Asserts that the error or output contains `text`.
#[track_caller]
pub fn mentions(what: impl std::fmt::Display, text: &str) {
    assert!(what.to_string().contains(text), "{text:?} is not in:\n{what}");
}

/// Asserts that an allreduce of `len` elements gives the right sums.
#[track_caller]
pub fn assert_sums(comm: &CommContext, len: usize) {
    let size = comm.size();
    let mut data: Vec<u64> = (0..len).map(|index| (index + comm.rank()) as u64).collect();
    comm.allreduce(&mut data, ReduceOp::Sum).unwrap();
    assert!(
        data.into_iter().eq((0..len).map(|index| (index * size + size * (size - 1) / 2) as u64))
    );
}
