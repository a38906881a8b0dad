//! The choice between the two ways that data can travel.

use std::ops::Range;

use crate::link::shm::{PAYLOAD_BYTES, Session};
use crate::vocabulary::Result;

/// How much goes by letter before the ranks look for free lanes again.
const BYTES_BETWEEN_OFFERS: usize = 128 * PAYLOAD_BYTES;

/// An algorithm in both of its forms.
pub(super) trait Transfer {
    /// Moves the bytes in `range`, which fit in a letter, with one exchange.
    fn by_letter(&mut self, session: &mut Session<'_>, range: Range<usize>) -> Result<()>;

    /// Offers lanes in one exchange. If all that are needed were free, moves the bytes from `start`
    /// on and returns `true`.
    fn by_lanes(&mut self, session: &mut Session<'_>, start: usize) -> Result<bool>;
}

/// Moves `bytes` bytes: through lanes if they are worth it and free, and otherwise by letter, which
/// needs only the context's own slot and so always makes progress.
#[inline]
pub(super) fn run(
    session: &mut Session<'_>,
    mut transfer: impl Transfer,
    bytes: usize,
) -> Result<()> {
    if bytes <= PAYLOAD_BYTES {
        return transfer.by_letter(session, 0..bytes);
    }
    for stretch in pieces(0..bytes, BYTES_BETWEEN_OFFERS) {
        if transfer.by_lanes(session, stretch.start)? {
            break;
        }
        session.give_back_lane();
        pieces(stretch, PAYLOAD_BYTES).try_for_each(|range| transfer.by_letter(session, range))?;
    }
    Ok(())
}

/// `whole` in pieces of `size`. The last may be shorter.
#[inline]
pub(super) fn pieces(
    whole: Range<usize>,
    size: usize,
) -> impl ExactSizeIterator<Item = Range<usize>> {
    let end = whole.end;
    whole.step_by(size).map(move |start| start..end.min(start + size))
}
