//! What one rank called, and whether the ranks' calls agree.

use super::kinds::short;
use super::{Label, Op, Signature};
use crate::types::{Error, ErrorKind, Ranks};

/// An operation's number in its context, and its encoded signature.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Call {
    pub sequence: u64,
    pub signature: [u64; 2],
}

impl Call {
    pub const PLACEMENT_RULE: &str = "\n  all ranks must pass the same part of the same alloc_device buffer, or all plain memory";

    /// A context's creation is its operation 0.
    pub const CREATE: Self = Self::new(0, Signature::Create);

    /// The call for a mismatch report. Its number is the same on all ranks, as their own numbers
    /// may be what differs.
    pub const MISMATCH_REPORT: Self = Self::new(u64::MAX, Signature::MismatchReport);

    /// Stands for calls that differ. No rank makes it.
    pub const MISMATCHED: Self = Self { sequence: 0, signature: [u64::MAX, 0] };

    #[inline(always)]
    pub const fn new(sequence: u64, signature: Signature) -> Self {
        Self { sequence, signature: signature.encode() }
    }

    #[inline(always)]
    pub const fn of(sequence: u64, op: Op) -> Self {
        Self::new(sequence, Signature::Op(op))
    }

    /// Only for a collective, as a message's tag leaves no room.
    #[inline(always)]
    pub fn labelled(mut self, label: Label) -> Self {
        self.signature[0] = label.add_to(self.signature[0]);
        self
    }

    pub fn label(&self) -> Option<Label> {
        Some(Label::take_from(self.signature[0]).0).filter(|&label| label != Label::NONE)
    }

    /// A collective whose buffers lie in windows, with a digest of where. That takes the place of a
    /// message's tag, or changes the digest of a list.
    #[inline]
    pub fn placed(mut self, placement: u32) -> Self {
        self.signature[0] ^= u64::from(placement) << 32;
        self
    }

    /// Stands for the time after operation `sequence`, when no other is open.
    pub const fn between(sequence: u64) -> Self {
        Self { sequence: sequence.wrapping_add(1), signature: [0, 0] }
    }

    #[inline]
    pub fn words(self) -> [u64; 3] {
        [self.sequence, self.signature[0], self.signature[1]]
    }

    #[inline]
    pub fn from_words([sequence, tag, count]: [u64; 3]) -> Self {
        Self { sequence, signature: [tag, count] }
    }

    /// The part that must be equal on all ranks, and the balance, which must sum to zero.
    #[inline]
    pub fn split_balance(self) -> (Self, u64) {
        if Signature::has_balance(self.signature) {
            (Self { signature: [self.signature[0], 0], ..self }, self.signature[1])
        } else {
            (self, 0)
        }
    }

    /// One call that stands for all of `calls`, with the sum of their balances. `None` if they
    /// differ.
    pub fn joined(calls: impl IntoIterator<Item = Self>) -> Option<Self> {
        let mut calls = calls.into_iter().map(Self::split_balance);
        let (mut joined, first) = calls.next()?;
        let balance = calls.try_fold(first, |sum, (call, balance)| {
            (call == joined).then(|| sum.wrapping_add(balance))
        })?;
        joined.signature[1] |= balance;
        Some(joined)
    }

    /// Whether the calls of all of a context's ranks agree.
    pub fn agree(calls: impl IntoIterator<Item = Self>) -> bool {
        Self::joined(calls).is_some_and(|joined| joined.split_balance().1 == 0)
    }

    /// `None` for a group, or a step of the protocol.
    pub fn op(&self) -> Option<Op> {
        Signature::decode(self.signature)?.op()
    }

    pub fn is_message(&self) -> bool {
        matches!(
            Signature::decode(self.signature),
            Some(Signature::Op(Op::Message(_)) | Signature::Probe { .. })
        )
    }

    pub fn is_group(&self) -> bool {
        matches!(Signature::decode(self.signature), Some(Signature::Group { .. }))
    }

    /// Whether it has lists or a label, of which its signature shows only digests.
    pub fn has_digests(&self) -> bool {
        self.is_group()
            || self.label().is_some()
            || matches!(self.op(), Some(Op::Collective(collective)) if collective.has_lists())
    }

    /// What the caller knows it as.
    pub fn what(&self) -> String {
        match self.label() {
            Some(label) if label.text().is_some() => label.to_string(),
            _ => self.in_full(),
        }
    }

    /// The label and the signature.
    pub fn in_full(&self) -> String {
        match self.label() {
            Some(label) => format!("{label}, in {}", self.operation()),
            None => self.operation(),
        }
    }

    /// The signature as text.
    pub fn operation(&self) -> String {
        let Some(signature) = Signature::decode(self.signature) else {
            return "an unknown operation".to_owned();
        };
        match self.placement() {
            0 => signature.to_string(),
            placement => format!("{signature} in registered memory at {}", short(placement)),
        }
    }

    /// What `placed` was given, unless the call is a list or has a label.
    fn placement(&self) -> u64 {
        if self.label().is_some() {
            return 0;
        }
        let plain = Signature::decode(self.signature).map_or(self.signature, |it| it.encode());
        (plain[0] ^ self.signature[0]) >> 32
    }

    /// The same, with its number if it has one.
    pub fn numbered(&self) -> String {
        match Signature::decode(self.signature) {
            Some(Signature::Create | Signature::MismatchReport) => self.what(),
            _ if self.is_message() => self.what(),
            _ => format!("operation {}, {}", self.sequence, self.what()),
        }
    }

    /// The start of a message about this call in the context `key`.
    pub fn scope(&self, key: &str) -> String {
        match self.signature {
            _ if *self == Self::CREATE => format!("creating context {key:?}"),
            [0, 0] => format!("context {key:?}"),
            _ => format!("context {key:?}, {}", self.numbered()),
        }
    }

    /// The `Mismatch` for each world rank's call. `what` describes the call with this index.
    pub fn mismatch(calls: &[(usize, Self)], what: impl Fn(usize) -> String) -> Error {
        if Self::joined(calls.iter().map(|(_, call)| *call)).is_some() {
            let message =
                "ranks disagree: what one sends in an alltoallv is not what its receiver expects";
            return Error::new(ErrorKind::Mismatch, message);
        }
        let in_step = calls.windows(2).all(|pair| pair[0].1.sequence == pair[1].1.sequence);
        let sides = calls.iter().map(|&(rank, call)| (rank, call.split_balance().0));
        let error = disagreement(sides, |index| match calls[index].1.sequence {
            _ if in_step => what(index),
            sequence => format!("{} as operation {sequence}", what(index)),
        });
        if !in_step {
            error.with_remark("\n  the numbers differ because only some ranks had a call refused")
        } else if calls.windows(2).any(|pair| pair[0].1.placement() != pair[1].1.placement()) {
            error.with_remark(Self::PLACEMENT_RULE)
        } else {
            error
        }
    }
}

/// The `Mismatch` among world ranks that take different sides. It blames those outside the largest
/// agreeing set. A tie goes to the set listed first, so that every rank blames the same ones.
pub(crate) fn disagreement<Side: PartialEq>(
    sides: impl IntoIterator<Item = (usize, Side)>,
    describe: impl Fn(usize) -> String,
) -> Error {
    let (mut seen, mut sets) = (Vec::new(), Vec::new());
    for (index, (rank, side)) in sides.into_iter().enumerate() {
        let set = seen.iter().position(|agreed| *agreed == side).unwrap_or_else(|| {
            seen.push(side);
            sets.push((index, Vec::new()));
            sets.len() - 1
        });
        sets[set].1.push(rank);
    }
    mismatch_among(sets, &describe)
}

/// Each of the `sets` is the index of a side, and the ranks that take it.
fn mismatch_among(mut sets: Vec<(usize, Vec<usize>)>, describe: &dyn Fn(usize) -> String) -> Error {
    const MOST_SHOWN: usize = 8;
    sets.iter_mut().for_each(|(_, ranks)| ranks.sort_unstable());
    sets.sort_by_key(|(_, ranks)| (std::cmp::Reverse(ranks.len()), ranks[0]));

    let labels: Vec<_> =
        sets.iter().take(MOST_SHOWN).map(|(_, ranks)| format!("{}:", Ranks(ranks))).collect();
    let width = labels.iter().map(String::len).max().unwrap_or(0);
    let mut message = "ranks disagree".to_owned();
    for ((index, _), label) in sets.iter().zip(&labels) {
        message += &format!("\n  {label:width$} {}", describe(*index));
    }
    if sets.len() > MOST_SHOWN {
        message += &format!("\n  and {} more ways", sets.len() - MOST_SHOWN);
    }
    let outsiders = sets.into_iter().skip(1).flat_map(|(_, ranks)| ranks).collect();
    Error::blaming(ErrorKind::Mismatch, outsiders, message)
}
