//! The choice between the two ways that data can travel: inline, or through staging buffers.

use std::ops::Range;

use crate::backend::host::select::{Choice, select};
use crate::op::Algorithm;
use crate::team::Session;
use crate::transport::shm::PAYLOAD_BYTES;
use crate::types::Result;

/// After this many inline messages the ranks look for free staging buffers again.
const LETTERS_BETWEEN_OFFERS: usize = 128;

/// An algorithm in both of its forms, inline and staged.
pub(crate) trait Transfer {
    /// How many of the bytes fit in one inline message.
    #[inline]
    fn letter_bytes(&self) -> usize {
        PAYLOAD_BYTES
    }

    /// Moves the bytes in `range`, which fit in one inline message.
    fn by_letter(&mut self, session: &mut Session<'_>, range: Range<usize>) -> Result<()>;

    /// Offers staging buffers in one exchange. If all that are needed were free, moves the bytes
    /// from `start` on and returns `true`.
    fn by_lanes(&mut self, session: &mut Session<'_>, start: usize) -> Result<bool>;
}

/// Moves `bytes` bytes: through staging buffers if they are worth it and free, and otherwise
/// inline, which needs only the context's own slot and so always makes progress.
#[inline(always)]
pub(super) fn run(
    session: &mut Session<'_>,
    mut transfer: impl Transfer,
    bytes: usize,
) -> Result<()> {
    if is_short(session, bytes, transfer.letter_bytes()) {
        transfer.by_letter(session, 0..bytes)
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
    transfer: &mut dyn Transfer,
    bytes: usize,
) -> Result<()> {
    let letter_bytes = transfer.letter_bytes();
    let algorithm =
        select(session.channel(), Choice::IntraNode { bytes, inline_bytes: letter_bytes });
    for stretch in pieces(0..bytes, LETTERS_BETWEEN_OFFERS * letter_bytes) {
        if algorithm == Algorithm::Staged && transfer.by_lanes(session, stretch.start)? {
            break;
        }
        session.give_back_lane();
        pieces(stretch, letter_bytes).try_for_each(|range| transfer.by_letter(session, range))?;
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
