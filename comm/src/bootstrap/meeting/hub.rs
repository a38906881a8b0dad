//! The rank that opens the meeting, collects all credentials and hands them out.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};

use super::wire::{CREDENTIALS_PER_PACKET, Connection, Incoming, Message, await_input};
use super::{Meeting, is_own_user};
use crate::bootstrap::setbacks::{claimed_twice, lost, other_size};
use crate::os::Patience;
use crate::transport::shm::Credentials;
use crate::types::{Error, ErrorKind, Result};

struct Guest {
    connection: Connection,
    /// `None` until it has said hello.
    rank: Option<usize>,
}

struct Hub<'a> {
    meeting: &'a Meeting<'a>,
    patience: &'a mut Patience,
    guests: Vec<Guest>,
    /// By world rank.
    credentials: BTreeMap<usize, Credentials>,
}

pub(super) fn hold(
    meeting: &Meeting<'_>,
    listener: OwnedFd,
    own: Credentials,
    patience: &mut Patience,
) -> Result<Vec<Credentials>> {
    let credentials = BTreeMap::from([(meeting.rank, own)]);
    let mut hub = Hub { meeting, patience, guests: Vec::new(), credentials };

    let gathered = hub.gather(&listener);
    if gathered.is_err() {
        // Those at the door deserve the reason too.
        let _ = hub.accept(&listener);
    }
    // Closed before any guest is done, so that a guest's next meeting cannot run into this one.
    drop(listener);
    gathered.and_then(|()| hub.hand_out()).inspect_err(|error| {
        hub.guests.iter().for_each(|guest| guest.connection.tell(&Message::Failed(error.clone())));
    })
}

impl Hub<'_> {
    fn absent(&self) -> Vec<usize> {
        self.meeting.absent(|rank| self.credentials.contains_key(&rank))
    }

    fn gather(&mut self, listener: &OwnedFd) -> Result<()> {
        let mut absent = self.absent();
        while !absent.is_empty() {
            self.meeting.check_deadline(self.patience, || absent.clone())?;
            let ready =
                await_input(self.guests.iter().map(|guest| &guest.connection.0).chain([listener]));
            for index in (0..self.guests.len()).rev().filter(|&index| ready[index]) {
                if !self.listen_to(index)? {
                    self.guests.swap_remove(index);
                }
            }
            self.accept(listener)?;

            if std::mem::replace(&mut absent, self.absent()) != absent {
                let roll = Message::Roll { hub: self.meeting.rank, absent: absent.clone() };
                self.guests
                    .iter()
                    .filter(|guest| guest.rank.is_some())
                    .for_each(|guest| guest.connection.tell(&roll));
            }
        }
        Ok(())
    }

    fn accept(&mut self, listener: &OwnedFd) -> Result<()> {
        // In bounded batches, so that a stream of strangers cannot keep us from the guests.
        for _ in self.meeting.ranks {
            match accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
                Ok(socket) if is_own_user(&socket) => {
                    self.guests.push(Guest { connection: Connection(socket), rank: None })
                }
                Ok(_) | Err(Errno::INTR | Errno::CONNABORTED) => {}
                Err(Errno::AGAIN) => break,
                Err(errno) => return Err(Error::io("let another rank in", errno)),
            }
        }
        Ok(())
    }

    /// Takes a guest's next message. Returns whether the guest stays.
    fn listen_to(&mut self, index: usize) -> Result<bool> {
        let guest = &mut self.guests[index];
        match (guest.connection.receive()?, guest.rank) {
            (Incoming::NothingYet, _) => Ok(true),
            (Incoming::Message(Message::Failed(error), _), _) => Err(error),
            (_, Some(rank)) => Err(lost(rank)),
            (Incoming::Message(Message::Hello { secret, .. }, _), None)
                if secret != self.meeting.secret =>
            {
                let message = "a job with another secret is starting at this address; give all ranks the same \
                               LEANCOMM_SECRET, and each job its own MASTER_PORT";
                guest.connection.tell(&Message::Failed(Error::new(ErrorKind::Mismatch, message)));
                Ok(false)
            }
            (
                Incoming::Message(Message::Hello { rank, size, wants_tcp, .. }, mut credentials),
                None,
            ) => {
                check_claim(self.meeting, rank, size, &self.credentials)?;
                if wants_tcp != self.meeting.wants_tcp() {
                    let message = format!(
                        "LEANCOMM_TRANSPORT is tcp on only one of the ranks {} and {rank}; set it on all",
                        self.meeting.rank
                    );
                    return Err(Error::blaming(
                        ErrorKind::Mismatch,
                        vec![if wants_tcp { rank } else { self.meeting.rank }],
                        message,
                    ));
                }
                self.credentials.extend(credentials.pop().map(|credentials| (rank, credentials)));
                guest.rank = Some(rank);
                Ok(self.credentials.contains_key(&rank))
            }
            (_, None) => Ok(false),
        }
    }

    /// Serves one guest and one packet at a time, which keeps few descriptors in flight.
    fn hand_out(&mut self) -> Result<Vec<Credentials>> {
        let all: Vec<_> = std::mem::take(&mut self.credentials).into_values().collect();
        for Guest { connection, rank } in &self.guests {
            let Some(rank) = *rank else { continue };
            let mut check_deadline = || self.meeting.check_deadline(self.patience, || vec![rank]);
            for credentials in all.chunks(CREDENTIALS_PER_PACKET) {
                connection.send(&Message::Credentials, credentials, &mut check_deadline)?;
                loop {
                    await_input([&connection.0]);
                    match connection.receive()? {
                        Incoming::Message(Message::Received, _) => break,
                        Incoming::Message(Message::Failed(error), _) => return Err(error),
                        Incoming::Message(..) | Incoming::Closed => return Err(lost(rank)),
                        Incoming::NothingYet => check_deadline()?,
                    }
                }
            }
        }
        Ok(all)
    }
}

fn check_claim(
    meeting: &Meeting<'_>,
    rank: usize,
    size: usize,
    taken: &BTreeMap<usize, Credentials>,
) -> Result<()> {
    let (own, own_size) = (meeting.rank, meeting.ranks.len());
    if size != own_size {
        Err(other_size((rank, size), (own, own_size)))
    } else if taken.contains_key(&rank) || !meeting.ranks.contains(&rank) {
        Err(claimed_twice(rank))
    } else {
        Ok(())
    }
}
