//! The flight recorder: a rank's last calls in each context.
//!
//! It lies in the context's slot, so the rank's local peers can read it while the rank is stopped
//! and after it has died. Recording is a few plain stores.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::layout::Recorder;
use crate::op::Call;

impl Recorder {
    pub fn begin(&self) {
        self.count.store(0, Release);
    }

    #[inline]
    pub fn record(&self, call: Call) {
        let count = self.count.load(Relaxed);
        self.calls[count as usize % self.calls.len()].store(call);
        self.count.store(count + 1, Release);
    }

    /// Oldest first. It leaves out the entry that the owner may have been stopped in overwriting.
    pub fn calls(&self) -> Vec<Call> {
        let (count, len) = (self.count.load(Acquire) as usize, self.calls.len());

        (count.saturating_sub(len - 1)..count)
            .map(|index| self.calls[index % len].load())
            .filter(|call| *call != Call::CREATE)
            .collect()
    }
}

/// The calls on one line, with repeats collapsed.
pub(crate) fn describe_calls(calls: &[Call]) -> String {
    let repeats = |one: &Call, next: &Call| {
        one.signature == next.signature
            && (one.is_message() || one.sequence.wrapping_add(1) == next.sequence)
    };
    let run = |run: &[Call]| match run {
        [only] if only.is_message() => only.what(),
        [only] => format!("#{} {}", only.sequence, only.what()),
        [first, ..] if first.is_message() => format!("{} {} times", first.what(), run.len()),
        _ => format!("#{}-{} {}", run[0].sequence, run[run.len() - 1].sequence, run[0].what()),
    };
    calls.chunk_by(repeats).map(run).collect::<Vec<_>>().join("; ")
}

#[test]
fn calls_that_repeat_are_folded() {
    use crate::op::{Collective, Data, Direction, Message, Op};
    let data = Data { element: crate::types::ElementType::U8, count: 2 };
    let send = Op::Message(Message::plain(Direction::Send, data, 1));
    let barrier = Op::Collective(Collective::Barrier);
    let calls = [(4, barrier), (5, barrier), (7, barrier), (8, send), (8, send), (8, barrier)];
    assert_eq!(
        describe_calls(&calls.map(|(sequence, op)| Call::of(sequence, op))),
        "#4-5 barrier; #7 barrier; send(2 x u8, to 1) 2 times; #8 barrier"
    );
}
