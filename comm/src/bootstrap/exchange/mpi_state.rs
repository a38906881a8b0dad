//! Whether an MPI in this process is using the launcher's channel too.

#![allow(unsafe_code)]

use std::ffi::c_int;

use libloading::os::unix::Library;

use crate::types::{Error, ErrorKind, Result};

pub(super) const REMEDY: &str =
    "a program that uses MPI itself should call CommContextManager::from_mpi";

/// Both functions may be called at any time, from any thread. `None` if the process has no MPI.
fn ask(function: &str) -> Option<bool> {
    let mut flag: c_int = 0;
    // SAFETY: the standard gives both this type, and they write one integer.
    unsafe {
        Library::this().get::<unsafe extern "C" fn(*mut c_int) -> c_int>(function).ok()?(&mut flag)
    };
    Some(flag != 0)
}

/// It stays so after `MPI_Finalize`.
pub(super) fn has_started() -> bool {
    ask("MPI_Initialized") == Some(true)
}

/// Slurm's PMI answers only a process's first greeting, so an `MPI_Init` after ours would hang. And
/// after an MPI's greeting in PMI-2, our first word would make it close the socket.
pub(in crate::bootstrap) fn check_there_is_no_mpi() -> Result<()> {
    if ask("MPI_Initialized").is_some() {
        let message = format!(
            "under `srun --mpi=pmi2`, leancomm cannot share the launcher's channel with MPI; {REMEDY}"
        );
        return Err(Error::new(ErrorKind::Unavailable, message));
    }
    Ok(())
}

pub(super) fn check_not_finalized() -> Result<()> {
    if ask("MPI_Finalized") == Some(true) {
        return Err(Error::new(
            ErrorKind::Unavailable,
            format!("MPI_Finalize has closed the launcher's channel; {REMEDY}, before that"),
        ));
    }
    Ok(())
}
