//! Times and ranks for people.

use std::time::Duration;

/// Nanoseconds for people.
pub fn span(nanoseconds: f64) -> String {
    format!("{:.1?}", Duration::from_nanos(nanoseconds as u64))
}

/// "rank 2", or "ranks 0, 1, 4-63". They ascend.
pub fn list(ranks: &[usize]) -> String {
    let run = |run: &[usize]| match run {
        [first, _, _, .., last] => vec![format!("{first}-{last}")],
        short => short.iter().map(usize::to_string).collect(),
    };
    let runs: Vec<_> = ranks.chunk_by(|one, next| one + 1 == *next).flat_map(run).collect();
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, runs.join(", "))
}
