//! The operations that are timed, with their buffers and their right results.

use anyhow::{Result, ensure};
use leancomm::{CommContext, HostBuffer, ReduceOp::Sum};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Case {
    Allreduce,
    AllreduceInto,
    Broadcast,
    Reduce,
    Allgather,
    Allgatherv,
    ReduceScatter,
    Alltoall,
    Alltoallv,
    Gather,
    Scatter,
    /// One message, from the root to the next rank. With two ranks they play ping-pong.
    SendRecv,
    /// All send to the next rank at once.
    Exchange,
    /// The same by `irecv`, `isend` and a wait for both, with tag 0.
    Isend,
    /// The same with another tag.
    IsendTagged,
}

/// One case at one size, which is that of the larger buffer.
pub struct Call<'a> {
    pub case: Case,
    /// The elements in a block, on average.
    pub count: usize,
    /// The blocks in `dst`, and for `alltoallv` also in `src`.
    pub counts: Vec<usize>,
    /// The counts again, and where each block starts, as MPI wants them.
    pub for_mpi: [Vec<i32>; 2],
    pub src: &'a [f32],
    pub dst: &'a mut [f32],
    /// What the cases with `isend` use in place of those two.
    owned: Option<[HostBuffer<f32>; 2]>,
    /// The addresses of the buffers that are in use, for the peer.
    pub addresses: (*const f32, *mut f32),
}

pub trait Contender {
    const IS_A_FLOOR: bool = false;

    fn run(&self, call: &mut Call<'_>, root: usize) -> Result<()>;
}

impl Contender for CommContext {
    #[inline]
    fn run(&self, call: &mut Call<'_>, root: usize) -> Result<()> {
        let (src, dst, counts, own, size) =
            (call.src, &mut *call.dst, &call.counts, self.rank(), self.size());
        let (next, previous) = (|| (own + 1) % size, || (own + size - 1) % size);
        Ok(match call.case {
            Case::Allreduce => self.allreduce(dst, Sum),
            Case::AllreduceInto => self.allreduce_into(src, dst, Sum),
            Case::Broadcast => self.broadcast(dst, root),
            Case::Reduce => self.reduce(dst, Sum, root),
            Case::Allgather => self.allgather(src, dst),
            Case::Allgatherv => self.allgatherv(src, dst, counts),
            Case::ReduceScatter => self.reduce_scatter(src, dst, Sum),
            Case::Alltoall => self.alltoall(src, dst),
            Case::Alltoallv => self.alltoallv(src, counts, dst, counts),
            Case::Gather => self.gather(src, dst, root),
            Case::Scatter => self.scatter(src, dst, root),
            Case::SendRecv if own == root => self.send(src, next()),
            Case::SendRecv if previous() == root => self.recv(dst, root),
            Case::SendRecv => Ok(()),
            Case::Exchange => self.group().send(src, next()).recv(dst, previous()).launch(),
            Case::Isend | Case::IsendTagged => {
                let [src, dst] = call.owned.as_mut().expect("these cases have them");
                let tag = u32::from(call.case == Case::IsendTagged);
                let events = [self.irecv(dst, previous(), tag)?, self.isend(src, next(), tag)?];
                events.iter().try_for_each(leancomm::Event::synchronize)
            }
        }?)
    }
}

/// Small whole numbers, so that every order of summing gives the same result.
pub fn element(rank: usize, index: usize) -> f32 {
    ((index + 7 * rank) % 251) as f32
}

/// The elements that pass between two ranks. Uneven blocks come in pairs, of a half and of one and a half.
fn between(case: Case, count: usize, [from, to, size]: [usize; 3]) -> usize {
    match (case, if case == Case::Alltoallv { (from + to) % size } else { from }) {
        (Case::Allgatherv | Case::Alltoallv, place) if place % 2 == 1 => count + count / 2,
        (Case::Allgatherv | Case::Alltoallv, place) if place + 1 < size => count - count / 2,
        _ => count,
    }
}

impl<'a> Call<'a> {
    /// `src` has this rank's elements, and `dst` is as long.
    pub fn new(case: Case, comm: &CommContext, src: &'a [f32], dst: &'a mut [f32]) -> Self {
        use Case::*;
        let (own, size) = (comm.rank(), comm.size());
        let owned =
            matches!(case, Isend | IsendTagged).then(|| [(); 2].map(|()| src.to_vec().into()));
        let is_whole = owned.is_some()
            || matches!(case, Allreduce | AllreduceInto | Broadcast | Reduce | SendRecv | Exchange);
        let count = if is_whole { src.len() } else { src.len() / size };
        let counts: Vec<_> =
            (0..size).map(|from| between(case, count, [from, own, size])).collect();
        let src_len = if matches!(case, ReduceScatter | Alltoall | Alltoallv | Scatter) {
            count * size
        } else {
            counts[own]
        };
        let dst_len =
            if is_whole || matches!(case, ReduceScatter | Scatter) { count } else { count * size };
        let starts = (0..size).map(|rank| counts[..rank].iter().sum::<usize>() as i32).collect();
        let for_mpi = [counts.iter().map(|&count| count as i32).collect(), starts];
        let addresses = (src.as_ptr(), dst.as_mut_ptr());
        Self {
            case,
            count,
            counts,
            for_mpi,
            addresses,
            src: &src[..src_len],
            dst: &mut dst[..dst_len],
            owned,
        }
    }

    /// Runs it once on fresh data, and compares the result.
    pub fn check<C: Contender>(
        &mut self,
        comm: &CommContext,
        contender: &C,
        root: usize,
    ) -> Result<()> {
        if C::IS_A_FLOOR {
            return Ok(());
        }
        let (own, size, count, case) = (comm.rank(), comm.size(), self.count, self.case);
        let is_in_place = matches!(case, Case::Allreduce | Case::Broadcast | Case::Reduce);
        if is_in_place {
            self.dst.copy_from_slice(self.src)
        } else {
            self.dst.fill(-1.0)
        }
        if let Some([src, dst]) = &mut self.owned {
            dst.write()?.fill(-1.0);
            self.addresses = (src.read()?.as_ptr(), dst.write()?.as_mut_ptr());
        }
        contender.run(self, root)?;
        if let Some([_, dst]) = self.owned.as_ref() {
            self.dst.copy_from_slice(dst.read()?);
        }

        // Each stretch of the result: its rank, or none for the sum, its offset there and its length.
        let previous = (own + size - 1) % size;
        let offset_in =
            |from| (0..own).map(|to| between(case, count, [from, to, size])).sum::<usize>();
        let stretches: Vec<_> = match case {
            Case::Reduce | Case::Gather if own != root => Vec::new(),
            Case::SendRecv if previous != root => Vec::new(),
            Case::Allreduce | Case::AllreduceInto | Case::Reduce => vec![(None, 0, count)],
            Case::Broadcast => vec![(Some(root), 0, count)],
            Case::SendRecv | Case::Exchange | Case::Isend | Case::IsendTagged => {
                vec![(Some(previous), 0, count)]
            }
            Case::ReduceScatter => vec![(None, own * count, count)],
            Case::Scatter => vec![(Some(root), own * count, count)],
            Case::Allgather | Case::Allgatherv | Case::Gather => {
                (0..size).map(|from| (Some(from), 0, self.counts[from])).collect()
            }
            Case::Alltoall | Case::Alltoallv => {
                (0..size).map(|from| (Some(from), offset_in(from), self.counts[from])).collect()
            }
        };
        let mut rest = &self.dst[..];
        for (from, offset, len) in stretches {
            let right = |index| {
                from.map_or_else(
                    || (0..size).map(|rank| element(rank, index)).sum(),
                    |rank| element(rank, index),
                )
            };
            let period: Vec<f32> = (offset..offset + 251).map(right).collect();
            let got = rest.split_off(..len).expect("the stretches make up dst");
            ensure!(
                got.chunks(251).all(|got| period.starts_with(got)),
                "{case:?} of {count} elements is wrong on rank {own}"
            );
        }
        Ok(())
    }
}
