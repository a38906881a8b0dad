//! `shrink`: making a context of the ranks that the caller chooses to go on with.

use super::CommContext;
use super::registry::Reservation;
use crate::control::Membership;
use crate::team::{Lineage, Proposal, agree};
use crate::types::{Error, ErrorKind, RankSet, Result};

/// The coordinator of an agreement connects to every other rank, so larger contexts do without one.
const MOST_RANKS_AGREED_ON: usize = 2048;

impl CommContext {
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
    /// contexts. So check the new context's size before you go on, or use [`recover`](Self::recover).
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
    /// excluded this rank. If all of them have, that error comes only at the deadline or once they have
    /// exited, since this rank may just be early for their next `shrink`.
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
        let mut reservation = registry.reserve(key)?;
        let mut ranks = self.members().difference(&exclude.iter().copied().collect());
        if self.size() > MOST_RANKS_AGREED_ON {
            let context = self.create_of(&reservation, &ranks).map_err(failed)?;
            return Ok(reservation.keep(context));
        }
        reservation.follows_agreement = true;
        loop {
            let agreed =
                self.agree_on(&reservation, ranks, RankSet::default(), None).map_err(failed)?.ranks;
            let error = match self.create_of(&reservation, &agreed) {
                Ok(context) => return Ok(reservation.keep(context)),
                Err(error) => error,
            };
            ranks = agreed
                .difference(&error.ranks().iter().copied().filter(|&rank| rank != own).collect());
            if error.kind() != ErrorKind::PeerLost || ranks == agreed {
                return Err(failed(error));
            }
        }
    }

    pub(super) fn members(&self) -> RankSet {
        self.world_ranks().iter().copied().collect()
    }

    /// Agrees with the other survivors on the members of the reserved context.
    pub(super) fn agree_on(
        &self,
        Reservation { registry, key, .. }: &Reservation<'_, Self>,
        ranks: RankSet,
        suspects: RankSet,
        lineage: Option<&Lineage>,
    ) -> Result<Membership> {
        let (timeout, parent) =
            (registry.timeout_for(&self.origin().options), (self.origin().id, &self.members()));
        agree(&registry.job.endpoint, Proposal { key, timeout, parent, ranks, suspects, lineage })
            .inspect_err(|error| registry.job.tell_launcher(error))
    }

    /// Creates a context of these `ranks`, in this context's order and with its options.
    pub(super) fn create_of(
        &self,
        reservation: &Reservation<'_, Self>,
        ranks: &RankSet,
    ) -> Result<Self> {
        reservation.build(
            &self.options_for(self.world_ranks().iter().copied().filter(|&rank| ranks.has(rank))),
        )
    }
}
