//! What a connection asks of the layer above, which alone understands control frames.

/// The longest control frame.
pub(super) const MAX_CONTROL_BYTES: usize = 64 << 10;

/// What the connection is to do about a control frame.
pub(crate) enum Action {
    Nothing,
    Reply(Vec<u8>),
    /// Drop the streams of this context.
    CloseStreams(u64),
    /// The frame is not in our protocol.
    Disconnect,
}

/// Each connection has a clone of its own, and calls it under the connection's lock.
pub(crate) trait ControlHandler: Clone + Send + Sync + 'static {
    fn on_frame(&mut self, peer: usize, frame: &[u8]) -> Action;

    /// The peer has begun a stream in `context`. Returns whether to accept it, and a frame for the peer.
    fn on_new_stream(&self, context: u64) -> (bool, Option<Vec<u8>>);

    /// The contexts that are open on this rank.
    fn open_contexts(&self) -> Vec<u64>;

    /// The frame that tells other nodes that a local peer has died, if they should be told.
    fn death_notice(&self, rank: usize) -> Option<Vec<u8>>;
}
