//! `split` and `shrink`: making a context from some of another context's ranks.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::membership::MembershipAgreement;
use super::registry::Registry;
use super::{CommContext, ContextOptions, calls};
use crate::op::Collective;
use crate::types::{Error, ErrorKind, Place, Result, digest_of_text};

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

    /// Creates the context `key` from this context's ranks without the world ranks in `exclude`,
    /// which are usually an error's [`ranks`](Error::ranks). This context may have failed or been
    /// removed.
    ///
    /// All the survivors make the call, with the same key. They need not know of the same losses:
    /// the new context leaves out every rank that any survivor excludes, and every rank that turns
    /// out to have exited. A rank that is only silent can cause `Timeout` unless all survivors
    /// exclude it. In a context of more than 2,048 ranks, all must exclude the same ranks.
    ///
    /// Ranks that exclude each other, as the two sides of a network partition do, get separate
    /// contexts. So check the new context's size before you go on.
    ///
    /// The new context has this context's rank order, place and options, and a stream of its own.
    /// This context does not change, so [`abort`](Self::abort) it first if peers may be waiting in
    /// it.
    ///
    /// ```
    /// # use leancomm::{CommContextManager, ErrorKind, Place};
    /// let manager = CommContextManager::from_env()?;
    /// let mut comm = manager.create("dp", Place::Cpu)?;
    /// while let Err(error) = comm.barrier() {
    ///     if !matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Timeout) {
    ///         return Err(error);
    ///     }
    ///     manager.remove("dp")?;
    ///     comm = comm.shrink("dp", error.ranks())?;
    /// }
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// The errors of [`create`](crate::CommContextManager::create). `InvalidArgument` if `exclude`
    /// contains this rank or the manager was dropped, and `Mismatch` if other survivors have
    /// excluded this rank.
    pub fn shrink(&self, key: &str, exclude: &[usize]) -> Result<CommContext> {
        let registry = self.registry()?;
        let (own, world_size) = (registry.job.rank, registry.job.ranks.len());
        let failed =
            |error: Error| error.within(format_args!("shrinking context {:?}", self.key()));
        if let Some(&rank) = exclude.iter().find(|&&rank| rank == own || rank >= world_size) {
            return Err(failed(Error::invalid(match rank == own {
                true => format!("it excludes this rank, {own}; only the survivors make the call"),
                false => format!("it excludes rank {rank}, but the job has only {world_size}"),
            })));
        }
        let (mut reservation, exclude) = (registry.reserve(key)?, BTreeSet::from_iter(exclude));
        let mut ranks: Vec<_> =
            self.world_ranks().iter().copied().filter(|rank| !exclude.contains(rank)).collect();
        if self.size() > MembershipAgreement::MOST_RANKS {
            return reservation.fill(&self.options_for(ranks.into_iter())).map_err(failed);
        }
        reservation.follows_agreement = true;
        let agreement = MembershipAgreement::new(&registry, key, &self.origin().options);
        loop {
            ranks = agreement.run(ranks).map_err(failed)?;
            if !ranks.contains(&own) {
                let message = format!("other survivors have excluded this rank, {own}");
                return Err(failed(Error::blaming(ErrorKind::Mismatch, vec![own], message)));
            }
            let error = match reservation.build(&self.options_for(ranks.iter().copied())) {
                Ok(context) => return Ok(reservation.keep(context)),
                Err(error) => error,
            };
            let before = ranks.len();
            ranks.retain(|rank| *rank == own || !error.ranks().contains(rank));
            if error.kind() != ErrorKind::PeerLost || ranks.len() == before {
                return Err(failed(error));
            }
        }
    }

    fn options_for(&self, ranks: impl Iterator<Item = usize>) -> ContextOptions {
        self.origin().options.clone().ranks(ranks)
    }

    fn registry(&self) -> Result<Arc<Registry<CommContext>>> {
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
