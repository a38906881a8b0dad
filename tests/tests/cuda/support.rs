//! The application's side of the tests: its own cudarc context, and its own work on streams.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use cudarc::driver::{CudaContext, sys};
use leancomm::{
    CommContext, CommContextManager, ContextOptions, DeviceBuffer, Place, ReduceOp, Stream,
};
use leancomm_tests::Job;

pub const MODE: &str = "LEANCOMM_NCCL_MODE";
pub const MODES: [&str; 2] = ["blocking", "nonblocking"];

/// As `ci/gpu` has counted them.
pub fn real_gpus() -> usize {
    std::env::var("LEANCOMM_TEST_GPUS").map_or(1, |gpus| gpus.parse().unwrap())
}

/// Ranks on real GPUs. Two that must share one tell NCCL that they are on different hosts.
pub fn real_job(ranks: usize) -> Job {
    let passed_on = |name: &str| {
        ["LD_LIBRARY_PATH", "LEANCOMM_NCCL_", "CUDA_", "NCCL_", "SIM_"]
            .iter()
            .any(|start| name.starts_with(start))
    };
    let job = std::env::vars()
        .filter(|(name, _)| passed_on(name))
        .fold(Job::of(ranks), |job, (name, value)| job.env(&name, &value));
    let job = job.env("NCCL_SOCKET_IFNAME", "lo").env("NCCL_IB_DISABLE", "1");
    if real_gpus() > 1 {
        return job;
    }
    let job = job.env("NCCL_MNNVL_ENABLE", "0");
    job.env_of(0, "NCCL_HOSTID", "first").env_of(1, "NCCL_HOSTID", "second")
}

/// A simulated job in which each pretended host has GPUs of its own.
pub fn on_hosts(layout: &str) -> Job {
    let first_gpu = |(rank, host): (usize, u8)| (rank, (usize::from(host) * 8).to_string());
    let gpus = layout.bytes().enumerate().map(first_gpu);
    gpus.fold(Job::simulated(layout.len()).on(layout), |job, (rank, first)| {
        job.env_of(rank, "SIM_FIRST_GPU", &first)
    })
}

/// In a rank: waits until it has printed `text`.
pub fn await_own_output(text: &str) {
    while !std::fs::read_to_string("/proc/self/fd/2").unwrap().contains(text) {
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A context on this rank's GPU that has not connected yet.
pub fn cold(manager: &CommContextManager, key: &str) -> CommContext {
    manager.create(key, manager.local_cuda_place().unwrap()).unwrap()
}

/// A context that has connected, so that the next call does not wait for the peers.
pub fn warm(manager: &CommContextManager, key: &str) -> CommContext {
    let comm = cold(manager, key);
    assert_sums(&comm);
    comm
}

/// A context with a deadline that a test can afford to wait for.
pub fn impatient(
    manager: &CommContextManager,
    host: &CommContext,
) -> leancomm::Result<CommContext> {
    // The real NCCL takes seconds to start.
    let seconds = if std::env::var_os("SIM_DIR").is_some() { 2 } else { 8 };
    let options =
        ContextOptions::new(manager.local_cuda_place()?).timeout(Duration::from_secs(seconds));
    host.barrier()?;
    manager.create_with("impatient", options)
}

pub const LEN: usize = 256;

/// `LEN` times `value`.
pub fn filled(comm: &CommContext, value: u32) -> DeviceBuffer<u32> {
    DeviceBuffer::from_slice(comm.place(), &[value; LEN]).unwrap()
}

#[track_caller]
pub fn assert_filled(buffer: &DeviceBuffer<u32>, value: u32) {
    assert_eq!(buffer.to_vec().unwrap(), [value; LEN]);
}

#[track_caller]
pub fn assert_sums(comm: &CommContext) {
    let mut buffer = filled(comm, 3);
    comm.allreduce(&mut buffer, ReduceOp::Sum).unwrap();
    assert_filled(&buffer, 3 * comm.size() as u32);
}

/// A `CudaContext` object of the application's, which becomes current.
pub fn application(comm: &CommContext) -> Arc<CudaContext> {
    let Place::Cuda(ordinal) = comm.place() else { panic!("not a GPU") };
    CudaContext::new(ordinal).unwrap()
}

pub fn stream_on(comm: &CommContext) -> Stream {
    Stream::new(comm.place()).unwrap()
}

pub fn raw(stream: &Stream) -> sys::CUstream {
    stream.as_raw_cuda().unwrap().cast()
}

/// Stands in for a kernel: sets each byte of `LEN` elements. The stream's GPU must be current.
pub fn set_bytes(stream: &Stream, pointer: u64, byte: u8) {
    // SAFETY: the tests pass memory of that size.
    unsafe { sys::cuMemsetD8Async(pointer, byte, 4 * LEN, raw(stream)) }.result().unwrap();
}

/// The element that `set_bytes` makes.
pub fn of_bytes(byte: u8) -> u32 {
    u32::from_ne_bytes([byte; 4])
}

pub fn current_context() -> sys::CUcontext {
    cudarc::driver::result::ctx::get_current().unwrap().unwrap_or(std::ptr::null_mut())
}

/// Holds a CUDA stream up until it is dropped. A real driver allows only one at a time.
pub struct Gate(#[expect(dead_code, reason = "dropping it opens the gate")] Sender<()>);

impl Gate {
    pub fn on(comm: &CommContext, stream: &Stream) -> Self {
        unsafe extern "C" fn wait(opened: *mut c_void) {
            // SAFETY: it is the box from below, and the driver calls this once.
            let _ = unsafe { Box::from_raw(opened.cast::<Receiver<()>>()) }.recv();
        }
        let (_application, (opener, opened)) = (application(comm), channel::<()>());
        // SAFETY: the stream is alive, and `wait` takes the box over.
        unsafe {
            sys::cuLaunchHostFunc(raw(stream), Some(wait), Box::into_raw(Box::new(opened)).cast())
        }
        .result()
        .unwrap();
        Self(opener)
    }
}
