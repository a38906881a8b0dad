//! What the benchmarks share.

/// The median of each column.
pub fn medians<const N: usize>(mut samples: Vec<[f64; N]>) -> [f64; N] {
    std::array::from_fn(|column| {
        samples.sort_by(|a, b| a[column].total_cmp(&b[column]));
        samples[samples.len() / 2][column]
    })
}
