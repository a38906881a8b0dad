//! Starting from a communicator of the `mpi` crate.

use std::convert::Infallible;

use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives};

use super::CommContextManager;
use crate::bootstrap::Job;
use crate::vocabulary::{Error, Result};

impl CommContextManager {
    /// A job of the processes in `comm`, with their ranks there. All of them make the call.
    ///
    /// `comm` may be a part of MPI's world. MPI is called only in here, on the calling thread.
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
        let allgather = |own: &[u8]| {
            let mut all = vec![0; own.len() * comm.size() as usize];
            comm.all_gather_into(own, &mut all[..]);
            Ok::<_, Infallible>(all)
        };
        Self::builder().exchange(allgather).build()
    }
}
