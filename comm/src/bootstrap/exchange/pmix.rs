//! PMIx, the channel of Open MPI's `mpirun` and of `srun --mpi=pmix`, through its library.
//!
//! The library counts its users, so an MPI in this process can share it. It stays initialized until
//! the process exits, because not every version can start a second time.
//!
//! Its calls have no deadline, so they run on a thread that is left behind after a timeout. But
//! `PMIx_Init` calls `setenv`, which must not happen once `from_env` has returned. So it is always
//! waited for, with a warning at the deadline. It blocks for as long as the launcher's daemon on
//! this host does not answer, or holds the process for a debugger.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use libloading::os::unix::{self as dl, RTLD_GLOBAL, RTLD_NOW};

use super::mpi_state::{self, REMEDY};
use super::{Exchange, hex, unhex};
use crate::bootstrap::errors::check_deadline;
use crate::os::{Backoff, Deadline, Timeout, ancestors, lock, warn};
use crate::types::{Error, ErrorKind, Result};

// From the PMIx standard. These have not changed since version 2.
const SUCCESS: c_int = 0;
const SCOPE_GLOBAL: u8 = 3;
const TYPE_BOOL: u16 = 1;
const TYPE_STRING: u16 = 3;
const TYPE_INT: u16 = 6;

#[derive(Clone, Copy)]
#[repr(C)]
struct PmixProc {
    namespace: [c_char; 256],
    rank: u32,
}

#[repr(C)]
struct PmixValue {
    kind: u16,
    /// A union. A flag, a number or a pointer is at its start.
    data: [usize; 3],
}

#[repr(C)]
struct PmixInfo {
    key: [u8; 512],
    flags: u32,
    value: PmixValue,
}

impl PmixInfo {
    fn new(name: &str, kind: u16, value: &[u8]) -> Self {
        let mut info = Self { key: [0; _], flags: 0, value: PmixValue { kind, data: [0; 3] } };
        info.key[..name.len()].copy_from_slice(name.as_bytes());
        bytemuck::bytes_of_mut(&mut info.value.data)[..value.len()].copy_from_slice(value);
        info
    }
}

type PmixCallback = extern "C" fn(c_int, *mut PmixValue, *mut c_void);

struct PmixClient {
    own: PmixProc,
    process: u32,
    put: unsafe extern "C" fn(u8, *const c_char, *mut PmixValue) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const PmixProc, usize, *const PmixInfo, usize) -> c_int,
    get: unsafe extern "C" fn(
        *const PmixProc,
        *const c_char,
        *const PmixInfo,
        usize,
        *mut *mut PmixValue,
    ) -> c_int,
    get_nb: unsafe extern "C" fn(
        *const PmixProc,
        *const c_char,
        *const PmixInfo,
        usize,
        PmixCallback,
        *mut c_void,
    ) -> c_int,
    finalize: unsafe extern "C" fn(*const PmixInfo, usize) -> c_int,
    describe: unsafe extern "C" fn(c_int) -> *const c_char,
}

static CLIENT: OnceLock<Result<PmixClient>> = OnceLock::new();

/// The exchanges so far. A call that hangs keeps the lock.
static ROUNDS: Mutex<usize> = Mutex::new(0);

pub(in crate::bootstrap) fn through_pmix(
    rank: usize,
    size: usize,
    timeout: Timeout,
) -> Exchange<'static> {
    Box::new(move |own| {
        mpi_state::check_not_finalized()?;
        let ((done, outcome), own) = (channel(), hex(own));
        let round = Arc::new(OnceLock::new());
        let its_round = round.clone();
        let allgather = move || {
            let mut rounds = lock(&ROUNDS);
            *rounds += 1;
            its_round.get_or_init(|| *rounds);
            let all = CLIENT
                .get_or_init(PmixClient::start)
                .as_ref()
                .map_err(Error::clone)
                .and_then(|client| client.allgather(*rounds, own, size));
            drop(rounds);
            done.send(all)
        };
        let thread = std::thread::Builder::new().name("leancomm-pmix".to_owned()).spawn(allgather);
        thread.map_err(|cause| Error::io("start a thread for PMIx", cause))?;
        let (mut deadline, mut has_warned) = (Deadline::new(timeout), false);
        loop {
            match outcome.recv_timeout(Deadline::TICK) {
                Ok(all) => return all,
                Err(RecvTimeoutError::Timeout) => {
                    let checked = check_deadline(&mut deadline, (rank, size), || {
                        let known =
                            CLIENT.get().and_then(|client| client.as_ref().ok()).zip(round.get());
                        let absent =
                            known.map_or(Vec::new(), |(client, &round)| client.absent(round, size));
                        (absent, ", at the launcher's barrier".to_owned())
                    });
                    if CLIENT.get().is_some() {
                        checked?;
                    } else if checked.is_err() && !std::mem::replace(&mut has_warned, true) {
                        warn(&format!(
                            "starting rank {rank} of {size}: PMIx_Init has not returned after {:?} and cannot be \
                             abandoned; check the launcher's daemon on this host, or end the job",
                            timeout.duration
                        ));
                    }
                }
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(unusable("its thread has ended"));
                }
            }
        }
    })
}

fn key_of(round: usize) -> CString {
    CString::new(format!("leancomm-{round}")).expect("it has no NUL")
}

fn unusable(why: &str) -> Error {
    Error::new(
        ErrorKind::Unavailable,
        format!("cannot use the launcher's channel, PMIx: {why}; {REMEDY}"),
    )
}

/// The library that a process has loaded.
fn library_of(process: &str) -> Option<String> {
    let maps = std::fs::read(format!("/proc/{process}/maps")).ok()?;
    let maps = String::from_utf8_lossy(&maps);
    let mut paths = maps.lines().filter_map(|line| line.find('/').map(|start| &line[start..]));
    let is_pmix = |path: &&str| {
        path.rsplit('/')
            .next()
            .is_some_and(|name| name.starts_with("libpmix.so") || name.starts_with("libpmix-"))
    };
    paths.find(is_pmix).map(str::to_owned)
}

/// This process's own library if it has one, so that MPI shares it. Then the launcher's, which is
/// sure to fit and need not be on the loader's path. Then the system's.
fn load() -> Result<dl::Library> {
    let processes = std::iter::once("self".to_owned()).chain(ancestors());
    let mut reasons = Vec::new();
    for path in processes
        .filter_map(|process| library_of(&process))
        .take(2)
        .chain(["libpmix.so.2".to_owned()])
    {
        // SAFETY: its initializers are harmless. Global, because its plug-ins look for its symbols there.
        match unsafe { dl::Library::open(Some(&path), RTLD_NOW | RTLD_GLOBAL) } {
            Ok(library) => return Ok(library),
            Err(error) => reasons.push(
                std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string),
            ),
        }
    }
    Err(unusable(&format!(
        "{}; put the launcher's libpmix.so.2 on LD_LIBRARY_PATH",
        reasons.join("; ")
    )))
}

impl PmixClient {
    fn start() -> Result<Self> {
        let library = Box::leak(Box::new(load()?));
        macro_rules! function {
            ($name:literal) => {
                // SAFETY: the fields have the types that the standard gives, and the library stays loaded.
                *unsafe { library.get($name) }.map_err(|_| unusable(concat!("its library lacks ", $name)))?
            };
        }
        let mut client = Self {
            own: PmixProc { namespace: [0; _], rank: 0 },
            process: std::process::id(),
            put: function!("PMIx_Put"),
            commit: function!("PMIx_Commit"),
            fence: function!("PMIx_Fence"),
            get: function!("PMIx_Get"),
            get_nb: function!("PMIx_Get_nb"),
            finalize: function!("PMIx_Finalize"),
            describe: function!("PMIx_Error_string"),
        };
        let init: unsafe extern "C" fn(*mut PmixProc, *mut PmixInfo, usize) -> c_int =
            function!("PMIx_Init");
        // SAFETY: it writes one process. It also calls `setenv`, which `from_env` warns of and waits for.
        let status = unsafe { init(&mut client.own, std::ptr::null_mut(), 0) };
        client.check("PMIx_Init", status)?;
        // SAFETY: the function lives as long as the process.
        unsafe { libc::atexit(finalize_at_exit) };
        Ok(client)
    }

    fn check(&self, attempt: &str, status: c_int) -> Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: it returns a static string for any number.
        let cause = unsafe { CStr::from_ptr((self.describe)(status)) };
        Err(unusable(&format!("{attempt} failed with {}", cause.to_string_lossy())))
    }

    /// The ranks whose peer info cannot be fetched one by one, while the fence is still waiting.
    fn absent(&self, round: usize, size: usize) -> Vec<usize> {
        extern "C" fn record(status: c_int, _: *mut PmixValue, has_come: *mut c_void) {
            // SAFETY: it is a flag from below, which is never freed.
            unsafe { &*has_come.cast::<AtomicBool>() }.store(status == SUCCESS, Relaxed);
        }
        // Leaked, because the library may use them at any later time.
        let key = Box::leak(key_of(round).into_boxed_c_str());
        let limit =
            Box::leak(Box::new(PmixInfo::new("pmix.timeout", TYPE_INT, &c_int::to_ne_bytes(2))));
        let query = |rank| {
            (
                PmixProc { rank: rank as u32, ..self.own },
                AtomicBool::new(rank == self.own.rank as usize),
            )
        };
        let queries = &*Box::leak((0..size).map(query).collect::<Box<_>>());
        for (process, has_come) in
            queries.iter().filter(|(process, _)| process.rank != self.own.rank)
        {
            // SAFETY: all arguments live for good. The library keeps the value that it passes.
            unsafe {
                (self.get_nb)(
                    process,
                    key.as_ptr(),
                    limit,
                    1,
                    record,
                    std::ptr::from_ref(has_come).cast_mut().cast(),
                )
            };
        }
        let absent = || (0..size).filter(|&rank| !queries[rank].1.load(Relaxed));
        Backoff::until(Duration::from_secs(1), || absent().next().is_none());
        absent().collect()
    }

    fn allgather(&self, round: usize, own: String, size: usize) -> Result<Vec<u8>> {
        let (key, own) = (key_of(round), CString::new(own).expect("it has no NUL"));
        let limit = PmixInfo::new("pmix.timeout", TYPE_INT, &c_int::to_ne_bytes(30));
        // SAFETY: all arguments live through the calls, and `put` copies its value. An empty list of
        // processes means the whole job.
        unsafe {
            self.check(
                "PMIx_Put",
                (self.put)(
                    SCOPE_GLOBAL,
                    key.as_ptr(),
                    &mut PmixValue { kind: TYPE_STRING, data: [own.as_ptr() as usize, 0, 0] },
                ),
            )?;
            self.check("PMIx_Commit", (self.commit)())?;
            self.check(
                "PMIx_Fence",
                (self.fence)(
                    std::ptr::null(),
                    0,
                    &PmixInfo::new("pmix.collect", TYPE_BOOL, &[1]),
                    1,
                ),
            )?;
        }
        let mut all = Vec::new();
        for rank in 0..size {
            let (process, mut value) =
                (PmixProc { rank: rank as u32, ..self.own }, std::ptr::null_mut());
            // SAFETY: on success it gives us a value, which like its string is from `malloc`. The
            // limit keeps it from waiting long for a rank that has put nothing.
            let info = unsafe {
                let status = (self.get)(&process, key.as_ptr(), &limit, 1, &mut value);
                self.check(
                    &format!("getting the address of rank {rank}, which may be in MPI_Init,"),
                    status,
                )?;
                let text = value
                    .as_ref()
                    .filter(|value| value.kind == TYPE_STRING)
                    .map_or(0, |value| value.data[0]) as *mut c_char;
                let info =
                    (!text.is_null()).then(|| unhex(CStr::from_ptr(text).to_bytes())).flatten();
                libc::free(text.cast());
                libc::free(value.cast());
                info
            };
            all.extend(
                info.ok_or_else(|| unusable(&format!("rank {rank} has put something else")))?,
            );
        }
        Ok(all)
    }
}

/// Open MPI takes a process that ends without `PMIx_Finalize` for failed.
extern "C" fn finalize_at_exit() {
    if let (Ok(_idle), Some(Ok(client))) = (ROUNDS.try_lock(), CLIENT.get())
        && client.process == std::process::id()
    {
        // SAFETY: it ends our one use of the library.
        unsafe { (client.finalize)(std::ptr::null(), 0) };
    }
}

#[test]
#[ignore = "needs a C compiler, and the folders with pmix.h in PMIX_INCLUDES"]
fn the_structs_and_constants_are_those_of_pmix_h() {
    use std::io::Write;
    use std::mem::offset_of;
    use std::process::{Command, Stdio};

    let facts = [
        ("PMIX_SUCCESS", SUCCESS as usize),
        ("PMIX_GLOBAL", SCOPE_GLOBAL.into()),
        ("PMIX_BOOL", TYPE_BOOL.into()),
        ("PMIX_STRING", TYPE_STRING.into()),
        ("PMIX_INT", TYPE_INT.into()),
        ("sizeof(pmix_proc_t)", size_of::<PmixProc>()),
        ("offsetof(pmix_proc_t, rank)", offset_of!(PmixProc, rank)),
        ("sizeof(pmix_value_t)", size_of::<PmixValue>()),
        ("sizeof(pmix_data_type_t)", size_of::<u16>()),
        ("offsetof(pmix_value_t, data)", offset_of!(PmixValue, data)),
        ("sizeof(pmix_info_t)", size_of::<PmixInfo>()),
        ("offsetof(pmix_info_t, flags)", offset_of!(PmixInfo, flags)),
        ("offsetof(pmix_info_t, value)", offset_of!(PmixInfo, value)),
    ];
    let checks =
        facts.map(|(theirs, ours)| format!("_Static_assert({theirs} == {ours}, \"{theirs}\");\n"));
    let program = "#include <stddef.h>\n#include <pmix.h>\n".to_owned() + &checks.concat();
    for folder in std::env::split_paths(&std::env::var_os("PMIX_INCLUDES").unwrap()) {
        let mut compiler = Command::new("cc");
        compiler.args(["-fsyntax-only", "-x", "c", "-", "-I"]).arg(&folder).stdin(Stdio::piped());
        let mut compiler = compiler.spawn().unwrap();
        compiler.stdin.take().unwrap().write_all(program.as_bytes()).unwrap();
        assert!(compiler.wait().unwrap().success(), "{}", folder.display());
    }
}
