//! Kunlun's XPU runtime and BKCL, through a shim that the user compiles against their own SDK.

mod table;

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

pub use table::*;

use crate::search::path_in;
use crate::{cause_of, file_of};

/// The shim's file name.
pub const FILE: &str = "libleancomm_xpu.so";

/// The shim's source. It needs `SHIM_VERSION` to be defined, and the sizes of the two libraries as
/// `RUNTIME_BYTES` and `LIBRARY_BYTES`.
pub const SOURCE: &str = include_str!("shim.cc");

/// Why no shim could be loaded, and what to do about it.
#[derive(Debug, thiserror::Error)]
#[error(
    "{0}; install Kunlun's SDK, which has libxpurt.so and libbkcl.so, and build the shim with \
     `leancomm xpu-shim --sdk FOLDER`, or set LEANCOMM_XPU_SHIM to its path"
)]
pub struct LoadError(pub String);

/// A loaded shim, of this version, over the libraries that it was built against.
#[non_exhaustive]
pub struct Shim {
    /// The functions and the capabilities.
    pub table: &'static Table,
    /// The shim's own file.
    pub path: PathBuf,
    /// The files of the runtime and of BKCL.
    pub libraries: [PathBuf; 2],
}

/// Where the shim is built and looked for: as `LEANCOMM_XPU_SHIM` says, or else in the user's
/// folder for data.
pub fn default_path() -> Option<PathBuf> {
    chosen_path().or_else(|| {
        let data = variable("XDG_DATA_HOME").filter(|folder| folder.is_absolute());
        let data = data.or_else(|| Some(variable("HOME")?.join(".local/share")))?;
        Some(data.join("leancomm").join(FILE))
    })
}

/// The shim's file, given that file or its folder. A folder need not exist yet.
pub fn file_at(path: &Path) -> PathBuf {
    let is_folder = path.is_dir() || !path.exists() && path.extension().is_none_or(|it| it != "so");
    // The loader would search its own path for a bare name.
    Path::new(".").join(if is_folder { path.join(FILE) } else { path.to_owned() })
}

fn variable(name: &str) -> Option<PathBuf> {
    path_in(std::env::var_os(name))
}

fn chosen_path() -> Option<PathBuf> {
    let path = variable("LEANCOMM_XPU_SHIM")?;
    Some(file_at(&match (path.strip_prefix("~"), variable("HOME")) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    }))
}

impl Shim {
    /// The process's shim: the one at [`default_path`], or else the one on the loader's path.
    #[inline]
    pub fn load() -> Result<&'static Self, LoadError> {
        static LOADED: OnceLock<Shim> = OnceLock::new();
        if let Some(loaded) = LOADED.get() {
            return Ok(loaded);
        }
        let file = chosen_path().or(default_path().filter(|file| file.exists()));
        let shim = Self::open(&file.unwrap_or(FILE.into()))?;
        Ok(LOADED.get_or_init(|| shim))
    }

    /// Loads the shim in `file` for good.
    pub fn open(file: &Path) -> Result<Self, LoadError> {
        // SAFETY: the SDK's initializers are taken to be harmless.
        let library = unsafe { libloading::Library::new(file) }
            .map_err(|error| LoadError(format!("cannot load the shim ({})", cause_of(error))))?;
        // Never unloaded, as the SDK may have started threads.
        let library = Box::leak(Box::new(library));
        // SAFETY: that is the function's type in every version.
        let get = unsafe { library.get::<extern "C" fn() -> *const Table>("leancomm_xpu_table") }
            .map_err(|_| LoadError(format!("{} is not leancomm's shim", file.display())))?;
        let (table, path) = (get(), file_of(*get as *const _).unwrap_or(file.to_owned()));
        // SAFETY: every version's table is static, and starts with its version.
        let version = unsafe { *table.cast::<u32>() };
        if version != VERSION {
            return Err(LoadError(format!(
                "{} is a shim of version {version}, and this leancomm needs version {VERSION}",
                path.display()
            )));
        }
        // SAFETY: it is this version's table.
        let table = unsafe { &*table };
        let [runtime, bkcl] = table.linked.each_ref().map(|linked| same_file(linked, &path));
        Ok(Self { table, libraries: [runtime?, bkcl?], path })
    }

    /// The SDK's reductions and optional calls, in lines with a topic each.
    pub fn describe(&self) -> Vec<(&'static str, String)> {
        let table = self.table;
        let types = Type::ALL.iter().filter(|&&element| table.has_type(element));
        let ops = Op::ALL.iter().filter(|&&op| table.has_op(op));
        let reductions = format!("{:?} of {:?}", Vec::from_iter(ops), Vec::from_iter(types));
        let optional = [
            ("bkcl_comm_abort", table.abort_context.is_some()),
            ("xpu_event_query", table.event_query.is_some()),
            ("xpu_memcpy_async", table.copy_async.is_some()),
        ];
        let lacking = optional.iter().filter(|(_, is_there)| !is_there).map(|(name, _)| *name);
        let lacking = Some(Vec::from_iter(lacking).join(", ")).filter(|names| !names.is_empty());
        let [runtime, bkcl] = self.libraries.each_ref().map(|file| file.display());
        vec![
            ("XPU shim", self.path.display().to_string()),
            ("runtime", runtime.to_string()),
            ("BKCL", format!("{bkcl}, with an id of {} bytes", table.id_bytes)),
            ("reduces", reductions.replace(['[', ']'], "").to_lowercase()),
            ("lacks", lacking.unwrap_or("no optional call".to_owned())),
        ]
    }
}

/// The library's file, unless it differs from the one that the shim was built against. Another
/// version may number its types otherwise, and would then silently reduce with the wrong one.
fn same_file(linked: &table::Linked, shim: &Path) -> Result<PathBuf, LoadError> {
    let file = file_of(std::ptr::without_provenance(linked.address)).unwrap_or_default();
    if file.metadata().is_ok_and(|metadata| metadata.len() == linked.bytes) {
        return Ok(file);
    }
    let (shim, file) = (shim.display(), file.display());
    Err(LoadError(format!("{shim} was built against another version of {file}")))
}
