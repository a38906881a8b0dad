//! Hazard tracking: which earlier work on an owned buffer new work has to wait for.
//!
//! A call on the whole buffer waits for all earlier work. Work on a slice waits only for work that
//! overlaps it, and only if one of the two writes.

use smallvec::SmallVec;

use super::span::Span;
use crate::types::{EVERYWHERE, RangeMap};

/// An event after some work, on any place.
pub(crate) trait Recorded: Clone {
    /// Whether waiting for this event is known to imply waiting for `other`.
    fn covers(&self, other: &Self) -> bool;
    fn has_ended(&self) -> bool;
}

/// What some work, or an access by the caller, does with a buffer.
#[derive(Clone, Copy)]
pub(crate) struct Usage {
    pub span: Span,
    pub writes: bool,
    /// Messages that send one buffer must not wait for each other.
    pub is_message: bool,
}

impl Usage {
    #[inline]
    pub fn of(span: Span, writes: bool) -> Self {
        Self { span, writes, is_message: false }
    }

    #[inline]
    fn follows_all(self) -> bool {
        self.span.is_whole && !self.is_message
    }
}

#[derive(Clone)]
struct Uses<E> {
    writer: Option<E>,
    /// Those after the writer.
    readers: SmallVec<[E; 1]>,
}

impl<E> Default for Uses<E> {
    fn default() -> Self {
        Self { writer: None, readers: SmallVec::new() }
    }
}

pub(crate) struct Hazards<E> {
    /// The last call that wrote the whole buffer, and the last that has read it since.
    writer: Option<E>,
    reader: Option<E>,
    /// The work on slices, and the messages, after that writer.
    parts: RangeMap<Uses<E>>,
    has_parts: bool,
    /// Whether any of it came after the last call on the whole buffer.
    has_new_parts: bool,
    /// With this many boundaries it is time to forget the work that has ended.
    sweep_at: usize,
}

/// So that a program which cycles through a few slices never sweeps.
const FEW: usize = 64;

impl<E> Default for Hazards<E> {
    fn default() -> Self {
        let parts = RangeMap::default();
        Self {
            writer: None,
            reader: None,
            parts,
            has_parts: false,
            has_new_parts: false,
            sweep_at: FEW,
        }
    }
}

impl<E: Recorded> Hazards<E> {
    /// Visits the events that work with this `usage` has to wait for.
    #[inline]
    pub fn earlier<'a>(&'a self, usage: Usage, mut visit: impl FnMut(&'a E)) {
        let Usage { span, writes, .. } = usage;
        if span.to_read().is_empty() {
            return;
        }
        let reader = self.reader.as_ref().filter(|_| writes || span.is_whole);
        reader.or(self.writer.as_ref()).map(&mut visit); // edge: after calls on the whole buffer
        if self.has_new_parts || !span.is_whole {
            self.parts.visit(span.to_read(), |uses| {
                uses.writer.iter().for_each(&mut visit); // edge: after a slice's writer
                if writes || usage.follows_all() {
                    uses.readers.iter().for_each(&mut visit); // edge: after a slice's readers
                }
            });
        }
    }

    /// As `earlier`, without those that have ended. If these are many, it forgets them.
    #[inline]
    pub fn unfinished(&mut self, usage: Usage, mut visit: impl FnMut(&E)) {
        let mut ended = 0;
        self.earlier(usage, |event| if event.has_ended() { ended += 1 } else { visit(event) });
        if ended > FEW && ended > self.parts.boundaries() / 4 {
            self.sweep();
        }
    }

    /// Records work that waits for all that `earlier` has named.
    #[inline]
    pub fn record(&mut self, usage: Usage, event: &E) {
        if !usage.follows_all() {
            return self.record_part(usage, event);
        }
        self.has_new_parts = false;
        if usage.writes {
            (self.writer, self.reader) = (Some(event.clone()), None);
            if std::mem::take(&mut self.has_parts) {
                self.parts.set(EVERYWHERE, Uses::default());
            }
        } else {
            self.reader = Some(event.clone());
        }
    }

    fn record_part(&mut self, Usage { span, writes, .. }: Usage, event: &E) {
        (self.has_parts, self.has_new_parts) = (true, true);
        if writes {
            self.parts
                .set(span.to_write(), Uses { writer: Some(event.clone()), ..Uses::default() });
        } else {
            self.parts.update(span.to_write(), |Uses { readers, .. }| {
                if readers.len() == readers.capacity() {
                    readers.retain(|earlier| !event.covers(earlier) && !earlier.has_ended());
                    // Room for as many again, so that the search above is seldom.
                    readers.reserve(readers.len());
                }
                readers.push(event.clone());
            });
        }
        if self.parts.boundaries() >= self.sweep_at {
            self.sweep();
        }
    }

    #[cold]
    fn sweep(&mut self) {
        self.parts.update(EVERYWHERE, |Uses { writer, readers }| {
            writer.take_if(|writer| writer.has_ended());
            readers.retain(|reader| !reader.has_ended());
        });
        self.parts.merge(|uses| uses.writer.is_none() && uses.readers.is_empty());
        self.sweep_at = FEW + 2 * self.parts.boundaries();
    }
}

#[cfg(test)]
impl Recorded for usize {
    fn covers(&self, other: &Self) -> bool {
        self == other
    }
    fn has_ended(&self) -> bool {
        false
    }
}

/// Against a list of all work: what must be waited for is, if only through other work, and slices
/// wait for nothing else.
#[test]
fn work_waits_for_exactly_what_conflicts() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let (mut hazards, mut all) = (Hazards::<usize>::default(), Vec::<(Usage, u128)>::new());
        for number in 0..128 {
            let (start, whole) = (rng.usize(..200), Span::whole(200));
            let slice = whole.slice::<u8>(start..rng.usize(start..=200.min(start + 20))).unwrap();
            let span = if rng.u8(..12) == 0 { whole } else { slice };
            let usage = Usage { span, writes: rng.u8(..3) == 0, is_message: rng.bool() };
            let conflicts = |other: &Usage| {
                let overlaps = span.start.max(other.span.start) < span.end.min(other.span.end);
                let is_ordered = usage.follows_all() || span.is_whole && other.follows_all();
                overlaps && (usage.writes || other.writes || is_ordered)
            };
            let mut awaited = 0u128;
            hazards.earlier(usage, |&earlier| {
                assert!(conflicts(&all[earlier].0));
                awaited |= 1 << earlier | all[earlier].1;
            });
            let mut needed = all.iter().enumerate().filter(|(_, (other, _))| conflicts(other));
            assert!(needed.all(|(earlier, _)| awaited >> earlier & 1 == 1));
            hazards.record(usage, &number);
            all.push((usage, awaited));
        }
    }
}
