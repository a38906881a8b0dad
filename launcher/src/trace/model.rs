//! A job as its traces tell it. Times are nanoseconds since 1970.

use std::collections::BTreeMap;
use std::fmt;
use std::rc::Rc;

pub struct Job {
    pub id: String,
    pub world_size: usize,
    /// Those that have left a file.
    pub ranks: BTreeMap<usize, Rank>,
}

pub struct Rank {
    pub host: String,
    pub pid: u32,
    /// Ranks with the same one need no aligning.
    pub clock: String,
    pub start: i64,
    /// Of its last event.
    pub end: i64,
    /// When it was read, if its process was still writing it.
    pub read_at: Option<i64>,
    pub contexts: Vec<Context>,
}

/// One rank's part of a context.
pub struct Context {
    pub key: String,
    pub place: String,
    pub members: Vec<usize>,
    /// The same on all members. Until their rendezvous has succeeded, it is made from the key, the
    /// members and the number of the attempt.
    pub id: String,
    /// Its creation comes first.
    pub operations: Vec<Operation>,
    pub failure: Option<Failure>,
}

pub struct Operation {
    pub name: Rc<str>,
    pub call: Rc<str>,
    pub kind: Kind,
    pub bytes: u64,
    /// Unless it is posted, no earlier than the end of the one before, behind which a GPU has queued it.
    pub begin: i64,
    /// The rank's last event, if it never ended.
    pub end: i64,
    pub outcome: Outcome,
    /// It ends in no order with the others, as an `isend` does.
    pub is_posted: bool,
}

pub enum Kind {
    Creation,
    Collective(u64),
    Messages(Messages),
}

/// One operation's messages. They are packed, as a trace has only a few bytes for each.
pub struct Messages {
    /// The world ranks to which they go, and then those from which they come.
    peers: Box<[u16]>,
    sent: u32,
    pub tag: u32,
}

impl Messages {
    pub fn new(to: &[usize], from: &[usize], tag: u32) -> Self {
        let peers = to.iter().chain(from).map(|&rank| rank as u16).collect();
        Self { peers, sent: to.len() as u32, tag }
    }

    pub fn to(&self) -> &[u16] {
        &self.peers[..self.sent as usize]
    }

    pub fn from(&self) -> &[u16] {
        &self.peers[self.sent as usize..]
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Done,
    Failed,
    /// It was posted, and still open when its context was removed.
    Cancelled,
    Unfinished,
}

pub struct Failure {
    pub time: i64,
    pub kind: String,
    pub ranks: Vec<usize>,
    pub message: String,
}

/// Where an operation is in a [`Job`].
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Spot {
    pub rank: usize,
    pub context: usize,
    pub operation: usize,
}

impl Job {
    pub fn context(&self, spot: Spot) -> &Context {
        &self.ranks[&spot.rank].contexts[spot.context]
    }

    pub fn operation(&self, spot: Spot) -> &Operation {
        &self.context(spot).operations[spot.operation]
    }

    pub fn spots(&self) -> impl Iterator<Item = Spot> {
        self.ranks.iter().flat_map(|(&rank, traced)| {
            let contexts = traced.contexts.iter().enumerate();
            contexts.flat_map(move |(context, part)| {
                (0..part.operations.len()).map(move |operation| Spot { rank, context, operation })
            })
        })
    }

    pub fn start(&self) -> i64 {
        self.ranks.values().map(|rank| rank.start).min().unwrap_or(0)
    }

    pub fn end(&self) -> i64 {
        self.ranks.values().map(|rank| rank.end).max().unwrap_or(0)
    }
}

impl Rank {
    pub fn shift(&mut self, by: i64) {
        let shift = |time: &mut i64| *time = time.saturating_add(by).max(0);
        [&mut self.start, &mut self.end].into_iter().chain(&mut self.read_at).for_each(shift);
        for context in &mut self.contexts {
            context.failure.iter_mut().for_each(|failure| shift(&mut failure.time));
            context
                .operations
                .iter_mut()
                .flat_map(|operation| [&mut operation.begin, &mut operation.end])
                .for_each(shift);
        }
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            Kind::Collective(number) => write!(f, "operation {number}, {}", self.call),
            _ => f.write_str(&self.call),
        }
    }
}
