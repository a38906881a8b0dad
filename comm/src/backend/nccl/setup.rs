//! Creating a context on a GPU.
//!
//! The ranks first tell each other whether they are ready, so that one without a driver or NCCL
//! fails all of them at once. Only then does NCCL's unique id go round.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use leancomm_sys::Nccl;

use super::communicator::{Communicator, UniqueId, unique_id};
use super::ledger::{Ledger, Watch, attribute, check_peers, local_suspects};
use super::{NcclBackend, Watchdog};
use crate::backend::Charter;
use crate::backend::meeting::Meeting;
use crate::device::Stream;
use crate::device::cuda::{CudaStream, Gpu};
use crate::link::Suspects;
use crate::os::Environment;
use crate::vocabulary::{Call, Error, ErrorKind, Place, Ranks, Result};

/// What a rank needs before it can take part.
struct Equipment {
    stream: CudaStream,
    /// `None` in a context of one rank.
    nccl: Option<&'static Nccl>,
}

impl Equipment {
    fn gather(ordinal: usize, ranks: usize) -> Result<Self> {
        let stream = CudaStream::create(Gpu::get(ordinal)?, true)?;
        let nccl = (ranks > 1).then(Nccl::load).transpose();
        Ok(Self {
            stream,
            nccl: nccl.map_err(|error| Error::new(ErrorKind::Unavailable, error.to_string()))?,
        })
    }

    /// Two lines. Ranks that have the first in common share a GPU without NCCL's leave. With the
    /// second they share it within one process, where each would wait for the other's turn.
    fn exclusive_claims(&self, rank: usize) -> String {
        let env = Environment::current();
        let may_share = env.get("NCCL_MULTI_RANK_GPU_ENABLE").is_some_and(|value| value != "0");
        let (gpu, process) = (
            self.stream.gpu.uuid,
            (std::process::id(), std::fs::read_link("/proc/self/ns/pid").ok()),
        );
        format!(
            "{gpu:x} {:?} {:?}\n{gpu:x} {process:?}",
            may_share.then_some(rank),
            env.get("NCCL_HOSTID")
        )
    }
}

impl NcclBackend {
    /// Meets the other members. Returns the context's own stream too.
    pub fn create(
        charter: &Charter<'_>,
        ordinal: usize,
        max_ctas: Option<u32>,
        watchdog: &Watchdog,
    ) -> Result<(Self, Stream)> {
        let equipment = Equipment::gather(ordinal, charter.ranks.len());
        let (team, cursor) = charter.join(Place::Cuda(ordinal))?;
        let mut meeting = Meeting::new(team, cursor);
        let (stream, communicator) = meeting.hold(equipment, max_ctas).inspect_err(|error| {
            charter.job.tell_launcher(error);
            meeting.team.channel.close();
        })?;

        let (gpu, order_alone) = (stream.gpu, communicator.is_none().then(Mutex::default));
        let seat = (meeting.team.own, meeting.team.size());
        let ledger = Arc::new(Ledger::new(charter, gpu, meeting.team, communicator));
        let backend = Self { gpu, seat, outcomes: ledger.clone(), ledger, order_alone };
        watchdog.watch(&backend.ledger)?;
        Ok((backend, Stream::on_gpu(gpu.place(), Ok(stream))))
    }
}

impl Meeting {
    fn rank(&self) -> usize {
        self.team.ranks[self.team.own]
    }

    fn hold(
        &mut self,
        equipment: Result<Equipment>,
        max_ctas: Option<u32>,
    ) -> Result<(CudaStream, Option<Arc<Communicator>>)> {
        let claim = equipment.as_ref().map(|equipment| equipment.exclusive_claims(self.rank()));
        let claims = self.share(claim.map(String::into_bytes).map_err(Error::clone))?;
        self.check_claims(&claims)?;
        let Equipment { stream, nccl } = equipment?;
        let Some(nccl) = nccl else { return Ok((stream, None)) };

        let own = self.team.own;
        let ids =
            self.share(if own == 0 { unique_id(nccl).map(Vec::from) } else { Ok(Vec::new()) })?;
        let id = UniqueId::try_from(&ids[0][..])
            .map_err(|_| Error::new(ErrorKind::Mismatch, "no id for NCCL has come"))?;
        let communicator = Arc::new(Communicator::new(nccl, stream.gpu));
        // The barrier also says that all have read the id, which the journal overwrites.
        let connected = self.connect(&communicator, id, max_ctas).and_then(|()| self.barrier());
        connected.inspect_err(|_| communicator.abort_and_linger())?;
        Ok((stream, Some(communicator)))
    }

    fn check_claims(&self, claims: &[Vec<u8>]) -> Result<()> {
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
        let message = format!(
            "{} are on the same GPU; give each its own. Separate processes may share one with another NCCL_HOSTID for each \
             or, from 2.30 on, NCCL_MULTI_RANK_GPU_ENABLE=1",
            Ranks(&ranks)
        );
        Err(Error::blaming(ErrorKind::InvalidArgument, ranks, message))
    }

    fn connect(
        &self,
        communicator: &Communicator,
        id: UniqueId,
        max_ctas: Option<u32>,
    ) -> Result<()> {
        let (team, mut watch) = (&self.team, Watch::new(&self.team));
        let connected = communicator.connect(id, (team.own, team.size()), max_ctas, || {
            team.journal().beat();
            check_peers(team, 1)?;
            watch.look(team, Call::CREATE, |silence| {
                local_suspects(team, 0, silence).unwrap_or(Suspects(Vec::new(), ""))
            })
        });
        team.channel.end_vigil();
        connected
            .map_err(|error| attribute(error, self.rank(), || check_peers(team, 1)))
            .inspect_err(|error| team.channel.fail(error, 0))
    }
}
