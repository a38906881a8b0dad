//! Making a context out of some of another's ranks.

use std::sync::Arc;

use super::registry::Registry;
use super::{CommContext, ContextOptions, calls};
use crate::vocabulary::{Error, Place, Result, Signature, digest_of_text};

impl CommContext {
    /// Divides the ranks into one new context for each `color`, all under `key`.
    ///
    /// It is a collective: all ranks of this context make the call, with the same key. Those with
    /// no color get `None`. In a new context the ranks are numbered by `order`, and by their rank
    /// here if that is equal. It has this one's place and options, and a stream of its own.
    ///
    /// ```
    /// # use leancomm::{CommContextManager, Place};
    /// let manager = CommContextManager::from_env()?;
    /// let world = manager.create("world", Place::Cpu)?;
    /// let pair = world.split("pair", Some(world.rank() as u32 / 2), 0)?.unwrap();
    /// assert_eq!(pair.rank(), world.rank() % 2);
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    pub fn split(&self, key: &str, color: Option<u32>, order: i64) -> Result<Option<CommContext>> {
        let skip = |_: &Error| self.backend().into_iter().for_each(|backend| backend.skip());
        let registry = self.registry().inspect_err(skip)?;
        let reservation = registry.reserve(key).inspect_err(skip)?;
        self.collective(&mut Ok(calls::meeting(Signature::Split { key: digest_of_text(key) })))?;

        // On the CPU whatever this context's place, so it takes a context of its own.
        let all = ContextOptions {
            place: Place::Cpu,
            ..self.options_for(self.world_ranks().iter().copied())
        };
        let mut choices = vec![0i64; 2 * self.size()];
        reservation.build(&all)?.allgather(&[color.map_or(-1, i64::from), order], &mut choices)?;

        let Some(color) = color else { return Ok(None) };
        let mut members: Vec<_> =
            (0..self.size()).filter(|member| choices[2 * member] == i64::from(color)).collect();
        members.sort_by_key(|member| choices[2 * member + 1]);
        reservation
            .fill(&self.options_for(members.into_iter().map(|member| self.world_ranks()[member])))
            .map(Some)
    }

    fn options_for(&self, ranks: impl Iterator<Item = usize>) -> ContextOptions {
        self.origin().options.clone().ranks(ranks)
    }

    fn registry(&self) -> Result<Arc<Registry>> {
        self.backend()?;
        let gone = || {
            Error::invalid(format!(
                "context {:?}: its manager was dropped, and only that can hold a new context",
                self.key()
            ))
        };
        self.origin().registry.upgrade().ok_or_else(gone)
    }
}
