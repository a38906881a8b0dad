//! Ordered streams of bytes between two ranks.
//!
//! Two ranks have one *connection*, which all their contexts share. A *pipe* is one context's
//! stream on it for one purpose. Bytes travel in *frames*. A sender needs *credit* from the
//! receiver, so whoever reads the connection can put other pipes' frames aside, and no pipe holds
//! another up.

mod connection;
mod control;
mod flow;
mod wire;

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, OnceLock};

pub(super) use connection::Connection;
pub(super) use control::{Control, Invitation};

use super::Link;
use super::inquiry::Testimony;
use crate::os::lock;
use crate::types::Report;

const FAILURES_KEPT: usize = 16;

#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Collectives = 1,
    /// `send` and `recv`.
    Messages,
    /// Talk among the islands' leaders that is not in step with the collectives' data.
    Asides,
}

/// A context's id and a purpose. The key 0 is for control frames.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key(u64);

impl Key {
    const CONTROL: Self = Self(0);

    #[inline]
    pub fn new(context: u64, purpose: Purpose) -> Self {
        Self(context << 2 | purpose as u64)
    }

    fn is_for_collectives(self) -> bool {
        self.0 & 3 == Purpose::Collectives as u64
    }

    fn context(self) -> u64 {
        self.0 >> 2
    }
}

/// A connection's lock is taken before any of the others here.
pub(super) struct Switchboard {
    /// By world rank.
    connections: Box<[OnceLock<Box<Mutex<Connection>>>]>,
    /// The open contexts by id, with the failure of those that have failed.
    contexts: Mutex<HashMap<u64, Option<Report>>>,
    /// The failures of the last few that are closed, for peers that ask only now.
    last_failures: Mutex<VecDeque<(u64, Report)>>,
    /// With the rank that sent each.
    pub invitations: Mutex<Vec<(usize, Invitation)>>,
    pub answers: Mutex<HashMap<u64, Vec<Testimony>>>,
    questions: AtomicU64,
}

impl Switchboard {
    pub fn new(ranks: usize) -> Self {
        Self {
            connections: (0..ranks).map(|_| OnceLock::new()).collect(),
            contexts: Mutex::default(),
            last_failures: Mutex::default(),
            invitations: Mutex::default(),
            answers: Mutex::default(),
            questions: AtomicU64::new(0),
        }
    }

    /// Must come before any member can send in the context. Frames for other ids are dropped.
    pub fn open(&self, context: u64) {
        lock(&self.contexts).insert(context, None);
    }

    /// The number of a new question, whose answers are kept until it is removed from `answers`.
    pub fn open_question(&self) -> u64 {
        let question = self.questions.fetch_add(1, Relaxed);
        lock(&self.answers).insert(question, Vec::new());
        question
    }

    /// The connections that have been used.
    pub fn in_use(&self) -> impl Iterator<Item = MutexGuard<'_, Connection>> {
        self.connections.iter().filter_map(OnceLock::get).map(|connection| lock(connection))
    }
}

impl Link {
    /// The connection to another rank. It connects when it is first needed.
    #[inline]
    pub(super) fn connection(&self, rank: usize) -> MutexGuard<'_, Connection> {
        lock(
            self.pipes.connections[rank]
                .get_or_init(|| Box::new(Mutex::new(Connection::new(self, rank)))),
        )
    }

    /// Tells all ranks across the network that are connected. Others hear of it when they ask.
    pub(super) fn fail_pipes(&self, context: u64, report: &Report) {
        lock(&self.pipes.contexts).insert(context, Some(report.clone()));
        let notice = Control::Notice { context, report: Some(report.clone()) };
        self.pipes.in_use().for_each(|mut connection| connection.tell_if_connected(self, &notice));
    }

    pub(super) fn close_pipes(&self, context: u64) {
        let mut contexts = lock(&self.pipes.contexts);
        let failure = contexts.remove(&context).flatten();
        let has_failed = failure.is_some();
        if let Some(report) = failure.filter(|_| self.network.is_some()) {
            let mut last = lock(&self.pipes.last_failures);
            last.truncate(FAILURES_KEPT - 1);
            last.push_front((context, report));
        }
        drop(contexts);
        for mut connection in self.pipes.in_use() {
            if connection.forget(context) && !has_failed {
                connection.tell_if_connected(self, &Control::Notice { context, report: None });
            }
        }
    }
}
