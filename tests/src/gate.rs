//! Holding a stream up for exactly as long as a test wants, without sleeping.

use std::sync::mpsc::{Sender, channel};

use leancomm::Stream;

/// A task that blocks its stream until the gate is opened or dropped.
pub struct Gate(Sender<()>);

impl Gate {
    /// Queues the task.
    pub fn on(stream: &Stream) -> Self {
        let (opener, opened) = channel();
        stream.launch(move || _ = opened.recv()).unwrap();
        Self(opener)
    }

    /// Lets the stream go on.
    pub fn open(self) {
        drop(self.0);
    }
}
