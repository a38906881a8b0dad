//! Making a process load the simulated CUDA driver and NCCL of `tests/sim`.

use std::ffi::{CStr, CString, c_char};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use tempfile::TempDir;

/// A folder with the simulator under the real libraries' names. It serves one job.
pub struct Simulator(TempDir);

impl Default for Simulator {
    fn default() -> Self {
        // Beside a test, or below a binary.
        let places = ["deps/libleancomm_sim.so", "libleancomm_sim.so"]
            .map(|name| std::env::current_exe().unwrap().with_file_name(name));
        let library =
            places.into_iter().find(|place| place.exists()).expect("cargo builds the simulator");
        // A rank runs its test's set-up again, and exits without cleaning up.
        let parent = std::env::var_os("SIM_DIR").map_or_else(std::env::temp_dir, PathBuf::from);
        let folder = tempfile::tempdir_in(parent).unwrap();
        // cudarc tries the first name first, and must not find a real driver under it.
        for name in ["libcuda.so", "libcuda.so.1", "libnccl.so.2"] {
            std::os::unix::fs::symlink(&library, folder.path().join(name)).unwrap();
        }
        Self(folder)
    }
}

impl Simulator {
    /// The folder.
    pub fn path(&self) -> &str {
        self.0.path().to_str().unwrap()
    }

    /// The variables that a process needs.
    pub fn variables(&self) -> [(&'static str, &str); 3] {
        [
            ("LD_LIBRARY_PATH", self.path()),
            ("LEANCOMM_NCCL_LIB", self.path()),
            ("SIM_DIR", self.path()),
        ]
    }

    /// In a process under the simulator: how often any thread has called `function`.
    #[allow(unsafe_code)]
    pub fn count(function: &str) -> usize {
        let name = CString::new(function).unwrap();
        // SAFETY: that is the function's type.
        unsafe { symbol::<unsafe extern "C" fn(*const c_char) -> usize>("simCount")(name.as_ptr()) }
    }

    /// In a process under the simulator: waits until [`count`](Self::count) has reached `least`.
    pub fn await_count(what: &str, least: usize) {
        while Self::count(what) < least {
            std::thread::sleep(Duration::from_micros(100));
        }
    }

    /// In a process under the simulator: fails one of this thread's calls of the driver's `function`,
    /// after that many `successes`.
    #[allow(unsafe_code)]
    pub fn fail(function: &str, successes: usize) {
        let name = CString::new(function).unwrap();
        // SAFETY: that is the function's type.
        unsafe {
            symbol::<unsafe extern "C" fn(*const c_char, usize)>("simFail")(
                name.as_ptr(),
                successes,
            )
        }
    }

    /// In a process under the simulator: holds NCCL up in each `launch` or `free`, even after an
    /// abort, or lets it go on.
    #[allow(unsafe_code)]
    pub fn hold(step: &str, is_held: bool) {
        let name = CString::new(step).unwrap();
        // SAFETY: that is the function's type.
        unsafe {
            symbol::<unsafe extern "C" fn(*const c_char, bool)>("simHold")(name.as_ptr(), is_held)
        }
    }

    /// In a process under the simulator: when an NCCL kernel last ended.
    #[allow(unsafe_code)]
    pub fn last_kernels_end() -> Instant {
        // SAFETY: that is the function's type.
        let since = unsafe { symbol::<extern "C" fn() -> u64>("simSinceLastKernel") }();
        Instant::now() - Duration::from_nanos(since)
    }

    /// In a process under the simulator: the functions that `action` calls on this thread.
    #[allow(unsafe_code)]
    pub fn calls_in(action: impl FnOnce()) -> String {
        // SAFETY: that is the function's type, and it returns a C string.
        let take = || unsafe {
            CStr::from_ptr(symbol::<unsafe extern "C" fn() -> *const c_char>("simTakeCalls")())
        };
        take();
        action();
        take().to_str().unwrap().to_owned()
    }
}

/// # Safety
///
/// `F` is the function's type.
#[allow(unsafe_code)]
unsafe fn symbol<F: Copy>(name: &str) -> F {
    // SAFETY: the caller's promise, and the library is never unloaded.
    unsafe {
        *Box::leak(Box::new(libloading::Library::new("libcuda.so.1").unwrap())).get(name).unwrap()
    }
}
