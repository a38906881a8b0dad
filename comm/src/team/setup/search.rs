//! Creating a channel: the members on one node find each other's slots by the context's key.
//!
//! No rank is special, nothing is remembered about past keys, and several threads may be creating
//! different contexts in any order. Each member invites under the key and collects the others'
//! invitations. A first exchange says that all have done so, and they withdraw their invitations.
//! A second says that all have withdrawn, so the key's next context cannot find an old one.
//!
//! Two ranks that list each other with different init signatures are in *conflict*. Each then puts
//! its error in its invitation, and leaves that up until the others have seen it.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use crate::control::{Endpoint, InitSignature, check_deadline, check_statuses};
use crate::op::{Call, disagreement};
use crate::os::{Backoff, Deadline, SharedTimeout, lock};
use crate::team::channel::Channel;
use crate::team::session::{Cursor, Session};
use crate::transport::PeerStatus;
use crate::transport::shm::{Phase, SharedMemory, SlotHandle};
use crate::types::{
    Error, ErrorKind, LocalRank, MAX_LOCAL_RANKS, RemoteError, Result, SegmentIndex, Table, decode,
    encode,
};

/// How long a rank whose creation has failed stays, for others that are just arriving.
pub(crate) const TIME_TO_NOTICE: Duration = Duration::from_secs(1);

/// What a slot says while it invites.
struct LocalInvitation {
    slot_handle: SlotHandle,
    signature: InitSignature,
    lists_us: bool,
    is_in_conflict: bool,
}

pub(crate) struct Search<'a> {
    endpoint: &'a Arc<Endpoint>,
    key: &'a str,
    signature: &'a InitSignature,
    timeout: &'a SharedTimeout,
    check_parent: Option<&'a dyn Fn() -> Result<()>>,
    /// The members' indices on the node.
    owners: Vec<SegmentIndex>,
    own: SlotHandle,
    id: Option<u64>,
    handles: RefCell<Vec<Option<SlotHandle>>>,
    /// Members that came, and gave up on somebody else. They may try again.
    gave_up: RefCell<BTreeSet<SegmentIndex>>,
}

impl<'a> Search<'a> {
    /// Invites the world `ranks`, which are all on this node.
    pub fn begin(
        endpoint: &'a Arc<Endpoint>,
        key: &'a str,
        ranks: &[usize],
        signature: &'a InitSignature,
        timeout: &'a SharedTimeout,
        check_parent: Option<&'a dyn Fn() -> Result<()>>,
    ) -> Result<Self> {
        let shm = &endpoint.shm;
        let owners: Vec<_> = ranks.iter().filter_map(|&rank| shm.index_of(rank)).collect();
        let mut listed = vec![0u8; MAX_LOCAL_RANKS / 8];
        owners.iter().for_each(|owner| listed[owner.0 / 8] |= 1 << (owner.0 % 8));
        shm.reclaim();
        let own = shm.slots.claim(shm, key, &encode(&(listed, signature)))?;
        let handles = owners.iter().map(|&owner| (owner == shm.index).then_some(own)).collect();
        Ok(Self {
            endpoint,
            key,
            signature,
            timeout,
            check_parent,
            owners,
            own,
            id: None,
            handles: RefCell::new(handles),
            gave_up: RefCell::default(),
        })
    }

    /// Opens the context's byte streams under an id that this rank chooses, and returns the id.
    pub fn open_streams(&mut self) -> u64 {
        let id = *self.id.insert(self.own.id(self.shm()));
        self.endpoint.handler.shared.open(id);
        id
    }

    /// Waits for all members, for as long as `keep_waiting` succeeds. If they are the `whole` context, it
    /// opens the byte streams too.
    pub fn finish(
        self,
        is_whole: bool,
        keep_waiting: &dyn Fn() -> Result<()>,
    ) -> Result<(Channel, Cursor)> {
        let shm = self.shm();
        let mut first_absent =
            || Some(&shm.segments[self.absent().next()?].header().invitation_doorbell);
        let found = shm.await_doorbells(self.timeout, &mut first_absent, &mut |deadline| {
            self.inspect(deadline, keep_waiting)
        });
        let found = found.map_err(|error| match error.kind() {
            ErrorKind::Mismatch => self.await_notice(error),
            _ => error,
        });

        let handles: Vec<SlotHandle> = self.handles.borrow().iter().flatten().copied().collect();
        let own = handles.iter().take_while(|&&slot_handle| slot_handle != self.own).count();
        let first_id = handles[0].id(shm);
        let channel = Channel::new(
            self.endpoint.clone(),
            Table::new(handles),
            LocalRank(own),
            is_whole,
            self.timeout.clone(),
        );
        channel.clear_wait_record();
        self.id
            .or((is_whole && found.is_ok()).then_some(first_id))
            .inspect(|&id| channel.open_streams(id));

        let mut cursor = Cursor::default();
        let mut exchange =
            || Session::run(&channel, &mut cursor, Call::CREATE, |session| session.exchange());
        let joined = found.inspect_err(|error| channel.fail(error, 0)).and_then(|()| {
            exchange()?;
            self.own.enter(shm, Phase::Open);
            exchange()
        });
        joined.inspect_err(|_| channel.close())?;
        Ok((channel, cursor))
    }

    fn shm(&self) -> &'a SharedMemory {
        &self.endpoint.shm
    }

    /// The indices of the members whose invitations are missing after another check. The highest
    /// comes first: it tends to arrive last, and a waiter wakes up for the first.
    fn absent(&self) -> impl Iterator<Item = SegmentIndex> + Clone {
        self.owners.iter().enumerate().rev().filter_map(|(member, &owner)| {
            let slot_handle = &mut self.handles.borrow_mut()[member];
            if slot_handle
                .take_if(|slot_handle| slot_handle.phase(self.shm()) != Some(Phase::Inviting))
                .is_some()
            {
                self.gave_up.borrow_mut().insert(owner);
            }
            if slot_handle.is_none() {
                let agrees = |found: &LocalInvitation| {
                    found.signature.digest == self.signature.digest && !found.is_in_conflict
                };
                *slot_handle =
                    self.invitation_of(owner).filter(agrees).map(|found| found.slot_handle);
            }
            slot_handle.is_none().then_some(owner)
        })
    }

    fn invitation_of(&self, owner: SegmentIndex) -> Option<LocalInvitation> {
        let shm = self.shm();
        let mut inviting =
            SlotHandle::all_of(shm, owner).filter(|(_, phase)| *phase == Phase::Inviting);
        let (slot_handle, _) =
            inviting.find(|(slot_handle, _)| slot_handle.key(shm) == self.key)?;
        let (bytes, is_in_conflict) =
            (slot_handle.slot(shm).invitation(), slot_handle.slot(shm).has_report());
        // What was read is valid only if the slot did not go to another context meanwhile.
        slot_handle.phase(shm).filter(|&phase| phase == Phase::Inviting)?;
        let (listed, signature): (&[u8], _) = decode(&bytes)?;
        let lists_us = listed.get(shm.index.0 / 8)? >> (shm.index.0 % 8) & 1 == 1;
        Some(LocalInvitation { slot_handle, signature, lists_us, is_in_conflict })
    }

    /// The members' invitations, without those over which an earlier try has failed.
    fn fresh_invitations(&self) -> impl Iterator<Item = LocalInvitation> {
        let found = self.owners.iter().filter_map(|&owner| self.invitation_of(owner));
        found.filter(|found| !lock(&self.shm().spent).contains(&found.slot_handle))
    }

    fn inspect(
        &self,
        deadline: &mut Deadline,
        keep_waiting: &dyn Fn() -> Result<()>,
    ) -> Result<()> {
        let shm = self.shm();
        let is_conflict = |found: &LocalInvitation| {
            found.lists_us && (found.is_in_conflict || found.signature != *self.signature)
        };
        if let Some(conflict) = self.fresh_invitations().find(is_conflict) {
            let sides = [
                (conflict.slot_handle.rank(shm), &conflict.signature),
                (shm.rank(), self.signature),
            ];
            let reported = conflict.slot_handle.slot(shm).report().map(|report| report.to_error());
            return Err(reported
                .unwrap_or_else(|| disagreement(sides, |index| sides[index].1.text.clone())));
        }
        keep_waiting()?;
        self.check_parent.map_or(Ok(()), |check| check())?;

        // In this order: a member may invite and depart between the two checks.
        let departed = |&owner: &SegmentIndex| {
            self.check_parent.is_none() && shm.segments[owner].header().departed.load(Acquire)
        };
        let departed: Vec<_> = self.owners.iter().copied().filter(departed).collect();
        let mut absent: Vec<_> = self.absent().collect();
        let status = |&owner: &SegmentIndex| match owner {
            _ if shm.deaths.has_died(owner) => (shm.ranks[owner], PeerStatus::Dead),
            _ if departed.contains(&owner) && absent.contains(&owner) => {
                (shm.ranks[owner], PeerStatus::Left)
            }
            _ => (shm.ranks[owner], PeerStatus::Active),
        };
        check_statuses(self.endpoint, self.owners.iter().map(status), "dropped the manager")?;

        let never_came = |owner: &SegmentIndex| !self.gave_up.borrow().contains(owner);
        if absent.iter().any(never_came) {
            absent.retain(never_came);
        }
        check_deadline(
            self.endpoint,
            self.own,
            Call::CREATE,
            deadline,
            absent.iter().map(|&owner| shm.ranks[owner]),
        )
    }

    /// Publishes a conflict until all members have done the same. Returns the error, with all their
    /// init signatures.
    fn await_notice(&self, error: Error) -> Error {
        let shm = self.shm();
        self.own.record(shm, &RemoteError::of(&error, shm.rank(), 0));
        shm.own.header().invitation_doorbell.ring();
        let mut seen = BTreeMap::new();
        Backoff::until(TIME_TO_NOTICE, || {
            for found in self.fresh_invitations() {
                if seen
                    .get(&found.slot_handle.rank(shm))
                    .is_none_or(|earlier: &LocalInvitation| !earlier.is_in_conflict)
                {
                    seen.insert(found.slot_handle.rank(shm), found);
                }
            }
            seen.len() == self.owners.len()
                && seen.values().all(|found| found.is_in_conflict || !found.lists_us)
        });
        // The other members poll at least once per tick.
        std::thread::sleep(2 * shm.longest_tick());

        let mut spent = lock(&shm.spent);
        spent.retain(|slot_handle| slot_handle.phase(shm) == Some(Phase::Inviting));
        spent.extend(
            seen.values().filter(|found| found.is_in_conflict).map(|found| found.slot_handle),
        );
        let sides: Vec<_> = seen.iter().map(|(&rank, found)| (rank, &found.signature)).collect();
        if sides.iter().all(|(_, signature)| *signature == self.signature) {
            return error;
        }
        disagreement(sides.iter().copied(), |index| sides[index].1.text.clone())
    }
}
