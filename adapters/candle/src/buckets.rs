//! Which tensors travel together in one flat vector.

use candle_core::{DType, Tensor};
use leancomm_training::Parameter;

/// Enough to hide a call's latency.
const FEWEST_BYTES: usize = 256 << 10;
const MOST_BYTES: usize = 25 << 20;
/// Nothing overlaps the last bucket, so it should be a small share of all.
const BUCKETS: usize = 32;

pub fn parameter(name: &str, tensor: &Tensor) -> Parameter {
    Parameter::new(name, tensor.dims(), tensor.dtype().as_str(), tensor.dtype().size_in_bytes())
}

/// Cuts `items` into buckets of one element type each, in the order of their last items.
pub fn cut<T>(items: Vec<T>, tensor: impl Fn(&T) -> &Tensor) -> Vec<Vec<T>> {
    let bytes = |item: &T| tensor(item).elem_count() * tensor(item).dtype().size_in_bytes();
    let limit = (items.iter().map(bytes).sum::<usize>() / BUCKETS).clamp(FEWEST_BYTES, MOST_BYTES);
    let mut buckets: Vec<(DType, usize, Vec<T>)> = Vec::new();
    for item in items {
        let dtype = tensor(&item).dtype();
        let latest = buckets.iter().rposition(|bucket| bucket.0 == dtype);
        let mut bucket = match latest.filter(|&at| buckets[at].1 < limit) {
            Some(open) => buckets.remove(open),
            None => (dtype, 0, Vec::new()),
        };
        bucket.1 += bytes(&item);
        bucket.2.push(item);
        buckets.push(bucket);
    }
    buckets.into_iter().map(|(.., items)| items).collect()
}

/// candle's `BatchNorm` updates these in place, but only if it is given the variables themselves.
pub fn is_running_statistic(name: &str) -> bool {
    name.ends_with("running_mean") || name.ends_with("running_var")
}
