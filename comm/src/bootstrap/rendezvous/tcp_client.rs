//! Dialing rank 0, which may be late, as may its host, its name and the route to it.

use rustix::io::Errno;

use super::master::{MasterAddress, TIME_TO_APPEAR, pause};
use super::protocol::Participant;
use super::tcp_socket::FramedSocket;
use crate::os::{Deadline, await_events};
use crate::transport::tcp::{ConnectError, Dial, Dialled, Hello, JobKey};
use crate::types::{Error, ErrorKind, Result, other_protocol};

/// What the last try has shown.
#[derive(Default)]
struct Progress {
    account: String,
    is_host_up: bool,
    is_other_job: bool,
}

pub(super) fn connect(
    own: &mut Participant<'_>,
    master: &MasterAddress,
    key: &JobKey,
) -> Result<FramedSocket> {
    let mut progress = Progress::default();
    loop {
        match master.addresses() {
            Err(error) => progress = Progress { account: error.to_string(), ..Progress::default() },
            Ok(addresses) => {
                let mut dial = Dial::new(Hello::first(own.rank, 0), addresses);
                while !dial.is_exhausted() && !dial.is_stale() {
                    if let Dialled::Connected(stream) = dial.advance(key) {
                        return Ok(FramedSocket::new(stream));
                    }
                    // The last try's error says more than this one's silence, unless rank 0 is stopped.
                    let is_stopped =
                        dial.is_awaiting_peer() && dial.last_start.elapsed().as_secs() > 0;
                    if progress.account.is_empty() || is_stopped {
                        progress = Progress::of(&dial);
                    }
                    check_deadline(own, master, &progress)?;
                    await_events(&mut dial.events().collect::<Vec<_>>(), Deadline::TICK);
                }
                check_answers(&dial, own.rank, master)?;
                progress = Progress::of(&dial);
            }
        }
        check_deadline(own, master, &progress)?;
        pause(&own.deadline);
    }
}

impl Progress {
    fn of(dial: &Dial) -> Self {
        let has_answered = |(_, error): &(_, ConnectError)| {
            error.is(Errno::CONNREFUSED) || matches!(error, ConnectError::HandshakeError(_))
        };
        let is_host_up = dial.is_awaiting_peer() || dial.connect_errors.iter().any(has_answered);
        let is_other_job = dial.connect_errors.iter().any(|(_, error)| error.is_other_job());
        let remedy = if is_other_job { "; all of one job's hosts need the same id" } else { "" };
        Self { account: dial.account() + remedy, is_host_up, is_other_job }
    }
}

/// Fails if rank 0 is there and will never admit this rank.
fn check_answers(dial: &Dial, rank: usize, master: &MasterAddress) -> Result<()> {
    let mut errors = dial.connect_errors.iter().map(|(_, error)| error);
    if let Some(theirs) = errors.clone().find_map(ConnectError::other_protocol) {
        return Err(other_protocol(theirs));
    }
    if errors.any(ConnectError::is_other_secret) {
        let message = format!(
            "rank 0 at {master} has another secret; give all ranks the same LEANCOMM_SECRET, and each job its own MASTER_PORT"
        );
        return Err(Error::blaming(ErrorKind::Mismatch, vec![rank], message));
    }
    Ok(())
}

fn check_deadline(
    own: &mut Participant<'_>,
    master: &MasterAddress,
    progress: &Progress,
) -> Result<()> {
    let Progress { account, is_host_up, is_other_job } = progress;
    if (!is_host_up || *is_other_job) && own.deadline.waited() >= TIME_TO_APPEAR {
        own.deadline.warn_now();
    }
    own.check_deadline(&[0], &format!(" at {master} ({account})")).map_err(|error| match is_host_up
    {
        true => error,
        false => {
            let waited = own.deadline.timeout();
            let message =
                format!("cannot reach rank 0 at {master} ({account}), after trying for {waited:?}");
            Error::blaming(ErrorKind::Unavailable, vec![0], message)
        }
    })
}
