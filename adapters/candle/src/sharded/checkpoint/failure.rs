//! What goes wrong with a checkpoint on one rank, in a form that all ranks can be told.

use std::fmt::Display;
use std::path::Path;

use leancomm::{CommContext, Error, ErrorKind};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::wrap;

#[derive(Serialize, Deserialize)]
pub enum Failure {
    Io(String),
    Invalid(String),
}

pub type Outcome<T> = Result<T, Failure>;

/// For `map_err`.
pub fn could_not<E: Display>(attempt: &str, path: &Path) -> impl Fn(E) -> Failure {
    move |cause| Failure::Io(format!("could not {attempt} {path:?}: {cause}"))
}

pub fn damaged(path: &Path, how: impl Display) -> Failure {
    Failure::Io(format!("{path:?} is damaged: {how}"))
}

/// All ranks' values, or on all ranks the first rank's failure.
pub fn from_all_ranks<T: Serialize + DeserializeOwned>(
    comm: &CommContext,
    own: Outcome<T>,
) -> candle_core::Result<Vec<T>> {
    let own = serde_json::to_vec(&own).map_err(candle_core::Error::wrap)?;
    let (mut values, mut failures) = (Vec::new(), Vec::new());
    for (bytes, &rank) in comm.allgather_vec(&own).map_err(wrap)?.iter().zip(comm.world_ranks()) {
        match serde_json::from_slice(bytes).map_err(candle_core::Error::wrap)? {
            Ok(value) => values.push(value),
            Err(failure) => failures.push((rank, failure)),
        }
    }
    let (kind, rank, cause) = match failures.first() {
        None => return Ok(values),
        Some((rank, Failure::Io(cause))) => (ErrorKind::Io, rank, cause),
        Some((rank, Failure::Invalid(cause))) => (ErrorKind::InvalidArgument, rank, cause),
    };
    let error = Error::new(kind, format!("context {:?}, on rank {rank}: {cause}", comm.key()));
    Err(wrap(error.with_ranks(failures.iter().map(|(rank, _)| *rank))))
}

/// What `task` gives on rank 0, which alone runs it.
pub fn from_rank_0<T: Serialize + DeserializeOwned + Default>(
    comm: &CommContext,
    task: impl FnOnce() -> Outcome<T>,
) -> candle_core::Result<T> {
    let own = if comm.rank() == 0 { task() } else { Ok(T::default()) };
    Ok(from_all_ranks(comm, own)?.swap_remove(0))
}
