//! Timing and checking one case at one size.

use anyhow::Result;
use leancomm::ErrorKind::InvalidArgument;
use leancomm::half::{bf16, f16};
use leancomm::{CommContext, DeviceBuffer, HostBuffer, Place, ReduceOp};

use super::buffers::{Buffers, zeros};
use super::device::OnDevice;
use super::options::{Case, Operation, Options, Type};
use super::pattern::{Pattern, Value};
use super::shape::{DESTINATION, Location, Shape};

pub struct Row {
    pub case: Case,
    pub bytes: usize,
    pub count: usize,
    /// Out of place and in place, where the operation has that form.
    pub timings: [Option<Timing>; 2],
}

pub struct Timing {
    /// For one call, averaged over the ranks.
    pub micros: f64,
    /// Wrong elements on all ranks, if they were checked.
    pub wrong: Option<u64>,
}

pub struct Trial<'a> {
    /// The context under test.
    pub comm: &'a CommContext,
    /// A context on the CPU, for gathering the figures.
    pub host: &'a CommContext,
    pub options: &'a Options,
    pub case: Case,
}

impl Trial<'_> {
    /// `None` for a reduction that the place lacks, if the flags asked for `all`.
    pub fn measure(&self, bytes: usize) -> Result<Option<Row>> {
        match self.case.element {
            Type::F16 => self.measure_as::<f16>(bytes),
            Type::Bf16 => self.measure_as::<bf16>(bytes),
            Type::F32 => self.measure_as::<f32>(bytes),
            Type::F64 => self.measure_as::<f64>(bytes),
            Type::I8 => self.measure_as::<i8>(bytes),
            Type::U8 => self.measure_as::<u8>(bytes),
            Type::I32 => self.measure_as::<i32>(bytes),
            Type::U32 => self.measure_as::<u32>(bytes),
            Type::I64 => self.measure_as::<i64>(bytes),
            Type::U64 => self.measure_as::<u64>(bytes),
            Type::I16 => self.measure_as::<i16>(bytes),
            Type::U16 => self.measure_as::<u16>(bytes),
            Type::All => unreachable!("a case has one type"),
        }
    }

    /// An XPU's reductions depend on its SDK. All ranks get the same answer.
    fn is_left_out<T: Value>(&self) -> Result<bool> {
        let (Some(op), place @ Place::Xpu(_)) = (self.case.collective.op, self.comm.place()) else {
            return Ok(false);
        };
        match self.comm.allreduce(&mut DeviceBuffer::<T>::zeros(place, 0)?, op) {
            Err(error) if error.kind() == InvalidArgument && self.options.asks_for_all() => {
                Ok(true)
            }
            outcome => Ok(outcome.map(|()| false)?),
        }
    }

    fn measure_as<T: Value>(&self, bytes: usize) -> Result<Option<Row>> {
        if self.is_left_out::<T>()? {
            return Ok(None);
        }
        let shape = Shape::new(self.case.collective, self.comm, bytes / size_of::<T>());
        let operation = self.case.collective.operation;
        let vecs = || anyhow::Ok([zeros::<T>(shape.lens()[0])?, zeros(shape.lens()[1])?]);
        let timings = match self.comm.place() {
            place if place != Place::Cpu && !operation.has_vecs() => {
                self.both_ways(OnDevice::<T>::new(place, shape.lens())?, &shape)?
            }
            _ if operation == Operation::Isendrecv => {
                self.both_ways(vecs()?.map(HostBuffer::from), &shape)?
            }
            _ => self.both_ways(vecs()?, &shape)?,
        };
        Ok(Some(Row {
            case: self.case,
            bytes: shape.total * size_of::<T>(),
            count: shape.count,
            timings,
        }))
    }

    fn both_ways<T: Value>(
        &self,
        mut buffers: impl Buffers<T>,
        shape: &Shape,
    ) -> Result<[Option<Timing>; 2]> {
        let out_of_place = self.run(&mut buffers, shape, false)?;
        Ok([
            Some(out_of_place),
            shape.can_be_in_place().then(|| self.run(&mut buffers, shape, true)).transpose()?,
        ])
    }

    fn run<T: Value, B: Buffers<T>>(
        &self,
        buffers: &mut B,
        shape: &Shape,
        in_place: bool,
    ) -> Result<Timing> {
        let Self { comm, host, options, .. } = *self;
        let calls = |buffers: &mut B, times: u32| {
            (0..times).try_for_each(|_| buffers.call(comm, shape, in_place))
        };
        let [input, (output, result)] = shape.places(comm.rank(), in_place);
        self.prepare(buffers, &input, 0)?;
        calls(buffers, options.warmup_iters)?;
        comm.barrier()?;
        let seconds = buffers.time(comm, |buffers| calls(buffers, options.iters))?;
        let mut micros = [seconds * 1e6 / f64::from(options.iters)];
        host.allreduce(&mut micros, ReduceOp::Avg)?;

        let mut wrong = 0;
        for round in 1..=options.check {
            let pattern = self.prepare(buffers, &input, round)?;
            calls(buffers, 1)?;
            wrong += pattern.count_wrong(&buffers.read(output)?[result.clone()], &shape.received);
        }
        let mut everywhere = [wrong];
        host.allreduce(&mut everywhere, ReduceOp::Sum)?;
        // That sum came from the library under test, so it cannot clear this rank's own count.
        Ok(Timing {
            micros: micros[0],
            wrong: (options.check > 0).then_some(wrong.max(everywhere[0])),
        })
    }

    fn prepare<T: Value>(
        &self,
        buffers: &mut impl Buffers<T>,
        (input, elements): &Location,
        round: u32,
    ) -> Result<Pattern<T>> {
        let pattern = Pattern::new(self.case.collective, self.comm, round);
        buffers.write(DESTINATION, &mut |dst| dst.fill(T::zeroed()))?;
        buffers.write(*input, &mut |buffer| {
            buffer.fill(T::zeroed());
            pattern.fill(&mut buffer[elements.clone()]);
        })?;
        Ok(pattern)
    }
}
