//! The operations that no group has, and those on slices with a type at run time.

use std::ops::Range;

use fastrand::Rng;
use leancomm::{BufMut, DataType, DeviceBuffer, HostBuffer, Place, ReduceOp, Result, Typed};

use super::reference::{float8, largest_float8, to_float8};
use super::trial::Setting;
use super::{BIT_OPS, OPS, Reference};

/// How many kinds there are here.
pub const STANDALONE_KINDS: usize = 6;

/// `has_isend` says whether the context allows it.
pub(super) fn run(setting: &Setting<'_>, kind: usize, has_isend: bool) -> Result<()> {
    match (kind, setting.comm.place()) {
        (0, Place::Cpu) => messages::<HostBuffer<u8>>(setting, has_isend),
        (0, _) => messages::<DeviceBuffer<u8>>(setting, has_isend),
        (1, Place::Cpu) => typed_reduction::<HostBuffer<u8>>(setting),
        (1, _) => typed_reduction::<DeviceBuffer<u8>>(setting),
        (2, _) => super::registered::run(setting),
        _ => vec_call(setting, kind - 3),
    }
}

/// An owned buffer of bytes, on either place.
trait Flat: Sized {
    fn holding(place: Place, bytes: Vec<u8>) -> Self;
    /// Slices of these lengths, one after the other from `start` on.
    fn cut(&mut self, start: usize, lens: &[usize]) -> Vec<impl BufMut<Element = u8>>;
    fn part(&self, range: Range<usize>) -> Result<Vec<u8>>;
}

macro_rules! flat {
    ($($buffer:ident: $new:expr, $read:expr;)*) => {$(
        impl Flat for $buffer<u8> {
            fn holding(place: Place, bytes: Vec<u8>) -> Self {
                $new(place, bytes)
            }
            fn cut(&mut self, start: usize, lens: &[usize]) -> Vec<impl BufMut<Element = u8>> {
                let (mut rest, mut slices) = (self.slice_mut(start..).unwrap(), Vec::new());
                for &len in lens {
                    let (first, others) = rest.into_split_at(len).unwrap();
                    slices.push(first);
                    rest = others;
                }
                slices
            }
            fn part(&self, range: Range<usize>) -> Result<Vec<u8>> {
                $read(self.slice(range)?)
            }
        }
    )*};
}
flat! {
    HostBuffer: |_, bytes| HostBuffer::from(bytes), |slice: leancomm::HostSlice<'_, u8>| slice.read().map(Vec::from);
    DeviceBuffer: |place, bytes: Vec<u8>| DeviceBuffer::from_slice(place, &bytes).unwrap(), |slice: leancomm::DeviceSlice<'_, u8>| slice.to_vec();
}

fn random_bytes(seed: u64, rank: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Rng::with_seed(seed ^ (rank as u64) << 40).fill(&mut bytes);
    bytes
}

/// Each rank sends a few slices of one buffer some way on, and receives them into slices of another.
fn messages<B: Flat>(
    &Setting { comm, bytes, seed, .. }: &Setting<'_>,
    has_isend: bool,
) -> Result<()> {
    let (own, size, mut rng) = (comm.rank(), comm.size(), Rng::with_seed(seed));
    let (shift, is_on_cpu) = (rng.usize(..size), comm.place() == Place::Cpu);
    let (to, from) = ((own + shift) % size, (own + size - shift) % size);
    let lens: Vec<_> = (0..rng.usize(1..5))
        .map(|index| if index == 0 { bytes } else { rng.usize(..=bytes) })
        .collect();
    let tags: Vec<_> = lens.iter().map(|_| [0, 0, 1, u32::MAX][rng.usize(..4)]).collect();
    let total = lens.iter().sum();
    let mut sent = B::holding(comm.place(), random_bytes(seed, own, total));
    let mut received = B::holding(comm.place(), vec![9; total]);
    let (sources, mut targets) = (sent.cut(0, &lens), received.cut(0, &lens));

    let (mut events, mut own_rng) = (Vec::new(), Rng::with_seed(seed.wrapping_add(own as u64)));
    if has_isend && (is_on_cpu || shift != 0) {
        // On the CPU only the order within a tag matters.
        let mut order: Vec<_> = (0..lens.len()).collect();
        order.sort_by_key(|&index| std::cmp::Reverse(if is_on_cpu { tags[index] } else { 0 }));
        let receives_first = own_rng.bool();
        for is_receiving in [receives_first, !receives_first] {
            for (index, &posted) in order.iter().enumerate() {
                // Once its own sends are open, a rank may also block.
                let may_block = is_receiving && !receives_first && tags[posted] == 0 && shift != 0;
                match is_receiving {
                    false => events.push(comm.isend(&sources[index], to, tags[index])?),
                    true if may_block && own_rng.bool() => comm.recv(&mut targets[posted], from)?,
                    true => events.push(comm.irecv(&mut targets[posted], from, tags[posted])?),
                }
            }
        }
    } else {
        let group = sources.iter().fold(comm.group(), |group, source| group.send(source, to));
        targets.iter_mut().fold(group, |group, target| group.recv(target, from)).launch()?;
    }
    drop((sources, targets));
    let got = received.part(0..total)?;
    assert!(
        got == random_bytes(seed, from, total),
        "messages of {lens:?} with tags {tags:?} on rank {own}, seed {seed}"
    );
    events.iter().try_for_each(leancomm::Event::synchronize)
}

/// An allreduce of bool or fp8 in the middle of a buffer.
fn typed_reduction<B: Flat>(&Setting { comm, hosts, bytes, seed, .. }: &Setting<'_>) -> Result<()> {
    let (len, is_on_cpu, mut rng) =
        (bytes.min(20_000), comm.place() == Place::Cpu, Rng::with_seed(seed));
    let data_type = [DataType::Bool, DataType::F8E4M3, DataType::F8E5M2][rng.usize(..3)];
    // BKCL has no fp8.
    let data_type = if matches!(comm.place(), Place::Xpu(_)) { DataType::Bool } else { data_type };
    // NCCL promises no order of rounding, and a product could leave `f32`'s range.
    let others = match data_type {
        _ if !is_on_cpu => &[][..],
        DataType::Bool => &BIT_OPS,
        _ => &[OPS[0], OPS[4]],
    };
    let op = rng.choice([&[ReduceOp::Min, ReduceOp::Max], others].concat()).unwrap();
    let input = |rank| {
        let finite = |bits: u8| bits & 0x80 | (1 + (bits & 0x7f) % largest_float8(data_type));
        let element = |bits| if data_type == DataType::Bool { bits % 2 } else { finite(bits) };
        random_bytes(seed, rank, len).into_iter().map(element).collect::<Vec<_>>()
    };
    let inputs: Vec<_> = (0..comm.size()).map(input).collect();
    let result = |index: usize| {
        let column = inputs.iter().map(|input| input[index]);
        if data_type == DataType::Bool {
            return u8::reduce(op, &column.collect::<Vec<_>>(), hosts).unwrap();
        }
        let wide: Vec<_> = column.map(|bits| float8(data_type, bits)).collect();
        to_float8(data_type, f32::reduce(op, &wide, hosts).unwrap())
    };
    let padded = |middle: &[u8]| [&[7; 3], middle, &[7; 2]].concat();
    let mut buffer = B::holding(comm.place(), padded(&inputs[comm.rank()]));
    comm.allreduce(&mut Typed::new(&mut buffer.cut(3, &[len])[0], data_type)?, op)?;
    let expected = padded(&(0..len).map(result).collect::<Vec<_>>());
    assert!(buffer.part(0..len + 5)? == expected, "{op} of {len} x {data_type}, seed {seed}");
    Ok(())
}

fn vec_call(&Setting { comm, bytes, seed, .. }: &Setting<'_>, kind: usize) -> Result<()> {
    let (own, size) = (comm.rank(), comm.size());
    let block = |from: usize, to: usize| -> Vec<i16> {
        let mut rng = Rng::with_seed(seed ^ (from as u64) << 40 ^ (to as u64) << 20);
        let len = [0, bytes / 2, rng.usize(..=bytes / 2)][rng.usize(..3)];
        (0..len).map(|_| rng.i16(..)).collect()
    };
    let from_all = |to| (0..size).map(|from| block(from, to)).collect::<Vec<_>>();
    let lens = |blocks: &[Vec<i16>]| blocks.iter().map(Vec::len).collect::<Vec<_>>();
    let is_right = match kind {
        0 => {
            let (root, mut data) = (seed as usize % size, block(own, 0));
            comm.broadcast_vec(&mut data, root).map(|()| data == block(root, 0))
        }
        1 => comm.allgather_vec(&block(own, 0)).map(|all| all == from_all(0)),
        _ => {
            let (sent, expected) =
                ((0..size).map(|to| block(own, to)).collect::<Vec<_>>(), from_all(own));
            comm.alltoall_vec(&sent.concat(), &lens(&sent))
                .map(|got| got == (expected.concat(), lens(&expected)))
        }
    };
    assert!(
        is_right?,
        "the _vec call {kind} of {bytes} bytes on rank {own} of {size}, seed {seed}"
    );
    Ok(())
}
