//! The functions of `libnccl.so.2`.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::PathBuf;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, LazyLock, Mutex};

use leancomm_sys::*;

use crate::comm::{Comm, IN_PROGRESS, SUCCESS};
use crate::kernel::{Algorithm, Task};
use crate::memory::Span;
use crate::streams::{current, world};
use crate::{
    DOES_NOTHING, arithmetic, count, has_fault, note_call, number, require, setting, violated,
    windows,
};

static COMMS: LazyLock<Mutex<HashMap<usize, Arc<Comm>>>> = LazyLock::new(Mutex::default);

/// What the caller has put in a group.
#[derive(Default)]
struct Group {
    /// The communicator, stream and work of each call.
    calls: Vec<(usize, usize, Task)>,
    aborted: Vec<Arc<Comm>>,
}

thread_local! {
    /// A failure has left a group open.
    static GROUP_IS_OPEN: Cell<bool> = const { Cell::new(false) };
    static GROUP: RefCell<Option<Group>> = const { RefCell::new(None) };
}

fn version() -> usize {
    number("SIM_NCCL_VERSION").unwrap_or(NCCL_VERSION_CODE as usize)
}

/// Runs one call on a communicator, which is that thread's alone meanwhile.
fn with_comm(handle: ncclComm_t, call: impl FnOnce(&Arc<Comm>) -> ncclResult_t) -> ncclResult_t {
    let comm = COMMS.lock().unwrap().get(&handle.addr()).cloned();
    let comm = comm.unwrap_or_else(|| violated("a communicator is used that does not exist"));
    require(!comm.in_a_call.swap(true, SeqCst), "two threads use one communicator at once");
    let result = call(&comm);
    comm.in_a_call.store(false, SeqCst);
    result
}

/// As `with_comm`, for a call that needs the driver.
fn on_device(handle: ncclComm_t, call: impl FnOnce(&Arc<Comm>) -> ncclResult_t) -> ncclResult_t {
    require(!GROUP_IS_OPEN.get(), "a call is lost in a group that a failure has left open");
    with_comm(handle, |comm| {
        require(comm.device == current(), "NCCL is called while another device is current");
        call(comm)
    })
}

/// Makes a communicator out of `base`. NCCL's variables override the config.
unsafe fn create(config: ncclConfig_t, base: Comm) -> (ncclComm_t, Arc<Comm>) {
    require(
        config.size == size_of::<ncclConfig_t>() && config.magic == 0xcafe_beef,
        "the config is not initialized",
    );
    let choice = |variable, field: bool| number(variable).map_or(field, |value| value == 1);
    let name = (!config.commName.is_null()).then(|| {
        let text = unsafe { CStr::from_ptr(config.commName) }.to_str().unwrap();
        count(format!("commName {text}").leak(), 1);
        (config.commName.expose_provenance(), text.to_owned())
    });
    count("communicators", 1);
    count("maxCTAs", config.maxCTAs.max(0) as usize);
    let handle = world().new_handle();
    let comm = Arc::new(Comm {
        handle,
        device: current(),
        is_blocking: choice("NCCL_COMM_BLOCKING", config.blocking != 0),
        shares_with_children: choice("NCCL_COMM_SPLIT_SHARE_RESOURCES", config.splitShare == 1),
        has_implicit_order: choice(
            "NCCL_LAUNCH_ORDER_IMPLICIT",
            config.launchOrderImplicit == 1 && version() >= 23100,
        ),
        has_few_blocks: config.maxCTAs > 0,
        name,
        ..base
    });
    COMMS.lock().unwrap().insert(handle, comm.clone());
    (std::ptr::without_provenance_mut(handle), comm)
}

/// In a group, the freeing waits for the group's end.
fn end(handle: ncclComm_t, aborts: bool) -> ncclResult_t {
    if handle.is_null() {
        return SUCCESS;
    }
    with_comm(handle, |comm| {
        if aborts && !comm.shared.aborted.swap(true, SeqCst) {
            count("aborted", 1);
        }
        comm.join_launcher();
        COMMS.lock().unwrap().remove(&handle.addr());
        GROUP.with_borrow_mut(|group| match group {
            Some(group) => group.aborted.push(comm.clone()),
            None => free(comm),
        });
        SUCCESS
    })
}

fn free(comm: &Comm) {
    require(comm.device == current(), "a communicator is freed while another device is current");
    comm.free();
    count("freed", 1);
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
    on_device(handle, |comm| {
        GROUP.with_borrow_mut(|group| match group {
            Some(group) => {
                group.calls.push((handle.addr(), stream.addr(), task(comm)));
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
        *version = self::version() as c_int;
        SUCCESS
    }
    fn ncclGetErrorString(result: ncclResult_t) -> *const c_char { c"simulated failure".as_ptr() }
    fn ncclGetLastError(comm: ncclComm_t) -> *const c_char { c"".as_ptr() }

    fn ncclGetUniqueId(id: *mut ncclUniqueId) -> ncclResult_t {
        (*id).internal = std::array::from_fn(|_| fastrand::u8(b'a'..=b'z') as c_char);
        if has_fault("id") { ncclResult_t::ncclSystemError } else { SUCCESS }
    }

    fn ncclCommInitRankConfig(handle: *mut ncclComm_t, size: c_int, id: ncclUniqueId, rank: c_int, config: *mut ncclConfig_t) -> ncclResult_t {
        require(!GROUP_IS_OPEN.get(), "an initialization is lost in a group that a failure has left open");
        if has_fault("init") && std::mem::replace(&mut *FIRST_INIT.lock().unwrap(), false) {
            GROUP_IS_OPEN.set(true);
            return ncclResult_t::ncclUnhandledCudaError;
        }
        let name: String = id.internal.iter().map(|&letter| letter as u8 as char).collect();
        let prefix = PathBuf::from(setting("SIM_DIR").unwrap()).join(name);
        let comm;
        (*handle, comm) = create(*config, Comm { prefix, rank: rank as usize, size: size as usize, ..Comm::default() });
        comm.start(|comm| comm.initialize("init-hangs"))
    }

    // The parent's mode counts, and a non-blocking one has no child until it has completed.
    fn ncclCommSplit(handle: ncclComm_t, color: c_int, key: c_int, child: *mut ncclComm_t, config: *mut ncclConfig_t) -> ncclResult_t {
        on_device(handle, |parent| {
            require(color == 0 && key as usize == parent.rank, "only a split into all ranks is simulated");
            require(parent.readiness() == SUCCESS, "a communicator is split that has failed");
            let prefix = format!("{}-{}", parent.prefix.display(), parent.next_number("split".into())).into();
            let shared = if parent.shares_with_children { parent.shared.clone() } else { Arc::default() };
            let (handle, comm) = create(*config, Comm { prefix, rank: parent.rank, size: parent.size, shared, ..Comm::default() });
            let (handle, destination) = (handle.addr(), AtomicPtr::from_ptr(child));
            let result = parent.start(move |_| {
                let result = if has_fault("split") { ncclResult_t::ncclSystemError } else { comm.initialize("split-hangs") };
                destination.store(std::ptr::without_provenance_mut(handle), SeqCst);
                result
            });
            if result == IN_PROGRESS { SUCCESS } else { result }
        })
    }

    fn ncclCommGetAsyncError(handle: ncclComm_t, state: *mut ncclResult_t) -> ncclResult_t {
        with_comm(handle, |comm| {
            *state = comm.async_error();
            SUCCESS
        })
    }

    fn ncclCommAbort(handle: ncclComm_t) -> ncclResult_t { end(handle, true) }
    fn ncclCommDestroy(handle: ncclComm_t) -> ncclResult_t { end(handle, false) }

    fn ncclMemAlloc(pointer: *mut *mut c_void, len: usize) -> ncclResult_t {
        let Some(start) = windows::allocate(len) else { return ncclResult_t::ncclUnhandledCudaError };
        *pointer = std::ptr::without_provenance_mut(start as usize);
        SUCCESS
    }

    fn ncclMemFree(pointer: *mut c_void) -> ncclResult_t {
        windows::free(pointer.addr() as u64);
        SUCCESS
    }

    fn ncclCommWindowRegister(handle: ncclComm_t, start: *mut c_void, len: usize, window: *mut ncclWindow_t, flags: c_int) -> ncclResult_t {
        require(flags == NCCL_WIN_COLL_SYMMETRIC as c_int, "a window is not symmetric");
        let (start, destination) = (start.addr() as u64, AtomicPtr::from_ptr(window));
        on_device(handle, |comm| match comm.readiness() {
            SUCCESS => comm.start(move |comm| {
                let store = |window| destination.store(std::ptr::without_provenance_mut(window), SeqCst);
                windows::register(comm, start, len as u64).map(store).err().unwrap_or(SUCCESS)
            }),
            failure => failure,
        })
    }

    fn ncclCommWindowDeregister(handle: ncclComm_t, window: ncclWindow_t) -> ncclResult_t {
        on_device(handle, |comm| windows::deregister(comm, window.addr()))
    }

    fn ncclGroupStart() -> ncclResult_t {
        require(GROUP.replace(Some(Group::default())).is_none(), "a group is started within another");
        SUCCESS
    }

    fn ncclGroupEnd() -> ncclResult_t {
        let Group { calls, aborted } = GROUP.take().unwrap_or_else(|| violated("a group is ended that was not started"));
        aborted.iter().for_each(|comm| free(comm));
        let Some(&(handle, stream, _)) = calls.first() else { return SUCCESS };
        require(calls.iter().all(|call| (call.0, call.1) == (handle, stream)), "a group has several communicators or streams");
        let tasks = calls.into_iter().map(|(.., task)| task).collect();
        on_device(std::ptr::without_provenance_mut(handle), |comm| comm.launch(tasks, stream))
    }

    fn ncclAllReduce(
        from: *const c_void, to: *mut c_void, count: usize, kind: ncclDataType_t, op: ncclRedOp_t, handle: ncclComm_t, stream: cudaStream_t
    ) -> ncclResult_t {
        let reduce = move |inputs: Vec<_>| arithmetic::reduce(kind.0, op.0, &inputs);
        submit(handle, stream, |comm| Task::symmetric(comm, Algorithm::Tree, span(from, count, kind), span(to, count, kind), reduce))
    }

    fn ncclReduce(
        from: *const c_void, to: *mut c_void, count: usize, kind: ncclDataType_t, op: ncclRedOp_t, root: c_int, handle: ncclComm_t, stream: cudaStream_t
    ) -> ncclResult_t {
        submit(handle, stream, |comm| {
            let to = (rank_in(comm, root) == comm.rank).then(|| span(to, count, kind));
            Task::collective(Algorithm::Ring, Some(span(from, count, kind)), to, move |inputs| arithmetic::reduce(kind.0, op.0, &inputs))
        })
    }

    fn ncclBroadcast(
        from: *const c_void, to: *mut c_void, count: usize, kind: ncclDataType_t, root: c_int, handle: ncclComm_t, stream: cudaStream_t
    ) -> ncclResult_t {
        submit(handle, stream, |comm| {
            let from = (rank_in(comm, root) == comm.rank).then(|| span(from, count, kind));
            Task::collective(Algorithm::Ring, from, Some(span(to, count, kind)), move |mut inputs| inputs.swap_remove(root as usize))
        })
    }

    fn ncclAllGather(from: *const c_void, to: *mut c_void, count: usize, kind: ncclDataType_t, handle: ncclComm_t, stream: cudaStream_t) -> ncclResult_t {
        submit(handle, stream, |comm| Task::symmetric(comm, Algorithm::Pat, span(from, count, kind), span(to, count * comm.size, kind), |inputs| inputs.concat()))
    }

    fn ncclReduceScatter(
        from: *const c_void, to: *mut c_void, count: usize, kind: ncclDataType_t, op: ncclRedOp_t, handle: ncclComm_t, stream: cudaStream_t
    ) -> ncclResult_t {
        submit(handle, stream, |comm| {
            let (rank, bytes) = (comm.rank, count * arithmetic::element_bytes(kind.0));
            let own_block = move |inputs: Vec<_>| arithmetic::reduce(kind.0, op.0, &inputs)[rank * bytes..][..bytes].to_vec();
            Task::symmetric(comm, Algorithm::Pat, span(from, count * comm.size, kind), span(to, count, kind), own_block)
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

/// A blocking start for the stand-ins of `tests/xpu-sdk`. The id is made of letters.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn simBkclInit(
    handle: *mut ncclComm_t,
    id: *const u8,
    id_bytes: usize,
    rank: c_int,
    size: c_int,
) -> ncclResult_t {
    if has_fault("init") && std::mem::replace(&mut *FIRST_INIT.lock().unwrap(), false) {
        return ncclResult_t::ncclSystemError;
    }
    let name = std::str::from_utf8(unsafe { std::slice::from_raw_parts(id, id_bytes) }).unwrap();
    let (prefix, rank, size) =
        (PathBuf::from(setting("SIM_DIR").unwrap()).join(name), rank as usize, size as usize);
    let base = Comm { prefix, rank, size, is_bkcl: true, ..Comm::default() };
    let (created, comm) =
        unsafe { create(ncclConfig_t { blocking: 1, ..Default::default() }, base) };
    let result = comm.initialize("init-hangs");
    unsafe { *handle = created };
    result
}
