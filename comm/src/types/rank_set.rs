//! A set of world ranks that travels between ranks.

use serde::{Deserialize, Serialize};

use super::{MAX_RANKS, from_runs, to_runs};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RankSet(
    #[serde(serialize_with = "to_runs::<MAX_RANKS, _>", deserialize_with = "from_runs")] Vec<usize>,
);

impl RankSet {
    pub fn has(&self, rank: usize) -> bool {
        self.0.binary_search(&rank).is_ok()
    }

    pub fn ranks(&self) -> impl Iterator<Item = usize> + Clone {
        self.0.iter().copied()
    }

    pub fn union(&self, other: &Self) -> Self {
        self.ranks().chain(other.ranks()).collect()
    }

    pub fn intersection(&self, other: &Self) -> Self {
        Self(self.ranks().filter(|&rank| other.has(rank)).collect())
    }

    pub fn difference(&self, other: &Self) -> Self {
        Self(self.ranks().filter(|&rank| !other.has(rank)).collect())
    }

    pub fn without(&self, rank: usize) -> Self {
        self.difference(&Self(vec![rank]))
    }
}

impl FromIterator<usize> for RankSet {
    fn from_iter<I: IntoIterator<Item = usize>>(ranks: I) -> Self {
        let mut ranks = Vec::from_iter(ranks);
        ranks.sort();
        ranks.dedup();
        Self(ranks)
    }
}

/// In ascending order.
impl std::ops::Deref for RankSet {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.0
    }
}
