//! An MPI or Gloo, through its shim. It is loaded at run time, so that this crate builds
//! without any.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::path::Path;

use anyhow::{Context, Result};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use crate::case::{Call, Contender};

pub struct Shim {
    pub version: String,
    pub size: usize,
    call:
        unsafe extern "C" fn(c_int, *const f32, *mut f32, c_int, c_int, *const c_int, *const c_int),
    finalize: unsafe extern "C" fn(),
}

impl Shim {
    pub fn init(shim: &Path) -> Result<Self> {
        // SAFETY: the types are those in `mpi_shim.c`, and the library is never unloaded.
        unsafe {
            // Global, because Open MPI's plug-ins look for its symbols there.
            let library = Library::open(Some(shim), RTLD_NOW | RTLD_GLOBAL)
                .with_context(|| format!("cannot load {}", shim.display()))?;
            let library = Box::leak(Box::new(library));
            library.get::<unsafe extern "C" fn()>("shim_init")?();
            let version = library.get::<unsafe extern "C" fn() -> *const c_char>("shim_version")?();
            let version = CStr::from_ptr(version).to_string_lossy();
            Ok(Self {
                version: version.split([',', '\n']).next().unwrap_or_default().to_owned(),
                size: library.get::<unsafe extern "C" fn() -> c_int>("shim_size")?() as usize,
                call: *library.get("shim_call")?,
                finalize: *library.get("shim_finalize")?,
            })
        }
    }

    /// Not in `Drop`: a rank that fails must exit, and not wait in here for the others.
    pub fn finalize(self) {
        // SAFETY: `self` is consumed, so no call follows.
        unsafe { (self.finalize)() }
    }
}

impl Contender for Shim {
    #[inline]
    fn run(
        &self,
        Call { case, count, for_mpi: [counts, starts], addresses: (src, dst), .. }: &mut Call<'_>,
        root: usize,
    ) -> Result<()> {
        let (count, root) = ((*count).try_into()?, root.try_into()?);
        // SAFETY: `Call::new` has given the buffers the lengths that the case needs, and no other
        // work on them is under way.
        unsafe {
            (self.call)(*case as c_int, *src, *dst, count, root, counts.as_ptr(), starts.as_ptr())
        };
        Ok(())
    }
}
