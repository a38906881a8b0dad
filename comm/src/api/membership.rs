//! The membership agreement: how the survivors of a failure agree on who they are.
//!
//! They cannot use the context that has failed, and each may know of different losses. So the first
//! of them, the *coordinator*, creates a two-rank context with each of the others, and receives
//! that rank's list. The survivors are the ranks that are on all lists and still alive. If the
//! coordinator is gone, the next rank takes over.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::registry::Registry;
use super::{CommContext, ContextOptions};
use crate::types::{Error, ErrorKind, Place, RemoteError, Result, decode, digest_of_text, encode};

pub(super) struct MembershipAgreement<'a> {
    registry: &'a Arc<Registry<CommContext>>,
    /// The key of the two-rank contexts.
    key: String,
    options: ContextOptions,
}

fn send_list(pair: &CommContext, outcome: Result<&[usize], RemoteError>) -> Result<()> {
    let (other, bytes) = (1 - pair.rank(), &encode(&outcome));
    pair.group().send(&[bytes.len() as u32], other).send(bytes, other).launch()
}

fn receive_list(pair: &CommContext) -> Result<Vec<usize>> {
    let (other, mut len) = (1 - pair.rank(), [0u32]);
    pair.recv(&mut len, other)?;
    let mut bytes = vec![0; len[0].min(1 << 20) as usize];
    pair.recv(&mut bytes, other)?;
    let heard: Result<_, RemoteError> = decode(&bytes)
        .ok_or_else(|| Error::new(ErrorKind::Mismatch, "a survivor's list of ranks is garbled"))?;
    heard.map_err(|report| report.to_error())
}

impl<'a> MembershipAgreement<'a> {
    /// There is a limit because the coordinator holds a context for each of the other ranks.
    pub const MOST_RANKS: usize = 2048;

    /// An agreement on the members of the new context `key`, which has these options.
    pub fn new(
        registry: &'a Arc<Registry<CommContext>>,
        key: &str,
        options: &ContextOptions,
    ) -> Self {
        let key = format!("membership {:016x} for {key:.48}", digest_of_text(key));
        Self { registry, key, options: ContextOptions { place: Place::Cpu, ..options.clone() } }
    }

    /// Runs the agreement, and returns the survivors' world ranks. `ranks` is this rank's own list
    /// of survivors, itself included.
    pub fn run(&self, mut ranks: Vec<usize>) -> Result<Vec<usize>> {
        while ranks[0] != self.registry.job.rank {
            match self.answer(&ranks) {
                Err(error) if error.kind() == ErrorKind::PeerLost => _ = ranks.remove(0),
                outcome => return outcome,
            }
        }
        let mut pairs = Vec::new();
        let outcome = self.coordinate(ranks, &mut pairs);
        let told =
            outcome.as_deref().map_err(|error| RemoteError::of(error, self.registry.job.rank, 0));
        // If a rank has gone since, the others notice when they create the new context.
        pairs.iter().for_each(|pair| _ = send_list(pair, told.clone()));
        outcome
    }

    fn meet(&self, coordinator: usize, other: usize) -> Result<CommContext> {
        self.registry.reserve(&self.key)?.build(&self.options.clone().ranks([coordinator, other]))
    }

    fn answer(&self, ranks: &[usize]) -> Result<Vec<usize>> {
        let pair = self.meet(ranks[0], self.registry.job.rank)?;
        send_list(&pair, Ok(ranks))?;
        receive_list(&pair)
    }

    fn coordinate(
        &self,
        mut ranks: Vec<usize>,
        pairs: &mut Vec<CommContext>,
    ) -> Result<Vec<usize>> {
        let own = ranks[0];
        for other in ranks.clone().into_iter().skip(1) {
            if !ranks.contains(&other) {
                continue;
            }
            let heard = self.meet(own, other).and_then(|pair| {
                pairs.push(pair.clone());
                receive_list(&pair)
            });
            match heard.map(BTreeSet::from_iter) {
                Ok(theirs) => ranks.retain(|rank| theirs.contains(rank)),
                Err(error) if error.kind() == ErrorKind::PeerLost => {
                    ranks.retain(|&rank| rank != other)
                }
                Err(error) => return Err(error),
            }
        }
        Ok(ranks)
    }
}
