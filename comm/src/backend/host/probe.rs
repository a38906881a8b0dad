//! `probe`: waiting for a message without receiving it.

use std::time::Duration;

use super::engine::Engine;
use super::nonblocking::check_deadline;
use crate::op::{Call, Data, Signature};
use crate::os::Deadline;
use crate::team::EarlierMessages;
use crate::transport::shm::Wait;
use crate::types::{ContextRank, Result};

struct Probe<'a> {
    engine: &'a Engine,
    call: Call,
    peer: Option<usize>,
    tag: u32,
    outcome: Result<Option<(usize, Data)>>,
    has_wait_record: bool,
}

/// It waits for nothing, so it needs no deadline, and the trace does not show it.
pub(super) fn try_probe(
    engine: &Engine,
    peer: Option<usize>,
    tag: u32,
) -> Result<Option<(usize, Data)>> {
    let call = Call::new(0, Signature::Probe { peer, tag });
    let mut probe = Probe { engine, call, peer, tag, outcome: Ok(None), has_wait_record: false };
    probe.is_over();
    probe.outcome
}

pub(super) fn probe(engine: &Engine, peer: Option<usize>, tag: u32) -> Result<(usize, Data)> {
    let (team, signature) = (&engine.team, Signature::Probe { peer, tag });
    let call = Call::new(0, signature);
    let run = |step: &mut dyn FnMut() -> Result<()>| {
        engine.work(engine.nonblocking().lock_for_caller(), |_, _| {
            step().map_err(|error| (error, call))
        })
    };
    let mut post = 0;
    run(&mut || {
        engine.record_between_operations(call);
        post = engine.trace.post(signature);
        Ok(())
    })?;
    let mut probe = Probe { engine, call, peer, tag, outcome: Ok(None), has_wait_record: false };
    let waited = match probe.is_over() {
        true => Ok(()),
        false => {
            team.channel.endpoint.shm.wait(&team.channel.timeout, team.spans_nodes(), &mut probe)
        }
    };
    run(&mut || {
        waited.clone()?;
        probe.has_wait_record.then(|| team.channel.clear_wait_record());
        engine.trace.complete(post);
        Ok(())
    })?;
    Ok(probe.outcome?.expect("the wait is over"))
}

impl Probe<'_> {
    /// The members that could still send the message. It fails if the wait is in vain, or if any has
    /// died. One that has removed the context was merely done.
    fn awaited(&self) -> Result<Vec<ContextRank>> {
        let team = &self.engine.team;
        let mut awaited: Vec<_> = match self.peer {
            Some(peer) => vec![ContextRank(peer)],
            None => {
                team.members().filter(|&member| member != team.own || team.size() == 1).collect()
            }
        };
        if !awaited.iter().all(|&member| team.has_left(member)) {
            awaited.retain(|&member| !team.has_left(member));
        }
        team.check_status(awaited.iter().copied()).map(|()| awaited)
    }
}

impl Wait for Probe<'_> {
    fn is_over(&mut self) -> bool {
        let (engine, mut may_have_more) = (self.engine, true);
        while may_have_more && matches!(self.outcome, Ok(None)) {
            self.outcome =
                engine.work(engine.nonblocking().lock_for_caller(), |queues, finished| {
                    let found;
                    (found, may_have_more) =
                        queues.probe(engine.context(), (self.peer, self.tag), finished)?;
                    Ok(found)
                });
        }
        !matches!(self.outcome, Ok(None))
    }

    /// Under the queues' lock, so that the context cannot be closed meanwhile.
    fn inspect(&mut self, deadline: &mut Deadline) -> Result<()> {
        self.has_wait_record = true;
        // With tag 0, the message may have come, behind one whose receive cannot start yet.
        let members = self.engine.team.members();
        for member in members.filter(|member| self.peer.is_none_or(|peer| peer == member.0)) {
            if self.tag == 0 && self.engine.waits_for_local_work(member, true)? {
                deadline.restart();
            }
        }
        let check =
            |awaited: Vec<_>| check_deadline(&self.engine.team, self.call, deadline, &awaited);
        let queues = self.engine.nonblocking().lock_for_caller();
        self.engine.work(queues, |_, _| Ok(self.awaited().and_then(check)))?
    }

    fn sleep(&mut self, _: Duration, tick: Duration) {
        self.engine.team.channel.endpoint.await_news(|| self.is_over(), tick);
    }
}
