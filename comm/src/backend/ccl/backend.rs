//! A context on a GPU: its main communicator, those for its messages, and its host links.

use std::sync::Arc;

use super::abort::Handles;
use super::allocation::DeviceAllocation;
use super::communicator::CclOptions;
use super::hazards::buffers_of;
use super::host_links::HostLinks;
use super::pairs::{OneWay, Pairs};
use super::setup::{Capabilities, Created, Purpose};
use super::tracked_comm::TrackedComm;
use super::tracker::{Family, Role, Tracker};
use super::watchdog::Watchdog;
use crate::backend::interface::{Backend, InitArgs};
use crate::backend::setup_exchange::SetupExchange;
use crate::backend::{GroupOperations, HostCall, Operation};
use crate::device::accel::{Device, DeviceMemory, DeviceStream, HazardTracking, Outcomes};
use crate::device::{Event, EventInner, Stream};
use crate::op::Data;
use crate::team::Team;
use crate::transport::shm::SLOT_BYTES;
use crate::types::{Error, Footprint, Place, Reductions, Result};

pub(crate) struct CclBackend {
    pub(super) main: TrackedComm,
    host_links: Arc<HostLinks>,
    /// In a concurrent context, unless the library's order is forced on them.
    pairs: Option<Arc<Pairs>>,
    members: Capabilities,
}

impl CclBackend {
    /// Performs the rendezvous with the other members. Also returns the context's own stream.
    pub fn create(
        args: &InitArgs<'_>,
        place: Place,
        device: Result<&'static Device>,
        options: CclOptions,
        watchdog: &Arc<Watchdog>,
    ) -> Result<(Self, Stream)> {
        let (team, cursor) = args.join(place)?;
        let (id, rank_and_size) = (team.id(), (team.own.0, team.size()));
        let create = || {
            let check_first =
                || team.check_status(team.members().filter(|&member| team.is_on_node(member)));
            let joined = args.join_part(&format!("{id:x} on the host"), Place::Cpu, &check_first);
            let (links, links_cursor) = joined.inspect_err(|error| {
                team.channel.fail(error, 0);
                team.channel.close();
            })?;
            let host_links = Arc::new(HostLinks::new(links, links_cursor));
            let role = Role {
                family: Arc::new(Family::new(Arc::downgrade(&host_links))),
                is_one_way: false,
            };
            let purpose = Purpose { role, rank_and_size, check_parent: &|| Ok(()) };
            let setup = SetupExchange::new(team, cursor);
            Ok((
                TrackedComm::create(args, setup, (device, options), watchdog, purpose)?,
                host_links,
            ))
        };
        let (Created { comm: main, stream, members }, host_links) =
            create().inspect_err(|error| args.job.tell_launcher(error))?;
        let has_pairs = options.is_concurrent
            && main.device.vendor.has_pair_communicators
            && members.forced_order.is_none();
        let pairs = has_pairs.then(|| Pairs::new(args, &main, &host_links, options));
        let stream = Stream::on_device(main.device.place(), Ok(stream));
        Ok((Self { main, host_links, pairs, members }, stream))
    }

    /// Issues operations that are either all collectives or all messages.
    #[inline]
    fn issue_alike(&self, operations: &mut [Operation<'_>], stream: &Stream) -> Result<()> {
        let stream = stream.device().inspect_err(|_| self.main.refuse(operations))?;
        let (_entered, failure) = (self.main.device.enter()?, &self.main.tracker.failure);
        if stream.is_capturing()? {
            return failure.report(self.main.capture(operations, stream));
        }
        match &self.pairs {
            Some(pairs) if operations[0].request.op.is_message() => {
                failure.report(pairs.issue(&self.main, operations, stream))
            }
            _ => self.main.issue(operations, stream),
        }
    }

    /// Those of `one_ways`, and then the main one.
    fn trackers<'a>(&'a self, one_ways: &'a [Arc<OneWay>]) -> Vec<&'a Tracker> {
        let comms = one_ways.iter().map(|one_way| &one_way.comm).chain([&self.main]);
        comms.map(|comm| &*comm.tracker).collect()
    }

    fn refusal(&self, call: impl std::fmt::Display, reason: &str) -> Error {
        Error::invalid(format!("context {:?}, {call}: {reason}", self.main.tracker.failure.key))
    }

    /// The stream of a `call` that no graph can have. The GPU must be current.
    fn outside_graphs<'s>(
        &self,
        call: impl std::fmt::Display,
        stream: &'s Stream,
    ) -> Result<&'s DeviceStream> {
        let stream = stream.device()?;
        if stream.is_capturing()? {
            return Err(self.refusal(call, "a graph cannot capture this call"));
        }
        Ok(stream)
    }
}

impl Backend for CclBackend {
    fn issue(&self, operation: &mut Operation<'_>, stream: &Stream) -> Result<()> {
        self.issue_alike(std::slice::from_mut(operation), stream)
    }

    fn issue_group(
        &self,
        GroupOperations { held: operations, .. }: &mut GroupOperations<'_>,
        stream: &Stream,
    ) -> Result<()> {
        let is_message = |operation: &Operation<'_>| operation.request.op.is_message();
        operations.sort_by_key(is_message);
        operations
            .chunk_by_mut(|one, next| is_message(one) == is_message(next))
            .try_for_each(|alike| self.issue_alike(alike, stream))
    }

    fn post(&self, operation: &mut Operation<'_>, stream: &Stream) -> Result<Event> {
        let (call, own) = (operation.request.op, self.main.rank_and_size.0);
        let vendor = self.main.device.vendor;
        if !vendor.has_pair_communicators {
            let library = vendor.library_name;
            let reason = format!(
                "with {library} it would hold up all later work; use send and recv, in a group"
            );
            return Err(self.refusal(call, &reason));
        }
        let Some(pairs) = &self.pairs else {
            let mut reason = "it would hold up all other work on the GPU; create the context with ContextOptions::concurrent".to_owned();
            reason.extend(
                self.members.forced_order.map(|name| format!(", and unset {name} on all ranks")),
            );
            return Err(self.refusal(call, &reason));
        };
        let mut buffers = buffers_of(operation).into_iter().flatten();
        if buffers.any(|buffer| matches!(buffer.tracking, HazardTracking::Stream(_))) {
            let reason =
                "it would hold up the slice's own stream; make it a DeviceBuffer with try_from";
            return Err(self.refusal(call, reason));
        }
        if call.message().is_some_and(|message| message.peer == own) {
            return Err(self.refusal(
                call,
                "on a GPU, a message to this rank itself needs its send and its recv in one group",
            ));
        }
        let _entered = self.main.device.enter()?;
        let event = pairs.post(&self.main, operation, self.outside_graphs(call, stream)?);
        Ok(Event::new(EventInner::Device(self.main.tracker.failure.report(event)?)))
    }

    fn probe(&self, _: Option<usize>, _: u32) -> Result<(usize, Data)> {
        Err(self.refusal("probe", "only a context on the CPU has it; send the length first"))
    }

    fn try_probe(&self, peer: Option<usize>, tag: u32) -> Result<Option<(usize, Data)>> {
        self.probe(peer, tag).map(Some)
    }

    fn run_host_call(&self, steps: &mut dyn HostCall, stream: &Stream) -> Result<()> {
        let (TrackedComm { tracker, device, .. }, signature) = (&self.main, steps.signature());
        let _entered = device.enter()?;
        self.outside_graphs(signature, stream).inspect_err(|_| self.skip())?;
        let mut run = || {
            let mut turn = self.host_links.take_turn();
            let (number, call) = self.main.in_turn(|_| {
                tracker.admit()?;
                tracker
                    .enter_host_call(signature, &steps.request())
                    .map_err(|error| tracker.fail_here(error))
            })?;
            tracker.await_check(number)?;
            let verdict = turn.run(call, steps).map_err(|error| tracker.fail_in(call, error))?;
            verdict.map_err(|refusal| refusal.within(call.scope(&tracker.failure.key)))
        };
        tracker.failure.report(run())
    }

    fn alloc_device(
        &self,
        data: Data,
        counted: Arc<Footprint>,
        stream: &Stream,
    ) -> Result<DeviceMemory> {
        let mut allocation = DeviceAllocation { comm: &self.main, data, counted, memory: None };
        self.run_host_call(&mut allocation, stream)?;
        let memory = allocation.memory.expect("the call has succeeded");
        if let Some(window) = memory.window() {
            let _entered = self.main.device.enter()?;
            self.main.tracker.failure.report(self.main.register(window, data))?;
        }
        Ok(memory)
    }

    fn skip(&self) {
        self.main.tracker.skip();
    }

    fn check(&self) -> Result<()> {
        let tracker = &self.main.tracker;
        let members = tracker
            .failure
            .report(tracker.admit().and_then(|()| tracker.with_team(Team::check_members)))?;
        members.map_err(|error| error.within(format_args!("context {:?}", tracker.failure.key)))
    }

    fn synchronize(&self, stream: &Stream) -> Result<()> {
        // The application may have wrapped one CUDA stream in several handles.
        let (tracker, on_device) = (&self.main.tracker, stream.device().ok());
        let last = on_device.map_or(0, |stream| tracker.last_on(stream));
        let messages =
            self.pairs.as_ref().zip(on_device).map(|(pairs, stream)| pairs.last_on(stream));
        let synced = stream.synchronize().and_then(|()| tracker.settle(last));
        let synced = synced.and_then(|()| messages.unwrap_or_default().settle());
        tracker.failure.report(synced.and_then(|()| tracker.catch_up()))
    }

    fn close(&self) -> Result<()> {
        let (main, mut drained) = (&self.main.tracker, self.main.tracker.drain());
        let one_ways = self.pairs.as_ref().map(|pairs| pairs.close()).unwrap_or_default();
        let trackers = self.trackers(&one_ways);
        trackers[..one_ways.len()].iter().for_each(|tracker| drained = drained && tracker.drain());
        let (outgoing, others) = trackers.split_at(one_ways.len() / 2);
        others.iter().filter(|_| drained).for_each(|tracker| tracker.await_peers());
        let unreceived: Vec<_> = others.iter().flat_map(|tracker| tracker.unreceived()).collect();
        main.failure.warn_of_unreceived(&unreceived);
        // Or two ranks would each wait for the other to receive.
        others[..outgoing.len()].iter().for_each(|incoming| incoming.leave());
        outgoing.iter().filter(|_| drained).for_each(|tracker| tracker.await_peers());

        let outcome = main.on_removal(drained);
        trackers.iter().for_each(|tracker| tracker.leave());
        let handles: Vec<_> =
            trackers.iter().filter_map(|tracker| tracker.end().cloned()).collect();
        self.host_links.close();
        Handles::linger(&handles);
        outcome
    }

    fn abort(&self) {
        self.main.tracker.abort();
    }

    fn reductions(&self) -> Reductions {
        self.members.reductions
    }

    fn slots(&self) -> usize {
        2 + self.pairs.as_ref().map_or(0, |pairs| pairs.one_ways().len())
    }

    fn footprint(&self) -> Footprint {
        let one_ways = self.pairs.as_ref().map(|pairs| pairs.one_ways()).unwrap_or_default();
        let comms = one_ways.iter().map(|one_way| &one_way.comm).chain([&self.main]);
        let heap: usize =
            comms.map(|comm| size_of::<TrackedComm>() + comm.tracker.heap_bytes()).sum();
        let links = size_of::<HostLinks>() + self.host_links.team.heap_bytes();
        Footprint::on_host((2 + one_ways.len()) * SLOT_BYTES + heap + links)
    }
}

impl Drop for CclBackend {
    /// On this thread, and not on whichever lets go of the pairs or the links last.
    fn drop(&mut self) {
        let one_ways = self.pairs.as_ref().map(|pairs| pairs.close()).unwrap_or_default();
        Tracker::abandon(&self.trackers(&one_ways));
        self.host_links.close();
    }
}
