//! The choice between the ways that data can travel: inline, through staging buffers, or straight
//! from registered memory.

use std::ops::Range;

use leancomm_kernels::LINE;

use crate::backend::host::select::{Choice, select};
use crate::op::Algorithm;
use crate::team::Session;
use crate::transport::shm::PAYLOAD_BYTES;
use crate::types::Result;

/// After this many inline messages the ranks look for free staging buffers again.
const ROUNDS_BETWEEN_OFFERS: usize = 128;

/// An algorithm in all of its forms.
pub(crate) trait LocalAlgorithm {
    /// How many of the bytes fit in one inline message.
    #[inline]
    fn inline_capacity(&self) -> usize {
        PAYLOAD_BYTES
    }

    /// Moves the bytes in `range`, which fit in one inline message.
    fn inline(&mut self, session: &mut Session<'_>, range: Range<usize>) -> Result<()>;

    /// Offers registered memory in one exchange. If all the data lies there, moves it and returns `true`.
    fn in_place(&mut self, session: &mut Session<'_>) -> Result<bool>;

    /// Offers staging buffers in one exchange. If all that are needed were free, moves the bytes
    /// from `start` on and returns `true`.
    fn staged(&mut self, session: &mut Session<'_>, start: usize) -> Result<bool>;
}

/// Moves `bytes` bytes: through staging buffers if they are worth it and free, and otherwise
/// inline, which needs only the context's own slot and so always makes progress.
#[inline(always)]
pub(super) fn run(
    session: &mut Session<'_>,
    mut transfer: impl LocalAlgorithm,
    bytes: usize,
) -> Result<()> {
    if is_short(session, bytes, transfer.inline_capacity()) {
        transfer.inline(session, 0..bytes)
    } else {
        // Moved first, so that a short message's state can stay in registers.
        run_long(session, &mut { transfer }, bytes)
    }
}

/// Whether one inline message is to carry it all.
#[inline(always)]
pub(super) fn is_short(session: &Session<'_>, bytes: usize, inline_bytes: usize) -> bool {
    bytes <= inline_bytes
        && select(session.channel(), Choice::IntraNode { bytes, inline_bytes }) == Algorithm::Inline
}

#[inline(never)]
pub(super) fn run_long(
    session: &mut Session<'_>,
    transfer: &mut dyn LocalAlgorithm,
    bytes: usize,
) -> Result<()> {
    if session.cursor.registrations.is_some()
        && select(session.channel(), Choice::Registered { bytes }) == Algorithm::Registered
        && transfer.in_place(session)?
    {
        return Ok(());
    }
    let inline_capacity = transfer.inline_capacity();
    let algorithm =
        select(session.channel(), Choice::IntraNode { bytes, inline_bytes: inline_capacity });
    for stretch in pieces(0..bytes, ROUNDS_BETWEEN_OFFERS * inline_capacity) {
        if algorithm == Algorithm::Staged && transfer.staged(session, stretch.start)? {
            break;
        }
        session.release_staging();
        pieces(stretch, inline_capacity).try_for_each(|range| transfer.inline(session, range))?;
    }
    Ok(())
}

/// `whole` in pieces of `size`. The last may be shorter.
#[inline]
pub(in crate::backend::host) fn pieces(
    whole: Range<usize>,
    size: usize,
) -> impl ExactSizeIterator<Item = Range<usize>> {
    let end = whole.end;
    whole.step_by(size).map(move |start| start..end.min(start + size))
}

/// The part of `whole` that `owner` reduces, in whole cache lines and so whole elements. It may be empty.
#[inline]
pub(in crate::backend::host) fn slice_of(
    whole: Range<usize>,
    owner: usize,
    owners: usize,
) -> Range<usize> {
    let bytes = whole.len().div_ceil(owners).next_multiple_of(LINE);
    whole.end.min(whole.start + owner * bytes)..whole.end.min(whole.start + (owner + 1) * bytes)
}
