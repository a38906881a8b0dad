//! The operations on whose success a stream or a buffer depends.
//!
//! A CUDA event says that work has ended, but not whether it succeeded: an aborted NCCL kernel ends
//! too, and signatures are checked separately from the kernel. Only the communicator knows.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::types::Result;

/// How a communicator's operations, numbered from 1, have ended. If one operation fails, so do all
/// later ones.
pub(crate) trait Outcomes: Send + Sync {
    fn known(&self, operation: u64) -> Option<Result<()>>;

    /// Does all towards the outcomes that needs no waiting.
    fn refresh(&self);

    /// Waits for the outcome, within the communicator's deadline.
    fn settle(&self, operation: u64) -> Result<()>;
}

/// For each communicator, the last of its operations that the stream or buffer depends on.
#[derive(Clone, Default)]
pub(crate) struct Causes(SmallVec<[(Arc<dyn Outcomes>, u64); 2]>);

impl Causes {
    #[inline]
    pub fn of(outcomes: &Arc<dyn Outcomes>, operation: u64) -> Self {
        let mut causes = Self::default();
        causes.0.push((outcomes.clone(), operation));
        causes
    }

    #[inline]
    pub fn add(&mut self, outcomes: &Arc<dyn Outcomes>, operation: u64) {
        match self.0.iter_mut().find(|(other, _)| Arc::ptr_eq(other, outcomes)) {
            Some((_, last)) => *last = operation.max(*last),
            None => {
                self.0.retain(|(other, last)| !matches!(other.known(*last), Some(Ok(()))));
                self.0.push((outcomes.clone(), operation));
            }
        }
    }

    #[inline]
    pub fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(outcomes, operation)| self.add(outcomes, *operation));
    }

    /// Whether `settle` would return at once.
    pub fn are_known(&self) -> bool {
        self.0.iter().all(|(outcomes, operation)| {
            outcomes.known(*operation).is_some() || {
                outcomes.refresh();
                outcomes.known(*operation).is_some()
            }
        })
    }

    pub fn have_succeeded(&self) -> bool {
        self.0
            .iter()
            .all(|(outcomes, operation)| matches!(outcomes.known(*operation), Some(Ok(()))))
    }

    /// The first failure that is known already.
    #[inline]
    pub fn so_far(&self) -> Result<()> {
        self.0.iter().filter_map(|(outcomes, operation)| outcomes.known(*operation)).collect()
    }

    pub fn settle(&self) -> Result<()> {
        self.0.iter().try_for_each(|(outcomes, operation)| outcomes.settle(*operation))
    }

    pub fn forget_failures(&mut self) {
        self.0.retain(|(outcomes, operation)| outcomes.known(*operation).is_none());
    }
}
