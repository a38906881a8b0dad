//! What a piece of work has to wait for.

use smallvec::SmallVec;

use super::{DeviceStream, StreamEvent};
use crate::device::hazards::Recorded;
use crate::types::Result;

/// Some events, without those that a later one on the same stream covers.
#[derive(Default)]
pub(crate) struct LatestEvents(pub(super) SmallVec<[StreamEvent; 4]>);

impl LatestEvents {
    #[inline]
    pub fn add(&mut self, event: &StreamEvent) {
        if !self.0.iter().any(|later| later.covers(event)) {
            self.0.retain(|other| !event.covers(other));
            self.0.push(event.clone());
        }
    }

    #[inline]
    pub fn precede(&self, stream: &DeviceStream) -> Result<()> {
        self.0.iter().try_for_each(|event| stream.follow(event))
    }

    pub fn wait(&self) -> Result<()> {
        self.0.iter().try_for_each(StreamEvent::wait)
    }
}
