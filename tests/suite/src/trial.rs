//! One operation with its buffers, and what they must hold afterwards.

use fastrand::Rng;
use leancomm::{BufMut, CommContext, DeviceBuffer, Group, HostBuffer, Place, ReduceOp, Result};

use super::lacking::Lacking;
use super::{BIT_OPS, OPS, Reference};

#[derive(Clone, Copy, Debug)]
enum Kind {
    Allreduce,
    AllreduceInto,
    Broadcast,
    Reduce,
    Allgather,
    AllgatherInPlace,
    Allgatherv,
    ReduceScatter,
    ReduceScatterInPlace,
    Alltoall,
    Alltoallv,
    Gather,
    Scatter,
    /// From the root to one rank, which may be the root.
    Message,
    /// From each rank to the one that is some way on.
    Shift,
}

/// How many kinds of operation a group can have.
pub const GROUP_KINDS: usize = 15;

const ALL: [Kind; GROUP_KINDS] = {
    use Kind::*;
    [
        Allreduce,
        AllreduceInto,
        Broadcast,
        Reduce,
        Allgather,
        AllgatherInPlace,
        Allgatherv,
        ReduceScatter,
        ReduceScatterInPlace,
        Alltoall,
        Alltoallv,
        Gather,
        Scatter,
        Message,
        Shift,
    ]
};

pub(super) trait Contents<T>: BufMut<Element = T> + Sized {
    fn contents(self) -> Result<Vec<T>>;
}

pub(super) trait Holder<T>: Contents<T> + 'static {
    fn holding(place: Place, elements: Vec<T>) -> Self;
}

macro_rules! holders {
    ($($holder:ident: $new:expr, $read:expr;)*) => {$(
        impl<T: Reference> Holder<T> for $holder<T> {
            fn holding(place: Place, elements: Vec<T>) -> Self {
                $new(place, elements)
            }
        }
        impl<T: Reference> Contents<T> for $holder<T> {
            fn contents(self) -> Result<Vec<T>> {
                $read(self)
            }
        }
    )*};
}
holders! {
    Vec: |_, elements| elements, Ok;
    HostBuffer: |_, elements| HostBuffer::from(elements), HostBuffer::into_vec;
    DeviceBuffer: |place, elements: Vec<T>| DeviceBuffer::from_slice(place, &elements).unwrap(), |buffer: Self| buffer.to_vec();
}

pub(super) struct Setting<'a> {
    pub comm: &'a CommContext,
    pub hosts: &'a [Vec<usize>],
    pub lacking: &'a Lacking,
    pub kind: usize,
    /// In a block.
    pub bytes: usize,
    pub seed: u64,
}

pub(super) trait Trial {
    fn call(&mut self, comm: &CommContext) -> Result<()>;
    fn add_to<'a>(&'a mut self, group: Group<'a>) -> Group<'a>;
    fn verify(self: Box<Self>) -> Result<()>;
}

pub(super) struct Prepared<T, B> {
    kind: Kind,
    op: ReduceOp,
    root: usize,
    /// Where this rank sends a message, and from where it gets one.
    peers: [Option<usize>; 2],
    counts: [Vec<usize>; 2],
    src: B,
    dst: B,
    expected: [Vec<T>; 2],
    title: String,
}

pub(super) fn prepare<T: Reference, B: Holder<T>>(setting: &Setting<'_>) -> Box<dyn Trial> {
    use Kind::*;
    let reduces = matches!(
        ALL[setting.kind],
        Allreduce | AllreduceInto | Reduce | ReduceScatter | ReduceScatterInPlace
    );
    if reduces && setting.lacking.contains::<T>(ReduceOp::Sum) {
        return prepare::<f32, DeviceBuffer<f32>>(setting);
    }
    let hold = |place, elements| Ok(B::holding(place, elements));
    Box::new(work_out::<T>(setting).moved_to([setting.comm.place(); 2], hold).unwrap())
}

impl<T> Prepared<T, Vec<T>> {
    /// Puts `src` and `dst` into these `places`.
    pub fn moved_to<P, B>(
        self,
        [for_src, for_dst]: [P; 2],
        hold: impl Fn(P, Vec<T>) -> Result<B>,
    ) -> Result<Prepared<T, B>> {
        let Self { kind, op, root, peers, counts, src, dst, expected, title } = self;
        let (src, dst) = (hold(for_src, src)?, hold(for_dst, dst)?);
        Ok(Prepared { kind, op, root, peers, counts, src, dst, expected, title })
    }
}

pub(super) fn work_out<T: Reference>(
    &Setting { comm, hosts, lacking, kind, bytes, seed }: &Setting<'_>,
) -> Prepared<T, Vec<T>> {
    let (own, size, kind, len) = (comm.rank(), comm.size(), ALL[kind], bytes / size_of::<T>());
    let mut rng = Rng::with_seed(seed);
    let (root, other) = (rng.usize(..size), rng.usize(..size));
    let ops = [&OPS[..], if comm.place() == Place::Cpu { &BIT_OPS } else { &[] }].concat();
    let op = rng
        .choice(ops)
        .filter(|&op| {
            T::reduce(op, &[T::zeroed()], &[vec![0]]).is_some() && !lacking.contains::<T>(op)
        })
        .unwrap_or(ReduceOp::Sum);
    // NCCL promises no order of rounding, and may divide before it adds.
    let is_exact = comm.place() == Place::Cpu;
    let op = if !is_exact && op == ReduceOp::Avg && !size.is_power_of_two() {
        ReduceOp::Sum
    } else {
        op
    };

    let random =
        |from: usize, to: usize| Rng::with_seed(seed ^ (from as u64) << 40 ^ (to as u64) << 20);
    let count = |from, to| match kind {
        Kind::Allgatherv | Kind::Alltoallv => {
            [0, len, random(from, to).usize(..=len)][random(to, from).usize(..3)]
        }
        _ => len,
    };
    // What one rank has for another. Where it has one block for all, that is the one for rank 0.
    let block = |from, to| {
        let mut rng = random(from, to);
        (0..count(from, to))
            .map(|_| if is_exact { T::random(&mut rng) } else { T::small(rng.u8(1..3)) })
            .collect::<Vec<_>>()
    };
    let reduced = |to| {
        let (blocks, mut column): (Vec<_>, _) =
            ((0..size).map(|from| block(from, to)).collect(), Vec::new());
        let element = |index| {
            column.clear();
            column.extend(blocks.iter().map(|block: &Vec<T>| block[index]));
            T::reduce(op, &column, hosts).unwrap()
        };
        (0..len).map(element).collect::<Vec<_>>()
    };
    let from_all = |to| (0..size).flat_map(|from| block(from, to)).collect::<Vec<_>>();
    let for_all = || (0..size).flat_map(|to| block(own, to)).collect::<Vec<_>>();
    let peers = match kind {
        Kind::Shift => [Some((own + other) % size), Some((own + size - other) % size)],
        _ => [(own == root).then_some(other), (own == other).then_some(root)],
    };

    let (mut in_place, nothing) = (None, Vec::new);
    let (src, result) = match kind {
        Kind::Allreduce | Kind::Broadcast | Kind::Reduce => {
            let before = in_place.insert(block(own, 0));
            match kind {
                Kind::Broadcast => (nothing(), block(root, 0)),
                Kind::Reduce if own != root => (nothing(), before.clone()),
                _ => (nothing(), reduced(0)),
            }
        }
        Kind::AllreduceInto => (block(own, 0), reduced(0)),
        Kind::Allgather | Kind::Allgatherv => (block(own, 0), from_all(0)),
        Kind::AllgatherInPlace => {
            in_place.insert(vec![T::small(9); size * len])[own * len..][..len]
                .copy_from_slice(&block(own, 0));
            (nothing(), from_all(0))
        }
        Kind::ReduceScatterInPlace => {
            let mut after = in_place.insert(for_all()).clone();
            after[own * len..][..len].copy_from_slice(&reduced(own));
            (nothing(), after)
        }
        Kind::ReduceScatter => (for_all(), reduced(own)),
        Kind::Alltoall | Kind::Alltoallv => (for_all(), from_all(own)),
        // A buffer that is ignored may have any length.
        Kind::Gather if own != root => (block(own, 0), vec![T::small(9); own % 2]),
        Kind::Gather => (block(own, 0), from_all(0)),
        Kind::Scatter => {
            (if own == root { for_all() } else { vec![T::small(9); own % 2] }, block(root, own))
        }
        Kind::Message | Kind::Shift => {
            (block(own, 0), peers[1].map_or_else(nothing, |from| block(from, 0)))
        }
    };
    let to = if matches!(kind, Kind::Alltoallv) { own } else { 0 };
    Prepared {
        kind,
        op,
        root,
        peers,
        counts: [
            (0..size).map(|to| count(own, to)).collect(),
            (0..size).map(|from| count(from, to)).collect(),
        ],
        dst: in_place.unwrap_or_else(|| vec![T::small(9); result.len()]),
        expected: [src.clone(), result],
        src,
        title: format!(
            "{kind:?}({op}, root {root}, {len} x {}) on rank {own} of {size}, seed {seed}",
            std::any::type_name::<T>()
        ),
    }
}

/// The same call on a context or on a group.
macro_rules! collective {
    ($this:ident, $on:expr, $messages:expr) => {{
        let Prepared { src, dst, counts, .. } = $this;
        match $this.kind {
            Kind::Allreduce => $on.allreduce(dst, $this.op),
            Kind::AllreduceInto => $on.allreduce_into(src, dst, $this.op),
            Kind::Broadcast => $on.broadcast(dst, $this.root),
            Kind::Reduce => $on.reduce(dst, $this.op, $this.root),
            Kind::Allgather => $on.allgather(src, dst),
            Kind::AllgatherInPlace => $on.allgather_in_place(dst),
            Kind::ReduceScatterInPlace => $on.reduce_scatter_in_place(dst, $this.op),
            Kind::Allgatherv => $on.allgatherv(src, dst, &counts[1]),
            Kind::ReduceScatter => $on.reduce_scatter(src, dst, $this.op),
            Kind::Alltoall => $on.alltoall(src, dst),
            Kind::Alltoallv => $on.alltoallv(src, &counts[0], dst, &counts[1]),
            Kind::Gather => $on.gather(src, dst, $this.root),
            Kind::Scatter => $on.scatter(src, dst, $this.root),
            Kind::Message | Kind::Shift => $messages(src, dst),
        }
    }};
}

impl<T: Reference, B: Contents<T>> Trial for Prepared<T, B> {
    fn call(&mut self, comm: &CommContext) -> Result<()> {
        let peers = self.peers;
        collective!(self, comm, |src: &B, dst: &mut B| match peers {
            [Some(to), Some(from)] => comm.group().recv(dst, from).send(src, to).launch(),
            [Some(to), None] => comm.send(src, to),
            [None, from] => from.map_or(Ok(()), |from| comm.recv(dst, from)),
        })
    }

    fn add_to<'a>(&'a mut self, group: Group<'a>) -> Group<'a> {
        let [to, from] = self.peers;
        collective!(self, group, |src: &'a B, dst: &'a mut B| {
            let group = to.into_iter().fold(group, |group, to| group.send(src, to));
            if let Some(from) = from { group.recv(dst, from) } else { group }
        })
    }

    fn verify(self: Box<Self>) -> Result<()> {
        for ((name, buffer), expected) in
            [("src", self.src), ("dst", self.dst)].into_iter().zip(self.expected)
        {
            let got = buffer.contents()?;
            if let Some(index) =
                (0..expected.len()).find(|&index| !got[index].same(expected[index]))
            {
                panic!(
                    "{}: {name}[{index}] is {:?}, not {:?}",
                    self.title, got[index], expected[index]
                );
            }
        }
        Ok(())
    }
}
