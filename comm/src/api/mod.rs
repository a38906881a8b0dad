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
mod messages;
mod options;
mod registry;
mod split;
mod vec_calls;

pub use builder::ManagerBuilder;
pub use context::CommContext;
pub use group::Group;
pub use manager::CommContextManager;
pub use messages::MessageInfo;
pub use options::ContextOptions;
