//! Starting from a communicator of the `mpi` crate.

use std::mem::ManuallyDrop;

use mpi::request::StaticScope;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives};

use super::CommContextManager;
use crate::bootstrap::{DEFAULT_TIMEOUT, Job, Settings, check_deadline};
use crate::os::{Backoff, Deadline, Environment};
use crate::types::{Error, Result};

impl CommContextManager {
    /// Starts a job of the processes in `comm`, which keep their MPI ranks. All of them must make
    /// the call.
    ///
    /// `comm` may be a subset of MPI's world. MPI is called only within this function, on the
    /// calling thread. The feature `mpi` is tied to version 0.8 of the `mpi` crate; with another
    /// version, use [`exchange`](crate::ManagerBuilder::exchange).
    ///
    /// ```no_run
    /// let universe = mpi::initialize().expect("MPI starts once");
    /// let manager = leancomm::CommContextManager::from_mpi(&universe.world())?;
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    pub fn from_mpi(comm: &impl Communicator) -> Result<Self> {
        if !mpi::environment::is_initialized() || mpi::environment::is_finalized() {
            return Err(Error::invalid(
                "from_mpi needs MPI to be running; keep its Universe alive until the call returns",
            ));
        }
        if comm.test_inter() {
            return Err(Error::invalid(
                "from_mpi needs an intra-communicator; merge the two groups first",
            ));
        }
        Job::check_mpi_world(SimpleCommunicator::world().size() as usize)?;
        // A bad setting is ignored here, because `build` reports it to all ranks.
        let timeout = Settings::read(&Environment::current(), None, None)
            .map_or(DEFAULT_TIMEOUT, |settings| settings.timeout);
        Self::builder().exchange(|own| allgather(comm, own, Deadline::new(timeout))).build()
    }
}

#[allow(unsafe_code)]
fn allgather(comm: &impl Communicator, own: &[u8], mut deadline: Deadline) -> Result<Vec<u8>> {
    let (rank, size) = (comm.rank() as usize, comm.size() as usize);
    // MPI cannot cancel a collective, so after a timeout the buffers are leaked.
    let mut buffers = ManuallyDrop::new([own.to_vec(), vec![0; own.len() * size]]);
    let [own, all] = buffers.each_mut().map(|buffer| std::ptr::from_mut(&mut buffer[..]));
    // SAFETY: the buffers are neither touched nor freed until the request has completed.
    let mut request = unsafe { comm.immediate_all_gather_into(StaticScope, &*own, &mut *all) };
    let mut backoff = Backoff::default();
    while let Err(pending) = request.test() {
        if let Err(error) = check_deadline(&mut deadline, (rank, size), || {
            (Vec::new(), " leancomm, in MPI's allgather".to_owned())
        }) {
            std::mem::forget(pending);
            return Err(error);
        }
        request = pending;
        backoff.pause();
    }
    let [_, all] = ManuallyDrop::into_inner(buffers);
    Ok(all)
}
