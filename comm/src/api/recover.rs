//! `recover`: going on after a failure, with a majority of the ranks.

use std::sync::Arc;

use super::CommContext;
use crate::os::lock;
use crate::team::Lineage;
use crate::types::{Error, ErrorKind, RankSet, Result};

impl CommContext {
    /// Removes this context, which has failed with `error`, and creates the context `key` from the
    /// ranks that can go on. It has this context's rank order, place and options, and a stream of its
    /// own.
    ///
    /// Every rank that gets an error makes the call, with the same key. Further losses on the way are
    /// dealt with. A rank that `error` blames stays if it makes the call within 5 s of the others,
    /// and any other rank if it does so within the context's deadline.
    ///
    /// Two groups never both go on. The survivors must be a strict majority of this context's ranks,
    /// not counting ranks that a survivor on their own host has seen exit. So of two ranks on two hosts,
    /// neither can go on alone.
    ///
    /// If peers may be waiting for this rank in other contexts, [`abort`](Self::abort) those first.
    ///
    /// ```
    /// # use leancomm::{CommContextManager, Place};
    /// let manager = CommContextManager::from_env()?;
    /// let mut comm = manager.create("dp", Place::Cpu)?;
    /// while let Err(error) = comm.barrier() {
    ///     comm = comm.recover("dp", &error)?;
    /// }
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `error` itself, with nothing changed, unless it is `PeerLost` or `Timeout`, or if the ranks were
    /// waiting for each other. `Mismatch` if the others have gone on without this rank, and
    /// `Unavailable` if there is no majority. Otherwise the errors of
    /// [`create`](crate::CommContextManager::create).
    pub fn recover(&self, key: &str, error: &Error) -> Result<CommContext> {
        if !is_a_loss(error) || error.is_deadlock() {
            return Err(error.clone());
        }
        let registry = self.registry()?;
        let failed =
            |error: Error| error.within(format_args!("recovering context {:?}", self.key()));
        // Another key is reserved first, so that a bad one changes nothing.
        let reserved = (key != self.key()).then(|| registry.reserve(key)).transpose()?;
        let mut contexts = lock(&registry.contexts);
        let is_registered = matches!(contexts.get(self.key()), Some(Some(other)) if other.origin().id == self.origin().id);
        let registered = is_registered.then(|| contexts.remove(self.key()));
        drop(contexts);
        let mut reservation = reserved.map_or_else(|| registry.reserve(key), Ok)?;
        if registered.is_some() {
            // Its work has failed with `error`, or with another for the same cause.
            let _ = self.backend()?.close();
        }
        reservation.follows_agreement = true;

        let start = || Arc::new(Lineage::new(self.origin().id, self.world_ranks()));
        let lineage = self.origin().lineage.get_or_init(start);
        let blamed = |error: &Error| error.ranks().iter().copied().collect::<RankSet>();
        let (mut ranks, mut suspects) = (self.members(), blamed(error));
        loop {
            let agreed =
                self.agree_on(&reservation, ranks, suspects, Some(lineage)).map_err(failed)?;
            match self.create_of(&reservation, &agreed.ranks) {
                Ok(context) => {
                    lineage.confirm(agreed);
                    context.origin().lineage.get_or_init(|| lineage.clone());
                    return Ok(reservation.keep(context));
                }
                Err(error) if is_a_loss(&error) => {
                    (ranks, suspects) = (agreed.ranks, blamed(&error))
                }
                Err(error) => return Err(failed(error)),
            }
        }
    }
}

fn is_a_loss(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Timeout)
}
