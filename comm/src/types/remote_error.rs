//! Remote errors: a failure as it travels to other ranks, so that they blame the same ranks and not
//! the sender.

use serde::{Deserialize, Serialize};

use super::error::Wording;
use super::{Error, ErrorKind, Ranks, encode, from_runs, to_runs, truncate};

/// The one form in which an error travels.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RemoteError {
    #[serde(with = "WireKind")]
    pub kind: ErrorKind,
    /// The operation on which the sender gave up.
    pub sequence: u64,
    #[serde(
        serialize_with = "to_runs::<{ RemoteError::MOST_RUNS }, _>",
        deserialize_with = "from_runs"
    )]
    pub culprits: Vec<usize>,
    is_deadlock: bool,
    text: String,
}

/// Keeps serde's traits off the public type.
#[derive(Serialize, Deserialize)]
#[serde(remote = "ErrorKind")]
enum WireKind {
    InvalidArgument,
    AlreadyExists,
    NotFound,
    Unavailable,
    Mismatch,
    PeerLost,
    Timeout,
    Aborted,
    Backend,
    Io,
}

impl RemoteError {
    /// The most bytes that it takes when encoded.
    pub const MAX_BYTES: usize = 832;
    const MOST_RUNS: usize = 64;

    /// The error in its own words, for a receiver that says itself where it has come from.
    pub fn verbatim(error: &Error) -> Self {
        let (kind, culprits) = (error.kind(), error.ranks().to_vec());
        let (is_deadlock, text) = (error.is_deadlock(), error.to_string());
        Self { kind, sequence: 0, culprits, is_deadlock, text }.within(Self::MAX_BYTES)
    }

    /// The same, cut to at most `limit` bytes when encoded. The limit is 128 or more.
    pub fn within(mut self, limit: usize) -> Self {
        // The ranks take up to half.
        let runs = self.culprits.chunk_by(|a, b| a + 1 == *b).take(limit / 12);
        self.culprits.truncate(runs.map(<[usize]>::len).sum());
        let excess = encode(&self).len().saturating_sub(limit);
        let room = self.text.len() - excess;
        truncate(&mut self.text, room);
        self
    }

    /// What the reporting world rank, `reporter`, tells others about its `error`.
    pub fn of(error: &Error, reporter: usize, sequence: u64) -> Self {
        let (kind, culprits) = (error.kind(), error.ranks().to_vec());
        let text = match (error.wording(), kind) {
            (Wording::Remote, _) | (_, ErrorKind::Mismatch) => error.to_string(),
            (Wording::WaitFor(whom), _) => format!("rank {reporter} gave up waiting for {whom}"),
            (_, ErrorKind::Aborted) if culprits == [reporter] => error.to_string(),
            // A connection has broken between two ranks that are both alive.
            (_, ErrorKind::PeerLost) if culprits.is_empty() => error.to_string(),
            (_, ErrorKind::PeerLost) => {
                format!("{} was lost, as rank {reporter} found", Ranks(&culprits))
            }
            (_, ErrorKind::Timeout) => format!("rank {reporter} gave up: {error}"),
            _ => format!("on rank {reporter}: {error}"),
        };
        // A failure that is nobody else's doing is the reporting rank's own.
        let is_own = culprits.is_empty()
            && !matches!(kind, ErrorKind::Timeout | ErrorKind::Mismatch | ErrorKind::PeerLost);
        let culprits = if is_own { vec![reporter] } else { culprits };
        Self { kind, sequence, culprits, is_deadlock: error.is_deadlock(), text }
            .within(Self::MAX_BYTES)
    }

    pub fn to_error(&self) -> Error {
        Error::worded(self.kind, self.culprits.clone(), self.text.clone(), Wording::Remote)
            .marked_as_deadlock(self.is_deadlock)
    }
}

#[test]
fn a_report_fits_its_limit_and_keeps_its_words_when_passed_on() {
    let scattered: Vec<_> = (0..60_000).step_by(2).collect();
    let long = RemoteError::of(&Error::blaming(ErrorKind::Io, scattered, "é".repeat(5000)), 1, 9);
    for limit in [128, 244, RemoteError::MAX_BYTES] {
        assert!((limit - 3..=limit).contains(&encode(&long.clone().within(limit)).len()));
    }
    let read: RemoteError = super::decode(&encode(&long)).unwrap();
    assert!(long.text.starts_with(&read.text) && long.culprits.starts_with(&read.culprits));
    assert_eq!(RemoteError::of(&read.to_error(), 2, 9), read);
}

#[test]
fn a_timeout_is_passed_on_whatever_its_context_is_called() {
    let error =
        Error::timeout(vec![3], std::time::Duration::from_secs(2), "rank 3", "LEANCOMM_TIMEOUT")
            .within("all for one");
    assert_eq!(
        RemoteError::of(&error, 1, 9).text,
        "rank 1 gave up waiting for rank 3; LEANCOMM_TIMEOUT sets this deadline"
    );
}
