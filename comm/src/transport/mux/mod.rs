//! The multiplexer: ordered byte streams between two ranks.
//!
//! Two ranks have one *connection*, which all their contexts share. It carries a *stream* for each
//! context and purpose. Bytes travel in *frames*. A sender needs *credit* from the receiver, so
//! whoever reads the connection can buffer other streams' frames, and no stream blocks another.

mod connection;
mod control;
mod flow;
mod handler;
mod linger;
mod raw;
mod reconnect;
mod shortcut;
mod state;
mod stream_id;

pub(crate) use connection::Connection;
pub(crate) use handler::{Action, ControlHandler};
pub(crate) use stream_id::{StreamId, StreamKind, StreamSet};
#[cfg(test)]
pub(crate) use {connection::frame_header, flow::Flow};
