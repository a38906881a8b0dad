//! Sharing a data set out among the ranks.

use leancomm::{CommContext, Error, ErrorKind, Result};

use crate::agreement::agree;

const MAX_SAMPLES: usize = u32::MAX as usize;

/// Gives each rank equally many samples, in a new order in each epoch.
///
/// The ranks take the shuffled samples in turn. So their first batches of `b` samples together are
/// the first batch of `b * size` that one rank alone would have, and so on.
///
/// ```
/// # use leancomm::{CommContextManager, Place};
/// # use leancomm_training::Sharding;
/// # let comm = CommContextManager::from_env()?.create("dp", Place::Cpu)?;
/// let sharding = Sharding::new(&comm, 1000, 42)?;
/// for epoch in 0..3 {
///     for batch in sharding.indices(epoch)?.chunks(50) {
///         assert!(batch.iter().all(|&sample| sample < 1000));
///     }
/// }
/// # Ok::<(), leancomm::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Sharding {
    samples: usize,
    seed: u64,
    rank: usize,
    size: usize,
    shuffles: bool,
    drops_last: bool,
}

impl Sharding {
    /// For up to 2³² − 1 samples. It is a collective, which checks that all ranks pass the same.
    pub fn new(comm: &CommContext, samples: usize, seed: u64) -> Result<Self> {
        agree(comm, "the data set", &format!("{samples} samples, with the seed {seed}"))?;
        if samples > MAX_SAMPLES {
            return Err(Error::new(
                ErrorKind::InvalidArgument,
                format!("a data set has at most {MAX_SAMPLES} samples, not {samples}"),
            ));
        }
        Ok(Self {
            samples,
            seed,
            rank: comm.rank(),
            size: comm.size(),
            shuffles: true,
            drops_last: false,
        })
    }

    /// Where the ranks do not divide the samples, leaves the last few of each epoch out. Otherwise
    /// its first few are used twice. All ranks must choose alike.
    #[must_use]
    pub fn drop_last(self) -> Self {
        Self { drops_last: true, ..self }
    }

    /// Keeps the samples in their order, in every epoch. All ranks must choose alike.
    #[must_use]
    pub fn unshuffled(self) -> Self {
        Self { shuffles: false, ..self }
    }

    /// How many samples each rank has in an epoch.
    pub fn samples_per_rank(&self) -> usize {
        if self.drops_last { self.samples / self.size } else { self.samples.div_ceil(self.size) }
    }

    /// This rank's samples in `epoch`. It needs no other rank, and fails only for lack of memory.
    pub fn indices(&self, epoch: u64) -> Result<Vec<usize>> {
        let (mut order, mut own) = (Vec::new(), Vec::new());
        order
            .try_reserve_exact(self.samples)
            .and_then(|()| own.try_reserve_exact(self.samples_per_rank()))
            .map_err(|cause| {
                Error::new(
                    ErrorKind::Io,
                    format!("could not shuffle {} samples: {cause}", self.samples),
                )
            })?;
        order.extend(0..self.samples as u32);
        if self.shuffles {
            // Scrambled first, so that the next seed does not repeat this one's next epoch.
            let stream = fastrand::Rng::with_seed(self.seed).u64(..);
            fastrand::Rng::with_seed(stream.wrapping_add(epoch)).shuffle(&mut order);
        }
        own.extend(
            (0..self.samples_per_rank())
                .map(|turn| order[(turn * self.size + self.rank) % self.samples] as usize),
        );
        Ok(own)
    }
}
