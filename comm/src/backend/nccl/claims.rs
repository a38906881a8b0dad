//! Holding the order of some operations' buffers still while they are queued.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::backend::Operation;
use crate::device::cuda::{Claim, CudaStream, DeviceOperand, Keeper, Mark, Outcomes};
use crate::device::{Source, Target};
use crate::vocabulary::Result;

/// An operation's source and its target, where it has them on the GPU.
#[inline]
pub(super) fn buffers_of<'a>(
    Operation { operands, .. }: &'a Operation<'a>,
) -> [Option<&'a DeviceOperand<'a>>; 2] {
    let source =
        if let Some(Source::Cuda(source)) = &operands.source { Some(source) } else { None };
    [source, if let Some(Target::Cuda(target)) = &operands.target { Some(target) } else { None }]
}

/// What tells buffers apart. An owned one may be the source of several operations.
#[inline]
fn identity(buffer: &DeviceOperand<'_>) -> usize {
    match buffer.keeper {
        Keeper::Owned(memory) => std::ptr::from_ref(memory).addr(),
        _ => std::ptr::from_ref(buffer).addr(),
    }
}

pub(super) struct Claims<'a> {
    operations: &'a [Operation<'a>],
    /// In the order of their identities, in which all callers lock them.
    sources: SmallVec<[(usize, Claim<'a>); 1]>,
    /// For each operation. Nobody else can be using these.
    targets: SmallVec<[Option<Claim<'a>>; 1]>,
}

impl<'a> Claims<'a> {
    #[inline]
    pub fn new(operations: &'a [Operation<'a>], stream: &'a CudaStream) -> Self {
        let mut sources: SmallVec<[_; 1]> =
            operations.iter().filter_map(|operation| buffers_of(operation)[0]).collect();
        sources.sort_unstable_by_key(|source| identity(source));
        sources.dedup_by_key(|source| identity(source));
        let sources =
            sources.into_iter().map(|source| (identity(source), source.claim(stream))).collect();
        let targets = operations
            .iter()
            .map(|operation| buffers_of(operation)[1].map(|target| target.claim(stream)))
            .collect();
        Self { operations, sources, targets }
    }

    /// Fails if a buffer cannot be used now, or a failure is known to have spoilt an input.
    #[inline]
    pub fn soundness(&mut self) -> Result<()> {
        self.all().try_for_each(|claim| claim.check_home())?;
        let read = self
            .targets
            .iter()
            .zip(self.operations)
            .filter(|(_, operation)| operation.operands.reads_target);
        self.sources
            .iter()
            .map(|(_, claim)| claim)
            .chain(read.filter_map(|(target, _)| target.as_ref()))
            .try_for_each(Claim::soundness)
    }

    #[inline]
    fn all(&mut self) -> impl Iterator<Item = &mut Claim<'a>> {
        self.sources.iter_mut().map(|(_, claim)| claim).chain(self.targets.iter_mut().flatten())
    }

    #[inline]
    pub fn begin(&mut self) -> Result<()> {
        self.all().try_for_each(|claim| claim.begin())
    }

    /// The operations end at `done`, and have this `number` among the `outcomes`.
    #[inline]
    pub fn end(&mut self, done: &Mark, outcomes: &Arc<dyn Outcomes>, number: u64) -> Result<()> {
        self.all().try_for_each(|claim| claim.end(done))?;
        for (operation, target) in self.operations.iter().zip(&mut self.targets) {
            let place = buffers_of(operation)[0].and_then(|source| {
                self.sources.binary_search_by_key(&identity(source), |entry| entry.0).ok()
            });
            match (place.map(|place| &self.sources[place].1), target) {
                (source, Some(target)) => {
                    target.written(outcomes, number, source, operation.operands.reads_target)
                }
                (Some(source), None) => source.only_read(outcomes, number),
                (None, None) => {}
            }
        }
        Ok(())
    }
}
