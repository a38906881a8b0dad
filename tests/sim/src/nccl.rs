//! The functions of `libnccl.so.2`. Ranks swap their data through files in `SIM_DIR`.
//!
//! Like NCCL, it has no deadline and compares nothing: ranks that differ in size hang, and others
//! get wrong data. The first collective connects, and an aborted kernel sends its peers rubbish.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ffi::{c_char, c_int, c_void};
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::sync::{Arc, LazyLock, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use leancomm_sys::*;

use crate::kernel::{self, Task};
use crate::memory::{Access, Span};
use crate::streams::{CURRENT, Point, Work, current, world};
use crate::{DOES_NOTHING, arithmetic, count, note_call, number, require, setting, violated};

const SUCCESS: ncclResult_t = ncclResult_t::ncclSuccess;
const IN_PROGRESS: ncclResult_t = ncclResult_t::ncclInProgress;

#[derive(Default)]
pub struct Comm {
    prefix: PathBuf,
    pub rank: usize,
    pub size: usize,
    device: usize,
    is_blocking: bool,
    state: AtomicU32,
    pub aborted: AtomicBool,
    in_a_call: AtomicBool,
    calls: AtomicUsize,
    kernels: AtomicUsize,
    /// How many times each thing has happened, for numbering files.
    tallies: Mutex<HashMap<String, usize>>,
    launcher: Mutex<Option<JoinHandle<()>>>,
    last_kernel: Mutex<Option<Point>>,
}

static COMMS: LazyLock<Mutex<HashMap<usize, Arc<Comm>>>> = LazyLock::new(Mutex::default);
static ISSUING: [AtomicBool; 64] = [const { AtomicBool::new(false) }; 64];

thread_local! {
    /// A failure has left a group open.
    static GROUP_IS_OPEN: Cell<bool> = const { Cell::new(false) };
    /// The group that the caller has started: the communicator, stream and work of each call in it.
    static GROUP: RefCell<Option<Vec<(usize, usize, Task)>>> = const { RefCell::new(None) };
}

fn has_fault(fault: &str) -> bool {
    setting("SIM_FAULT").as_deref() == Some(fault)
}

/// Runs one call on a communicator, which is that thread's alone meanwhile.
fn with_comm(handle: ncclComm_t, call: impl FnOnce(&Arc<Comm>) -> ncclResult_t) -> ncclResult_t {
    let comm = COMMS.lock().unwrap().get(&handle.addr()).cloned();
    let comm = comm.unwrap_or_else(|| violated("a communicator is used that does not exist"));
    require(!comm.in_a_call.swap(true, SeqCst), "two threads use one communicator at once");
    require(comm.device == current(), "NCCL is called while another device is current");
    let result = call(&comm);
    comm.in_a_call.store(false, SeqCst);
    result
}

impl Comm {
    pub fn file(&self, round: &str, rank: usize) -> PathBuf {
        self.prefix.with_extension(format!("{round}-{rank}"))
    }

    pub fn stall(&self) {
        self.wait_until(|| false);
    }

    /// Returns whether it was `ready` before an abort.
    pub fn wait_until(&self, mut ready: impl FnMut() -> bool) -> bool {
        while !self.aborted.load(SeqCst) {
            if ready() {
                return true;
            }
            std::thread::sleep(Duration::from_micros(200));
        }
        false
    }

    /// How often this has been asked before about `what`.
    pub fn next_number(&self, what: String) -> usize {
        let mut tallies = self.tallies.lock().unwrap();
        let tally = tallies.entry(what).or_default();
        std::mem::replace(tally, *tally + 1)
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

    /// Runs `job` at once or, on a non-blocking communicator, later on a new thread.
    fn start(
        self: &Arc<Self>,
        job: impl FnOnce(&Arc<Self>) -> ncclResult_t + Send + 'static,
    ) -> ncclResult_t {
        if self.is_blocking {
            return job(self);
        }
        self.state.store(IN_PROGRESS.0, SeqCst);
        let comm = self.clone();
        let delay =
            fastrand::Rng::with_seed((self.calls.load(SeqCst) * 64 + self.rank) as u64).u64(..200);
        *self.launcher.lock().unwrap() = Some(std::thread::spawn(move || {
            CURRENT.set(Some(comm.device));
            std::thread::sleep(Duration::from_micros(delay));
            let _ = comm.state.compare_exchange(IN_PROGRESS.0, job(&comm).0, SeqCst, SeqCst);
        }));
        IN_PROGRESS
    }

    fn kernel(&self, tasks: &[Task]) {
        let number = self.kernels.fetch_add(1, SeqCst);
        if number == 1 && has_fault("async") {
            // After the call has returned, so that only a watchdog can see it.
            std::thread::sleep(Duration::from_millis(200));
            self.state.store(ncclResult_t::ncclSystemError.0, SeqCst);
        }
        if number == 1 && (has_fault("async") || has_fault("stall")) {
            return self.stall();
        }
        kernel::run(self, tasks);
    }

    fn launch(self: &Arc<Self>, tasks: Vec<Task>, stream: usize) -> ncclResult_t {
        require(
            !GROUP_IS_OPEN.get(),
            "a collective is lost in a group that a failure has left open",
        );
        match ncclResult_t(self.state.load(SeqCst)) {
            SUCCESS => {}
            IN_PROGRESS => violated("a communicator is used before its last call has completed"),
            failure => return failure,
        }
        require(
            !ISSUING[self.device].swap(true, SeqCst),
            "two communicators are issued to at once on one device",
        );
        let call = self.calls.fetch_add(1, SeqCst);
        self.start(move |comm| {
            // An abort does not stop the launch: it only waits for it.
            let fails = !kernel::connect(comm, &tasks) || call == 1 && has_fault("launch");
            if !fails {
                let accesses =
                    tasks.iter().flat_map(Task::accesses).chain([Access::Nccl]).collect();
                let (runner, mut world) = (comm.clone(), world());
                let stream = world.own(stream);
                world.submit(
                    stream,
                    Work::new("an NCCL kernel", accesses, move || runner.kernel(&tasks)),
                );
                if let point @ Point::Queued { .. } = world.record(stream) {
                    *comm.last_kernel.lock().unwrap() = Some(point);
                }
            }
            ISSUING[comm.device].store(false, SeqCst);
            if fails { ncclResult_t::ncclUnhandledCudaError } else { SUCCESS }
        })
    }

    /// Waits for the launcher and the kernels, without telling the clocks.
    fn end(&self, handle: ncclComm_t) -> ncclResult_t {
        if let Some(launcher) = self.launcher.lock().unwrap().take() {
            launcher.join().unwrap();
        }
        if let Some(Point::Queued { reached, .. }) = self.last_kernel.lock().unwrap().take() {
            reached.wait();
        }
        COMMS.lock().unwrap().remove(&handle.addr());
        SUCCESS
    }
}

/// Launches a call's work, or adds it to the caller's group.
fn submit(
    handle: ncclComm_t,
    stream: cudaStream_t,
    task: impl FnOnce(&Comm) -> Task,
) -> ncclResult_t {
    if *DOES_NOTHING {
        return SUCCESS;
    }
    with_comm(handle, |comm| {
        GROUP.with_borrow_mut(|group| match group {
            Some(calls) => {
                calls.push((handle.addr(), stream.addr(), task(comm)));
                SUCCESS
            }
            None => comm.launch(vec![task(comm)], stream.addr()),
        })
    })
}

fn span(pointer: *const c_void, count: usize, data_type: ncclDataType_t) -> Span {
    Span::at(pointer.addr() as u64, count * arithmetic::element_bytes(data_type.0))
}

fn rank_in(comm: &Comm, rank: c_int) -> usize {
    require((0..comm.size as c_int).contains(&rank), "a root or a peer is not in the communicator");
    rank as usize
}

/// Exports functions, and checks their types against the bindings.
macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $ty:ty),*) -> $result:ty $body:block)*) => {$(
        const _: fn(&Api) = |api| _ = [*api.$name.as_ref().unwrap(), $name];

        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, unused_variables)]
        pub unsafe extern "C" fn $name($($argument: $ty),*) -> $result {
            note_call(stringify!($name));
            unsafe { $body }
        }
    )*};
}

functions! {
    fn ncclGetVersion(version: *mut c_int) -> ncclResult_t {
        *version = number("SIM_NCCL_VERSION").unwrap_or(NCCL_VERSION_CODE as usize) as c_int;
        SUCCESS
    }
    fn ncclGetErrorString(result: ncclResult_t) -> *const c_char { c"simulated failure".as_ptr() }
    fn ncclGetLastError(comm: ncclComm_t) -> *const c_char { c"".as_ptr() }

    fn ncclGetUniqueId(id: *mut ncclUniqueId) -> ncclResult_t {
        (*id).internal = std::array::from_fn(|_| fastrand::u8(b'a'..=b'z') as c_char);
        if has_fault("id") { ncclResult_t::ncclSystemError } else { SUCCESS }
    }

    fn ncclCommInitRankConfig(handle: *mut ncclComm_t, size: c_int, id: ncclUniqueId, rank: c_int, config: *mut ncclConfig_t) -> ncclResult_t {
        let config = *config;
        require(config.size == size_of::<ncclConfig_t>() && config.magic == 0xcafe_beef, "the config is not initialized");
        require(!GROUP_IS_OPEN.get(), "an initialization is lost in a group that a failure has left open");
        if has_fault("init") && std::mem::replace(&mut *FIRST_INIT.lock().unwrap(), false) {
            GROUP_IS_OPEN.set(true);
            return ncclResult_t::ncclUnhandledCudaError;
        }
        count("maxCTAs", config.maxCTAs.max(0) as usize);
        let name: String = id.internal.iter().map(|&letter| letter as u8 as char).collect();
        let comm = Arc::new(Comm {
            prefix: PathBuf::from(setting("SIM_DIR").unwrap()).join(name),
            rank: rank as usize,
            size: size as usize,
            device: current(),
            is_blocking: number("NCCL_COMM_BLOCKING").map_or(config.blocking != 0, |blocking| blocking == 1),
            ..Comm::default()
        });
        *handle = std::ptr::without_provenance_mut(world().new_handle());
        COMMS.lock().unwrap().insert((*handle).addr(), comm.clone());
        comm.start(|comm| {
            if has_fault("init-hangs") {
                comm.stall();
            }
            comm.swap("init", &[]).map_or(ncclResult_t::ncclInternalError, |_| SUCCESS)
        })
    }

    fn ncclCommGetAsyncError(handle: ncclComm_t, state: *mut ncclResult_t) -> ncclResult_t {
        with_comm(handle, |comm| {
            *state = ncclResult_t(comm.state.load(SeqCst));
            SUCCESS
        })
    }

    fn ncclCommAbort(handle: ncclComm_t) -> ncclResult_t {
        with_comm(handle, |comm| {
            comm.aborted.store(true, SeqCst);
            count("aborted", 1);
            comm.end(handle)
        })
    }
    fn ncclCommDestroy(handle: ncclComm_t) -> ncclResult_t { with_comm(handle, |comm| comm.end(handle)) }

    fn ncclGroupStart() -> ncclResult_t {
        require(GROUP.replace(Some(Vec::new())).is_none(), "a group is started within another");
        SUCCESS
    }

    fn ncclGroupEnd() -> ncclResult_t {
        let calls = GROUP.take().unwrap_or_else(|| violated("a group is ended that was not started"));
        let Some(&(handle, stream, _)) = calls.first() else { return SUCCESS };
        require(calls.iter().all(|call| (call.0, call.1) == (handle, stream)), "a group has several communicators or streams");
        let tasks = calls.into_iter().map(|(.., task)| task).collect();
        with_comm(std::ptr::without_provenance_mut(handle), |comm| comm.launch(tasks, stream))
    }

    fn ncclAllReduce(
        from: *const c_void, to: *mut c_void, count: usize, kind: ncclDataType_t, op: ncclRedOp_t, handle: ncclComm_t, stream: cudaStream_t
    ) -> ncclResult_t {
        let reduce = move |inputs: Vec<_>| arithmetic::reduce(kind.0, op.0, &inputs);
        submit(handle, stream, |_| Task::collective(Some(span(from, count, kind)), Some(span(to, count, kind)), reduce))
    }

    fn ncclReduce(
        from: *const c_void, to: *mut c_void, count: usize, kind: ncclDataType_t, op: ncclRedOp_t, root: c_int, handle: ncclComm_t, stream: cudaStream_t
    ) -> ncclResult_t {
        submit(handle, stream, |comm| {
            let to = (rank_in(comm, root) == comm.rank).then(|| span(to, count, kind));
            Task::collective(Some(span(from, count, kind)), to, move |inputs| arithmetic::reduce(kind.0, op.0, &inputs))
        })
    }

    fn ncclBroadcast(
        from: *const c_void, to: *mut c_void, count: usize, kind: ncclDataType_t, root: c_int, handle: ncclComm_t, stream: cudaStream_t
    ) -> ncclResult_t {
        submit(handle, stream, |comm| {
            let from = (rank_in(comm, root) == comm.rank).then(|| span(from, count, kind));
            Task::collective(from, Some(span(to, count, kind)), move |mut inputs| inputs.swap_remove(root as usize))
        })
    }

    fn ncclAllGather(from: *const c_void, to: *mut c_void, count: usize, kind: ncclDataType_t, handle: ncclComm_t, stream: cudaStream_t) -> ncclResult_t {
        submit(handle, stream, |comm| Task::collective(Some(span(from, count, kind)), Some(span(to, count * comm.size, kind)), |inputs| inputs.concat()))
    }

    fn ncclReduceScatter(
        from: *const c_void, to: *mut c_void, count: usize, kind: ncclDataType_t, op: ncclRedOp_t, handle: ncclComm_t, stream: cudaStream_t
    ) -> ncclResult_t {
        submit(handle, stream, |comm| {
            let (rank, bytes) = (comm.rank, count * arithmetic::element_bytes(kind.0));
            let own_block = move |inputs: Vec<_>| arithmetic::reduce(kind.0, op.0, &inputs)[rank * bytes..][..bytes].to_vec();
            Task::collective(Some(span(from, count * comm.size, kind)), Some(span(to, count, kind)), own_block)
        })
    }

    fn ncclSend(from: *const c_void, count: usize, kind: ncclDataType_t, peer: c_int, handle: ncclComm_t, stream: cudaStream_t) -> ncclResult_t {
        submit(handle, stream, |comm| Task::Send(rank_in(comm, peer), span(from, count, kind)))
    }

    fn ncclRecv(to: *mut c_void, count: usize, kind: ncclDataType_t, peer: c_int, handle: ncclComm_t, stream: cudaStream_t) -> ncclResult_t {
        submit(handle, stream, |comm| Task::Recv(rank_in(comm, peer), span(to, count, kind)))
    }
}

/// Only the first initialization has the fault `init`, so that a test can try again.
static FIRST_INIT: Mutex<bool> = Mutex::new(true);
