//! The transport between the ranks of one node: shared memory.
//!
//! Each rank owns one *segment*, which all the others map. In it lie a *slot* for each of the
//! rank's contexts, a *ring* to each peer, and a few *staging buffers*, which one operation at a
//! time may borrow.

mod deaths;
mod layout;
mod memory;
mod ping_pong;
mod recorder;
mod region;
mod registered;
mod ring;
mod segment;
mod segments;
mod single_copy;
mod slot_handle;
mod slots;
#[allow(missing_docs)] // Only the command sees its public types.
mod snapshot;
mod staging;
mod status;
mod waiter;

pub(crate) use layout::{HEAD_BYTES, InlineMessage, PAYLOAD_BYTES, Phase, SLOT_BYTES, Slot};
pub(crate) use memory::{Credentials, SharedMemory};
pub(crate) use recorder::describe_calls;
pub(crate) use region::{Reducer, Region};
pub(crate) use registered::{OwnBuffer, SharedBuffer, check_room};
pub(crate) use ring::Ring;
pub(crate) use segments::Segments;
pub(crate) use single_copy::Reference;
pub(crate) use slot_handle::SlotHandle;
pub(crate) use snapshot::ObservedSegment;
pub use snapshot::{ContextSnapshot, OpenCall, ProcessState, RankSnapshot};
pub(crate) use staging::StagingBuffer;
pub(crate) use status::Movement;
pub(crate) use waiter::{SPIN, Wait};
