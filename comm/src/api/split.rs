//! `split`: dividing a context's ranks among new contexts.

use std::sync::Arc;

use super::registry::Registry;
use super::{CommContext, ContextOptions, calls};
use crate::op::Collective;
use crate::types::{Error, Place, Result, digest_of_text};

impl CommContext {
    /// Divides the ranks into one new context for each `color`, all under `key`.
    ///
    /// It is a collective: all ranks of this context make the call, with the same key. Ranks with
    /// no color get `None`. In a new context the ranks are numbered by `order`, with ties broken by
    /// their rank in this context. The new context has this context's place and options, and a
    /// stream of its own.
    ///
    /// ```
    /// # use leancomm::{CommContextManager, Place};
    /// let manager = CommContextManager::from_env()?;
    /// let world = manager.create("world", Place::Cpu)?;
    /// let pair = world.split("pair", Some(world.rank() as u32 / 2), 0)?.unwrap();
    /// assert_eq!(pair.rank(), world.rank() % 2);
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// The errors of a collective and of [`create`](crate::CommContextManager::create), and
    /// `InvalidArgument` if the manager was dropped.
    pub fn split(&self, key: &str, color: Option<u32>, order: i64) -> Result<Option<CommContext>> {
        let options = ContextOptions { ranks: None, ..self.origin().options.clone() };
        self.split_with(key, color, order, options)
    }

    /// As [`split`](Self::split), but the new context takes its place and all its options from
    /// `options`, and inherits none from this context.
    ///
    /// ```
    /// # use leancomm::{CommContextManager, ContextOptions, Place};
    /// # let manager = CommContextManager::from_env()?;
    /// # let world = manager.create("world", Place::Cpu)?;
    /// let options = ContextOptions::new(world.place()).concurrent(true);
    /// let tensor = world.split_with("tp", Some(world.rank() as u32 / 4), 0, options.clone())?;
    /// let data = world.split_with("dp", Some(world.rank() as u32 % 4), 0, options)?;
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// The errors of `split`, and `InvalidArgument` if the options have
    /// [`ranks`](ContextOptions::ranks).
    pub fn split_with(
        &self,
        key: &str,
        color: Option<u32>,
        order: i64,
        options: ContextOptions,
    ) -> Result<Option<CommContext>> {
        let skip = |_: &Error| self.backend().into_iter().for_each(|backend| backend.skip());
        let checked = match options.ranks {
            Some(_) => {
                Err(Error::invalid("the colors choose the ranks, so the options must list none"))
            }
            None => options.check(),
        };
        checked
            .map_err(|error| error.within(format_args!("splitting context {:?}", self.key())))
            .inspect_err(skip)?;
        let registry = self.registry().inspect_err(skip)?;
        let reservation = registry.reserve(key).inspect_err(skip)?;
        self.collective(&mut Ok(calls::without_buffers(Collective::Split {
            key: digest_of_text(key),
        })))?;

        // The colors are exchanged on the CPU whatever this context's place, which takes a
        // temporary context.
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
            .fill(&options.ranks(members.into_iter().map(|member| self.world_ranks()[member])))
            .map(Some)
    }

    pub(super) fn options_for(&self, ranks: impl Iterator<Item = usize>) -> ContextOptions {
        self.origin().options.clone().ranks(ranks)
    }

    pub(super) fn registry(&self) -> Result<Arc<Registry<CommContext>>> {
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
