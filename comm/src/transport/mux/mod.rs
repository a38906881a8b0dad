//! Ordered streams of bytes between two ranks.
//!
//! Two ranks have one *connection*, which all their contexts share. A *pipe* is one context's
//! stream on it for one purpose. Bytes travel in *frames*. A sender needs *credit* from the
//! receiver, so whoever reads the connection can put other pipes' frames aside, and no pipe holds
//! another up.

mod connection;
mod flow;
mod handler;
mod key;
mod shortcut;
mod wire;

pub(crate) use connection::{Connection, frame_head};
pub(crate) use flow::Flow;
pub(crate) use handler::{Action, ControlHandler};
pub(crate) use key::{Key, Purpose};
