//! What the ranks must agree on before an operation touches a buffer.

use std::fmt;

use super::{ElementType, Error, ErrorKind, Ranks, ReduceOp};

/// The contents of a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Data {
    pub element: ElementType,
    pub count: usize,
}

/// An operation without its buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Signature {
    Create {
        on_gpu: bool,
    },
    /// Stands in for an operation whose input was spoilt by an earlier failure.
    Skipped,
    Barrier,
    Allreduce {
        data: Data,
        op: ReduceOp,
    },
    Broadcast {
        data: Data,
        root: usize,
    },
}

impl Signature {
    /// The form that travels between ranks. Equal words mean equal signatures.
    #[inline]
    pub const fn encode(self) -> [u64; 2] {
        const fn pack(kind: u64, data: Data, argument: u64) -> [u64; 2] {
            [kind | (data.element as u64) << 8 | argument << 32, data.count as u64]
        }
        match self {
            Self::Create { on_gpu } => [1, on_gpu as u64],
            Self::Skipped => [2, 0],
            Self::Barrier => [3, 0],
            Self::Allreduce { data, op } => pack(4, data, op as u64),
            Self::Broadcast { data, root } => pack(5, data, root as u64),
        }
    }

    fn decode([tag, count]: [u64; 2]) -> Option<Self> {
        let element = *ElementType::ALL.get(usize::from((tag >> 8) as u8))?;
        let data = Data { element, count: count as usize };
        let argument = (tag >> 32) as usize;
        Some(match tag as u8 {
            1 => Self::Create { on_gpu: count != 0 },
            2 => Self::Skipped,
            3 => Self::Barrier,
            4 => Self::Allreduce { data, op: *ReduceOp::ALL.get(argument)? },
            5 => Self::Broadcast { data, root: argument },
            _ => return None,
        })
    }
}

impl fmt::Display for Data {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} x {}", self.count, self.element)
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Create { on_gpu } => {
                f.write_str(if *on_gpu { "create(cuda)" } else { "create(cpu)" })
            }
            Self::Skipped => f.write_str("nothing, as earlier work on its buffer had failed"),
            Self::Barrier => f.write_str("barrier"),
            Self::Allreduce { data, op } => write!(f, "allreduce({op}, {data})"),
            Self::Broadcast { data, root } => write!(f, "broadcast(root {root}, {data})"),
        }
    }
}

/// What one rank called: the operation's number in its context, and its encoded signature.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Call {
    pub sequence: u64,
    pub signature: [u64; 2],
}

impl Call {
    /// A context's creation is its operation 0.
    pub const fn create(on_gpu: bool) -> Self {
        Self::new(0, Signature::Create { on_gpu })
    }

    #[inline]
    pub const fn new(sequence: u64, signature: Signature) -> Self {
        Self { sequence, signature: signature.encode() }
    }

    /// Stands for the time after operation `sequence`, when no other is open.
    pub const fn between(sequence: u64) -> Self {
        Self { sequence: sequence + 1, signature: [0, 0] }
    }

    /// The signature as text.
    pub fn what(&self) -> String {
        Signature::decode(self.signature)
            .map_or_else(|| "an unknown operation".to_owned(), |signature| signature.to_string())
    }

    /// The start of a message about this call in the context `key`.
    pub fn scope(&self, key: &str) -> String {
        if self.sequence == 0 {
            return format!("creating context {key:?}");
        }
        if self.signature == [0, 0] {
            return format!("context {key:?}");
        }
        format!("context {key:?}, operation {}, {}", self.sequence, self.what())
    }

    /// The `Mismatch` for each world rank's call. It blames those outside the largest agreeing
    /// set. A tie goes to the set listed first, so that every rank blames the same ones.
    pub fn mismatch(calls: impl Iterator<Item = (usize, Self)>) -> Error {
        let mut sets: Vec<(Self, Vec<usize>)> = Vec::new();
        for (rank, call) in calls {
            match sets.iter_mut().find(|(agreed, _)| *agreed == call) {
                Some((_, ranks)) => ranks.push(rank),
                None => sets.push((call, vec![rank])),
            }
        }
        sets.sort_by_key(|(_, ranks)| std::cmp::Reverse(ranks.len()));

        let in_step = sets.windows(2).all(|pair| pair[0].0.sequence == pair[1].0.sequence);
        let labels: Vec<_> = sets.iter().map(|(_, ranks)| format!("{}:", Ranks(ranks))).collect();
        let width = labels.iter().map(String::len).max().unwrap_or(0);
        let mut message = "ranks disagree".to_owned();
        for ((call, _), label) in sets.iter().zip(&labels) {
            message += &format!("\n  {label:width$} {}", call.what());
            if !in_step {
                message += &format!(" as operation {}", call.sequence);
            }
        }
        if !in_step {
            message += "\n  the numbers differ because only some ranks had a call refused";
        }
        let outsiders = sets.into_iter().skip(1).flat_map(|(_, ranks)| ranks).collect();
        Error::blaming(ErrorKind::Mismatch, outsiders, message)
    }
}

#[test]
fn every_signature_survives_the_trip() {
    let mut signatures =
        vec![Signature::Create { on_gpu: true }, Signature::Skipped, Signature::Barrier];
    for &element in ElementType::ALL {
        let data = Data { element, count: 5 << 32 };
        signatures.push(Signature::Broadcast { data, root: 1023 });
        signatures.extend(ReduceOp::ALL.map(|op| Signature::Allreduce { data, op }));
    }
    for signature in signatures {
        assert_eq!(Signature::decode(signature.encode()), Some(signature));
    }
}
