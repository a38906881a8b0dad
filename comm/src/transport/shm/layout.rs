//! What lies where in a segment: a header, the slots, the rings, then the staging buffers.
//!
//! Everything here is valid as zeroed memory. Fields that change often are kept off the cache
//! lines of those that peers read in every operation. A change to this file needs a new
//! `PROTOCOL`.

use std::cell::UnsafeCell;
use std::mem::offset_of;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU32, AtomicU64, AtomicUsize};

use leancomm_kernels::LINE;

use super::region::Region;
use crate::op::Call;
use crate::os::{Counter, Doorbell, Mailbox};
use crate::types::{MAX_KEY_BYTES, MAX_LOCAL_RANKS, RemoteError};

/// The most contexts that a rank may hold at a time.
pub(super) const MAX_CONTEXTS: usize = 4096;

/// The data that one inline message carries.
pub(crate) const PAYLOAD_BYTES: usize = 1184;

/// The part of a payload that shares a cache line with the sequence flag.
pub(crate) const HEAD_BYTES: usize =
    LINE - size_of::<Counter>() - offset_of!(InlineMessage, payload);

pub(crate) const SLOT_BYTES: usize = size_of::<Slot>();

/// The parts start at multiples of the largest common page size.
pub(super) const SLOTS_OFFSET: usize = size_of::<SegmentHeader>().next_multiple_of(64 << 10);
pub(super) const RINGS_OFFSET: usize = SLOTS_OFFSET + MAX_CONTEXTS * SLOT_BYTES;
pub(super) const RINGS_BYTES: usize = MAX_LOCAL_RANKS * 2 * RING_HEAD_BYTES;
pub(super) const STAGING_OFFSET: usize = RINGS_OFFSET + RINGS_BYTES;

pub(super) const CELLS: usize = 62;
pub(super) const CELL_BYTES: usize = LINE - size_of::<Counter>();
pub(super) const RING_HEAD_BYTES: usize = size_of::<RingHead>();

const _: () = assert!(
    SLOT_BYTES == 4096 && RING_HEAD_BYTES == 4096 && STAGING_OFFSET.is_multiple_of(64 << 10)
);

/// Two cache lines, since processors fetch them in pairs.
#[repr(C, align(128))]
pub(crate) struct CachePadded<T>(pub T);

#[repr(C)]
pub(crate) struct SegmentHeader {
    pub owner: Owner,
    pub staging_bytes: AtomicUsize,
    /// This and the next field are as this rank sees its processor. A sandbox or an emulator may
    /// show it a different one.
    pub cache_bytes: AtomicUsize,
    pub smallest_piece: AtomicUsize,
    /// A random number. The first rank's tells this job from others.
    pub nonce: AtomicU64,
    /// No slot from this index on is in use.
    pub slots_end: AtomicUsize,
    /// Rung when a slot starts to invite, and on departure.
    pub invitation_doorbell: Doorbell,
    /// The rank will join no further context.
    pub departed: AtomicBool,
    /// One more than the first rank that this rank has lost; 0 before that.
    pub first_loss: AtomicUsize,
    /// One more than the number of the core where the rank last waited; 0 before that.
    pub core: CachePadded<AtomicUsize>,
    /// When the rank was last seen to run. It is updated only in long waits, and by the watchdog.
    pub heartbeat: CachePadded<AtomicU64>,
    /// The slot of the context in which the rank has made its latest call.
    pub latest_slot: CachePadded<AtomicUsize>,
    /// The rank's doorbell, rung for any event on its byte streams.
    pub doorbell: CachePadded<Doorbell>,
    /// Whom the rank has last given up waiting for, in any context, and when.
    pub last_timeout: WaitRecord,
    /// When an operation of the rank's was last seen to wait behind another context's, only because
    /// its GPU runs them in issue order.
    pub gpu_order_wait: AtomicU64,
    pub(super) single_copy: SingleCopyHeader,
    pub votes: Votes,
    /// A bit for each peer to which the rank's ring has memory.
    pub open_rings: [AtomicU64; MAX_LOCAL_RANKS / 64],
    /// The [`State`] of each slot. It lies here so that the slot's own pages can be given back.
    pub directory: [AtomicU32; MAX_CONTEXTS],
}

/// Whose segment it is, for an observer: see `snapshot`.
#[repr(C)]
pub(crate) struct Owner {
    /// The first field in every version.
    pub(super) protocol: AtomicU32,
    pub(super) pid: AtomicU32,
    pub(super) pid_namespace: AtomicU64,
    pub(super) rank: AtomicUsize,
    /// 0 until the job has started.
    pub(super) world_size: AtomicUsize,
    pub(super) job: AtomicU64,
    /// How to reach the rank's listener.
    pub(super) contact: AtomicBytes<32>,
}

/// The last membership that the rank has agreed to, for each of its latest lines of contexts.
#[repr(C)]
pub(crate) struct Votes {
    pub(super) count: AtomicUsize,
    pub(super) entries: [[AtomicU64; 2]; 32],
}

/// What local peers need in order to read a rank's buffers: see `single_copy`.
#[repr(C, align(128))]
pub(super) struct SingleCopyHeader {
    /// 0 unless the rank takes part.
    pub pid: AtomicU32,
    pub token: AtomicU64,
    pub token_address: AtomicU64,
    pub withdrawals: AtomicU64,
    /// A bit for each peer that the rank has found that it cannot read.
    pub unreadable: [AtomicU64; MAX_LOCAL_RANKS / 64],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// Free, or its context was removed. Only the owner knows which.
    Closed,
    /// In `create`, and to be found by its key.
    Inviting,
    Open,
    /// The owner has stopped for good and recorded why.
    Failed,
}

/// A slot's phase, and a generation that counts the contexts that have had the slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct State(pub u32);

impl State {
    pub fn phase(self) -> Phase {
        [Phase::Closed, Phase::Inviting, Phase::Open, Phase::Failed][self.0 as usize % 4]
    }

    #[inline]
    pub fn in_phase(self, phase: Phase) -> Self {
        Self(self.0 & !3 | phase as u32)
    }

    /// Generations count down from 0, so that the first one already wraps.
    pub fn next_generation(self) -> Self {
        Self(self.0.wrapping_sub(4))
    }
}

/// One rank's part of one context. Only the owner writes it, apart from the doorbell.
#[repr(C)]
pub(crate) struct Slot {
    pub mailbox: Mailbox<InlineMessage>,
    pub progress: Progress,
    /// Rung after each post, each step of progress and each change of phase.
    pub doorbell: Doorbell,
    pub recorder: Recorder,
    pub(super) key: AtomicBytes<{ MAX_KEY_BYTES / 8 }>,
    /// Why the owner stopped, so that its peers blame the same ranks and not the owner.
    pub(super) fault: AtomicBytes<{ RemoteError::MAX_BYTES / 8 }>,
    pub wait_record: WaitRecord,
    pub(super) activity: Activity,
}

/// The call that the wait record is about, and the progress of a slow transfer. Times are as in a
/// [`WaitRecord`].
#[repr(C)]
pub(super) struct Activity {
    pub call: AtomicCall,
    /// The recorder's count at that call, which tells a message from an equal one before it.
    pub call_count: AtomicU64,
    pub waiting_since: AtomicU64,
    /// The recorder's count when bytes last moved, and when they first and last did under that count.
    pub moved_count: AtomicU64,
    pub first_moved: AtomicU64,
    pub last_moved: AtomicU64,
}

#[repr(C, align(128))]
pub(crate) struct Progress {
    /// How far the owner is within an operation that uses staging buffers.
    pub value: Counter,
    /// In a wide channel: the last exchange for which the owner has summarized its subtree, and the
    /// summary.
    pub summed: Counter,
    pub summary: AtomicCall,
    /// For a context whose data goes another way: see `operation_log`.
    pub counters: [Counter; 10],
}

/// A call in shared memory. The accesses are relaxed: the counter that publishes it orders them.
#[repr(transparent)]
pub(crate) struct AtomicCall([AtomicU64; 3]);

impl AtomicCall {
    #[inline(always)]
    pub fn store(&self, call: Call) {
        self.0.iter().zip(call.words()).for_each(|(place, word)| place.store(word, Relaxed));
    }

    #[inline(always)]
    pub fn load(&self) -> Call {
        Call::from_words(self.0.each_ref().map(|word| word.load(Relaxed)))
    }
}

/// The owner's last calls in the context: see `recorder`.
#[repr(C)]
pub(crate) struct Recorder {
    pub count: AtomicU64,
    pub calls: [AtomicCall; 8],
}

#[repr(C)]
pub(crate) struct InlineMessage {
    pub call: AtomicCall,
    pub payload: UnsafeCell<[u8; PAYLOAD_BYTES]>,
}

/// Bytes that a peer may be reading while the slot goes to another context.
#[repr(C)]
pub(super) struct AtomicBytes<const WORDS: usize> {
    pub len: AtomicUsize,
    pub words: [AtomicU64; WORDS],
}

/// A wait record: whom the owner is waiting for, once the wait is long.
#[repr(C)]
pub(crate) struct WaitRecord {
    /// When the record was last published, or 0 once the wait has ended.
    pub(super) published: AtomicU64,
    pub(super) count: AtomicUsize,
    /// The awaited world ranks, as many as fit.
    pub(super) awaited: [AtomicU16; 72],
}

/// A ring's header. Its bulk area follows.
#[repr(C)]
pub(crate) struct RingHead {
    /// The cells and the bytes of bulk that the reader is done with. Only the reader writes them.
    pub taken: CachePadded<[Counter; 2]>,
    pub cells: [Cell; CELLS],
}

#[repr(C, align(64))]
pub(crate) struct Cell {
    /// The number of the record.
    pub sequence: Counter,
    pub bytes: UnsafeCell<[u8; CELL_BYTES]>,
}

/// Enough for a pipeline of pieces that stay in a core's cache. More would not be faster.
const LARGEST_STAGING_BUFFER: usize = 512 << 10;

const MOST_STAGING_BUFFERS: usize = 56;

pub(super) const SPARE_STAGING_BUFFERS: usize = 8;

/// How a cap on staging is cut into buffers.
#[derive(Clone, Copy)]
pub(crate) struct StagingLayout {
    pub staging_bytes: usize,
    pub buffers: usize,
}

impl StagingLayout {
    pub fn within(cap: usize) -> Self {
        let page = rustix::param::page_size();
        let staging_bytes = cap.min(LARGEST_STAGING_BUFFER) / page * page;
        Self {
            staging_bytes,
            buffers: cap.checked_div(staging_bytes).unwrap_or(0).min(MOST_STAGING_BUFFERS),
        }
    }

    pub fn segment_bytes(self) -> usize {
        STAGING_OFFSET + (self.buffers + SPARE_STAGING_BUFFERS) * self.staging_bytes
    }

    pub fn range(self, index: u32) -> Range<usize> {
        let start = STAGING_OFFSET + index as usize * self.staging_bytes;
        start..start + self.staging_bytes
    }
}

impl InlineMessage {
    #[inline]
    pub fn payload(&self) -> Region<'_> {
        Region::of_cell(&self.payload)
    }
}
