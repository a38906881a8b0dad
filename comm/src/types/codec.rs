//! Messages between ranks, in postcard's format.
//!
//! No length that is read is trusted: memory is taken only for bytes that have arrived.

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Error, ErrorKind, MAX_KEY_BYTES, MAX_RANKS};

/// The version of every message between ranks, and of the layout of shared memory.
pub(crate) const PROTOCOL: u32 = 10;

pub(crate) fn other_protocol(theirs: u32) -> Error {
    let message = format!(
        "the ranks use different versions of leancomm (protocols {PROTOCOL} and {theirs}); build all with one"
    );
    Error::new(ErrorKind::Mismatch, message)
}

pub(crate) fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(message).expect("our messages have known lengths")
}

/// `None` for bytes that are missing or make no sense. Padding after the message is ignored.
pub(crate) fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Option<T> {
    postcard::from_bytes(bytes).ok()
}

/// Shortens `text` to at most `limit` bytes.
pub(crate) fn truncate(text: &mut String, limit: usize) {
    text.truncate((0..=limit).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0));
}

/// For `serialize_with`: ascending ranks, as their first `MOST_RUNS` runs of up to 6 bytes each.
pub(crate) fn to_runs<const MOST_RUNS: usize, S: Serializer>(
    ranks: &[usize],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    const _: () = assert!(MAX_RANKS <= 1 << 16);
    let runs = ranks.chunk_by(|a, b| a + 1 == *b).take(MOST_RUNS);
    runs.map(|run| (run[0] as u16, run[run.len() - 1] as u16))
        .collect::<Vec<_>>()
        .serialize(serializer)
}

/// For `deserialize_with`.
pub(crate) fn from_runs<'a, D: Deserializer<'a>>(deserializer: D) -> Result<Vec<usize>, D::Error> {
    let mut ranks = Vec::new();
    for (first, last) in Vec::<(u16, u16)>::deserialize(deserializer)? {
        // Runs ascend, which is what bounds their total length.
        if first > last || ranks.last().is_some_and(|&previous| previous >= usize::from(first)) {
            return Err(D::Error::custom("the ranks do not ascend"));
        }
        ranks.extend(usize::from(first)..=last.into());
    }
    Ok(ranks)
}

/// For `deserialize_with`: a text that is kept, and so may be no longer than a context's key.
pub(crate) fn short_text<'a, D: Deserializer<'a>>(deserializer: D) -> Result<String, D::Error> {
    let text = String::deserialize(deserializer)?;
    if text.len() <= MAX_KEY_BYTES {
        Ok(text)
    } else {
        Err(D::Error::custom("the text is too long"))
    }
}

/// Feeds `parse` the `samples` with seeded damage, and returns how many it refused.
/// `LEANCOMM_FUZZ_ROUNDS` makes the run longer.
#[cfg(test)]
pub(crate) fn fuzz(samples: &[Vec<u8>], mut parse: impl FnMut(&[u8]) -> bool) -> usize {
    assert!(samples.iter().all(|sample| parse(sample)), "an undamaged sample is refused");
    let rounds =
        std::env::var("LEANCOMM_FUZZ_ROUNDS").map_or(20_000, |rounds| rounds.parse().unwrap());
    let mut rng = fastrand::Rng::with_seed(7);
    let damaged = |_| {
        let mut bytes = rng.choice(samples).unwrap().clone();
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..=bytes.len());
            let end = (at + rng.usize(1..5)).min(bytes.len());
            match rng.u8(..6) {
                0 => bytes.truncate(at),
                1 => bytes[at..end].fill(0xff),
                2 => bytes[at..end].fill_with(|| rng.u8(..)),
                3 => bytes[at..end].iter_mut().take(1).for_each(|byte| *byte = rng.u8(..8)),
                4 => _ = bytes.drain(at..end),
                _ => bytes.extend_from_slice(rng.choice(samples).unwrap()),
            }
        }
        bytes
    };
    (0..rounds).map(damaged).filter(|bytes: &Vec<u8>| !parse(bytes)).count()
}
