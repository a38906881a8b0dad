//! From requests to algorithms, on one island or across several.

use super::across::Crossing;
use super::fused::Fused;
use super::island;
use crate::backend::{Entry, inquest};
use crate::device::host::Memory;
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
        let (requests, reducer) = (std::iter::once(request), &mut self.reducer);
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

    /// Runs the collectives among `entries`, and takes their memories. The allreduces of one type
    /// and op go as one message.
    pub fn run_group(&mut self, team: &Team, call: Call, entries: &mut [Entry<'_>]) -> Result<()> {
        if !call.is_group() {
            // A lone one, which other ranks may have called plainly.
            let lone = entries.iter_mut().find(|(request, _)| !request.signature.is_message());
            return lone.map_or(Ok(()), |(request, memory)| {
                self.run(team, call, request, std::mem::take(memory))
            });
        }
        let (mut fused, mut others, most) =
            (Vec::<(_, _, Fused<'_>)>::new(), Vec::new(), entries.len());
        for (request, memory) in entries.iter_mut() {
            match request.signature {
                Signature::Allreduce { data, op } => {
                    let place = fused
                        .iter()
                        .position(|(kind, ..)| *kind == (data.element, op))
                        .unwrap_or_else(|| {
                            fused.push((
                                (data.element, op),
                                *request,
                                Fused::with_capacity(if fused.is_empty() { most } else { 0 }),
                            ));
                            fused.len() - 1
                        });
                    fused[place].2.push(std::mem::take(memory));
                }
                Signature::Send { .. } | Signature::Recv { .. } => {}
                _ => others.push((*request, std::mem::take(memory))),
            }
        }

        let requests = entries.iter().map(|(request, _)| request);
        let reducer = &mut self.reducer;
        Session::run(&team.channel, &mut self.cursor, call, |session| {
            if team.spans_islands() {
                return Crossing::run(team, session, reducer, requests, |crossing| {
                    fused.into_iter().try_for_each(|(_, request, message)| {
                        crossing.allreduce_packed(&request, message)
                    })?;
                    others
                        .into_iter()
                        .try_for_each(|(request, memory)| crossing.collective(&request, memory))
                });
            }
            let run_all = || {
                for ((element, op), _, message) in fused {
                    island::allreduce::run(session, reducer, Kernel::best(element, op), message)?;
                }
                others.into_iter().try_for_each(|(request, memory)| {
                    island::run(session, reducer, &request, memory)
                })
            };
            run_all().map_err(|error| explain(team, session, requests, error))
        })
    }
}

/// Adds to a disagreement on one island what the signatures do not show.
#[cold]
fn explain<'r>(
    team: &Team,
    session: &mut Session<'_>,
    requests: impl Iterator<Item = &'r Request<'r>>,
    error: Error,
) -> Error {
    if !(session.has_disagreed() && session.calls().any(|call| call.has_lists())) {
        return error;
    }
    let statements = inquest::share(team, session, session.call(), requests);
    statements
        .ok()
        .and_then(|statements| inquest::verdict(&team.ranks, &statements))
        .unwrap_or(error)
}
