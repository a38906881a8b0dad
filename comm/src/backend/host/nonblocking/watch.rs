//! The deadlines of the messages that someone waits for.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Instant;

use crate::backend::failure::CallError;
use crate::device::host::{OpenMessage, StreamPosition};
use crate::op::{Call, Op};
use crate::os::{Deadline, DeadlineStatus};
use crate::team::Team;
use crate::types::{ContextRank, Result};

struct Watched {
    position: StreamPosition,
    deadline: Deadline,
}

pub(super) fn open(position: &StreamPosition) -> &OpenMessage {
    position.message().expect("only messages are watched")
}

pub(super) fn has_ended(position: &StreamPosition) -> bool {
    open(position).has_ended.load(Relaxed)
}

pub(super) fn call_of(position: &StreamPosition) -> Call {
    Call::of(0, Op::Message(open(position).message))
}

#[derive(Default)]
pub(super) struct Watchlist {
    all: Vec<Watched>,
    has_wait_record: bool,
}

impl Watchlist {
    pub fn add(&mut self, team: &Team, position: StreamPosition) {
        self.all.push(Watched { position, deadline: Deadline::new(&team.channel.timeout) });
    }

    pub fn has_open(&mut self) -> bool {
        while self.all.last().is_some_and(|last| has_ended(&last.position)) {
            self.all.pop();
        }
        !self.all.is_empty()
    }

    /// Forgets the messages that have ended, or that nobody waits for any longer. Returns the others.
    pub fn update(&mut self) -> Vec<StreamPosition> {
        self.all.retain(|Watched { position, .. }| {
            let is_watched = &open(position).is_watched;
            !has_ended(position)
                && (position.is_awaited() || {
                    // Whoever comes meanwhile either sees this and has it added again, or is seen here.
                    is_watched.store(false, SeqCst);
                    std::sync::atomic::fence(SeqCst);
                    position.is_awaited() && !is_watched.swap(true, SeqCst)
                })
        });
        self.all.iter().map(|each| each.position.clone()).collect()
    }

    /// Warns of the longest wait, or gives up on it, when it is time. A message's deadline runs
    /// while it `is_stalled`.
    pub fn check_deadlines(
        &mut self,
        team: &Team,
        is_stalled: impl Fn(&StreamPosition) -> bool,
    ) -> Result<(), CallError> {
        let (now, mut longest) = (Instant::now(), None::<&mut Watched>);
        for each in &mut self.all {
            if !is_stalled(&each.position) {
                each.deadline.restart();
                continue;
            }
            each.deadline.advance_to(now);
            if longest.as_ref().is_none_or(|other| other.deadline.waited() < each.deadline.waited())
            {
                longest = Some(each);
            }
        }
        if std::mem::replace(&mut self.has_wait_record, longest.is_some()) && longest.is_none() {
            team.channel.clear_wait_record();
        }
        longest.map_or(Ok(()), |each| check_message(team, &each.position, &mut each.deadline))
    }
}

pub(super) fn check_message(
    team: &Team,
    position: &StreamPosition,
    deadline: &mut Deadline,
) -> Result<(), CallError> {
    let (call, peer) = (call_of(position), ContextRank(open(position).message.peer));
    check_deadline(team, call, deadline, &[peer]).map_err(|error| (error, call))
}

/// Checks the deadline of a wait for other members, or else for this rank itself.
pub(in crate::backend::host) fn check_deadline(
    team: &Team,
    call: Call,
    deadline: &mut Deadline,
    awaited: &[ContextRank],
) -> Result<()> {
    if awaited != [team.own] {
        return team.channel.check_deadline(
            call,
            deadline,
            awaited.iter().map(|&peer| team.ranks[peer]),
        );
    }
    let (status, rank) = (deadline.poll(), team.ranks[team.own]);
    if status == DeadlineStatus::Wait {
        return Ok(());
    }
    let whom = format!("rank {rank} itself to issue the other half of the message");
    deadline.conclude(status, &call.scope(&team.channel.key()), (vec![rank], whom))
}
