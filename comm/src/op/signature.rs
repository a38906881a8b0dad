//! What the ranks must agree on before an operation touches a buffer.

use std::fmt;

use super::data::Data;
use super::kinds::short;
use super::{Allocation, Collective, Direction, Label, Message, Op, VecCollective};
use crate::types::{ElementType, ReduceOp};

/// What a rank says that it is doing: an operation, or a step of the protocol around them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Signature {
    Op(Op),
    /// Several collectives, as a digest of their list and a balance.
    Group {
        list: u64,
        balance: u64,
    },
    Vec(VecCollective, ElementType),
    Alloc(Allocation, Data),
    Probe {
        peer: Option<usize>,
        tag: u32,
    },
    Create,
    /// Stands in for an operation whose input was poisoned by an earlier failure.
    Skipped,
    /// The ranks are comparing their calls for a mismatch report.
    MismatchReport,
}

const ALLTOALLV: u8 = 13;
const GROUP: u8 = 18;
const _: () = assert!(ReduceOp::ALL.len() <= 8);

impl Signature {
    /// The form that travels between ranks. The first word has the kind in 8 bits, the element type
    /// in 4, the op in 3, a bit for `Label`, and 48 bits of a root, a digest, or a peer and a tag.
    #[inline(always)]
    pub const fn encode(self) -> [u64; 2] {
        const fn pack(kind: u8, data: Data, op: ReduceOp, argument: u64) -> [u64; 2] {
            let tag = kind as u64 | (data.element as u64) << 8 | (op as u64) << 12;
            [tag | argument << 16, data.count as u64]
        }
        const NO_OP: ReduceOp = ReduceOp::Sum;
        let collective = match self {
            Self::Op(Op::Collective(collective)) => collective,
            Self::Op(Op::Message(Message { direction, data, peer, tag, is_nonblocking })) => {
                let kind = 16 + direction as u8 + 3 * is_nonblocking as u8;
                return pack(kind, data, NO_OP, (tag as u64) << 16 | peer as u64);
            }
            Self::Vec(collective, element) => {
                let data = Data { element, count: 0 };
                return match collective {
                    VecCollective::Broadcast { root } => pack(21, data, NO_OP, root as u64),
                    VecCollective::Allgather => pack(22, data, NO_OP, 0),
                    VecCollective::Alltoall => pack(23, data, NO_OP, 0),
                };
            }
            Self::Alloc(kind, data) => return pack(26 + kind as u8, data, NO_OP, 0),
            Self::Probe { peer: Some(peer), tag } => return [24 | (peer as u64) << 16, tag as u64],
            Self::Probe { peer: None, tag } => return [25, tag as u64],
            Self::Group { list, balance } => return [GROUP as u64 | list << 16, balance],
            Self::Create => return [1, 0],
            Self::Skipped => return [2, 0],
            Self::MismatchReport => return [3, 0],
        };
        match collective {
            Collective::Barrier => [4, 0],
            Collective::Split { key } => [5, key],
            Collective::Allreduce { data, op } => pack(6, data, op, 0),
            Collective::Broadcast { data, root } => pack(7, data, NO_OP, root as u64),
            Collective::Reduce { data, op, root } => pack(8, data, op, root as u64),
            Collective::Allgather { block } => pack(9, block, NO_OP, 0),
            Collective::Allgatherv { total, counts } => pack(10, total, NO_OP, counts),
            Collective::ReduceScatter { block, op } => pack(11, block, op, 0),
            Collective::Alltoall { block } => pack(12, block, NO_OP, 0),
            Collective::Alltoallv { element, balance } => {
                pack(ALLTOALLV, Data { element, count: balance as usize }, NO_OP, 0)
            }
            Collective::Gather { block, root } => pack(14, block, NO_OP, root as u64),
            Collective::Scatter { block, root } => pack(15, block, NO_OP, root as u64),
        }
    }

    pub fn decode([tag, count]: [u64; 2]) -> Option<Self> {
        let (_, tag) = Label::take_from(tag);
        let element = *ElementType::ALL.get((tag >> 8 & 15) as usize)?;
        let op = *ReduceOp::ALL.get((tag >> 12 & 7) as usize)?;
        let data = Data { element, count: count as usize };
        let (digest, rank) = (tag >> 16, (tag >> 16) as u16 as usize);
        let message = |direction, is_nonblocking| {
            let (peer, tag) = (rank, (digest >> 16) as u32);
            Self::Op(Op::Message(Message { direction, data, peer, tag, is_nonblocking }))
        };
        let collective = match tag as u8 {
            1 => return Some(Self::Create),
            2 => return Some(Self::Skipped),
            3 => return Some(Self::MismatchReport),
            4 => Collective::Barrier,
            5 => Collective::Split { key: count },
            6 => Collective::Allreduce { data, op },
            7 => Collective::Broadcast { data, root: rank },
            8 => Collective::Reduce { data, op, root: rank },
            9 => Collective::Allgather { block: data },
            10 => Collective::Allgatherv { total: data, counts: digest },
            11 => Collective::ReduceScatter { block: data, op },
            12 => Collective::Alltoall { block: data },
            ALLTOALLV => Collective::Alltoallv { element, balance: count },
            14 => Collective::Gather { block: data, root: rank },
            15 => Collective::Scatter { block: data, root: rank },
            kind @ (16 | 19) => return Some(message(Direction::Send, kind == 19)),
            kind @ (17 | 20) => return Some(message(Direction::Recv, kind == 20)),
            21 => return Some(Self::Vec(VecCollective::Broadcast { root: rank }, element)),
            22 => return Some(Self::Vec(VecCollective::Allgather, element)),
            23 => return Some(Self::Vec(VecCollective::Alltoall, element)),
            kind @ (24 | 25) => {
                return Some(Self::Probe { peer: (kind == 24).then_some(rank), tag: count as u32 });
            }
            26 => return Some(Self::Alloc(Allocation::Host, data)),
            27 => return Some(Self::Alloc(Allocation::Device, data)),
            28 => return Some(Self::Alloc(Allocation::Window, data)),
            GROUP => return Some(Self::Group { list: digest, balance: count }),
            _ => return None,
        };
        Some(Self::Op(Op::Collective(collective)))
    }

    pub fn op(self) -> Option<Op> {
        if let Self::Op(op) = self { Some(op) } else { None }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Op(op) => op.name(),
            Self::Group { .. } => "group",
            Self::Vec(VecCollective::Broadcast { .. }, _) => "broadcast_vec",
            Self::Vec(VecCollective::Allgather, _) => "allgather_vec",
            Self::Vec(VecCollective::Alltoall, _) => "alltoall_vec",
            Self::Alloc(Allocation::Host, _) => "alloc_host",
            Self::Alloc(Allocation::Device, _) => "alloc_device",
            Self::Alloc(Allocation::Window, _) => "register_window",
            Self::Probe { .. } => "probe",
            Self::Create => "create",
            Self::Skipped => "skipped",
            Self::MismatchReport => "mismatch_report",
        }
    }

    /// Whether the second word of an encoded signature is a balance.
    #[inline]
    pub fn has_balance([tag, _]: [u64; 2]) -> bool {
        matches!(tag as u8, ALLTOALLV | GROUP)
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Op(op) => op.fmt(f),
            Self::Group { list, .. } => write!(f, "group(list {})", short(*list)),
            Self::Vec(VecCollective::Broadcast { root }, element) => {
                write!(f, "{}(root {root}, {element})", self.name())
            }
            Self::Vec(_, element) => write!(f, "{}({element})", self.name()),
            Self::Alloc(_, data) => write!(f, "{}({data})", self.name()),
            Self::Probe { peer: Some(peer), tag } => write!(f, "probe(from {peer}, tag {tag})"),
            Self::Probe { peer: None, tag } => write!(f, "probe(tag {tag})"),
            Self::Create => f.write_str("create"),
            Self::Skipped => f.write_str("nothing, as earlier work on its buffer had failed"),
            Self::MismatchReport => f.write_str("a comparison of the ranks' calls"),
        }
    }
}

#[test]
fn every_signature_survives_the_trip() {
    use Collective::*;
    let (digest, balance, root) = (0xfedc_ba98_7654, u64::MAX - 5, 65_535);
    let group = Signature::Group { list: digest, balance };
    let mut signatures =
        vec![Signature::Create, Signature::Skipped, Signature::MismatchReport, group];
    for (&element, op) in ElementType::ALL.iter().zip(ReduceOp::ALL.into_iter().cycle()) {
        let data @ block = Data { element, count: 5 << 32 };
        let collectives = [
            Barrier,
            Split { key: balance },
            Allreduce { data, op },
            Broadcast { data, root },
            Reduce { data, op, root },
            Allgather { block },
            Allgatherv { total: data, counts: digest },
            ReduceScatter { block, op },
            Alltoall { block },
            Alltoallv { element, balance },
            Gather { block, root },
            Scatter { block, root },
        ];
        let messages = [Direction::Send, Direction::Recv].into_iter().flat_map(|direction| {
            let plain = Message::plain(direction, data, root);
            [plain, Message { tag: u32::MAX, is_nonblocking: true, ..plain }].map(Op::Message)
        });
        let unsized_collectives =
            [VecCollective::Broadcast { root }, VecCollective::Allgather, VecCollective::Alltoall];
        signatures
            .extend(unsized_collectives.map(|collective| Signature::Vec(collective, element)));
        signatures.extend(
            [Allocation::Host, Allocation::Device, Allocation::Window]
                .map(|kind| Signature::Alloc(kind, data)),
        );
        signatures.extend([None, Some(root)].map(|peer| Signature::Probe { peer, tag: u32::MAX }));
        signatures
            .extend(collectives.map(Op::Collective).into_iter().chain(messages).map(Signature::Op));
    }
    for signature in signatures {
        assert_eq!(Signature::decode(signature.encode()), Some(signature));
    }
}
