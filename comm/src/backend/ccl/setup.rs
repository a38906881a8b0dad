//! Creating a context on a GPU.
//!
//! The ranks first tell each other whether they are ready, so that a rank without a driver or NCCL
//! fails all of them at once. Only then is NCCL's unique id shared.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::Watchdog;
use super::abort::Handles;
use super::communicator::{CclOptions, Communicator, KeepWaiting};
use super::issue::CclBackend;
use super::tracker::{Stage, Tracker, Watch, attribute, check_peers, local_suspects};
use crate::backend::interface::InitArgs;
use crate::backend::setup_exchange::SetupExchange;
use crate::device::Stream;
use crate::device::accel::{Device, DeviceStream};
use crate::op::{Call, disagreement};
use crate::team::Suspects;
use crate::types::{Error, ErrorKind, Place, Ranks, Result};
use crate::vendor::Library;

/// What a rank needs before it can take part.
struct Resources {
    stream: DeviceStream,
    /// `None` in a context of one rank.
    library: Option<&'static dyn Library>,
}

impl Resources {
    fn gather(device: &'static Device, ranks: usize) -> Result<Self> {
        let stream = DeviceStream::create(device, true)?;
        Ok(Self { stream, library: (ranks > 1).then(device.vendor.library).transpose()? })
    }

    /// Two lines. Ranks with the same first line share a device in a way that the library forbids.
    /// Ranks with the same second line share it in one process, where each would wait for the
    /// other's turn to launch.
    fn exclusive_claims(&self, rank: usize) -> String {
        let claim = self.library.map(|library| library.device_claim(rank));
        let process = (std::process::id(), std::fs::read_link("/proc/self/ns/pid").ok());
        let device = self.stream.device.uuid;
        format!("{device:x} {claim:?}\n{device:x} {process:?}")
    }
}

impl CclBackend {
    /// Performs the rendezvous with the other members. Also returns the context's own stream. A
    /// rank that lacks its `device` still takes part, so that the others learn why.
    pub fn create(
        args: &InitArgs<'_>,
        place: Place,
        device: Result<&'static Device>,
        options: CclOptions,
        watchdog: &Arc<Watchdog>,
    ) -> Result<(Self, Stream)> {
        let resources = device.and_then(|device| Resources::gather(device, args.ranks.len()));
        let (team, cursor) = args.join(place)?;
        let mut setup = SetupExchange::new(team, cursor);
        let (stream, communicator) =
            setup.init_library(resources, args.key, options).inspect_err(|error| {
                args.job.tell_launcher(error);
                setup.team.channel.close();
            })?;

        let (device, rank_and_size) = (stream.device, (setup.team.own.0, setup.team.size()));
        let own_order = (communicator.is_none() || options.is_concurrent).then(Mutex::default);
        let poller = watchdog.poller.clone();
        let tracker = Arc::new(Tracker::new(args, device, setup.team, communicator, poller));
        let backend = Self {
            device,
            rank_and_size,
            device_order: device.launch_order(),
            outcomes: tracker.clone(),
            tracker,
            own_order,
            checks_before_launch: options.settings.checks_before_launch,
            watchdog: watchdog.clone(),
        };
        watchdog.watch(&backend.tracker)?;
        Ok((backend, Stream::on_device(device.place(), Ok(stream))))
    }
}

impl SetupExchange {
    fn rank(&self) -> usize {
        self.team.ranks[self.team.own]
    }

    fn init_library(
        &mut self,
        resources: Result<Resources>,
        key: &str,
        options: CclOptions,
    ) -> Result<(DeviceStream, Option<Communicator>)> {
        let claim = resources.as_ref().map(|resources| resources.exclusive_claims(self.rank()));
        let claims = self.share(claim.map(String::into_bytes).map_err(Error::clone))?;
        let Resources { stream, library } = resources?;
        let Some(library) = library else { return Ok((stream, None)) };
        self.check_claims(&claims, library)?;
        self.check_concurrency(options.is_concurrent)?;

        let own = self.team.own.0;
        let ids = self.share(if own == 0 { library.unique_id() } else { Ok(Vec::new()) })?;
        let mut communicator =
            self.watched(|_| Communicator::new(library, stream.device, key, options))?;
        self.connect(&mut communicator, &ids[0]).inspect_err(|error| {
            communicator.handles.abort(error);
            Handles::linger(std::slice::from_ref(&communicator.handles));
        })?;
        Ok((stream, Some(communicator)))
    }

    /// All must choose alike: a rank that kept its GPU's launch order would hold the others to it.
    fn check_concurrency(&mut self, is_concurrent: bool) -> Result<()> {
        let choices = self.share(Ok(format!("concurrent({is_concurrent})").into_bytes()))?;
        if choices.iter().all(|choice| *choice == choices[0]) {
            return Ok(());
        }
        let sides = self.team.ranks.iter().copied().zip(&choices);
        Err(disagreement(sides, |member| String::from_utf8_lossy(&choices[member]).into_owned()))
    }

    fn check_claims(&self, claims: &[Vec<u8>], library: &dyn Library) -> Result<()> {
        let mut holders = BTreeMap::<_, Vec<usize>>::new();
        for (&rank, claims) in self.team.ranks.iter().zip(claims) {
            claims
                .split(|&byte| byte == b'\n')
                .for_each(|claim| holders.entry(claim).or_default().push(rank));
        }
        let Some(mut ranks) = holders.into_values().filter(|ranks| ranks.len() > 1).min() else {
            return Ok(());
        };
        ranks.sort_unstable();
        let remedy = library.how_to_share_a_device();
        let message = format!("{} are on the same GPU; give each its own. {remedy}", Ranks(&ranks));
        Err(Error::blaming(ErrorKind::InvalidArgument, ranks, message))
    }

    fn connect(&mut self, communicator: &mut Communicator, id: &[u8]) -> Result<()> {
        let (own, size) = (self.team.own.0, self.team.size());
        self.watched(|keep_waiting| communicator.connect(id, (own, size), keep_waiting))?;
        let can_block = communicator.can_be_blocking();
        if self.share(Ok(vec![can_block.into()]))?.iter().all(|answer| answer == &[1]) {
            self.watched(|keep_waiting| communicator.make_blocking(own, keep_waiting))?;
        }
        // Ensures that all have read the last inline messages, which the operation log overwrites.
        self.barrier()
    }

    /// Runs a step of NCCL's init under the deadline, and tells the peers if it fails.
    fn watched<T>(&self, step: impl FnOnce(KeepWaiting<'_>) -> Result<T>) -> Result<T> {
        let (team, mut watch) = (&self.team, Watch::new(&self.team));
        let outcome = step(&mut || {
            team.log().heartbeat();
            check_peers(team, 1)?;
            watch.poll(team, Call::CREATE, |silence| {
                local_suspects(team, &[Stage::Running], 0, silence)
                    .unwrap_or(Suspects(Vec::new(), ""))
            })
        });
        team.channel.clear_wait_record();
        outcome
            .map_err(|error| attribute(error, self.rank(), || check_peers(team, 1)))
            .inspect_err(|error| team.channel.fail(error, 0))
    }
}
