//! Creating a communicator on a GPU.
//!
//! The ranks first tell each other whether they are ready, so that a rank without a driver or NCCL
//! fails all of them at once. Only then is NCCL's unique id shared.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::Watchdog;
use super::abort::Handles;
use super::communicator::{CclOptions, Communicator, KeepWaiting};
use super::tracked_comm::TrackedComm;
use super::tracker::{Role, Stage, Tracker, Watch, attribute, check_peers, suspects_on_any_node};
use crate::backend::interface::InitArgs;
use crate::backend::setup_exchange::SetupExchange;
use crate::device::accel::{Device, DeviceStream};
use crate::op::{Call, disagreement};
use crate::types::{Error, ErrorKind, Ranks, Reductions, Result};
use crate::vendor::{Library, Vendor};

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

/// What a communicator is for.
pub(super) struct Purpose<'a> {
    pub role: Role,
    /// This rank's number in the context, and the context's size.
    pub rank_and_size: (usize, usize),
    /// Fails once the context that a one-way communicator serves has.
    pub check_parent: &'a (dyn Fn() -> Result<()> + Sync),
}

/// A new communicator.
pub(super) struct Created {
    pub comm: TrackedComm,
    pub stream: DeviceStream,
    pub members: Capabilities,
}

/// What all members' devices and libraries allow.
#[derive(Clone, Copy)]
pub(super) struct Capabilities {
    pub reductions: Reductions,
    /// The setting that makes some member's library order the kernels of all communicators.
    pub forced_order: Option<&'static str>,
}

impl TrackedComm {
    /// Connects the members of a new team. A rank that lacks its `device` still takes part, so that
    /// the others learn why.
    pub fn create(
        args: &InitArgs<'_>,
        mut setup: SetupExchange,
        (device, options): (Result<&'static Device>, CclOptions),
        watchdog: &Arc<Watchdog>,
        Purpose { role, rank_and_size, check_parent }: Purpose<'_>,
    ) -> Result<Created> {
        let resources = device.and_then(|device| Resources::gather(device, args.ranks.len()));
        let (stream, communicator, members) = setup
            .init_library(resources, args.key, options, check_parent)
            .inspect_err(|_| setup.team.channel.close())?;

        let (device, only_peer) = (stream.device, role.is_one_way.then(|| 1 - setup.team.own.0));
        let own_order = (communicator.is_none() || options.is_concurrent).then(Mutex::default);
        let poller = watchdog.poller.clone();
        let tracker = Arc::new(Tracker::new(args, device, setup.team, communicator, poller, role));
        tracker.role.family.add(Arc::<Tracker>::downgrade(&tracker));
        let comm = Self {
            device,
            rank_and_size,
            only_peer,
            device_order: device.launch_order(),
            outcomes: tracker.clone(),
            tracker,
            own_order,
            checks_before_launch: options.settings.checks_before_launch,
            watchdog: watchdog.clone(),
        };
        watchdog.watch(&comm.tracker)?;
        Ok(Created { comm, stream, members })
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
        check_parent: &(dyn Fn() -> Result<()> + Sync),
    ) -> Result<(DeviceStream, Option<Communicator>, Capabilities)> {
        let claim = resources.as_ref().map(|resources| resources.exclusive_claims(self.rank()));
        let claims = self.share(claim.map(String::into_bytes).map_err(Error::clone))?;
        let Resources { stream, library } = resources?;
        let Device { vendor, generation, .. } = *stream.device;
        let reductions =
            Reductions::supported(|element, op| (vendor.can_reduce)(element, op, generation));
        let mut members = Capabilities { reductions, forced_order: None };
        let Some(library) = library else { return Ok((stream, None, members)) };
        self.agree_on(library.edition())?;
        self.check_claims(&claims, vendor, library)?;
        // All must choose alike: a rank that kept its GPU's launch order would hold the others to it.
        self.agree_on(format!("concurrent({})", options.is_concurrent))?;
        let (setting, is_set) = library.forced_order().unwrap_or_default();
        for theirs in self.share(Ok([&reductions.0[..], &[is_set.into()]].concat()))? {
            if let Some((&reductions, &[is_set])) = theirs.split_first_chunk() {
                members.reductions.intersect(Reductions(reductions));
                members.forced_order = members.forced_order.or((is_set != 0).then_some(setting));
            }
        }

        let own = self.team.own.0;
        let ids = self.share(if own == 0 { library.unique_id() } else { Ok(Vec::new()) })?;
        let mut communicator = self.watched(vendor, check_parent, |_| {
            Communicator::new(library, stream.device, key, options)
        })?;
        self.connect(&mut communicator, &ids[0], check_parent).inspect_err(|error| {
            communicator.handles.abort(error);
            Handles::linger(std::slice::from_ref(&communicator.handles));
        })?;
        Ok((stream, Some(communicator), members))
    }

    fn agree_on(&mut self, choice: String) -> Result<()> {
        let choices = self.share(Ok(choice.into_bytes()))?;
        if choices.iter().all(|choice| *choice == choices[0]) {
            return Ok(());
        }
        let sides = self.team.ranks.iter().copied().zip(&choices);
        Err(disagreement(sides, |member| String::from_utf8_lossy(&choices[member]).into_owned()))
    }

    fn check_claims(
        &self,
        claims: &[Vec<u8>],
        vendor: &Vendor,
        library: &dyn Library,
    ) -> Result<()> {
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
        let (device, remedy) = (vendor.device_name, library.how_to_share_a_device());
        let message =
            format!("{} are on the same {device}; give each its own. {remedy}", Ranks(&ranks));
        Err(Error::blaming(ErrorKind::InvalidArgument, ranks, message))
    }

    fn connect(
        &mut self,
        communicator: &mut Communicator,
        id: &[u8],
        check_parent: &(dyn Fn() -> Result<()> + Sync),
    ) -> Result<()> {
        let (own, size, vendor) = (self.team.own.0, self.team.size(), communicator.device.vendor);
        self.watched(vendor, check_parent, |keep_waiting| {
            communicator.connect(id, (own, size), keep_waiting)
        })?;
        let can_block = communicator.can_be_blocking();
        if self.share(Ok(vec![can_block.into()]))?.iter().all(|answer| answer == &[1]) {
            self.watched(vendor, check_parent, |keep_waiting| {
                communicator.make_blocking(own, keep_waiting)
            })?;
        }
        // Ensures that all have read the last inline messages, which the operation log overwrites.
        self.barrier()
    }

    /// Runs a step of NCCL's init under the deadline, and tells the peers if it fails.
    fn watched<T>(
        &self,
        vendor: &Vendor,
        check_parent: &(dyn Fn() -> Result<()> + Sync),
        step: impl FnOnce(KeepWaiting<'_>) -> Result<T>,
    ) -> Result<T> {
        let (team, mut watch) = (&self.team, Watch::new(&self.team, vendor));
        let outcome = step(&mut || {
            team.log().heartbeat();
            check_peers(team, 1).and_then(|()| check_parent())?;
            watch.poll(team, Call::CREATE, |silence| {
                suspects_on_any_node(team, &[Stage::Running], 0, silence)
            })
        });
        team.channel.clear_wait_record();
        outcome
            .map_err(|error| attribute(error, self.rank(), || check_peers(team, 1)))
            .inspect_err(|error| team.channel.fail(error, 0))
    }
}
