//! From requests to algorithms, on one island or across several.

use super::across::Crossing;
use super::fused::Fused;
use super::{inquest, island};
use crate::device::cpu::Memory;
use crate::kernel::Kernel;
use crate::link::Team;
use crate::link::shm::{Cursor, Reducer, Session};
use crate::vocabulary::{Call, Error, Request, Result, Signature};

/// What running a team's collectives takes, and what lasts from one to the next.
pub(in crate::backend) struct Tools {
    pub cursor: Cursor,
    reducer: Reducer,
}

impl Tools {
    pub fn new(team: &Team, cursor: Cursor) -> Self {
        Self { cursor, reducer: Reducer::new(team.channel.own(), team.channel.size()) }
    }

    /// Runs one collective. If it fails, so has the team, and the peers are told.
    #[inline]
    pub fn run(
        &mut self,
        team: &Team,
        call: Call,
        request: &Request<'_>,
        memory: Memory<'_>,
    ) -> Result<()> {
        let (requests, reducer) = (std::slice::from_ref(request), &mut self.reducer);
        Session::run(&team.channel, &mut self.cursor, call, |session| {
            if team.spans_islands() {
                return Crossing::run(team, session, reducer, requests, |crossing| {
                    crossing.collective(request, memory)
                });
            }
            island::run(session, reducer, request, memory)
                .map_err(|error| explain(team, session, requests, error))
        })
    }

    /// Runs the collectives among `requests`, and takes their memories. The allreduces of one type
    /// and op go as one message.
    pub fn run_group(
        &mut self,
        team: &Team,
        call: Call,
        requests: &[Request<'_>],
        memories: &mut [Memory<'_>],
    ) -> Result<()> {
        if let Some(place) = requests.iter().position(|request| request.signature.encode() == call.signature) {
            // A lone one, which other ranks may have called plainly.
            return self.run(team, call, &requests[place], std::mem::take(&mut memories[place]));
        }
        let (mut fused, mut others) = (Vec::<(_, _, Fused<'_>)>::new(), Vec::new());
        for (request, memory) in
            requests.iter().zip(memories).filter(|(request, _)| !request.signature.is_message())
        {
            let memory = std::mem::take(memory);
            let Signature::Allreduce { data, op } = request.signature else {
                others.push((request, memory));
                continue;
            };
            let place = fused
                .iter()
                .position(|(kind, ..)| *kind == (data.element, op))
                .unwrap_or_else(|| {
                    fused.push((
                        (data.element, op),
                        request,
                        Fused::with_capacity(if fused.is_empty() { requests.len() } else { 0 }),
                    ));
                    fused.len() - 1
                });
            fused[place].2.push(memory);
        }

        let reducer = &mut self.reducer;
        Session::run(&team.channel, &mut self.cursor, call, |session| {
            if team.spans_islands() {
                return Crossing::run(team, session, reducer, requests, |crossing| {
                    fused.into_iter().try_for_each(|(_, request, message)| {
                        crossing.allreduce_packed(request, message)
                    })?;
                    others
                        .into_iter()
                        .try_for_each(|(request, memory)| crossing.collective(request, memory))
                });
            }
            let run_all = || {
                for ((element, op), _, message) in fused {
                    island::allreduce::run(session, reducer, Kernel::best(element, op), message)?;
                }
                others.into_iter().try_for_each(|(request, memory)| {
                    island::run(session, reducer, request, memory)
                })
            };
            run_all().map_err(|error| explain(team, session, requests, error))
        })
    }
}

/// Adds to a disagreement on one island what the signatures do not show.
#[cold]
fn explain(
    team: &Team,
    session: &mut Session<'_>,
    requests: &[Request<'_>],
    error: Error,
) -> Error {
    let has_lists = |call: Call| {
        let signature = Signature::decode(call.signature);
        matches!(
            signature,
            Some(
                Signature::Allgatherv { .. }
                    | Signature::Alltoallv { .. }
                    | Signature::Group { .. }
            )
        )
    };
    if !(session.has_disagreed() && session.calls().any(has_lists)) {
        return error;
    }
    let statements = inquest::share(team, session, session.call(), requests);
    statements
        .ok()
        .and_then(|statements| inquest::verdict(&team.ranks, &statements))
        .unwrap_or(error)
}
