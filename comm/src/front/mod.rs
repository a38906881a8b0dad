//! What programs call: it checks arguments once, and turns each call into an operation.

mod builder;
mod context;
mod flaw;
mod manager;
mod options;

pub use builder::ManagerBuilder;
pub use context::CommContext;
pub use manager::CommContextManager;
pub use options::ContextOptions;
