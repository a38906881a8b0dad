//! Which rank failed first.
//!
//! The order of exits alone can mislead: a failing rank drops its contexts, and a peer may notice
//! and exit while that rank is still on its way out. So the library sends a *notice* when a rank
//! loses another, a line with the two ranks and the kind of error, and blame follows those.

use std::collections::{HashMap, HashSet};
use std::fmt;

use signal_hook::low_level::signal_name;

/// How a rank failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Code(u8),
    Signal(i32),
    /// It outlasted the ranks that had given up waiting for it.
    Silence,
}

impl Failure {
    /// As a shell, or `timeout`, would have it.
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 + signal as u8,
            Self::Silence => 124,
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Silence => f.write_str("fell silent, and was ended after the others"),
            Self::Code(code) => write!(f, "exited with code {code}"),
            Self::Signal(signal) => match signal_name(signal) {
                Some(name) => write!(f, "was killed by {name}"),
                None => write!(f, "was killed by signal {signal}"),
            },
        }
    }
}

#[derive(Default)]
pub struct Blame {
    /// In the order in which they were seen.
    failures: Vec<(usize, Failure)>,
    /// The first rank that each rank has lost.
    lost: HashMap<usize, usize>,
    /// The ranks for which a wait has run out.
    silent: HashSet<usize>,
    unfinished_notice: String,
}

impl Blame {
    pub fn record(&mut self, rank: usize, failure: Failure) {
        self.failures.push((rank, failure));
    }

    pub fn read_notices(&mut self, bytes: &[u8]) {
        self.unfinished_notice += &String::from_utf8_lossy(bytes);
        while let Some((notice, rest)) = self.unfinished_notice.split_once('\n') {
            if let [rank, lost, kind] = notice.split(' ').collect::<Vec<_>>()[..]
                && let (Ok(rank), Ok(lost)) = (rank.parse(), lost.parse())
            {
                // A rank that wakes up late finds that the others have given up on it.
                if lost != rank {
                    self.lost.entry(rank).or_insert(lost);
                }
                self.silent.extend((kind == "Timeout").then_some(lost));
            }
            self.unfinished_notice = rest.to_owned();
        }
    }

    pub fn was_silent(&self, rank: usize) -> bool {
        self.silent.contains(&rank)
    }

    /// The rank that `rank` has lost, if any.
    pub fn lost_by(&self, rank: usize) -> Option<usize> {
        self.lost.get(&rank).copied()
    }

    pub fn first_failure(&self) -> Option<(usize, Failure)> {
        let cause_of = |&(rank, _): &(usize, Failure)| {
            self.failures.iter().copied().find(|&(failed, _)| Some(failed) == self.lost_by(rank))
        };
        // Bounded, because two ranks can lose each other in different contexts.
        std::iter::successors(self.failures.first().copied(), cause_of)
            .take(self.failures.len() + 1)
            .last()
    }
}

#[test]
fn blame_follows_notices_to_a_rank_that_failed() {
    let mut blame = Blame::default();
    assert_eq!(blame.first_failure(), None);
    blame.record(0, Failure::Code(1));
    blame.read_notices(b"junk\n0 0 Timeout\n0 2 PeerLost\n0 1 Timeout\n2 ");
    assert_eq!(blame.first_failure(), Some((0, Failure::Code(1))));
    blame.read_notices(b"3 PeerLost\n");
    assert!(blame.was_silent(1) && !blame.was_silent(2));
    blame.record(2, Failure::Code(1));
    blame.record(3, Failure::Signal(9));
    assert_eq!(blame.first_failure(), Some((3, Failure::Signal(9))));
}
