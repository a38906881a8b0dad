//! A rank that finds the meeting already open.

use super::Meeting;
use super::wire::{Connection, Incoming, Message, await_input};
use crate::bootstrap::setbacks::lost;
use crate::os::Patience;
use crate::transport::shm::Credentials;
use crate::types::Result;

/// Returns every rank's credentials, or `None` if the hub left without having let this rank in.
pub(super) fn visit(
    meeting: &Meeting<'_>,
    connection: &Connection,
    own: &Credentials,
    patience: &mut Patience,
) -> Result<Option<Vec<Credentials>>> {
    // The hub passes this rank's reason on to the others.
    converse(meeting, connection, own, patience)
        .inspect_err(|error| connection.tell(&Message::Failed(error.clone())))
}

fn converse(
    meeting: &Meeting<'_>,
    connection: &Connection,
    own: &Credentials,
    patience: &mut Patience,
) -> Result<Option<Vec<Credentials>>> {
    let (rank, size) = (meeting.rank, meeting.ranks.len());
    let mut awaited = meeting.absent(|other| other == rank);
    let hello = Message::Hello {
        rank,
        size,
        wants_tcp: meeting.wants_tcp(),
        secret: meeting.secret.to_owned(),
    };
    connection.send(&hello, std::slice::from_ref(own), || {
        meeting.check_deadline(patience, || awaited.clone())
    })?;

    let (mut known_hub, mut all) = (None, Vec::new());
    while all.len() < size {
        match connection.receive()? {
            Incoming::Message(Message::Roll { hub, absent }, _) => {
                known_hub = Some(hub);
                awaited = if absent.is_empty() { vec![hub] } else { absent };
            }
            Incoming::Message(Message::Credentials, credentials) => {
                all.extend(credentials);
                connection.tell(&Message::Received);
            }
            Incoming::Message(Message::Failed(error), _) => return Err(error),
            Incoming::Message(..) | Incoming::Closed => {
                return known_hub.map_or(Ok(None), |hub| Err(lost(hub)));
            }
            Incoming::NothingYet => {
                meeting.check_deadline(patience, || awaited.clone())?;
                await_input([&connection.0]);
            }
        }
    }
    Ok(Some(all))
}
