//! Out-of-band allgathers, for ranks that have no transport yet.

mod mpi_state;
mod pmi;
mod pmix;

pub(super) use mpi_state::check_there_is_no_mpi;
pub(super) use pmi::through_pmi;
pub(super) use pmix::through_pmix;

use super::job::Job;
use crate::op::Call;
use crate::os::Timeout;
use crate::team::{Joining, Session, Team};
use crate::types::{Place, Result};

/// An allgather: it takes this rank's peer info, and returns all ranks', joined in rank order.
pub(crate) type Exchange<'a> = Box<dyn FnMut(&[u8]) -> Result<Vec<u8>> + 'a>;

/// The same in every version, so that an allgather between versions works and shows the mismatch.
pub(super) const PEER_INFO_BYTES: usize = 256;

/// For a job on one host that is to use TCP all the same.
pub(super) fn through_memory(job: &Job, timeout: Timeout) -> Result<Exchange<'static>> {
    let joining = Joining::new("start-up", job.ranks.clone(), Place::Cpu, timeout);
    let (team, mut cursor) = Team::join(&job.endpoint, joining)?;
    Ok(Box::new(move |own| {
        let mut all = Vec::new();
        Session::run(&team.channel, &mut cursor, Call::CREATE, |session| {
            team.allgather_bytes(session, own, usize::MAX)
                .map(|shared| all = shared.unwrap_or_default().concat())
        })?;
        Ok(all)
    }))
}

pub(super) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// One rank's peer info, from hexadecimal.
fn unhex(text: &[u8]) -> Option<Vec<u8>> {
    let digit = |digit: u8| char::from(digit).to_digit(16);
    let info =
        text.as_chunks().0.iter().map(|&[high, low]| Some((digit(high)? * 16 + digit(low)?) as u8));
    (text.len() == 2 * PEER_INFO_BYTES).then(|| info.collect())?
}
