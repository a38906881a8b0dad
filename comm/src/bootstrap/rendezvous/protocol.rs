//! The messages of a rendezvous, one rank's deadline, and the client's wait.

use std::time::Duration;

use rustix::event::PollFd;
use serde::{Deserialize, Serialize};

use crate::bootstrap::errors::{check_deadline, lost};
use crate::os::{Deadline, DeadlineStatus, await_events};
use crate::types::{Error, Ranks, RemoteError, Result, encode, from_runs, to_runs};

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum RendezvousMessage {
    /// From a client: the number of ranks that it expects, and its contribution.
    Join { size: usize, data: Vec<u8> },
    /// From the server, as ranks arrive.
    Waiting {
        server: usize,
        #[serde(serialize_with = "to_runs::<1024, _>", deserialize_with = "from_runs")]
        absent: Vec<usize>,
    },
    /// From the server: all contributions in rank order, or the next batch of descriptors.
    Gathered(Vec<u8>),
    /// From a client, for each batch of descriptors.
    Ack,
    /// From either side: the rendezvous has failed.
    Failed(RemoteError),
}

pub(super) enum Incoming {
    Message(RendezvousMessage),
    NothingYet,
    /// The other side has gone, or has sent something malformed.
    Closed,
}

impl Incoming {
    /// Of a `message` that has been decoded, or could not be. `Failed` becomes the error.
    pub fn of(message: Option<RendezvousMessage>) -> Result<Self> {
        match message {
            Some(RendezvousMessage::Failed(report)) => Err(report.to_error()),
            message => Ok(message.map_or(Self::Closed, Self::Message)),
        }
    }
}

/// A connection between the server and a client. No method blocks.
pub(super) trait RendezvousSocket {
    /// Sends an encoded message, which is lost if the other side is gone or not reading.
    fn send(&mut self, message: &[u8]);
    fn receive(&mut self) -> Result<Incoming>;
    /// What to poll for input.
    fn readable(&self) -> Option<PollFd<'_>>;
}

/// Whose ranks take part.
#[derive(Clone, Copy)]
pub(super) enum Extent {
    Node,
    Job,
    /// One `leancomm run` on each host.
    Launchers,
}

/// This rank's part in one allgather, as the server or as a client.
pub(super) struct Participant<'a> {
    pub rank: usize,
    /// The world ranks that take part, in ascending order.
    pub ranks: &'a [usize],
    pub extent: Extent,
    pub deadline: Deadline,
}

impl Participant<'_> {
    pub fn others(&self) -> Vec<usize> {
        self.ranks.iter().copied().filter(|&rank| rank != self.rank).collect()
    }

    /// A wait at start-up has only its deadline to check, as any news comes on a socket.
    pub fn tick(&self) -> Duration {
        (self.deadline.timeout() / 16).clamp(Deadline::TICK, Duration::from_millis(750))
    }

    /// Warns about the `absent` ranks, or gives up on them, when it is time.
    pub fn check_deadline(&mut self, absent: &[usize], remark: &str) -> Result<()> {
        let place = match self.extent {
            Extent::Node => " on this host",
            Extent::Job => "",
            Extent::Launchers => {
                let status = self.deadline.poll();
                if status == DeadlineStatus::Wait {
                    return Ok(());
                }
                let hosts = Ranks(absent).to_string().replacen("rank", "host", 1);
                let whom = format!("{hosts} to start{remark}");
                return self.deadline.conclude(
                    status,
                    "meeting the other hosts",
                    (absent.to_vec(), whom),
                );
            }
        };
        check_deadline(&mut self.deadline, (self.rank, self.ranks.len()), || {
            (absent.to_vec(), format!("{place}{remark}"))
        })
    }

    /// The encoded message that passes `error` on.
    pub fn failure(&self, error: &Error) -> Vec<u8> {
        encode(&RendezvousMessage::Failed(match self.extent {
            Extent::Node => RemoteError::verbatim(error),
            Extent::Job | Extent::Launchers => RemoteError::of(error, self.rank, 0),
        }))
    }

    /// A client's wait for the `Gathered` message after which `is_complete` holds. Returns `None` if
    /// a server whose rank is not known yet has closed the connection.
    pub fn await_gathered<S: RendezvousSocket>(
        &mut self,
        socket: &mut S,
        mut server: Option<usize>,
        mut is_complete: impl FnMut(&mut S) -> bool,
    ) -> Result<Option<Vec<u8>>> {
        let mut awaited = server.map_or_else(|| self.others(), |server| vec![server]);
        loop {
            match socket.receive()? {
                Incoming::Message(RendezvousMessage::Waiting { server: rank, mut absent }) => {
                    absent.retain(|&other| other != self.rank);
                    server = Some(rank);
                    awaited = if absent.is_empty() { vec![rank] } else { absent };
                }
                Incoming::Message(RendezvousMessage::Gathered(all)) => {
                    if is_complete(socket) {
                        return Ok(Some(all));
                    }
                }
                Incoming::Message(_) | Incoming::Closed => {
                    return server.map_or(Ok(None), |server| Err(lost(server)));
                }
                Incoming::NothingYet => {
                    self.check_deadline(&awaited, "")?;
                    await_events(socket.readable().as_mut_slice(), self.tick());
                }
            }
        }
    }
}

#[test]
fn messages_survive_the_trip_and_any_damage() {
    use crate::types::{decode, fuzz};
    let messages = [
        RendezvousMessage::Join { size: 3, data: vec![7; 256] },
        RendezvousMessage::Waiting { server: 0, absent: vec![1, 2, 9] },
        RendezvousMessage::Gathered(vec![1, 2]),
        RendezvousMessage::Failed(RemoteError::verbatim(&lost(3))),
    ];
    let samples = messages.each_ref().map(encode);
    assert_eq!(samples.each_ref().map(|bytes| decode(bytes)), messages.map(Some));
    assert!(fuzz(&samples, |bytes| decode::<RendezvousMessage>(bytes).is_some()) > 5000);
}
