//! The reduction loop.
//!
//! A *tile* is a fixed number of elements, few enough to stay in registers while the same tile of
//! every input is reduced into it. So each input is read once and each output written once.

use super::number::{Accumulator, Number, Operator, each};

/// One reduction, in raw memory.
#[derive(Clone, Copy)]
pub struct Reduction<'a> {
    /// One input for each rank, in rank order.
    pub inputs: &'a [*mut u8],
    /// Where the result goes. It may be one of the inputs.
    pub output: *mut u8,
    pub bytes: usize,
    /// If set, the result also overwrites every input except the one with this index.
    pub write_back_except: Option<usize>,
}

/// Reduces in tiles of `WIDTH` elements, or more if they are bytes, and what remains in narrower ones.
///
/// # Safety
///
/// As [`Kernel::run`](crate::Kernel::run).
#[inline(always)]
pub(super) unsafe fn reduce<N: Number, O: Operator, const WIDTH: usize>(reduction: &Reduction<'_>) {
    // SAFETY: the caller's promise.
    unsafe {
        let done = if size_of::<N>() == 1 { whole_tiles::<N, O, 128>(*reduction, 0) } else { 0 };
        let done = whole_tiles::<N, O, WIDTH>(*reduction, done);
        let done = whole_tiles::<N, O, 8>(*reduction, done);
        whole_tiles::<N, O, 1>(*reduction, done);
    }
}

/// Reduces from the byte `offset` on, while whole tiles remain. Returns where it stopped.
#[inline(always)]
unsafe fn whole_tiles<N: Number, O: Operator, const WIDTH: usize>(
    Reduction { inputs, output, bytes, write_back_except }: Reduction<'_>,
    mut offset: usize,
) -> usize {
    while bytes - offset >= size_of::<[N; WIDTH]>() {
        // SAFETY: the tile ends within `bytes`, for which the caller vouches. All of its inputs
        // are read before any output is written, so the two may coincide.
        unsafe {
            let tile_of = |buffer: *mut u8| buffer.add(offset).cast::<[N; WIDTH]>();
            let mut so_far = N::widen(tile_of(inputs[0]).read_unaligned());
            for &input in &inputs[1..] {
                let next = N::widen(tile_of(input).read_unaligned());
                for lane in 0..WIDTH {
                    so_far[lane] = O::combine(so_far[lane], next[lane]);
                }
            }
            if O::AVERAGES {
                so_far = Accumulator::averaged(so_far, inputs.len());
            }
            let result = N::narrow(each(so_far, Accumulator::canonical));

            tile_of(output).write_unaligned(result);
            if let Some(spared) = write_back_except {
                for (index, &input) in inputs.iter().enumerate() {
                    if index != spared {
                        tile_of(input).write_unaligned(result);
                    }
                }
            }
        }
        offset += size_of::<[N; WIDTH]>();
    }
    offset
}
