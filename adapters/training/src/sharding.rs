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
        let lines = format!("{samples} samples, with the seed {seed}");
        agree(&comm.labelled("Sharding::new"), "the data set", &lines)?;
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

    /// Cuts each epoch into batches of `batch_size` for each rank, in which no sample is used twice.
    ///
    /// It is a collective on the context that was given to [`new`](Self::new), and checks that all
    /// ranks have chosen alike, with `drop_last` and `unshuffled` too.
    pub fn exact(self, comm: &CommContext, batch_size: usize) -> Result<ExactSharding> {
        let lines = [
            format!("{} samples, with the seed {}", self.samples, self.seed),
            format!("batches of {batch_size}"),
            if self.shuffles { "shuffled" } else { "unshuffled" }.to_owned(),
            if self.drops_last { "with drop_last" } else { "without drop_last" }.to_owned(),
            match (self.rank, self.size) == (comm.rank(), comm.size()) {
                true => "made for this context",
                false => "made for another context",
            }
            .to_owned(),
        ];
        agree(&comm.labelled("Sharding::exact"), "how to shard the data set", &lines.join("\n"))?;
        let refusal = match batch_size {
            _ if (self.rank, self.size) != (comm.rank(), comm.size()) => {
                "the sharding was made for another context"
            }
            0 => "a batch needs at least one sample",
            _ => return Ok(ExactSharding { sharding: self, batch_size }),
        };
        Err(Error::new(ErrorKind::InvalidArgument, format!("context {:?}: {refusal}", comm.key())))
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

/// A [`Sharding`] that uses no sample twice, so that the ranks' last batches may differ in size.
///
/// All ranks have equally many batches, and so make the same collective calls. Weight each rank's
/// loss or metric by the length of its batch, which in the last one may be 0.
///
/// ```
/// # use leancomm::{CommContextManager, Place};
/// # use leancomm_training::Sharding;
/// # let comm = CommContextManager::from_env()?.create("dp", Place::Cpu)?;
/// let sharding = Sharding::new(&comm, 37, 42)?.exact(&comm, 10)?;
/// assert!(sharding.batches(0)?.iter().map(Vec::len).eq([10, 10, 10, 7]));
/// # Ok::<(), leancomm::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ExactSharding {
    sharding: Sharding,
    batch_size: usize,
}

impl ExactSharding {
    /// How many batches each rank has in an epoch.
    pub fn batches_per_epoch(&self) -> usize {
        self.sharding.samples_per_rank().div_ceil(self.batch_size)
    }

    /// This rank's batches in `epoch`. It needs no other rank, and fails only for lack of memory.
    pub fn batches(&self, epoch: u64) -> Result<Vec<Vec<usize>>> {
        let Sharding { samples, rank, size, .. } = self.sharding;
        let mut own = self.sharding.indices(epoch)?;
        own.truncate(samples.saturating_sub(rank).div_ceil(size));
        let mut batches: Vec<_> = own.chunks(self.batch_size).map(<[usize]>::to_vec).collect();
        batches.resize(self.batches_per_epoch(), Vec::new());
        Ok(batches)
    }
}
