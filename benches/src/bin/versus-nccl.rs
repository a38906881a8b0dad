//! Times leancomm's allreduce beside raw calls to a blocking NCCL: in the same processes, on the
//! same stream and buffer, in alternating batches. `ci/gpu` runs it with one rank for each GPU.
//!
//! The argument is the greatest size in MiB. Times are the slowest rank's, from before the first
//! call until the stream is idle, and each figure is the median over the pairs of batches.

#![allow(unsafe_code)]

use std::time::Instant;

use anyhow::{Result, ensure};
use cudarc::driver::CudaContext;
use leancomm::{CommContext, CommContextManager, DeviceBuffer, Place, ReduceOp};
use leancomm_sys::{
    Nccl, ncclComm_t, ncclConfig_t, ncclDataType_t, ncclRedOp_t, ncclResult_t, ncclUniqueId,
};

const CALLS: usize = 20;
const PAIRS: usize = 9;

struct RawNccl(&'static Nccl, ncclComm_t);

impl RawNccl {
    fn connect(host: &CommContext) -> Result<Self> {
        let mut raw = Self(Nccl::load()?, std::ptr::null_mut());
        let (mut id, mut config) =
            (ncclUniqueId { internal: [0; _] }, ncclConfig_t { blocking: 1, ..Default::default() });
        if host.rank() == 0 {
            // SAFETY: it writes one id.
            raw.check(unsafe { raw.0.api.ncclGetUniqueId(&mut id) })?;
        }
        host.broadcast(&mut id.internal, 0)?;
        let (size, rank) = (host.size() as i32, host.rank() as i32);
        // SAFETY: it writes one handle.
        let result =
            unsafe { raw.0.api.ncclCommInitRankConfig(&mut raw.1, size, id, rank, &mut config) };
        raw.check(result).map(|()| raw)
    }

    fn check(&self, result: ncclResult_t) -> Result<()> {
        ensure!(result == ncclResult_t::ncclSuccess, "NCCL failed: {}", self.0.describe(result));
        Ok(())
    }

    fn allreduce(
        &self,
        buffer: &mut DeviceBuffer<f32>,
        comm: &CommContext,
        calls: usize,
    ) -> Result<()> {
        let (count, stream) = (buffer.len(), comm.stream().as_raw_cuda()?.cast());
        buffer.lend(comm.stream(), |pointer| {
            let (float, sum, data) =
                (ncclDataType_t::ncclFloat32, ncclRedOp_t::ncclSum, pointer as *mut _);
            (0..calls).try_for_each(|_| {
                // SAFETY: the buffer has that many floats, and is lent to the stream.
                self.check(unsafe {
                    self.0.api.ncclAllReduce(data, data, count, float, sum, self.1, stream)
                })
            })
        })?
    }
}

fn main() -> Result<()> {
    let largest =
        std::env::args().nth(1).map_or(Ok(256usize), |mebibytes| mebibytes.parse())? << 20;
    let manager = CommContextManager::from_env()?;
    let place @ Place::Cuda(ordinal) = manager.local_cuda_place()? else { unreachable!() };
    let (host, comm) = (manager.create("host", Place::Cpu)?, manager.create("gpu", place)?);
    let gpu = CudaContext::new(ordinal)?;
    let (raw, ranks) = (RawNccl::connect(&host)?, comm.size() as f64);
    let say = |line: String| (host.rank() == 0).then(|| println!("{line}"));
    say(format!(
        "# {ranks} ranks on {}; NCCL {}; NCCL_COMM_BLOCKING={:?}",
        gpu.name()?,
        raw.0.version,
        std::env::var("NCCL_COMM_BLOCKING").ok()
    ));
    say("# bytes, our time and NCCL's (us), our busbw and NCCL's (GB/s), and ours over NCCL's"
        .to_owned());

    for bytes in (1..).map(|power| 4usize.pow(power)).take_while(|&bytes| bytes <= largest) {
        let mut buffer = DeviceBuffer::zeros(place, bytes / 4)?;
        let issue = |buffer: &mut DeviceBuffer<f32>, ours: bool, calls: usize| -> Result<()> {
            if ours {
                (0..calls).try_for_each(|_| comm.allreduce(buffer, ReduceOp::Sum))?;
            } else {
                raw.allreduce(buffer, &comm, calls)?;
            }
            Ok(comm.sync_comm_stream()?)
        };
        for ours in [true, false] {
            buffer.copy_from_slice(&vec![1.0; bytes / 4])?;
            issue(&mut buffer, ours, 1)?;
            ensure!(
                buffer.to_vec()?.iter().all(|&sum| sum == ranks as f32),
                "wrong sums at {bytes} bytes"
            );
        }

        let mut samples = Vec::new();
        for pair in 0..PAIRS {
            let mut micros = [0.0; 2];
            for side in [pair % 2, 1 - pair % 2] {
                host.barrier()?;
                let start = Instant::now();
                issue(&mut buffer, side == 0, CALLS)?;
                micros[side] = start.elapsed().as_secs_f64() * 1e6 / CALLS as f64;
            }
            host.allreduce(&mut micros, ReduceOp::Max)?;
            samples.push([micros[0], micros[1], micros[1] / micros[0]]);
        }
        let [ours, theirs, ratio] = leancomm_benches::medians(samples);
        let busbw = |micros: f64| bytes as f64 / micros / 1e3 * 2.0 * (ranks - 1.0) / ranks;
        say(format!(
            "{bytes:>10} {ours:>10.1} {theirs:>10.1} {:>8.2} {:>8.2} {ratio:>6.3}",
            busbw(ours),
            busbw(theirs)
        ));
    }
    // SAFETY: its work is done, and it is not used again.
    raw.check(unsafe { raw.0.api.ncclCommDestroy(raw.1) })
}
