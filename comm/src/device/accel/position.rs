//! Where an event lies in its stream, for the waiters and the tracking of stuck work.

use std::sync::atomic::AtomicBool;

use crate::types::Result;
use crate::vendor::RawStream;

/// A point in a stream. It goes by the handle, as the application may wrap one stream many times.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    pub stream: RawStream,
    /// From a counter that all of the device's streams share.
    pub tick: u64,
}

impl Position {
    pub fn is_behind(self, other: Self) -> bool {
        self.stream == other.stream && self.tick > other.tick
    }
}

/// A recorded event, which is not recorded again while a clone lives.
pub(crate) trait TrackedEvent: Clone + Send + 'static {
    fn position(&self) -> Position;
    /// Set once a waiter has seen its end.
    fn has_been_waited_for(&self) -> &AtomicBool;
    /// Makes its device this thread's current one for good. The methods below need that device.
    fn bind_thread(&self) -> Result<()>;
    fn is_done(&self) -> Result<bool>;
    /// The driver's own wait.
    fn synchronize(&self) -> Result<()>;
}
