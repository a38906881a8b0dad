//! Whether an MPI in this process is using the launcher's channel too.

#![allow(unsafe_code)]

use std::ffi::c_int;

use libloading::os::unix as dl;

use crate::types::{Error, ErrorKind, Result};

pub(super) const REMEDY: &str =
    "a program that uses MPI itself should call CommContextManager::from_mpi";

/// Calls `MPI_Initialized` or `MPI_Finalized`, which any thread may do at any time. `None` if the
/// process has no MPI.
fn query(function: &str) -> Option<bool> {
    let mut flag: c_int = 0;
    // SAFETY: the standard gives both functions this type, and they write one integer.
    unsafe {
        dl::Library::this().get::<unsafe extern "C" fn(*mut c_int) -> c_int>(function).ok()?(
            &mut flag,
        )
    };
    Some(flag != 0)
}

/// It stays true after `MPI_Finalize`.
pub(super) fn has_started() -> bool {
    query("MPI_Initialized") == Some(true)
}

/// Slurm's PMI answers only a process's first `init`, so an `MPI_Init` after ours would hang. And
/// after an MPI's `init` in PMI-2, our first command would make Slurm close the socket.
pub(in crate::bootstrap) fn check_there_is_no_mpi() -> Result<()> {
    if query("MPI_Initialized").is_some() {
        let message = format!(
            "under `srun --mpi=pmi2`, leancomm cannot share the launcher's channel with MPI; {REMEDY}"
        );
        return Err(Error::new(ErrorKind::Unavailable, message));
    }
    Ok(())
}

pub(super) fn check_not_finalized() -> Result<()> {
    if query("MPI_Finalized") == Some(true) {
        return Err(Error::new(
            ErrorKind::Unavailable,
            format!("MPI_Finalize has closed the launcher's channel; {REMEDY}, before that"),
        ));
    }
    Ok(())
}
