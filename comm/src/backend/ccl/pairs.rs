//! The messages of a concurrent context.
//!
//! NCCL runs a communicator's kernels one after the other, so a posted receive would hold up all that
//! follows it. Each pair of members therefore gets a communicator and a stream for each direction.
//! A thread on each side creates them when either member first needs one: that member sends a request,
//! and the other's watchdog finds it. So a first message waits for no call of its peer.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use smallvec::SmallVec;

use super::communicator::CclOptions;
use super::hazards::HazardGuards;
use super::host_links::HostLinks;
use super::setup::{Created, Purpose};
use super::tracked_comm::{Submitted, TrackedComm};
use super::tracker::{Role, Tracker};
use super::watchdog::Watchdog;
use crate::backend::interface::InitArgs;
use crate::backend::operation::Operation;
use crate::backend::setup_exchange::SetupExchange;
use crate::bootstrap::Job;
use crate::device::accel::{
    Causes, Device, DeviceEvent, DeviceMemory, DeviceOperand, DeviceStream, LastLaunch, StreamEvent,
};
use crate::device::{Operands, Source, Target};
use crate::op::{Call, Data, Direction, Message, Op, Request};
use crate::os::{Backoff, SharedTimeout, lock};
use crate::team::SideChannel;
use crate::trace::Trace;
use crate::transport::mux::StreamKind;
use crate::types::{ContextRank, ElementType, Error, ErrorKind, Result};

/// An open message keeps this many thread blocks busy, unless the context has its own `max_ctas`.
const MAX_CTAS: u32 = 4;

/// How long the context's end waits for a pair's thread to give up.
const TIME_TO_GIVE_UP: Duration = Duration::from_secs(5);

/// One direction between this rank and a peer.
pub(super) struct OneWay {
    pub comm: TrackedComm,
    stream: DeviceStream,
    /// For the message that makes NCCL connect. A free could wait for open receives, so it is kept.
    scratch: DeviceMemory,
}

/// By direction, once the thread that creates them has ended.
type Pair = OnceLock<Result<[Arc<OneWay>; 2]>>;

pub(super) struct Pairs {
    job: Arc<Job>,
    timeout: SharedTimeout,
    trace: Trace,
    device: &'static Device,
    options: CclOptions,
    watchdog: Arc<Watchdog>,
    main: Arc<Tracker>,
    /// Its byte stream for messages carries the requests.
    host_links: Arc<HostLinks>,
    /// By peer. `None` once the context has ended.
    pairs: Mutex<Option<BTreeMap<usize, Arc<Pair>>>>,
    /// The unfinished `send`s and `recv`s, by the handle of their stream.
    unsettled: Mutex<BTreeMap<usize, Causes>>,
}

fn message_of(operation: &Operation<'_>) -> Message {
    *operation.request.op.message().expect("only messages go to a pair")
}

impl Pairs {
    pub fn new(
        args: &InitArgs<'_>,
        main: &TrackedComm,
        host_links: &Arc<HostLinks>,
        options: CclOptions,
    ) -> Arc<Self> {
        // With NCCL's implicit order, a receive behind an open one would hold up other communicators.
        let max_ctas = options.max_ctas.or(Some(MAX_CTAS));
        let pairs = Arc::new(Self {
            job: args.job.clone(),
            timeout: args.timeout.clone(),
            trace: args.trace.clone(),
            device: main.device,
            options: CclOptions { max_ctas, is_concurrent: false, ..options },
            watchdog: main.watchdog.clone(),
            main: main.tracker.clone(),
            host_links: host_links.clone(),
            pairs: Mutex::new(Some(BTreeMap::new())),
            unsettled: Mutex::default(),
        });
        let weak = Arc::downgrade(&pairs);
        let answer = move || weak.upgrade().iter().for_each(Self::answer_requests);
        let _ = main.tracker.on_tick.set(Box::new(answer)); // edge: the other side of a pair
        pairs
    }

    fn answer_requests(self: &Arc<Self>) {
        let team = &self.host_links.team;
        for member in team.members() {
            let is_new =
                lock(&self.pairs).as_ref().is_some_and(|pairs| !pairs.contains_key(&member.0));
            if is_new && team.peek(member, StreamKind::Messages).is_some() {
                // If no thread can be started, the next tick tries again.
                let _ = self.start(member.0);
            }
        }
    }

    /// The pair with `peer`, whose creation begins if it has not yet.
    fn start(self: &Arc<Self>, peer: usize) -> Result<Arc<Pair>> {
        let mut pairs = lock(&self.pairs);
        let pairs = pairs.as_mut().ok_or_else(|| self.main.failure.removed())?;
        if let Some(pair) = pairs.get(&peer) {
            return Ok(pair.clone());
        }
        let (this, pair) = (self.clone(), Arc::new(Pair::new()));
        let destination = pair.clone();
        std::thread::Builder::new()
            .name("leancomm-pair".to_owned())
            .spawn(move || _ = destination.set(this.create_or_fail(peer)))
            .map_err(|cause| Error::io("start a thread for NCCL", cause))?;
        Ok(pairs.entry(peer).or_insert(pair).clone())
    }

    /// If the fault is this rank's, the peer hears of it through the context's failure.
    fn create_or_fail(&self, peer: usize) -> Result<[Arc<OneWay>; 2]> {
        self.create(peer).inspect_err(|error| {
            if error.ranks().iter().all(|&rank| rank == self.job.rank) && self.check_open().is_ok()
            {
                self.main.fail_here(error.clone());
            }
        })
    }

    /// The error is for the peer with whom a pair is being created.
    fn check_open(&self) -> Result<()> {
        self.main.check_failure()?;
        if lock(&self.pairs).is_some() {
            return Ok(());
        }
        let rank = self.job.rank;
        let message = format!("rank {rank} removed or dropped the context while still needed");
        Err(Error::blaming(ErrorKind::PeerLost, vec![rank], message))
    }

    /// Both members begin with the direction from the lower rank to the higher.
    fn create(&self, peer: usize) -> Result<[Arc<OneWay>; 2]> {
        let _guards = (self.device.enter()?, self.device.beside_captures()?);
        let one_way = |direction| self.create_one_way(peer, direction).map(Arc::new);
        if self.host_links.team.own.0 < peer {
            Ok([one_way(Direction::Send)?, one_way(Direction::Recv)?])
        } else {
            let incoming = one_way(Direction::Recv)?;
            Ok([one_way(Direction::Send)?, incoming])
        }
    }

    fn create_one_way(&self, peer: usize, direction: Direction) -> Result<OneWay> {
        let team = &self.host_links.team;
        let ends =
            if direction == Direction::Send { [team.own.0, peer] } else { [peer, team.own.0] };
        let [from, to] = ends.map(|member| team.ranks[ContextRank(member)]);
        let args = InitArgs {
            job: &self.job,
            key: &self.main.failure.key,
            ranks: [from, to].into(),
            timeout: self.timeout.clone(),
            first_sequence: 0,
            follows_agreement: false,
            forced_algorithm: None,
            trace: Trace::default(),
            id: Default::default(),
        };
        let check_parent = &|| {
            self.check_open()?;
            self.main.with_team(|team| {
                team.announce_interest(ContextRank(peer));
                team.check_status([ContextRank(peer)].into_iter())
            })?
        };
        let name = format!("{:x} from {from} to {to}", team.id());
        let (pair, cursor) = args.join_part(&name, self.device.place(), check_parent)?;
        let role = Role { family: self.main.role.family.clone(), is_one_way: true };
        let purpose = Purpose { role, rank_and_size: (team.own.0, team.size()), check_parent };
        let setup = SetupExchange::new(pair, cursor);
        let Created { comm, stream, .. } = TrackedComm::create(
            &args,
            setup,
            (Ok(self.device), self.options),
            &self.watchdog,
            purpose,
        )?;
        let mut one_way = OneWay { comm, stream, scratch: DeviceMemory::zeroed(self.device, 1)? };
        one_way.connect(Message::plain(
            direction,
            Data { element: ElementType::U8, count: 1 },
            peer,
        ))?;
        one_way.comm.tracker.trace_to(self.trace.for_part());
        Ok(one_way)
    }

    /// The way for `message`. It waits until the pair has been created.
    fn one_way(self: &Arc<Self>, message: Message) -> Result<Arc<OneWay>> {
        self.main.admit()?;
        // A `remove` on another thread ends the creation, and must still drain the other work.
        let fail = |error| {
            let call = Call::of(0, Op::Message(message));
            self.main.admit().err().unwrap_or_else(|| self.main.fail_in(call, error))
        };
        let (pair, mut request) = (self.start(message.peer).map_err(fail)?, None);
        let mut backoff = Backoff::default();
        loop {
            if let Some(created) = pair.get() {
                return created
                    .clone()
                    .map(|both| both[message.direction as usize].clone())
                    .map_err(fail);
            }
            let request = request.get_or_insert_with(|| {
                let mut channel = SideChannel::new(ContextRank(message.peer), StreamKind::Messages);
                channel.push([0; 5]);
                channel
            });
            // While the main team is open, so are the host links.
            self.main.with_team(|_| request.flush(&self.host_links.team))?.map_err(fail)?;
            backoff.pause();
        }
    }

    /// Issues an `isend` or `irecv` behind the work on `stream`. The GPU must be current.
    pub fn post(
        self: &Arc<Self>,
        main: &TrackedComm,
        operation: &Operation<'_>,
        stream: &DeviceStream,
    ) -> Result<DeviceEvent> {
        let one_way = self.one_way(message_of(operation))?;
        main.in_turn(|_| {
            self.main.admit()?;
            let start = stream.event()?;
            one_way.stream.follow(&start)?; // edge: a message after its stream
            let (_, recorded) = one_way.comm.enqueue(
                std::slice::from_ref(operation),
                &one_way.stream,
                &mut None,
            )?;
            Ok(DeviceEvent { recorded, causes: std::mem::take(&mut lock(&one_way.stream.causes)) })
        })
    }

    /// Issues `send`s and `recv`s. They fork from `stream` and join it again. The GPU must be current.
    pub fn issue(
        self: &Arc<Self>,
        main: &TrackedComm,
        operations: &mut [Operation<'_>],
        stream: &DeviceStream,
    ) -> Result<()> {
        let way = |operation: &Operation<'_>| {
            let Message { direction, peer, .. } = message_of(operation);
            (peer != main.rank_and_size.0, direction, peer)
        };
        operations.sort_by_key(way);
        let (to_itself, others) = operations.split_at(operations.partition_point(|it| !way(it).0));
        let ways = others.chunk_by(|one, next| way(one) == way(next));
        let ways: SmallVec<[_; 2]> = ways
            .map(|alike| Ok((self.one_way(message_of(&alike[0]))?, alike)))
            .collect::<Result<_>>()?;
        if !others.is_empty() {
            main.in_turn(|order| {
                let mut guards = HazardGuards::new(stream);
                guards.lock(others);
                self.main.admit().and_then(|()| guards.check_poison())?;
                let call = Call::of(0, others[0].request.op);
                self.fork_and_join(&ways, stream, &mut guards, order)
                    .map_err(|error| self.main.fail_in(call, error))
            })?;
        }
        if to_itself.is_empty() { Ok(()) } else { main.issue(to_itself, stream) }
    }

    fn fork_and_join(
        &self,
        ways: &[(Arc<OneWay>, &[Operation<'_>])],
        stream: &DeviceStream,
        guards: &mut HazardGuards<'_>,
        order: &mut Option<LastLaunch>,
    ) -> Result<()> {
        guards.begin(order.as_ref().map(|last| &last.done))?;
        let (start, mut causes, mut ends) =
            (stream.event()?, Causes::default(), SmallVec::<[_; 2]>::new());
        let launched = ways.iter().try_for_each(|(one_way, operations)| {
            let leak = &mut |error: &Error| {
                one_way.stream.leak();
                guards.leak(error)
            };
            let launched = one_way.submit(operations, &start, leak, (&mut causes, &mut ends));
            launched.map_err(|error| one_way.comm.tracker.fail_here(error))
        });
        // Also after a failure, as kernels may have been launched.
        guards.depend_on(&causes);
        let mut joined = Ok(());
        for end in &ends {
            joined = joined.and(stream.follow_or_wait(end)); // edge: a stream after its messages
        }
        let (done, context) = (stream.event_or_drain()?, Arc::as_ptr(&self.main).addr());
        *order = Some(LastLaunch { done: done.clone(), context }); // edge: a context after its messages
        guards.end(&done)?;
        let mut unsettled = lock(&self.unsettled);
        unsettled.retain(|_, causes| !causes.have_succeeded());
        if !stream.is_per_thread() {
            unsettled.entry(stream.raw().0).or_default().merge(&causes);
        }
        launched.and(joined)
    }

    /// The `send`s and `recv`s on `stream`, under any of its handles.
    pub fn last_on(&self, stream: &DeviceStream) -> Causes {
        lock(&self.unsettled).get(&stream.raw().0).cloned().unwrap_or_default()
    }

    /// Those that have been created, the outgoing ones first.
    pub fn one_ways(&self) -> Vec<Arc<OneWay>> {
        lock(&self.pairs).as_ref().map(created).unwrap_or_default()
    }

    /// As `one_ways`, and no other can be created afterwards.
    pub fn close(&self) -> Vec<Arc<OneWay>> {
        let pairs = lock(&self.pairs).take().unwrap_or_default();
        // So that no thread is in NCCL when the process exits.
        Backoff::until(TIME_TO_GIVE_UP, || pairs.values().all(|pair| pair.get().is_some()));
        created(&pairs)
    }
}

fn created(pairs: &BTreeMap<usize, Arc<Pair>>) -> Vec<Arc<OneWay>> {
    let all = || pairs.values().filter_map(|pair| pair.get()?.as_ref().ok());
    (0..2).flat_map(|direction| all().map(move |both| both[direction].clone())).collect()
}

impl OneWay {
    /// NCCL connects in the first `message`, which waits for the peer's. It does so without the GPU's
    /// launch order, whose holder may be waiting for that very peer.
    fn connect(&mut self, message: Message) -> Result<()> {
        let (_entered, scratch) =
            (self.comm.device.enter()?, DeviceOperand::target(self.scratch.view_mut()));
        let (source, target) = match message.direction {
            Direction::Send => (Some(Source::Device(scratch)), None),
            Direction::Recv => (None, Some(Target::Device(scratch))),
        };
        let operands = Operands { source, target, reads_target: false };
        let operation = Operation { request: Request::of(Op::Message(message)), operands };
        let (number, done) = self.comm.enqueue(&[operation], &self.stream, &mut None)?;
        done.wait()?;
        self.comm.causes(number).settle()
    }

    /// Launches `operations` after `start`, and adds their outcome and their end.
    fn submit(
        &self,
        operations: &[Operation<'_>],
        start: &StreamEvent,
        leak: &mut dyn FnMut(&Error) -> bool,
        (causes, ends): (&mut Causes, &mut SmallVec<[StreamEvent; 2]>),
    ) -> Result<()> {
        self.stream.follow(start)?; // edge: messages after their stream
        let Submitted { number, done, launched } =
            self.comm.submit(operations, &self.stream, None, leak)?;
        causes.merge(&self.comm.causes(number));
        ends.push(done?);
        launched
    }
}
