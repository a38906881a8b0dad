//! Lists of ranks and counts in messages.

use std::fmt;

use super::digest;

/// A set of ranks, shown as "rank 2" or "ranks 0, 1, 4-63".
pub(crate) struct Ranks<'a>(pub &'a [usize]);

impl fmt::Display for Ranks<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut ranks = self.0.to_vec();
        ranks.sort_unstable();
        ranks.dedup();
        let runs: Vec<String> = ranks
            .chunk_by(|a, b| a + 1 == *b)
            .flat_map(|run| match run {
                [first, _, _, .., last] => vec![format!("{first}-{last}")],
                short => short.iter().map(usize::to_string).collect(),
            })
            .collect();
        let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
        write!(f, "{noun} {}", runs.join(", "))
    }
}

/// A list in a message. A long one is cut short, and followed by a digest to tell it from others.
pub(crate) struct Listed<'a>(pub &'a [usize]);

impl fmt::Display for Listed<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MOST_SHOWN: usize = 16;
        if self.0.len() <= MOST_SHOWN {
            return write!(f, "{:?}", self.0);
        }
        let whole = digest(self.0.iter().map(|&entry| entry as u64)) & 0xff_ffff;
        write!(
            f,
            "{:?} and {} more (#{whole:06x})",
            &self.0[..MOST_SHOWN],
            self.0.len() - MOST_SHOWN
        )
    }
}

#[test]
fn long_runs_are_folded() {
    assert_eq!(Ranks(&[2]).to_string(), "rank 2");
    assert_eq!(Ranks(&[2, 2]).to_string(), "rank 2");
    assert_eq!(Ranks(&[3, 1, 3]).to_string(), "ranks 1, 3");
    assert_eq!(Ranks(&[0, 1, 2, 4, 5, 6, 7, 9]).to_string(), "ranks 0, 1, 2, 4-7, 9");
}
