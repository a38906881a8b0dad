//! The API layer: it checks a call's arguments once, and turns the call into an operation.

mod alloc;
mod builder;
mod calls;
mod check;
mod collectives;
mod context;
mod create;
#[cfg(feature = "mpi")]
mod from_mpi;
mod group;
pub mod launcher;
mod manager;
mod messages;
mod options;
mod recover;
mod registry;
mod shrink;
mod split;
mod vec_calls;

pub use builder::ManagerBuilder;
pub use context::CommContext;
pub use group::Group;
pub use manager::CommContextManager;
pub use messages::MessageInfo;
pub use options::ContextOptions;
