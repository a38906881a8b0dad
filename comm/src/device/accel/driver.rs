//! Loading the CUDA driver, and calling it without a panic.

use std::ffi::CStr;
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUresult};

use crate::vocabulary::{Error, ErrorKind, Result};

const FILE: &str = "libcuda.so.1";

/// The newest of the functions that we call. A driver that has it has them all: CUDA 11.4.
const NEWEST_FUNCTION: &str = "cuDeviceGetUuid_v2";

/// Calls a function of the driver, and turns its failure into an error that names it.
macro_rules! driver {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::device::accel::driver::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
pub(super) use driver;

#[inline]
pub(super) fn check(function: &str, result: CUresult) -> Result<()> {
    if result == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(failure(function, result)) }
}

#[cold]
fn failure(function: &str, result: CUresult) -> Error {
    let mut text = ptr::null();
    // SAFETY: on success the driver gives a C string in static memory.
    let text = unsafe {
        let known =
            sys::cuGetErrorString(result, &mut text) == CUresult::CUDA_SUCCESS && !text.is_null();
        if known { CStr::from_ptr(text) } else { c"unknown error" }
    };
    Error::new(
        ErrorKind::Backend,
        format!("{function} failed: {} (code {})", text.to_string_lossy(), result as u32),
    )
}

pub(super) fn unavailable(reason: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unavailable, format!("CUDA is unavailable: {reason}"))
}

/// The number of GPUs that this process sees. It must succeed before any other call: cudarc panics
/// if the driver or a function is missing, so we open the driver ourselves first.
pub(super) fn device_count() -> Result<usize> {
    static COUNT: OnceLock<Result<usize>> = OnceLock::new();
    COUNT.get_or_init(load).clone()
}

fn load() -> Result<usize> {
    // SAFETY: the driver's initializers are harmless.
    let library = unsafe { libloading::Library::new(FILE) }.map_err(|error| {
        let cause = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
        unavailable(format_args!(
            "cannot load {FILE} ({cause}); install NVIDIA's driver, or give the container access to the GPUs"
        ))
    })?;
    // SAFETY: the symbol is only looked up.
    if unsafe { library.get::<*const ()>(NEWEST_FUNCTION) }.is_err() {
        return Err(unavailable(format_args!(
            "{FILE} is too old; update NVIDIA's driver to 470 or newer"
        )));
    }
    std::mem::forget(library);

    let mut count = 0;
    // SAFETY: the driver is loaded, and writes one integer.
    unsafe { driver!(cuInit(0)).and_then(|()| driver!(cuDeviceGetCount(&mut count))) }.map_err(
        |error| {
            unavailable(format_args!(
                "{FILE} found no GPU to use ({error}); see nvidia-smi and CUDA_VISIBLE_DEVICES, and keep the toolkit's stubs off LD_LIBRARY_PATH"
            ))
        },
    )?;
    Ok(count as usize)
}
