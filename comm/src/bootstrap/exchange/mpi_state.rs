//! Whether an MPI in this process is using the launcher's channel too.

#![allow(unsafe_code)]

use std::ffi::c_int;

use libloading::os::unix::Library;

use crate::vocabulary::{Error, ErrorKind, Result};

pub(super) const REMEDY: &str =
    "a program that uses MPI itself should call CommContextManager::from_mpi";

/// Both functions may be called at any time, from any thread.
fn ask(function: &str) -> bool {
    let mut flag: c_int = 0;
    // SAFETY: the standard gives both this type, and they write one integer.
    unsafe {
        if let Ok(function) =
            Library::this().get::<unsafe extern "C" fn(*mut c_int) -> c_int>(function)
        {
            function(&mut flag);
        }
    }
    flag != 0
}

/// It stays so after `MPI_Finalize`.
pub(super) fn has_started() -> bool {
    ask("MPI_Initialized")
}

pub(super) fn check_not_finalized() -> Result<()> {
    if ask("MPI_Finalized") {
        return Err(Error::new(
            ErrorKind::Unavailable,
            format!("MPI_Finalize has closed the launcher's channel; {REMEDY}, before that"),
        ));
    }
    Ok(())
}
