//! The API layer: it checks a call's arguments once, and turns the call into an operation.

mod builder;
mod calls;
mod check;
mod collectives;
mod context;
mod create;
#[cfg(feature = "mpi")]
mod from_mpi;
mod group;
mod manager;
mod membership;
mod options;
mod registry;
mod split;

pub use builder::ManagerBuilder;
pub use context::CommContext;
pub use group::Group;
pub use manager::CommContextManager;
pub use options::ContextOptions;
