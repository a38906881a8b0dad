//! Making a process load the simulated CUDA driver and NCCL of `tests/sim`.

use std::ffi::{CStr, CString, c_char};
use std::path::PathBuf;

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
