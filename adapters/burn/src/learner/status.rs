//! How the ranks decide together whether to go on.

use burn::train::{Interrupter, Interruption, TrainingError};
use leancomm::{CommContext, Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use crate::error::burn_failed;

#[derive(Serialize, Deserialize)]
pub enum Status {
    /// With a number for the other ranks, such as the size of the next batch.
    Running(usize),
    Interrupted(Option<String>),
    Failed(String),
}

pub enum Verdict {
    /// With each rank's number.
    Continue(Vec<usize>),
    Stop(Interruption),
}

impl Status {
    pub fn new(error: Option<&TrainingError>, stop: Option<Interruption>, number: usize) -> Self {
        match (error, stop) {
            (Some(error), _) => Self::Failed(error.to_string()),
            (None, Some(stop)) => Self::Interrupted(stop.reason),
            (None, None) => Self::Running(number),
        }
    }

    pub fn of(interrupter: &Interrupter, number: usize) -> Self {
        // In this order, an error that arrives in between is not lost.
        let stop = interrupter.interruption();
        Self::new(interrupter.error().as_deref(), stop, number)
    }

    /// It is a collective, which gives all ranks the same, an error included.
    pub fn share(&self, comm: &CommContext) -> Result<Verdict> {
        let own = rmp_serde::to_vec(self)
            .map_err(|cause| burn_failed(comm, "encode a rank's status", cause))?;
        let (mut numbers, mut stop, mut failures) = (Vec::new(), None, Vec::new());
        for (bytes, &rank) in comm.allgather_vec(&own)?.iter().zip(comm.world_ranks()) {
            let status = rmp_serde::from_slice(bytes)
                .map_err(|cause| burn_failed(comm, "decode a rank's status", cause))?;
            match status {
                Self::Running(number) => numbers.push(number),
                Self::Interrupted(reason) => stop = stop.or(Some(Interruption { reason })),
                Self::Failed(cause) => failures.push((rank, cause)),
            }
        }
        if let Some((rank, cause)) = failures.first() {
            let message = format!(
                "context {:?}, DataParallel::launch: training has failed on rank {rank}: {cause}",
                comm.key()
            );
            let ranks = failures.iter().map(|(rank, _)| *rank);
            return Err(Error::new(ErrorKind::Backend, message).with_ranks(ranks));
        }
        Ok(stop.map_or(Verdict::Continue(numbers), Verdict::Stop))
    }
}
