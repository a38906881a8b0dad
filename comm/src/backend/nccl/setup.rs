//! Creating a context on a GPU.
//!
//! The ranks first tell each other whether they are ready, so that one without a driver or NCCL
//! fails all of them at once. Only then does NCCL's unique id go round.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use leancomm_sys::Nccl;

use super::communicator::{Communicator, UniqueId, unique_id};
use super::ledger::{Ledger, attribute};
use super::{NcclBackend, Watchdog};
use crate::bootstrap::Job;
use crate::device::Stream;
use crate::device::cuda::{CudaStream, Gpu};
use crate::link::shm::{Channel, Cursor, Journal, PAYLOAD_BYTES, Session, Vigil};
use crate::os::Environment;
use crate::vocabulary::{Call, Error, ErrorKind, Ranks, Result};

const CREATE: Call = Call::create(true);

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
    /// Meets the other ranks of the job under `key`. Returns the context's own stream too.
    pub fn create(
        job: &Arc<Job>,
        key: &Arc<str>,
        ordinal: usize,
        max_ctas: Option<u32>,
        timeout: Duration,
        watchdog: &Watchdog,
    ) -> Result<(Self, Stream)> {
        let equipment = Equipment::gather(ordinal, job.ranks.len());
        let (channel, cursor) =
            Channel::join(&job.link, key, &job.ranks, job.rank, CREATE, timeout)
                .inspect_err(|error| job.tell_launcher(error))?;
        let mut meeting = Meeting { job, key, timeout, journal: Journal(channel), cursor };
        let (stream, communicator) = meeting.hold(equipment, max_ctas).inspect_err(|error| {
            job.tell_launcher(error);
            meeting.journal.0.close();
        })?;

        let (gpu, order_alone) = (stream.gpu, communicator.is_none().then(Mutex::default));
        let ledger = Arc::new(Ledger::new(job, key, gpu, meeting.journal, communicator, timeout));
        let backend = Self { gpu, outcomes: ledger.clone(), ledger, order_alone };
        watchdog.watch(&backend.ledger)?;
        Ok((backend, Stream::on_gpu(gpu.place(), Ok(stream))))
    }
}

struct Meeting<'a> {
    job: &'a Job,
    key: &'a str,
    timeout: Duration,
    journal: Journal,
    cursor: Cursor,
}

impl Meeting<'_> {
    fn hold(
        &mut self,
        equipment: Result<Equipment>,
        max_ctas: Option<u32>,
    ) -> Result<(CudaStream, Option<Arc<Communicator>>)> {
        let claim = equipment.as_ref().map(|equipment| equipment.exclusive_claims(self.job.rank));
        let claims = self.share(claim.map(String::into_bytes).map_err(Error::clone))?;
        self.check_claims(&claims)?;
        let Equipment { stream, nccl } = equipment?;
        let Some(nccl) = nccl else { return Ok((stream, None)) };

        let own = self.journal.0.own();
        let ids =
            self.share(if own == 0 { unique_id(nccl).map(Vec::from) } else { Ok(Vec::new()) })?;
        let id = UniqueId::try_from(&ids[0][..]).expect("member 0 has sent an id");
        let communicator = Arc::new(Communicator::new(nccl, stream.gpu));
        // The last exchange also says that all have read the id, which the journal overwrites.
        let connected = self.connect(&communicator, id, max_ctas).and_then(|()| self.exchange());
        connected.inspect_err(|_| communicator.abort_and_linger())?;
        Ok((stream, Some(communicator)))
    }

    fn exchange(&mut self) -> Result<()> {
        Session::run(&self.journal.0, &mut self.cursor, CREATE, |session| session.exchange())
    }

    /// Gives every member each member's bytes. If any has an error instead, all fail with it.
    fn share(&mut self, own: Result<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let (kind, mut body) = own.map_or_else(
            |error| (error.kind().code(), error.to_string().into()),
            |bytes| (0, bytes),
        );
        body.truncate(PAYLOAD_BYTES - 8);
        let letter = [&kind.to_le_bytes()[..], &(body.len() as u32).to_le_bytes(), &body].concat();

        let mut letters = Vec::new();
        Session::run(&self.journal.0, &mut self.cursor, CREATE, |session| {
            session.enclose(&letter);
            session.exchange()?;
            letters.extend((0..session.channel().size()).map(|member| {
                let mut head = [0u32; 2];
                session.incoming(member).read(bytemuck::bytes_of_mut(&mut head));
                let mut body = vec![0; head[1] as usize];
                session.incoming(member).at(8).read(&mut body);
                (ErrorKind::from_code(head[0]), body)
            }));
            Ok(())
        })?;

        let failed = letters
            .iter()
            .zip(self.job.ranks.iter())
            .filter_map(|((kind, text), &rank)| Some(((*kind)?, text, rank)));
        let failed: Vec<_> = failed.collect();
        let Some(&(kind, text, _)) = failed.first() else {
            return Ok(letters.into_iter().map(|(_, body)| body).collect());
        };
        let ranks: Vec<_> = failed.iter().map(|&(.., rank)| rank).collect();
        let message = format!("on {}: {}", Ranks(&ranks), String::from_utf8_lossy(text));
        Err(Error::blaming(kind, ranks, message))
    }

    fn check_claims(&self, claims: &[Vec<u8>]) -> Result<()> {
        fn lines(claims: &[u8]) -> impl Iterator<Item = &[u8]> {
            claims.split(|&byte| byte == b'\n')
        }
        let holders = |claim: &[u8]| -> Vec<usize> {
            let holds = |(_, claims): &(_, &Vec<u8>)| lines(claims).any(|other| other == claim);
            self.job.ranks.iter().zip(claims).filter(holds).map(|(&rank, _)| rank).collect()
        };
        let Some(ranks) = claims
            .iter()
            .flat_map(|claims| lines(claims))
            .map(holders)
            .find(|ranks| ranks.len() > 1)
        else {
            return Ok(());
        };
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
        let (journal, mut vigil) = (&self.journal, Vigil::new(self.timeout));
        let connected =
            communicator.connect(id, (journal.0.own(), journal.0.size()), max_ctas, || {
                journal.beat();
                journal.check_peers(1)?;
                journal.check_deadline(&mut vigil, 0, || CREATE.scope(self.key))
            });
        connected
            .map_err(|error| attribute(error, journal, self.job.rank, 1))
            .inspect_err(|error| journal.0.fail(error, 0))
    }
}
