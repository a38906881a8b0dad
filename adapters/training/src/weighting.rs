//! Means in which the ranks count for different amounts.

use leancomm::{CommContext, Error, ErrorKind, Result};

/// The sum of all ranks' `weights`, or an error that blames those that are no weights.
pub fn total_weight(comm: &CommContext, weights: Vec<f64>) -> Result<f64> {
    let ranks = comm.world_ranks().iter().zip(&weights);
    let bad: Vec<_> = ranks.filter(|(_, weight)| !(0.0..1e300).contains(*weight)).collect();
    let Some((rank, weight)) = bad.first() else { return Ok(weights.iter().sum()) };
    let message = format!(
        "context {:?}: rank {rank} has the weight {weight:?}, but a weight is from 0 to 1e300",
        comm.key()
    );
    Err(Error::new(ErrorKind::InvalidArgument, message).with_ranks(bad.iter().map(|bad| *bad.0)))
}

/// The mean of all ranks' values, each of which counts `weight` times. It is a collective, and has
/// the same bits on all ranks.
///
/// The value of a rank whose weight is 0 is ignored, even if it is NaN. If all weights are 0, the
/// mean is NaN.
///
/// ```
/// # use leancomm::{CommContextManager, Place};
/// # let comm = CommContextManager::from_env()?.create("dp", Place::Cpu)?;
/// let (correct, seen) = (9.0, 12.0);
/// assert_eq!(leancomm_training::weighted_mean(&comm, correct / seen, seen)?, 0.75);
/// # Ok::<(), leancomm::Error>(())
/// ```
pub fn weighted_mean(comm: &CommContext, value: f64, weight: f64) -> Result<f64> {
    let all = comm.labelled("weighted_mean").allgather_vec(&[value, weight])?;
    let total = total_weight(comm, all.iter().map(|pair| pair[1]).collect())?;
    let counted = all.iter().filter(|pair| pair[1] > 0.0);
    Ok(counted.map(|pair| pair[0] * pair[1]).sum::<f64>() / total)
}
