//! One rank's trace file.

use std::fmt::{self, Write as _};
use std::fs::{self, File};
use std::io::{self, Write as _};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use rustix::process::{Resource, getrlimit};
use rustix::time::{ClockId, clock_gettime};

use crate::os::warn;
use crate::types::{Error, Result};

/// The version of the format in `docs/traces.md`. Readers pass over events and fields that they do
/// not know, so it rises only for a change that an older reader would misread.
const VERSION: u32 = 1;
/// Stored as the size once the file takes no more writes.
const ABANDONED: u64 = u64::MAX / 2;

/// Each event is one `write`, so the kernel has it whenever the process dies.
pub(crate) struct TraceFile {
    file: File,
    path: PathBuf,
    bytes: AtomicU64,
    pub(super) contexts: AtomicU64,
}

/// A text as a JSON string.
pub(super) struct Quoted<'a>(pub &'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        self.0.chars().try_for_each(|character| match character {
            '"' | '\\' => write!(f, "\\{character}"),
            ..' ' => write!(f, "\\u{:04x}", character as u32),
            _ => f.write_char(character),
        })?;
        f.write_char('"')
    }
}

fn now() -> u128 {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default().as_nanos()
}

impl TraceFile {
    pub fn create(folder: &Path, job: u64, rank: usize, world_size: usize) -> Result<Self> {
        let path = folder.join(format!("{job:016x}-rank-{rank}.jsonl"));
        let file = fs::create_dir_all(folder)
            .and_then(|()| File::options().create_new(true).append(true).open(&path))
            .map_err(|cause| {
                Error::io(&format!("write to the folder in LEANCOMM_TRACE, {folder:?}"), cause)
            })?;
        let this = Self { file, path, bytes: AtomicU64::new(0), contexts: AtomicU64::new(0) };

        let kernel =
            |name| fs::read_to_string(format!("/proc/sys/kernel/{name}")).unwrap_or_default();
        let (host, namespace) =
            (kernel("hostname"), fs::read_link("/proc/self/ns/time").unwrap_or_default());
        let clock =
            format!("{} {} {}", host.trim(), kernel("random/boot_id").trim(), namespace.display());
        this.write(
            "start",
            format_args!(
                r#""format":"leancomm-trace","version":{VERSION},"job":"{job:016x}","rank":{rank},"world_size":{world_size},"host":{},"pid":{},"clock":{},"unix_ns":{}"#,
                Quoted(host.trim()),
                std::process::id(),
                Quoted(&clock),
                SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos(),
            ),
        );
        Ok(this)
    }

    /// A trace that cannot be written ends with a warning, and the job goes on.
    pub(super) fn write(&self, event: &str, fields: fmt::Arguments<'_>) {
        let line = format!("{{\"event\":\"{event}\",\"t\":{},{fields}}}\n", now());
        // Past `ulimit -f` the kernel would send SIGXFSZ.
        let most_bytes = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX).min(ABANDONED - 1);
        let written = match self.bytes.fetch_add(line.len() as u64, Relaxed) + line.len() as u64 {
            bytes if bytes > most_bytes => Err(io::Error::from_raw_os_error(libc::EFBIG)),
            _ => (&self.file).write_all(line.as_bytes()),
        };
        if let Err(cause) = written
            && self.bytes.swap(ABANDONED, Relaxed) < ABANDONED
        {
            warn(&format!(
                "the trace ends here: {}",
                Error::io(&format!("write {:?}", self.path), cause)
            ));
        }
    }
}
