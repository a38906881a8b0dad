//! What the ranks must agree on before an operation touches a buffer.

use std::fmt;

use super::{ElementType, Error, ErrorKind, ReduceOp};

/// The contents of a buffer, or of one rank's block in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Data {
    pub element: ElementType,
    pub count: usize,
}

impl Data {
    #[inline]
    pub fn bytes(self) -> usize {
        self.count * self.element.bytes()
    }

    /// The word that goes in front of a message.
    #[inline]
    pub fn encode(self) -> u64 {
        (self.count as u64) << 4 | self.element as u64
    }

    /// The error for a message, from the world rank and the word of its sender and its receiver.
    #[cold]
    pub fn mismatch((sender, sent): (usize, u64), (receiver, expected): (usize, u64)) -> Error {
        let [sent, expected] =
            [sent, expected].map(|word| match ElementType::ALL.get(word as usize & 15) {
                Some(&element) => Self { element, count: (word >> 4) as usize }.to_string(),
                None => "an unknown type".to_owned(),
            });
        let message = format!(
            "ranks disagree\n  rank {sender}: send({sent})\n  rank {receiver}: recv({expected})"
        );
        Error::blaming(ErrorKind::Mismatch, vec![sender], message)
    }
}

/// An operation without its buffers. Roots and peers are ranks in the context.
///
/// Lists stand here as digests. Where the ranks' arguments must pair up and not be equal, there is
/// a *balance*: a number whose sum over all ranks is zero if they do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Signature {
    Create,
    /// Stands in for an operation whose input was spoilt by an earlier failure.
    Skipped,
    /// Not an operation: the ranks are finding out how they came to disagree.
    Inquest,
    Barrier,
    Split {
        key: u64,
    },
    Allreduce {
        data: Data,
        op: ReduceOp,
    },
    Broadcast {
        data: Data,
        root: usize,
    },
    Reduce {
        data: Data,
        op: ReduceOp,
        root: usize,
    },
    Allgather {
        block: Data,
    },
    Allgatherv {
        total: Data,
        counts: u64,
    },
    ReduceScatter {
        block: Data,
        op: ReduceOp,
    },
    Alltoall {
        block: Data,
    },
    Alltoallv {
        element: ElementType,
        balance: u64,
    },
    Gather {
        block: Data,
        root: usize,
    },
    Scatter {
        block: Data,
        root: usize,
    },
    Send {
        data: Data,
        peer: usize,
    },
    Recv {
        data: Data,
        peer: usize,
    },
    /// Several collectives.
    Group {
        list: u64,
        balance: u64,
    },
}

const ALLTOALLV: u8 = 13;
const GROUP: u8 = 18;

impl Signature {
    /// The form that travels between ranks. The first word has the kind in 8 bits, the element type
    /// and the op in 4 each, and 48 bits of a root, peer or digest.
    #[inline]
    pub const fn encode(self) -> [u64; 2] {
        const fn pack(kind: u8, data: Data, op: ReduceOp, argument: u64) -> [u64; 2] {
            let tag = kind as u64 | (data.element as u64) << 8 | (op as u64) << 12;
            [tag | argument << 16, data.count as u64]
        }
        const NO_OP: ReduceOp = ReduceOp::Sum;
        match self {
            Self::Create => [1, 0],
            Self::Skipped => [2, 0],
            Self::Inquest => [3, 0],
            Self::Barrier => [4, 0],
            Self::Split { key } => [5, key],
            Self::Allreduce { data, op } => pack(6, data, op, 0),
            Self::Broadcast { data, root } => pack(7, data, NO_OP, root as u64),
            Self::Reduce { data, op, root } => pack(8, data, op, root as u64),
            Self::Allgather { block } => pack(9, block, NO_OP, 0),
            Self::Allgatherv { total, counts } => pack(10, total, NO_OP, counts),
            Self::ReduceScatter { block, op } => pack(11, block, op, 0),
            Self::Alltoall { block } => pack(12, block, NO_OP, 0),
            Self::Alltoallv { element, balance } => {
                pack(ALLTOALLV, Data { element, count: balance as usize }, NO_OP, 0)
            }
            Self::Gather { block, root } => pack(14, block, NO_OP, root as u64),
            Self::Scatter { block, root } => pack(15, block, NO_OP, root as u64),
            Self::Send { data, peer } => pack(16, data, NO_OP, peer as u64),
            Self::Recv { data, peer } => pack(17, data, NO_OP, peer as u64),
            Self::Group { list, balance } => [GROUP as u64 | list << 16, balance],
        }
    }

    pub fn decode([tag, count]: [u64; 2]) -> Option<Self> {
        let element = *ElementType::ALL.get((tag >> 8 & 15) as usize)?;
        let op = *ReduceOp::ALL.get((tag >> 12 & 15) as usize)?;
        let data = Data { element, count: count as usize };
        let (digest, rank) = (tag >> 16, (tag >> 16) as usize);
        Some(match tag as u8 {
            1 => Self::Create,
            2 => Self::Skipped,
            3 => Self::Inquest,
            4 => Self::Barrier,
            5 => Self::Split { key: count },
            6 => Self::Allreduce { data, op },
            7 => Self::Broadcast { data, root: rank },
            8 => Self::Reduce { data, op, root: rank },
            9 => Self::Allgather { block: data },
            10 => Self::Allgatherv { total: data, counts: digest },
            11 => Self::ReduceScatter { block: data, op },
            12 => Self::Alltoall { block: data },
            ALLTOALLV => Self::Alltoallv { element, balance: count },
            14 => Self::Gather { block: data, root: rank },
            15 => Self::Scatter { block: data, root: rank },
            16 => Self::Send { data, peer: rank },
            17 => Self::Recv { data, peer: rank },
            GROUP => Self::Group { list: digest, balance: count },
            _ => return None,
        })
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Create => "create",
            Self::Skipped => "skipped",
            Self::Inquest => "inquest",
            Self::Barrier => "barrier",
            Self::Split { .. } => "split",
            Self::Allreduce { .. } => "allreduce",
            Self::Broadcast { .. } => "broadcast",
            Self::Reduce { .. } => "reduce",
            Self::Allgather { .. } => "allgather",
            Self::Allgatherv { .. } => "allgatherv",
            Self::ReduceScatter { .. } => "reduce_scatter",
            Self::Alltoall { .. } => "alltoall",
            Self::Alltoallv { .. } => "alltoallv",
            Self::Gather { .. } => "gather",
            Self::Scatter { .. } => "scatter",
            Self::Send { .. } => "send",
            Self::Recv { .. } => "recv",
            Self::Group { .. } => "group",
        }
    }

    /// Whether the second word of an encoded signature is a balance.
    #[inline]
    pub fn has_balance([tag, _]: [u64; 2]) -> bool {
        matches!(tag as u8, ALLTOALLV | GROUP)
    }

    /// Whether it has no buffers, and blocks its caller on every place.
    pub fn is_meeting(&self) -> bool {
        matches!(self, Self::Barrier | Self::Split { .. })
    }

    /// Whether it is a `send` or a `recv`, and so has no place among the collectives.
    #[inline]
    pub fn is_message(&self) -> bool {
        matches!(self, Self::Send { .. } | Self::Recv { .. })
    }
}

impl fmt::Display for Data {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} x {}", self.count, self.element)
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let short = |digest: &u64| format!("#{:06x}", digest & 0xff_ffff);
        let name = self.name();
        match self {
            Self::Create | Self::Barrier => f.write_str(name),
            Self::Skipped => f.write_str("nothing, as earlier work on its buffer had failed"),
            Self::Inquest => f.write_str("a comparison of the ranks' calls"),
            Self::Split { key } => write!(f, "{name}(key {})", short(key)),
            Self::Allreduce { data, op } => write!(f, "{name}({op}, {data})"),
            Self::Broadcast { data, root } => write!(f, "{name}(root {root}, {data})"),
            Self::Reduce { data, op, root } => write!(f, "{name}({op}, root {root}, {data})"),
            Self::Allgather { block } | Self::Alltoall { block } => {
                write!(f, "{name}({block} each)")
            }
            Self::Allgatherv { total, counts } => {
                write!(f, "{name}({total} in all, counts {})", short(counts))
            }
            Self::ReduceScatter { block, op } => write!(f, "{name}({op}, {block} each)"),
            Self::Alltoallv { element, .. } => write!(f, "{name}({element})"),
            Self::Gather { block, root } | Self::Scatter { block, root } => {
                write!(f, "{name}(root {root}, {block} each)")
            }
            Self::Send { data, peer } => write!(f, "{name}({data}, to {peer})"),
            Self::Recv { data, peer } => write!(f, "{name}({data}, from {peer})"),
            Self::Group { list, .. } => write!(f, "{name}(list {})", short(list)),
        }
    }
}

#[test]
fn every_signature_survives_the_trip() {
    use Signature::*;
    let (digest, balance, root) = (0xfedc_ba98_7654, u64::MAX - 5, 65_535);
    let mut signatures = vec![
        Create,
        Skipped,
        Inquest,
        Barrier,
        Split { key: balance },
        Group { list: digest, balance },
    ];
    for (&element, op) in ElementType::ALL.iter().zip(ReduceOp::ALL.into_iter().cycle()) {
        let data @ block = Data { element, count: 5 << 32 };
        signatures.extend([
            Allreduce { data, op },
            Broadcast { data, root },
            Reduce { data, op, root },
        ]);
        signatures.extend([Allgather { block }, Allgatherv { total: data, counts: digest }]);
        signatures.extend([ReduceScatter { block, op }, Alltoall { block }]);
        signatures.extend([
            Alltoallv { element, balance },
            Gather { block, root },
            Scatter { block, root },
        ]);
        signatures.extend([Send { data, peer: root }, Recv { data, peer: root }]);
    }
    for signature in signatures {
        assert_eq!(Signature::decode(signature.encode()), Some(signature));
    }
}
