//! Dispatches requests to the intra-node or the hierarchical algorithms.

use leancomm_kernels::Kernel;

use super::fused::Fused;
use super::inter_node::Hierarchy;
use super::intra_node;
use super::mismatch::explain;
use crate::backend::{Entry, HostCall};
use crate::device::host::Memory;
use crate::op::{Call, Collective, Counts, Op, Request};
use crate::team::{Cursor, Session, Team};
use crate::transport::shm::Reducer;
use crate::types::Result;

/// The state that a team's collectives need, kept from one collective to the next.
pub(in crate::backend) struct CollectiveState {
    pub cursor: Cursor,
    reducer: Reducer,
}

impl CollectiveState {
    pub fn new(team: &Team, cursor: Cursor) -> Self {
        Self { cursor, reducer: Reducer::new(team.channel.own(), team.channel.size()) }
    }

    /// Runs one collective. A failure also fails the team, and the peers are told.
    #[inline]
    pub fn run(
        &mut self,
        team: &Team,
        call: Call,
        collective: &Collective,
        counts: &Counts<'_>,
        memory: Memory<'_>,
    ) -> Result<()> {
        let request = || Request { counts: *counts, ..Request::of(Op::Collective(*collective)) };
        let reducer = &mut self.reducer;
        Session::run(&team.channel, &mut self.cursor, call, |session| {
            if team.spans_nodes() {
                return Hierarchy::run(team, session, reducer, [request()].iter(), |hierarchy| {
                    hierarchy.collective(collective, counts, memory)
                });
            }
            intra_node::run(session, reducer, collective, counts, memory)
                .map_err(|error| explain(team, session, [request()].iter(), error))
        })
    }

    /// Runs a call's steps as one collective. The inner error is a refusal by all ranks.
    pub fn run_host_call(
        &mut self,
        team: &Team,
        call: Call,
        steps: &mut dyn HostCall,
    ) -> Result<Result<()>> {
        let (reducer, mut verdict) = (&mut self.reducer, Ok(()));
        Session::run(&team.channel, &mut self.cursor, call, |session| {
            if team.spans_nodes() {
                return Hierarchy::run(team, session, reducer, [].iter(), |hierarchy| {
                    verdict = steps.run(team, &mut |collective, counts, memory| {
                        hierarchy.collective(collective, counts, memory)
                    })?;
                    Ok(())
                });
            }
            let outcome = steps.run(team, &mut |collective, counts, memory| {
                intra_node::run(session, reducer, collective, counts, memory)
            });
            verdict = outcome.map_err(|error| explain(team, session, [].iter(), error))?;
            Ok(())
        })?;
        Ok(verdict.map(|()| steps.finish(&mut self.cursor)))
    }

    /// Runs the collectives among `entries`, and takes their buffers. Allreduces of the same type
    /// and op are fused into one message.
    pub fn run_group(&mut self, team: &Team, call: Call, entries: &mut [Entry<'_>]) -> Result<()> {
        let mut collectives = entries.iter_mut().filter_map(|(request, memory)| {
            Some((*request.op.collective()?, request.counts, std::mem::take(memory)))
        });
        if !call.is_group() {
            // A lone collective, which other ranks may have called outside a group.
            return collectives.next().map_or(Ok(()), |(collective, counts, memory)| {
                self.run(team, call, &collective, &counts, memory)
            });
        }
        let (mut fused, mut others, most) =
            (Vec::<(_, Fused<'_>)>::new(), Vec::new(), collectives.size_hint().1.unwrap_or(0));
        for (collective, counts, memory) in collectives {
            let Collective::Allreduce { data, op } = collective else {
                others.push((collective, counts, memory));
                continue;
            };
            let kind = (data.element, op);
            let place = fused.iter().position(|(known, _)| *known == kind).unwrap_or_else(|| {
                fused.push((kind, Fused::with_capacity(if fused.is_empty() { most } else { 0 })));
                fused.len() - 1
            });
            fused[place].1.push(memory);
        }

        let requests = entries.iter().map(|(request, _)| request);
        let reducer = &mut self.reducer;
        Session::run(&team.channel, &mut self.cursor, call, |session| {
            if team.spans_nodes() {
                return Hierarchy::run(team, session, reducer, requests, |hierarchy| {
                    fused.into_iter().try_for_each(|((element, op), message)| {
                        hierarchy.allreduce_packed(element, op, message)
                    })?;
                    others.into_iter().try_for_each(|(collective, counts, memory)| {
                        hierarchy.collective(&collective, &counts, memory)
                    })
                });
            }
            let run_all = || {
                for ((element, op), message) in fused {
                    intra_node::allreduce::run(
                        session,
                        reducer,
                        Kernel::best(element, op.kind()),
                        message,
                    )?;
                }
                others.into_iter().try_for_each(|(collective, counts, memory)| {
                    intra_node::run(session, reducer, &collective, &counts, memory)
                })
            };
            run_all().map_err(|error| explain(team, session, requests, error))
        })
    }
}
