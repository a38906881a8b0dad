//! A communicator. Ranks swap their data through files in `SIM_DIR`.
//!
//! Like NCCL, it has no deadline and compares nothing: ranks that differ in size hang, and others
//! get wrong data. An aborted kernel sends its peers rubbish.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use leancomm_sys::ncclResult_t;

use crate::kernel::{self, Task};
use crate::memory::Access;
use crate::streams::{CURRENT, Point, Work, world};
use crate::windows::Window;
use crate::{driver_lock, has_fault, is_held, require, violated};

pub const SUCCESS: ncclResult_t = ncclResult_t::ncclSuccess;
pub const IN_PROGRESS: ncclResult_t = ncclResult_t::ncclInProgress;

static ISSUING: [AtomicBool; 64] = [const { AtomicBool::new(false) }; 64];

/// By device: set when the last kernel with an implicit order starts.
static LAST_START: [Mutex<Option<Arc<OnceLock<()>>>>; 64] = [const { Mutex::new(None) }; 64];

/// When a kernel last ended.
pub static LAST_END: Mutex<Option<Instant>> = Mutex::new(None);

/// What a child has in common with its parent, if that was made with `splitShare`.
#[derive(Default)]
pub struct Shared {
    pub aborted: AtomicBool,
    /// The failure of the network's proxy.
    pub error: AtomicU32,
}

#[derive(Default)]
pub struct Comm {
    pub handle: usize,
    pub prefix: PathBuf,
    pub rank: usize,
    pub size: usize,
    pub device: usize,
    pub is_blocking: bool,
    pub shares_with_children: bool,
    pub has_implicit_order: bool,
    pub has_few_blocks: bool,
    /// It serves a stand-in for BKCL, which is not known to need one order on a device.
    pub is_bkcl: bool,
    /// The address of the caller's name for it, which NCCL does not copy, and the text there.
    pub name: Option<(usize, String)>,
    pub shared: Arc<Shared>,
    pub state: AtomicU32,
    pub in_a_call: AtomicBool,
    pub calls: AtomicUsize,
    pub kernels: AtomicUsize,
    /// How many times each thing has happened, for numbering files.
    pub counters: Mutex<HashMap<String, usize>>,
    pub launcher: Mutex<Option<JoinHandle<()>>>,
    pub last_kernel: Mutex<Option<Point>>,
    /// In the order of their places.
    pub windows: Mutex<Vec<Window>>,
}

impl Comm {
    pub fn is_aborted(&self) -> bool {
        self.shared.aborted.load(SeqCst)
    }

    pub fn file(&self, round: &str, rank: usize) -> PathBuf {
        self.prefix.with_extension(format!("{round}-{rank}"))
    }

    pub fn stall(&self) {
        self.wait_until(|| false);
    }

    /// Returns whether it was `ready` before an abort.
    pub fn wait_until(&self, mut ready: impl FnMut() -> bool) -> bool {
        while !self.is_aborted() {
            if ready() {
                return true;
            }
            std::thread::sleep(Duration::from_micros(200));
        }
        false
    }

    /// How often this has been asked before about `what`.
    pub fn next_number(&self, what: String) -> usize {
        let mut counters = self.counters.lock().unwrap();
        let counter = counters.entry(what).or_default();
        std::mem::replace(counter, *counter + 1)
    }

    pub fn publish(&self, round: &str, own: &[u8]) {
        let unfinished = self.file(&format!("unfinished-{round}"), self.rank);
        std::fs::write(&unfinished, own)
            .and_then(|()| std::fs::rename(unfinished, self.file(round, self.rank)))
            .unwrap();
    }

    /// Every rank's bytes, or `None` after an abort.
    pub fn swap(&self, round: &str, own: &[u8]) -> Option<Vec<Vec<u8>>> {
        self.publish(round, own);
        let read = |rank| {
            self.wait_until(|| self.file(round, rank).exists())
                .then(|| std::fs::read(self.file(round, rank)).unwrap())
        };
        (0..self.size).map(read).collect()
    }

    /// Runs the rendezvous with the other ranks, unless it has this `fault`.
    pub fn initialize(&self, fault: &str) -> ncclResult_t {
        if has_fault(fault) {
            self.stall();
        }
        self.swap("init", &[]).map_or(ncclResult_t::ncclInternalError, |_| SUCCESS)
    }

    /// The failure that keeps it from taking a call. An abort is none.
    pub fn readiness(&self) -> ncclResult_t {
        match self.async_error() {
            IN_PROGRESS => violated("a communicator is used before its last call has completed"),
            state => state,
        }
    }

    pub fn async_error(&self) -> ncclResult_t {
        match ncclResult_t(self.state.load(SeqCst)) {
            SUCCESS => ncclResult_t(self.shared.error.load(SeqCst)),
            state => state,
        }
    }

    /// Runs `job` at once or, on a non-blocking communicator, later on a new thread.
    pub fn start(
        self: &Arc<Self>,
        job: impl FnOnce(&Arc<Self>) -> ncclResult_t + Send + 'static,
    ) -> ncclResult_t {
        if self.is_blocking {
            return job(self);
        }
        crate::count("threads", 1);
        self.state.store(IN_PROGRESS.0, SeqCst);
        let comm = self.clone();
        let delay =
            fastrand::Rng::with_seed((self.calls.load(SeqCst) * 64 + self.rank) as u64).u64(..200);
        *self.launcher.lock().unwrap() = Some(std::thread::spawn(move || {
            CURRENT.set(Some(comm.device));
            std::thread::sleep(Duration::from_micros(delay));
            comm.state.store(job(&comm).0, SeqCst);
        }));
        IN_PROGRESS
    }

    fn kernel(&self, tasks: &[Task]) {
        let number = self.kernels.fetch_add(1, SeqCst);
        if number == 1 && has_fault("async") {
            // After the call has returned, so that only a watchdog can see it.
            std::thread::sleep(Duration::from_millis(200));
            self.shared.error.store(ncclResult_t::ncclSystemError.0, SeqCst);
        }
        if number == 1 && (has_fault("async") || has_fault("stall")) {
            return self.stall();
        }
        kernel::run(self, tasks);
        *LAST_END.lock().unwrap() = Some(Instant::now());
    }

    /// Whether the kernel keeps no other off the device, and so needs no order.
    fn always_has_room(&self, tasks: &[Task]) -> bool {
        let has_collective = tasks.iter().any(|task| matches!(task, Task::Collective(..)));
        self.is_bkcl || self.has_few_blocks && self.size == 2 && !has_collective
    }

    pub fn launch(self: &Arc<Self>, tasks: Vec<Task>, stream: usize) -> ncclResult_t {
        if self.readiness() != SUCCESS {
            return self.readiness();
        }
        let takes_turns = !self.always_has_room(&tasks);
        require(
            !(takes_turns && ISSUING[self.device].swap(true, SeqCst)),
            "two communicators are issued to at once on one device",
        );
        let call = self.calls.fetch_add(1, SeqCst);
        self.start(move |comm| {
            // As NCCL's wait for a free proxy slot, which ignores an abort.
            while is_held("launch") {
                std::thread::sleep(Duration::from_millis(1));
            }
            // An abort does not stop the launch.
            let fails = !kernel::connect(comm, &tasks) || call == 1 && has_fault("launch");
            if !fails {
                comm.queue_kernel(tasks, stream);
            }
            ISSUING[comm.device].fetch_and(!takes_turns, SeqCst);
            if fails { ncclResult_t::ncclUnhandledCudaError } else { SUCCESS }
        })
    }

    /// A kernel with an implicit order waits for the start of the last such kernel on its device.
    /// Those without one must be ordered by the caller, and so must one communicator's.
    fn queue_kernel(self: &Arc<Self>, tasks: Vec<Task>, stream: usize) {
        driver_lock::pass();
        let order = if self.has_implicit_order || self.always_has_room(&tasks) {
            self.handle
        } else {
            self.device
        };
        let accesses = tasks.iter().flat_map(Task::accesses).chain([Access::Nccl(order)]).collect();
        let (runner, started, mut world) = (self.clone(), Arc::new(OnceLock::new()), world());
        let stream = world.own(stream);
        let is_ordered = self.has_implicit_order && world.streams[&stream].capture.is_none();
        let earlier = is_ordered
            .then(|| LAST_START[self.device].lock().unwrap().replace(started.clone()))
            .flatten();
        let run = move || {
            earlier.as_deref().map(OnceLock::wait);
            let _ = started.set(());
            runner.kernel(&tasks);
        };
        world.submit(stream, Work::new("an NCCL kernel", accesses, run));
        if let point @ Point::Queued { .. } = world.record(stream) {
            *self.last_kernel.lock().unwrap() = Some(point);
        }
        crate::count("kernels", 1);
    }

    pub fn join_launcher(&self) {
        if let Some(launcher) = self.launcher.lock().unwrap().take() {
            launcher.join().unwrap();
        }
    }

    /// Waits for the kernels, without telling the clocks, and for the driver.
    pub fn free(&self) {
        if let Some(Point::Queued { reached, .. }) = self.last_kernel.lock().unwrap().take() {
            reached.wait();
        }
        driver_lock::pass();
        if let Some((address, name)) = &self.name {
            let text =
                unsafe { std::ffi::CStr::from_ptr(std::ptr::with_exposed_provenance(*address)) };
            require(text.to_str() == Ok(name), "a communicator's name has not lived as long as it");
        }
        self.windows.lock().unwrap().clear();
        crate::count("freeing", 1);
        while is_held("free") {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
