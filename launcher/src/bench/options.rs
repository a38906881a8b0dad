//! The flags, which are those of nccl-tests, and the cases and sizes that they ask for.

use anyhow::{Result, ensure};
use clap::ValueEnum;
use leancomm::{Place, ReduceOp};

use super::nccl_tests::Unsupported;

const MAX_BYTES: u64 = 1 << 40;
const MAX_SIZES: usize = 100_000;
const BIT_OPS: [ReduceOp; 3] = [ReduceOp::BitAnd, ReduceOp::BitOr, ReduceOp::BitXor];

#[derive(clap::Args)]
pub struct Options {
    /// The operation
    #[arg(ignore_case = true)]
    pub(super) operation: Operation,
    /// Start this many ranks; without it, be one rank under whichever launcher started this
    #[arg(long, value_name = "N", value_parser = crate::run::rank_count)]
    pub(super) ranks: Option<usize>,
    /// Marks the processes that --ranks starts.
    #[arg(long, hide = true)]
    pub(super) as_rank: bool,
    /// Use GPUs, if there are any. Above 1, start a rank for each of this many
    #[arg(short = 'g', long, value_name = "N", value_parser = crate::run::rank_count, overrides_with = "ngpus")]
    pub(super) ngpus: Option<usize>,
    /// As in nccl-tests, it multiplies the GPUs.
    #[arg(short = 't', long, hide = true, value_parser = crate::run::rank_count, overrides_with = "nthreads")]
    nthreads: Option<usize>,
    #[command(flatten)]
    pub(super) unsupported: Unsupported,
    /// The first size, as in 8, 64K or 1G [default: 8]
    #[arg(short = 'b', long, value_name = "SIZE", value_parser = byte_size)]
    minbytes: Option<usize>,
    /// The greatest size [default: 32M]
    #[arg(short = 'e', long, value_name = "SIZE", value_parser = byte_size)]
    maxbytes: Option<usize>,
    /// Multiply the size by this in each step; 1 steps by -i instead [default: 2, or 1 if -i is given]
    #[arg(short = 'f', long, value_name = "FACTOR", value_parser = clap::value_parser!(u32).range(1..))]
    stepfactor: Option<u32>,
    /// Add this to the size in each step, unless -f is above 1 [default: 1M]
    #[arg(short = 'i', long, value_name = "SIZE", value_parser = byte_size)]
    stepbytes: Option<usize>,
    /// Timed calls for each size, as in nccl-tests; for the number of ranks see --ranks
    #[arg(short = 'n', long, value_name = "N", default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..))]
    pub(super) iters: u32,
    /// Untimed calls before those
    #[arg(short = 'w', long, alias = "warmup_iters", value_name = "N", default_value_t = 5)]
    pub(super) warmup_iters: u32,
    /// The element type; NCCL's names, such as float and bfloat16, work too
    #[arg(short, long, value_name = "TYPE", default_value = "f32", ignore_case = true)]
    datatype: Type,
    /// The reduce op
    #[arg(short, long, default_value = "sum", ignore_case = true)]
    op: Op,
    /// The root, where there is one, or all
    #[arg(short, long, default_value = "0", value_parser = root)]
    root: Root,
    /// Checked calls for each size; 0 turns the check off
    #[arg(short, long, value_name = "N", default_value_t = 1)]
    pub(super) check: u32,
    /// Where the buffers live: cpu, cuda or xpu for each rank's own device, or cuda:N or xpu:N [default: cpu, but see -g]
    #[arg(long, value_parser = place)]
    pub(super) place: Option<Where>,
    /// Print one JSON document instead of the table
    #[arg(long)]
    pub(super) json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum Operation {
    #[value(aliases = ["all_reduce", "all-reduce"])]
    Allreduce,
    #[value(alias = "bcast")]
    Broadcast,
    Reduce,
    #[value(aliases = ["all_gather", "all-gather", "allgather_in_place"])]
    Allgather,
    Allgatherv,
    #[value(name = "reduce_scatter", aliases = ["reduce-scatter", "reducescatter", "reduce_scatter_in_place"])]
    ReduceScatter,
    #[value(aliases = ["all_to_all", "all-to-all"])]
    Alltoall,
    Alltoallv,
    Gather,
    Scatter,
    /// Each rank sends to the next and receives from the one before, in a group
    #[value(aliases = ["send", "recv", "send_recv"])]
    Sendrecv,
    /// The same by irecv and isend, with a wait for both
    #[value(aliases = ["isend", "irecv"])]
    Isendrecv,
    #[value(name = "broadcast_vec", alias = "broadcast-vec")]
    BroadcastVec,
    #[value(name = "allgather_vec", alias = "allgather-vec")]
    AllgatherVec,
    #[value(name = "alltoall_vec", alias = "alltoall-vec")]
    AlltoallVec,
    Barrier,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum Type {
    #[value(aliases = ["half", "float16", "fp16"])]
    F16,
    #[value(alias = "bfloat16")]
    Bf16,
    #[value(aliases = ["float", "float32", "fp32"])]
    F32,
    #[value(aliases = ["double", "float64", "fp64"])]
    F64,
    #[value(alias = "int8")]
    I8,
    #[value(alias = "uint8")]
    U8,
    #[value(alias = "int32")]
    I32,
    #[value(alias = "uint32")]
    U32,
    #[value(alias = "int64")]
    I64,
    #[value(alias = "uint64")]
    U64,
    #[value(alias = "int16")]
    I16,
    #[value(alias = "uint16")]
    U16,
    /// All that NCCL can reduce, which leaves out i16 and u16
    All,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Op {
    Sum,
    Prod,
    Min,
    Max,
    Avg,
    #[value(aliases = ["band", "and"])]
    Bitand,
    #[value(aliases = ["bor", "or"])]
    Bitor,
    #[value(aliases = ["bxor", "xor"])]
    Bitxor,
    /// All that NCCL has, which leaves out the bit ops
    All,
}

/// `None` stands for all.
#[derive(Clone, Copy)]
struct Root(Option<usize>);

#[derive(Clone, Copy)]
pub(super) enum Where {
    At(Place),
    OwnGpu,
    OwnXpu,
}

/// An operation with the arguments that it has.
#[derive(Clone, Copy)]
pub(super) struct Collective {
    pub operation: Operation,
    pub op: Option<ReduceOp>,
    pub root: Option<usize>,
}

#[derive(Clone, Copy)]
pub(super) struct Case {
    pub collective: Collective,
    pub element: Type,
}

/// A choice as it is written on the command line.
pub(super) fn name(choice: impl ValueEnum) -> String {
    choice.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

fn byte_size(text: &str) -> Result<usize, String> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text.trim()).ok();
    let bytes = bytes.filter(|&bytes| bytes <= MAX_BYTES).map(|bytes| bytes as usize);
    bytes.ok_or_else(|| "expected a size up to 1T, such as 8, 64K or 1.5G".to_owned())
}

fn place(text: &str) -> leancomm::Result<Where> {
    match text.trim().to_ascii_lowercase().as_str() {
        "cuda" => Ok(Where::OwnGpu),
        "xpu" => Ok(Where::OwnXpu),
        _ => text.parse().map(Where::At),
    }
}

fn root(text: &str) -> Result<Root, String> {
    match text.trim() {
        all if all.eq_ignore_ascii_case("all") => Ok(Root(None)),
        rank => rank
            .parse()
            .map(|rank| Root(Some(rank)))
            .map_err(|_| "expected a rank, or all".to_owned()),
    }
}

impl Operation {
    /// The operation that moves the same elements between the same ranks.
    pub fn pattern(self) -> Self {
        match self {
            Self::Isendrecv => Self::Sendrecv,
            Self::BroadcastVec => Self::Broadcast,
            Self::AllgatherVec => Self::Allgatherv,
            Self::AlltoallVec => Self::Alltoallv,
            other => other,
        }
    }

    /// Whether it works on host memory on every place.
    pub fn has_vecs(self) -> bool {
        matches!(self, Self::BroadcastVec | Self::AllgatherVec | Self::AlltoallVec)
    }
}

impl Options {
    /// The GPUs that nccl-tests would use in one process.
    pub(super) fn gpus(&self) -> usize {
        self.ngpus.unwrap_or(1) * self.nthreads.unwrap_or(1)
    }

    pub(super) fn asks_for_all(&self) -> bool {
        self.op == Op::All || self.datatype == Type::All
    }

    pub(super) fn sizes(&self) -> Result<Vec<usize>> {
        if self.operation == Operation::Barrier {
            return Ok(vec![0]);
        }
        let first = self.minbytes.unwrap_or(self.maxbytes.map_or(8, |last| last.min(8)));
        let last = self.maxbytes.unwrap_or(first.max(32 << 20));
        ensure!(first <= last, "-b ({first} bytes) is above -e ({last} bytes)");
        ensure!(self.stepbytes != Some(0), "-i must be above 0");

        let next = |&bytes: &usize| match (self.stepfactor, self.stepbytes) {
            (Some(1), step) | (None, step @ Some(_)) => Some(bytes + step.unwrap_or(1 << 20)),
            (factor, _) => Some(bytes.checked_mul(factor.unwrap_or(2) as usize)?.max(1)),
        };
        let sizes = std::iter::successors(Some(first), next).take_while(|&bytes| bytes <= last);
        let sizes: Vec<_> = sizes.take(MAX_SIZES + 1).collect();
        ensure!(
            sizes.len() <= MAX_SIZES,
            "that is more than {MAX_SIZES} sizes; raise -i or use -f"
        );
        Ok(sizes)
    }

    pub(super) fn cases(&self, ranks: usize) -> Result<Vec<Case>> {
        use Operation::*;
        let operation = self.operation;
        if operation == Barrier {
            return Ok(vec![Case {
                collective: Collective { operation, op: None, root: None },
                element: Type::U8,
            }]);
        }
        let (mut ops, mut roots) = (vec![None], vec![None]);
        if matches!(operation, Allreduce | Reduce | ReduceScatter) {
            let all = [ReduceOp::Sum, ReduceOp::Prod, ReduceOp::Min, ReduceOp::Max, ReduceOp::Avg];
            ops = all
                .into_iter()
                .chain(BIT_OPS.into_iter().filter(|_| self.op != Op::All))
                .filter(|op| self.op == Op::All || op.to_string() == name(self.op))
                .map(Some)
                .collect();
        }
        if matches!(operation, Broadcast | BroadcastVec | Reduce | Gather | Scatter) {
            roots = (0..ranks)
                .filter(|&root| self.root.0.is_none_or(|chosen| chosen == root))
                .map(Some)
                .collect();
        }
        let collectives: Vec<_> = ops
            .iter()
            .flat_map(|&op| roots.iter().map(move |&root| Collective { operation, op, root }))
            .collect();
        ensure!(!collectives.is_empty(), "-r must be below the number of ranks, {ranks}");

        let chosen = |&element: &Type| match self.datatype {
            Type::All => !matches!(element, Type::All | Type::I16 | Type::U16),
            only => element == only,
        };
        let elements = Type::value_variants().iter().copied().filter(chosen);
        let cases = elements.flat_map(|element| {
            collectives.iter().map(move |&collective| Case { collective, element })
        });
        let cases: Vec<_> = cases.filter(Case::is_defined).collect();
        let needed = if self.op == Op::Avg { "a floating-point" } else { "an integer" };
        ensure!(!cases.is_empty(), "-o {} needs {needed} type for -d", name(self.op));
        Ok(cases)
    }
}

impl Case {
    fn is_defined(&self) -> bool {
        let is_float = matches!(self.element, Type::F16 | Type::Bf16 | Type::F32 | Type::F64);
        self.collective
            .op
            .is_none_or(|op| if is_float { !BIT_OPS.contains(&op) } else { op != ReduceOp::Avg })
    }
}
