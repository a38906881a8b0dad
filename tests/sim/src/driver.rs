//! The functions of `libcuda.so.1` that leancomm, cudarc and the tests call.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::without_provenance_mut as handle;
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::{self, *};

use crate::memory::{POISON, Span};
use crate::streams::{CURRENT, IS_RELAXED, Point, Work, current, submit, synchronize, world};
use crate::{DOES_NOTHING, driver_lock, is_to_fail, note_call, number, require, setting};

/// Exports functions, and checks their types against cudarc's. One that is marked `idle` returns
/// at once if the simulator is to do nothing.
macro_rules! functions {
    ($($(#[$idle:ident])? fn $name:ident($($argument:ident: $ty:ty),*) $body:block)*) => {$(
        const _: unsafe fn($($ty),*) -> CUresult = sys::$name;

        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, unused_variables, clippy::too_many_arguments)]
        pub unsafe extern "C" fn $name($($argument: $ty),*) -> CUresult {
            $(let $idle = *DOES_NOTHING; if $idle { return CUresult::CUDA_SUCCESS; })?
            note_call(stringify!($name));
            driver_lock::pass();
            if is_to_fail(stringify!($name)) {
                return CUresult::CUDA_ERROR_OUT_OF_MEMORY;
            }
            unsafe { $body };
            CUresult::CUDA_SUCCESS
        }
    )*};
}

fn gpus() -> usize {
    number("SIM_GPUS").unwrap_or(8)
}

fn has_pools() -> bool {
    setting("SIM_NO_POOLS").is_none()
}

fn context_of(device: usize) -> CUcontext {
    handle(device + 1)
}

/// Stands for the host in the clocks. No stream has this handle.
pub const HOST: usize = 0;

functions! {
    fn cuInit(flags: c_uint) {
        if gpus() == 0 {
            return CUresult::CUDA_ERROR_NO_DEVICE;
        }
    }
    fn cuDriverGetVersion(version: *mut c_int) { *version = 12080 }
    fn cuGetErrorName(error: CUresult, text: *mut *const c_char) { *text = c"SIMULATED".as_ptr() }
    fn cuGetErrorString(error: CUresult, text: *mut *const c_char) { *text = c"simulated failure".as_ptr() }

    fn cuDeviceGetCount(count: *mut c_int) { *count = gpus() as c_int }
    fn cuDeviceGet(device: *mut CUdevice, ordinal: c_int) {
        if ordinal as usize >= gpus() {
            return CUresult::CUDA_ERROR_INVALID_DEVICE;
        }
        *device = ordinal;
    }
    fn cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice) {
        let text = c"Simulated GPU";
        require(len as usize > text.count_bytes(), "there is no room for the name");
        name.copy_from(text.as_ptr(), text.count_bytes() + 1);
    }
    fn cuDeviceGetUuid_v2(uuid: *mut CUuuid, device: CUdevice) {
        (*uuid).bytes = [(number("SIM_FIRST_GPU").unwrap_or(0) + device as usize) as c_char; 16];
    }
    fn cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice) {
        *value = match attribute {
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED => has_pools().into(),
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR => crate::capability() as c_int,
            _ => crate::violated("an unknown attribute"),
        };
    }

    fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice) { *context = context_of(device as usize) }
    fn cuDevicePrimaryCtxRelease_v2(device: CUdevice) {}
    fn cuCtxGetCurrent(context: *mut CUcontext) { *context = CURRENT.get().map_or(handle(0), context_of) }
    fn cuCtxSetCurrent(context: CUcontext) { CURRENT.set(context.addr().checked_sub(1)) }
    fn cuCtxGetStreamPriorityRange(lowest: *mut c_int, highest: *mut c_int) { (*lowest, *highest) = (0, -5) }
    fn cuCtxSynchronize() {
        let points = world().record_all(current());
        points.iter().for_each(Point::synchronize);
    }

    fn cuStreamCreate(stream: *mut CUstream, flags: c_uint) { *stream = handle(world().create_stream(0)) }
    fn cuStreamCreateWithPriority(stream: *mut CUstream, flags: c_uint, priority: c_int) {
        require(flags == CUstream_flags::CU_STREAM_NON_BLOCKING as c_uint, "a stream would wait for the legacy stream");
        *stream = handle(world().create_stream(priority));
    }
    fn cuStreamDestroy_v2(stream: CUstream) {
        let mut world = world();
        let stream = world.own(stream.addr());
        world.streams.remove(&stream);
    }
    fn cuStreamGetPriority(stream: CUstream, priority: *mut c_int) { *priority = world().streams[&stream.addr()].priority }
    fn cuStreamGetCtx(stream: CUstream, context: *mut CUcontext) {
        let mut world = world();
        let stream = world.resolve(stream.addr());
        *context = context_of(world.streams[&stream].device);
    }
    #[idle] fn cuStreamSynchronize(stream: CUstream) { synchronize(stream.addr()) }
    #[idle] fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint) {
        let mut world = world();
        let stream = world.own(stream.addr());
        if let Some(point) = world.point(event.addr()) {
            world.wait(stream, point);
        }
    }

    fn cuEventCreate(event: *mut CUevent, flags: c_uint) {
        let mut world = world();
        *event = handle(world.new_handle());
        world.events.insert((*event).addr(), (current(), None));
    }
    fn cuEventDestroy_v2(event: CUevent) {
        require(world().events.remove(&event.addr()).is_some(), "an event is destroyed twice");
    }
    #[idle] fn cuEventRecord(event: CUevent, stream: CUstream) {
        let mut world = world();
        let stream = world.own(stream.addr());
        let point = world.record(stream);
        let before = world.events.insert(event.addr(), (current(), Some(point)));
        require(before.is_some_and(|(device, _)| device == current()), "an event is recorded on another device");
    }
    #[idle] fn cuEventQuery(event: CUevent) {
        if world().observed(event.addr()).is_some_and(|point| point.time().is_none()) {
            return CUresult::CUDA_ERROR_NOT_READY;
        }
    }
    #[idle] fn cuEventSynchronize(event: CUevent) {
        let point = world().observed(event.addr());
        point.inspect(|point| point.synchronize());
    }

    fn cuMemAlloc_v2(pointer: *mut CUdeviceptr, len: usize) {
        if len > 1 << 32 {
            return CUresult::CUDA_ERROR_OUT_OF_MEMORY;
        }
        *pointer = world().memory.allocate(current(), len).addresses.start;
    }
    fn cuMemAllocAsync(pointer: *mut CUdeviceptr, len: usize, stream: CUstream) {
        require(has_pools(), "this GPU has no memory pools");
        if len > 1 << 32 {
            return CUresult::CUDA_ERROR_OUT_OF_MEMORY;
        }
        let span = world().memory.allocate(current(), len);
        *pointer = span.addresses.start;
        submit(stream.addr(), Work::new("an allocation", vec![span.write()], || ()));
    }
    fn cuMemFree_v2(pointer: CUdeviceptr) {
        driver_lock::hold_until_idle();
        let world = &mut *world();
        let span = world.memory.whole(pointer);
        world.memory.check(&span.write(), "a free", current(), HOST, &world.host);
        world.memory.forget(pointer);
        span.with(|bytes| bytes.fill(POISON));
    }
    fn cuMemFreeAsync(pointer: CUdeviceptr, stream: CUstream) {
        // On any current device, as cudarc frees without making its own current.
        let mut world = world();
        let (stream, span) = (world.resolve(stream.addr()), world.memory.whole(pointer));
        world.submit(stream, Work::new("a free", vec![span.write()], move || span.with(|bytes| bytes.fill(POISON))));
        world.memory.forget(pointer);
    }
    fn cuMemsetD8Async(pointer: CUdeviceptr, value: u8, len: usize, stream: CUstream) {
        let span = Span::at(pointer, len);
        submit(stream.addr(), Work::new("a memset", vec![span.write()], move || span.with(|bytes| bytes.fill(value))));
    }
    // Copies from and to pageable memory are done with that memory when they return.
    fn cuMemcpyHtoDAsync_v2(to: CUdeviceptr, from: *const c_void, len: usize, stream: CUstream) {
        let (span, staged) = (Span::at(to, len), std::slice::from_raw_parts(from.cast::<u8>(), len).to_vec());
        let accesses = vec![span.write()];
        submit(stream.addr(), Work::new("an upload", accesses, move || span.with(|bytes| bytes.copy_from_slice(&staged))));
    }
    fn cuMemcpyDtoHAsync_v2(to: *mut c_void, from: CUdeviceptr, len: usize, stream: CUstream) {
        driver_lock::hold_until_idle();
        let (span, staged) = (Span::at(from, len), Arc::new(Mutex::new(Vec::new())));
        let (accesses, filled) = (vec![span.read()], staged.clone());
        submit(stream.addr(), Work::new("a download", accesses, move || *filled.lock().unwrap() = span.with(|bytes| bytes.to_vec())));
        synchronize(stream.addr());
        to.cast::<u8>().copy_from(staged.lock().unwrap().as_ptr(), len);
    }
    fn cuMemcpyDtoDAsync_v2(to: CUdeviceptr, from: CUdeviceptr, len: usize, stream: CUstream) {
        let (to, from) = (Span::at(to, len), Span::at(from, len));
        submit(stream.addr(), Work::new("a copy", vec![from.read(), to.write()], move || {
            let staged = from.with(|bytes| bytes.to_vec());
            to.with(|bytes| bytes.copy_from_slice(&staged));
        }));
    }

    fn cuLaunchHostFunc(stream: CUstream, function: CUhostFn, data: *mut c_void) {
        let (function, data) = (function.unwrap(), data.expose_provenance());
        submit(stream.addr(), Work::new("a host function", Vec::new(), move || function(std::ptr::with_exposed_provenance_mut(data))));
    }
    fn cuModuleLoadData(module: *mut CUmodule, image: *const c_void) {
        driver_lock::hold_until_idle();
        *module = handle(1);
    }
    fn cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char) {
        require(CStr::from_ptr(name) == c"add", "the only kernel here is the example's");
        *function = handle(1);
    }
    // `add(float *data, unsigned len, float amount)`, with one thread for each element.
    fn cuLaunchKernel(
        function: CUfunction, blocks: c_uint, blocks_y: c_uint, blocks_z: c_uint,
        threads: c_uint, threads_y: c_uint, threads_z: c_uint, shared: c_uint,
        stream: CUstream, arguments: *mut *mut c_void, extra: *mut *mut c_void
    ) {
        let [data, len, amount] = *arguments.cast::<[*mut c_void; 3]>();
        let (span, amount) = (Span::at(*data.cast(), 4 * (blocks * threads).min(*len.cast()) as usize), *amount.cast::<f32>());
        let add = move |element: &mut [u8; 4]| *element = (f32::from_ne_bytes(*element) + amount).to_ne_bytes();
        let accesses = vec![span.write()];
        submit(stream.addr(), Work::new("a kernel", accesses, move || span.with(|bytes| bytes.as_chunks_mut().0.iter_mut().for_each(add))));
    }

    #[idle] fn cuThreadExchangeStreamCaptureMode(mode: *mut CUstreamCaptureMode) {
        use CUstreamCaptureMode::{CU_STREAM_CAPTURE_MODE_GLOBAL as GLOBAL, CU_STREAM_CAPTURE_MODE_RELAXED as RELAXED};
        *mode = if IS_RELAXED.replace(*mode == RELAXED) { RELAXED } else { GLOBAL };
    }
    #[idle] fn cuStreamIsCapturing(stream: CUstream, status: *mut CUstreamCaptureStatus) {
        use CUstreamCaptureStatus::{CU_STREAM_CAPTURE_STATUS_ACTIVE as ACTIVE, CU_STREAM_CAPTURE_STATUS_NONE as NONE};
        let mut world = world();
        let stream = world.own(stream.addr());
        *status = if world.streams[&stream].capture.is_some() { ACTIVE } else { NONE };
    }
    fn cuStreamBeginCapture_v2(stream: CUstream, mode: CUstreamCaptureMode) {
        let mut world = world();
        let (stream, graph) = (world.own(stream.addr()), world.new_handle());
        world.graphs.insert(graph, Vec::new());
        world.wait(stream, Point::Captured { graph });
    }
    // The graph gets a new handle, so that the events of its capture go stale.
    fn cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph) {
        let mut world = world();
        let stream = world.own(stream.addr());
        let capture = world.streams[&stream].capture;
        world.streams.values_mut().filter(|stream| stream.capture == capture).for_each(|stream| stream.capture = None);
        let nodes = world.graphs.remove(&capture.unwrap()).unwrap();
        *graph = handle(world.new_handle());
        world.graphs.insert((*graph).addr(), nodes);
    }
    fn cuGraphInstantiateWithFlags(executable: *mut CUgraphExec, graph: CUgraph, flags: u64) { *executable = graph.cast() }
    fn cuGraphLaunch(executable: CUgraphExec, stream: CUstream) {
        let nodes = world().graphs[&executable.addr()].clone();
        nodes.into_iter().for_each(|node| submit(stream.addr(), node));
    }
    fn cuGraphExecDestroy(executable: CUgraphExec) {}
    fn cuGraphDestroy(graph: CUgraph) { world().graphs.remove(&graph.addr()); }
}

/// Apart from the others, because cudarc declares it under different names for different versions.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuEventElapsedTime(
    millis: *mut f32,
    start: CUevent,
    end: CUevent,
) -> CUresult {
    let [Some(start), Some(end)] = [start, end].map(|event| world().observed(event.addr())?.time())
    else {
        return CUresult::CUDA_ERROR_NOT_READY;
    };
    unsafe { *millis = (end - start).as_secs_f32() * 1e3 };
    CUresult::CUDA_SUCCESS
}
