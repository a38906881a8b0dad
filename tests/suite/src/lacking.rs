//! The reductions that an XPU's SDK lacks, which the programs leave out.

use std::any::TypeId;

use leancomm::half::{bf16, f16};
use leancomm::{CommContext, DeviceBuffer, Element, ErrorKind, Place, ReduceOp, Result};

use super::OPS;

#[derive(Default)]
pub(super) struct Lacking(Vec<(TypeId, ReduceOp)>);

impl Lacking {
    /// On an XPU it is a collective.
    pub fn on(comm: &CommContext) -> Result<Self> {
        let mut lacking = Self::default();
        if let Place::Xpu(_) = comm.place() {
            let probes = [
                Self::probe::<f16>,
                Self::probe::<bf16>,
                Self::probe::<f32>,
                Self::probe::<f64>,
                Self::probe::<i8>,
                Self::probe::<u32>,
                Self::probe::<i64>,
            ];
            probes.into_iter().try_for_each(|probe| probe(&mut lacking, comm))?;
            assert!(!lacking.contains::<f32>(ReduceOp::Sum), "every BKCL sums f32");
        }
        Ok(lacking)
    }

    fn probe<T: Element>(&mut self, comm: &CommContext) -> Result<()> {
        for op in OPS {
            match comm.allreduce(&mut DeviceBuffer::<T>::zeros(comm.place(), 0)?, op) {
                Err(error) if error.kind() == ErrorKind::InvalidArgument => {
                    self.0.push((TypeId::of::<T>(), op));
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }

    pub fn contains<T: Element>(&self, op: ReduceOp) -> bool {
        self.0.contains(&(TypeId::of::<T>(), op))
    }
}
