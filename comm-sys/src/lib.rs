//! The parts of NCCL and of Kunlun's SDK that leancomm uses, loaded at run time. It is leancomm's
//! inside: any release may change all of it, so depend on an exact version or not at all.
//!
//! Building it takes no CUDA toolkit and no libclang: `regenerate` has made the bindings from
//! `nccl.h` beforehand.

#![allow(unsafe_code)]

#[allow(missing_docs, non_camel_case_types, non_snake_case, non_upper_case_globals, clippy::all)]
#[allow(clippy::undocumented_unsafe_blocks)]
mod bindings;
mod search;
pub mod xpu;

use std::ffi::{CStr, OsStr, c_char};
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

pub use bindings::*;

/// Before it, a non-blocking call's state lay in the calling thread's own storage, and was used
/// after that thread had ended.
pub const OLDEST_VERSION: Version = Version(22703);

/// NCCL's version code, shown as in `2.19.3`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub i32);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The code had a digit less up to 2.8.
        let per_major = if self.0 < 10_000 { 1000 } else { 10_000 };
        write!(f, "{}.{}.{}", self.0 / per_major, self.0 % per_major / 100, self.0 % 100)
    }
}

/// Why no NCCL could be loaded, and what to do about it.
#[derive(Debug, thiserror::Error)]
#[error(
    "found no usable libnccl.so.2 ({}); install NCCL {OLDEST_VERSION} or newer, as with `pip install \
     nvidia-nccl-cu12`, or set LEANCOMM_NCCL_LIB to its path",
    .0.join("; ")
)]
pub struct LoadError(Vec<String>);

/// A loaded NCCL. It is new enough and has all the functions of [`Api`], so none of them panics.
#[non_exhaustive]
pub struct Nccl {
    /// The functions.
    pub api: Api,
    /// The file that the loader has opened.
    pub path: PathBuf,
    /// The library's own version, which need not be that of the bindings.
    pub version: Version,
}

impl Nccl {
    /// The process's NCCL: the one that `LEANCOMM_NCCL_LIB` names, or else the first usable one on
    /// the loader's path or in the usual places of CUDA, conda and pip.
    pub fn load() -> Result<&'static Self, LoadError> {
        static LOADED: OnceLock<Nccl> = OnceLock::new();
        if let Some(loaded) = LOADED.get() {
            return Ok(loaded);
        }
        let mut reasons = Vec::new();
        for candidate in search::candidates(|name| std::env::var_os(name)) {
            match Self::open(&candidate) {
                Ok(nccl) => return Ok(LOADED.get_or_init(|| nccl)),
                Err(reason) => reasons.push(reason),
            }
        }
        Err(LoadError(reasons))
    }

    fn open(file: &Path) -> Result<Self, String> {
        // SAFETY: NCCL's initializers are harmless, and the bindings have its functions' types.
        let api = unsafe { Api::new(file) }.map_err(cause_of)?;
        let Ok(get_version) = api.ncclGetVersion else {
            return Err(format!("{} is not NCCL", file.display()));
        };
        let path = file_of(get_version as *const _).unwrap_or(file.to_owned());
        let mut version = Version(0);
        // SAFETY: it writes one integer.
        unsafe { get_version(&mut version.0) };
        if version < OLDEST_VERSION {
            return Err(format!("{} is NCCL {version}, which is too old", path.display()));
        }
        macro_rules! require {
            ($($function:ident),*) => {$(
                if api.$function.is_err() {
                    return Err(format!("{} lacks {}", path.display(), stringify!($function)));
                }
            )*};
        }
        // A function that is newer than the oldest version stays out of this list, and is checked
        // where it is called.
        require!(ncclGetErrorString, ncclGetLastError, ncclGetUniqueId, ncclCommInitRankConfig);
        require!(ncclCommSplit, ncclCommGetAsyncError, ncclCommAbort, ncclCommDestroy);
        require!(ncclGroupStart, ncclGroupEnd, ncclSend, ncclRecv);
        require!(ncclAllReduce, ncclBroadcast, ncclReduce, ncclAllGather, ncclReduceScatter);
        require!(ncclMemAlloc, ncclMemFree, ncclCommWindowRegister, ncclCommWindowDeregister);
        Ok(Self { api, path, version })
    }

    /// A failure in NCCL's words, with its last warning, which may be about an earlier call.
    pub fn describe(&self, failure: ncclResult_t) -> String {
        let text = |text: *const c_char| {
            // SAFETY: NCCL's texts are C strings in static memory.
            (!text.is_null())
                .then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().trim().to_owned())
        };
        // SAFETY: the first takes any code, and the second does not use its argument.
        let (what, warning) = unsafe {
            (self.api.ncclGetErrorString(failure), self.api.ncclGetLastError(std::ptr::null_mut()))
        };
        let what = format!("{} (code {})", text(what).unwrap_or_default(), failure.0);
        match text(warning).filter(|warning| !warning.is_empty()) {
            Some(warning) => format!("{what}; its last warning, perhaps an older one: {warning}"),
            None => what,
        }
    }
}

/// The loader's own words, which name the missing file.
fn cause_of(error: libloading::Error) -> String {
    std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)
}

fn file_of(symbol: *const libc::c_void) -> Option<PathBuf> {
    // SAFETY: all zeros are a valid `Dl_info`, and on success its name is a C string.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let found = libc::dladdr(symbol, &mut info) != 0 && !info.dli_fname.is_null();
        found.then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}

/// `NCCL_CONFIG_INITIALIZER`, which bindgen cannot translate. An older NCCL reads only the fields
/// that it knows.
impl Default for ncclConfig_t {
    fn default() -> Self {
        const UNSET: i32 = i32::MIN;
        Self {
            size: size_of::<Self>(),
            magic: NCCL_API_MAGIC,
            version: NCCL_VERSION_CODE,
            netName: std::ptr::null(),
            commName: std::ptr::null(),
            blocking: UNSET,
            cgaClusterSize: UNSET,
            minCTAs: UNSET,
            maxCTAs: UNSET,
            splitShare: UNSET,
            trafficClass: UNSET,
            collnetEnable: UNSET,
            CTAPolicy: UNSET,
            shrinkShare: UNSET,
            nvlsCTAs: UNSET,
            nChannelsPerNetPeer: UNSET,
            nvlinkCentricSched: UNSET,
            graphUsageMode: UNSET,
            numRmaCtx: UNSET,
            maxP2pPeers: UNSET,
            graphStreamOrdering: UNSET,
            launchOrderImplicit: UNSET,
            numRmaSig: UNSET,
            rmaEagerInit: UNSET,
            hostCftMode: UNSET,
            nvlsHostMode: UNSET,
        }
    }
}

#[test]
fn versions_are_shown_in_both_of_nccls_schemes() {
    assert_eq!(
        [2804, 21903, 23207].map(|code| Version(code).to_string()),
        ["2.8.4", "2.19.3", "2.32.7"]
    );
}

#[test]
fn a_file_that_is_missing_or_is_not_nccl_is_named() {
    assert!(
        Nccl::open("/nowhere/libnccl.so.2".as_ref())
            .err()
            .unwrap()
            .contains("/nowhere/libnccl.so.2")
    );
    assert_eq!(Nccl::open("libm.so.6".as_ref()).err().unwrap(), "libm.so.6 is not NCCL");
}
