//! A blocking NCCL communicator, used as a program without leancomm would use it.

#![allow(unsafe_code)]

use anyhow::{Result, ensure};
use cudarc::driver::sys::{CUstream, cuStreamSynchronize};
use leancomm::CommContext;
use leancomm_sys::{
    Nccl, ncclComm_t, ncclConfig_t, ncclDataType_t, ncclRedOp_t, ncclResult_t, ncclUniqueId,
};

pub struct RawNccl {
    pub nccl: &'static Nccl,
    handle: ncclComm_t,
    stream: CUstream,
}

impl RawNccl {
    /// The id goes round on `host`, and the work goes on `comm`'s stream, whose GPU must be current.
    pub fn connect(host: &CommContext, comm: &CommContext) -> Result<Self> {
        let stream = comm.stream().as_raw_cuda()?.cast();
        let mut raw = Self { nccl: Nccl::load()?, handle: std::ptr::null_mut(), stream };
        let mut id = ncclUniqueId { internal: [0; _] };
        if host.rank() == 0 {
            // SAFETY: it writes one id.
            raw.check(unsafe { raw.nccl.api.ncclGetUniqueId(&mut id) })?;
        }
        host.broadcast(&mut id.internal, 0)?;
        let (size, rank) = (host.size() as i32, host.rank() as i32);
        let mut config = ncclConfig_t { blocking: 1, ..Default::default() };
        // SAFETY: it writes one handle.
        let result = unsafe {
            raw.nccl.api.ncclCommInitRankConfig(&mut raw.handle, size, id, rank, &mut config)
        };
        raw.check(result).map(|()| raw)
    }

    fn check(&self, result: ncclResult_t) -> Result<()> {
        ensure!(result == ncclResult_t::ncclSuccess, "NCCL failed: {}", self.nccl.describe(result));
        Ok(())
    }

    /// Queues a sum in place.
    ///
    /// # Safety
    ///
    /// The stream is alive, and `pointer` has `count` floats that are lent to it.
    #[inline]
    pub unsafe fn allreduce(&self, pointer: u64, count: usize) -> Result<()> {
        let (float, sum) = (ncclDataType_t::ncclFloat32, ncclRedOp_t::ncclSum);
        let (data, stream) = (pointer as *mut _, self.stream.cast());
        // SAFETY: the caller's promise.
        self.check(unsafe {
            self.nccl.api.ncclAllReduce(data, data, count, float, sum, self.handle, stream)
        })
    }

    /// # Safety
    ///
    /// The stream is alive.
    pub unsafe fn sync(&self) -> Result<()> {
        // SAFETY: the caller's promise.
        Ok(unsafe { cuStreamSynchronize(self.stream) }.result()?)
    }

    /// Not in `Drop`: a rank that fails must exit, and not wait in here for the others.
    pub fn destroy(self) -> Result<()> {
        // SAFETY: `self` is consumed, so no call follows.
        self.check(unsafe { self.nccl.api.ncclCommDestroy(self.handle) })
    }
}
