//! Jobs on each SDK, and the application's side of the tests.

use std::ffi::c_void;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use cudarc::driver::{CudaContext, sys};
use leancomm::{
    CommContext, CommContextManager, ContextOptions, DeviceBuffer, Place, ReduceOp, Result, Stream,
};
use leancomm_sys::xpu::{Shim, Table};
use leancomm_tests::Job;

pub const SHIM: &str = "LEANCOMM_XPU_SHIM";

/// The folder that `tests/xpu-sdk/build` has filled.
const SDKS: &str = "XPU_SDKS";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sdk {
    Old,
    New,
    Real,
}

impl Sdk {
    /// The folder of a stand-in's shim.
    pub fn shim(self) -> String {
        let name = if self == Self::Old { "old" } else { "new" };
        format!("{}/{name}-shim", std::env::var(SDKS).expect("ci/xpu sets it"))
    }

    pub fn job(self, ranks: usize) -> Job {
        if self != Self::Real {
            let job = Job::simulated(ranks).env(SHIM, &self.shim());
            return job.env(SDKS, &std::env::var(SDKS).unwrap());
        }
        let is_passed_on = |name: &str| {
            let starts = [
                "LD_LIBRARY_PATH",
                "HOME",
                SHIM,
                "LEANCOMM_NCCL_",
                "XPU",
                "BKCL_",
                "CUDA_",
                "SIM_",
            ];
            starts.iter().any(|start| name.starts_with(start))
        };
        let variables = std::env::vars().filter(|(name, _)| is_passed_on(name));
        let job = Job::of(ranks).env("BKCL_SOCKET_IFNAME", "lo");
        variables.fold(job, |job, (name, value)| job.env(&name, &value))
    }

    /// A job with a rank for each XPU, as `ci/gpu` has counted them.
    pub fn whole_job(self) -> Job {
        let real = || std::env::var("LEANCOMM_TEST_GPUS").map_or(2, |xpus| xpus.parse().unwrap());
        self.job(if self == Self::Real { real() } else { 4 })
    }

    /// A job in which each pretended host has XPUs of its own.
    pub fn on_hosts(self, layout: &str) -> Job {
        let job = self.job(layout.len()).on(layout);
        layout.bytes().enumerate().fold(job, |job, (rank, host)| {
            job.env_of(rank, "SIM_FIRST_GPU", &(usize::from(host) * 8).to_string())
        })
    }
}

/// In a rank: the SDK's functions, for the application's own calls.
pub fn table() -> &'static Table {
    Shim::load().unwrap().table
}

pub fn can_abort() -> bool {
    table().abort_context.is_some()
}

/// A context on this rank's XPU that has not connected yet.
pub fn cold(manager: &CommContextManager, key: &str) -> CommContext {
    manager.create(key, manager.local_xpu_place().unwrap()).unwrap()
}

/// A context that has connected, so that the next sum does not wait for the peers.
pub fn warm(manager: &CommContextManager, key: &str) -> CommContext {
    let comm = cold(manager, key);
    assert_sums(&comm);
    comm
}

/// A context with a deadline that a test can afford to wait for.
pub fn impatient(manager: &CommContextManager, host: &CommContext) -> Result<CommContext> {
    let seconds = if std::env::var_os("SIM_DIR").is_some() { 2 } else { 8 };
    let options = ContextOptions::new(manager.local_xpu_place()?);
    host.barrier()?;
    manager.create_with("impatient", options.timeout(Duration::from_secs(seconds)))
}

pub const LEN: usize = 256;

/// `LEN` times `value`.
pub fn filled(comm: &CommContext, value: i32) -> DeviceBuffer<i32> {
    DeviceBuffer::from_slice(comm.place(), &[value; LEN]).unwrap()
}

#[track_caller]
pub fn assert_filled(buffer: &DeviceBuffer<i32>, value: i32) {
    assert_eq!(buffer.to_vec().unwrap(), [value; LEN]);
}

#[track_caller]
pub fn assert_sums(comm: &CommContext) {
    let mut buffer = filled(comm, 3);
    comm.allreduce(&mut buffer, ReduceOp::Sum).unwrap();
    assert_filled(&buffer, 3 * comm.size() as i32);
}

pub fn sum_and_sync(comm: &CommContext) -> Result<()> {
    comm.allreduce(&mut filled(comm, 1), ReduceOp::Sum).and_then(|()| comm.sync_comm_stream())
}

pub fn stream_on(comm: &CommContext) -> Stream {
    Stream::new(comm.place()).unwrap()
}

pub fn ordinal_of(place: Place) -> usize {
    let Place::Xpu(ordinal) = place else { panic!("not an XPU") };
    ordinal
}

/// Holds a stand-in's stream up until it is dropped, through the simulator below it.
pub struct Gate(#[expect(dead_code, reason = "dropping it opens the gate")] Sender<()>);

impl Gate {
    pub fn on(stream: &Stream) -> Self {
        unsafe extern "C" fn wait(opened: *mut c_void) {
            // SAFETY: it is the box from below, and the simulator calls this once.
            let _ = unsafe { Box::from_raw(opened.cast::<Receiver<()>>()) }.recv();
        }
        let _current = CudaContext::new(ordinal_of(stream.place())).unwrap();
        let ((opener, opened), raw) = (channel::<()>(), stream.as_raw_xpu().unwrap().cast());
        // SAFETY: the stream is alive, and `wait` takes the box over.
        unsafe { sys::cuLaunchHostFunc(raw, Some(wait), Box::into_raw(Box::new(opened)).cast()) }
            .result()
            .unwrap();
        Self(opener)
    }
}
