//! `alloc_host`: every rank creates its buffer, and passes it to the others on its node.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::fstat;
use rustix::io::Errno;

use crate::backend::host_call::{HostCall, RunStep, on_all_ranks, words};
use crate::op::{Allocation, Collective, Counts, Data, Op, Request, Signature};
use crate::os::{DescriptorSocket, available_on_host, random};
use crate::team::{Cursor, Team};
use crate::transport::shm::{OwnBuffer, SharedBuffer, check_room};
use crate::types::{Error, LocalRank, Result};

/// How many peers a rank serves between two barriers. Two such rounds fit in a socket's queue.
const ROUND: usize = DescriptorSocket::QUEUE / 2;

pub(crate) struct HostAllocation {
    data: Data,
    /// `None` if there are no bytes.
    pub own: Option<Arc<OwnBuffer>>,
    peers: BTreeMap<LocalRank, SharedBuffer>,
}

/// A rank's socket, and the inode by which the others know its memory.
type Address = [u128; 2];

fn failed(errno: Errno) -> Error {
    Error::io("pass registered memory between ranks", errno)
}

impl HostAllocation {
    pub fn new(data: Data) -> Self {
        Self { data, own: None, peers: BTreeMap::new() }
    }

    fn create(&mut self, ranks: usize) -> Result<(DescriptorSocket, OwnedFd, Address)> {
        let (buffer, memory) = OwnBuffer::create(self.data.bytes(), ranks)?;
        self.own = Some(Arc::new(buffer));
        let name = u128::from_ne_bytes(random()?);
        let address = [name, fstat(&memory).map_err(failed)?.st_ino.into()];
        Ok((DescriptorSocket::bind(name).map_err(failed)?, memory, address))
    }

    /// Maps what has arrived from the members with these `addresses`.
    fn receive(
        &mut self,
        socket: &DescriptorSocket,
        addresses: &[Address],
        like: &OwnedFd,
    ) -> Result<()> {
        let kind = |stat: &rustix::fs::Stat| (stat.st_dev, stat.st_uid, stat.st_size);
        let own = fstat(like).map_err(failed)?;
        for _ in 0..DescriptorSocket::QUEUE {
            let memory = match socket.receive() {
                Err(Errno::AGAIN) => break,
                other => other.map_err(failed)?,
            };
            let Some(memory) = memory else { continue };
            let theirs = fstat(&memory).map_err(failed)?;
            let peer = addresses.iter().position(|&[_, inode]| inode == theirs.st_ino.into());
            if let Some(peer) = peer.filter(|_| kind(&theirs) == kind(&own)) {
                self.peers
                    .insert(LocalRank(peer), SharedBuffer::of_peer(&memory, self.data.bytes())?);
            }
        }
        Ok(())
    }
}

impl HostCall for HostAllocation {
    fn signature(&self) -> Signature {
        Signature::Alloc(Allocation::Host, self.data)
    }

    fn request(&self) -> Request<'static> {
        Request::of(Op::Collective(Collective::Broadcast { data: self.data, root: 0 }))
    }

    fn run(&mut self, team: &Team, run: RunStep<'_>) -> Result<Result<()>> {
        let (own, local) = (team.channel.own().0, team.channel.size());
        // The peers may have been about to drop other memory.
        run(&Collective::Barrier, &Counts::default(), Default::default())?;
        let verdict =
            on_all_ranks(team, run, check_room(local * self.data.bytes(), available_on_host()))?;
        if verdict.is_err() || self.data.count == 0 {
            return Ok(verdict);
        }
        let (socket, memory, address) = match on_all_ranks(team, run, self.create(local))? {
            Ok(created) => created,
            Err(refusal) => return Ok(Err(refusal)),
        };
        let mut all = vec![address; team.size()];
        let (gather, source) =
            (Collective::Allgather { block: words(4) }, bytemuck::bytes_of(&address));
        run(&gather, &Counts::default(), (Some(source), bytemuck::cast_slice_mut(&mut all)))?;
        let addresses: Vec<_> =
            team.channel.members().map(|member| all[team.context_rank_of(member).0]).collect();

        let (most, mut outcome) =
            (team.nodes.iter().map(|node| node.members.len()).fold(local, usize::max), Ok(()));
        for first in (1..most).step_by(ROUND) {
            let mut readers =
                (first..local.min(first + ROUND)).map(|step| addresses[(own + step) % local][0]);
            outcome = outcome
                .and_then(|()| readers.try_for_each(|to| socket.send(to, &memory).map_err(failed)));
            if let Err(refusal) = on_all_ranks(team, run, outcome)? {
                return Ok(Err(refusal));
            }
            outcome = self.receive(&socket, &addresses, &memory);
        }
        let is_whole = self.peers.len() + 1 == local;
        on_all_ranks(
            team,
            run,
            outcome.and(is_whole.then_some(()).ok_or_else(|| failed(Errno::NOMSG))),
        )
    }

    fn finish(&mut self, cursor: &mut Cursor) {
        if let Some(own) = self.own.as_ref().filter(|_| !self.peers.is_empty()) {
            cursor.registrations.get_or_insert_default().add(own, std::mem::take(&mut self.peers));
        }
    }
}
