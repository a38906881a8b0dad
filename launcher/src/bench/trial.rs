//! Timing and checking one case at one size.

use std::time::Instant;

use anyhow::{Context, Result};
use leancomm::half::{bf16, f16};
use leancomm::{CommContext, ReduceOp};

use super::options::{Case, Collective, Options, Type};
use super::pattern::{Pattern, Value};

pub struct Row {
    pub case: Case,
    pub bytes: usize,
    pub count: usize,
    pub out_of_place: Timing,
    pub in_place: Timing,
}

pub struct Timing {
    /// For one call, averaged over the ranks.
    pub micros: f64,
    /// Wrong elements on all ranks, if they were checked.
    pub wrong: Option<u64>,
}

pub fn measure(comm: &CommContext, options: &Options, case: Case, bytes: usize) -> Result<Row> {
    let measure = match case.element {
        Type::F16 => measure_as::<f16>,
        Type::Bf16 => measure_as::<bf16>,
        Type::F32 => measure_as::<f32>,
        Type::F64 => measure_as::<f64>,
        Type::I8 => measure_as::<i8>,
        Type::U8 => measure_as::<u8>,
        Type::I32 => measure_as::<i32>,
        Type::U32 => measure_as::<u32>,
        Type::I64 => measure_as::<i64>,
        Type::U64 => measure_as::<u64>,
        Type::All => unreachable!("a case has one type"),
    };
    measure(comm, options, case, bytes)
}

fn measure_as<T: Value>(
    comm: &CommContext,
    options: &Options,
    case: Case,
    bytes: usize,
) -> Result<Row> {
    let count = bytes / size_of::<T>();
    let buffer = || {
        let mut buffer = Vec::new();
        buffer
            .try_reserve_exact(count)
            .with_context(|| format!("cannot allocate {bytes} bytes; lower -e"))?;
        buffer.resize(count, T::zeroed());
        anyhow::Ok(buffer)
    };
    let mut trial =
        Trial { comm, options, collective: case.collective, src: buffer()?, dst: buffer()? };
    let (out_of_place, in_place) = (trial.run(false)?, trial.run(true)?);
    Ok(Row { case, bytes: count * size_of::<T>(), count, out_of_place, in_place })
}

struct Trial<'a, T> {
    comm: &'a CommContext,
    options: &'a Options,
    collective: Collective,
    src: Vec<T>,
    dst: Vec<T>,
}

impl<T: Value> Trial<'_, T> {
    fn run(&mut self, in_place: bool) -> Result<Timing> {
        let (comm, options) = (self.comm, self.options);
        self.prepare(in_place, 0);
        (0..options.warmup_iters).try_for_each(|_| self.call(in_place))?;
        comm.barrier()?;
        let start = Instant::now();
        (0..options.iters).try_for_each(|_| self.call(in_place))?;
        let mut micros = [start.elapsed().as_secs_f64() * 1e6 / f64::from(options.iters)];
        comm.allreduce(&mut micros, ReduceOp::Avg)?;

        let mut wrong = 0;
        for round in 1..=options.check {
            let pattern = self.prepare(in_place, round);
            self.call(in_place)?;
            wrong += pattern.count_wrong(&self.dst);
        }
        let mut everywhere = [wrong];
        comm.allreduce(&mut everywhere, ReduceOp::Sum)?;
        // That sum came from the library under test, so it cannot clear this rank's own count.
        Ok(Timing {
            micros: micros[0],
            wrong: (options.check > 0).then_some(wrong.max(everywhere[0])),
        })
    }

    fn prepare(&mut self, in_place: bool, round: u32) -> Pattern<T> {
        let pattern = Pattern::new(self.collective, self.comm.rank(), self.comm.size(), round);
        if in_place {
            pattern.fill(&mut self.dst);
        } else {
            pattern.fill(&mut self.src);
            self.dst.fill(T::zeroed());
        }
        pattern
    }

    fn call(&mut self, in_place: bool) -> leancomm::Result<()> {
        match self.collective {
            Collective::Allreduce(op) if in_place => self.comm.allreduce(&mut self.dst, op),
            Collective::Allreduce(op) => self.comm.allreduce_into(&self.src, &mut self.dst, op),
            Collective::Broadcast { root } => {
                // Out of place, the root's result is a copy as well, as it is with NCCL.
                if !in_place && root == self.comm.rank() {
                    self.dst.copy_from_slice(&self.src);
                }
                self.comm.broadcast(&mut self.dst, root)
            }
            Collective::Barrier => self.comm.barrier(),
        }
    }
}
