//! A simulated CUDA driver and NCCL in one shared library, which the tests link to under both
//! names. The stand-ins for Kunlun's SDK in `tests/xpu-sdk` sit on it too. It shares nothing with the code under test but the declarations of the C functions.
//!
//! It is stricter than the real thing, and ends the process at the first *violation*:
//!
//! - Streams run on threads of their own, with seeded delays. No stream waits for another by
//!   itself, not even the legacy default stream.
//! - Each access to device memory must be ordered after earlier ones by streams, events or a sync
//!   on the host. Vector clocks check that as work is queued, whatever the timing.
//! - Device addresses are not mapped on the host. Memory is poisoned when new and when freed.
//! - A stream's or an event's own device must be current.
//! - NCCL is called by one thread at a time on a device, in one order on the GPU unless it has an
//!   implicit one, and with no group left open. A non-blocking call launches later, from another thread.
//!   Messages on a communicator of two ranks with `maxCTAs` are exempt from the first two rules.
//! - All ranks register windows of one size in one order, and pass the same places in them.
//! - No communicator is aborted under a caller. A child can be, through the flag of its parent.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `SIM_DIR` | The folder through which the ranks' NCCLs talk |
//! | `SIM_GPUS`, `SIM_FIRST_GPU` | How many GPUs the process sees (8), and the first one's identity (0) |
//! | `SIM_NO_POOLS` | The GPUs lack stream-ordered allocation |
//! | `SIM_NO_WINDOWS` | The GPUs cannot map each other's memory, so that NCCL registers none |
//! | `SIM_CAPABILITY` | The GPUs' major compute capability (9) |
//! | `SIM_NCCL_VERSION` | The version code to report |
//! | `SIM_FAULT` | `id`, `init`, `init-hangs`, `split`, `split-hangs`, `no-room`, `register`, `register-hangs`, or in the second collective `launch`, `async`, `stall` |
//! | `SIM_DRIVER_LOCK` | A free, a module load and a download block the driver until the device is idle |
//! | `SIM_NO_DELAYS` | The streams have no delays, for measuring how soon their end is noticed |
//! | `SIM_NOTHING` | The calls of a warm operation do nothing, for measuring their caller |

#![allow(
    unsafe_code,
    non_snake_case,
    clippy::missing_safety_doc,
    clippy::undocumented_unsafe_blocks
)]

mod arithmetic;
mod comm;
mod driver;
mod driver_lock;
mod kernel;
mod memory;
mod nccl;
mod streams;
mod windows;

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::ffi::{CStr, CString, c_char};
use std::sync::{LazyLock, Mutex};

fn setting(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

fn number(name: &str) -> Option<usize> {
    setting(name).map(|value| value.parse().unwrap())
}

fn capability() -> usize {
    number("SIM_CAPABILITY").unwrap_or(9)
}

fn has_fault(fault: &str) -> bool {
    setting("SIM_FAULT").as_deref() == Some(fault)
}

static DOES_NOTHING: LazyLock<bool> = LazyLock::new(|| setting("SIM_NOTHING").is_some());

#[track_caller]
fn require(condition: bool, violation: &str) {
    if !condition {
        violated(violation);
    }
}

#[track_caller]
fn violated(violation: &str) -> ! {
    eprintln!("simulator: VIOLATION: {violation} ({})", std::panic::Location::caller());
    std::process::abort()
}

static COUNTS: LazyLock<Mutex<HashMap<&'static str, usize>>> = LazyLock::new(Mutex::default);

thread_local! {
    static CALLS: RefCell<Vec<&'static str>> = const { RefCell::new(Vec::new()) };
    /// The function of the driver that is to fail, and how many of its calls succeed first.
    static FAILING: RefCell<Option<(String, usize)>> = const { RefCell::new(None) };
}

static HELD: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

fn is_held(step: &str) -> bool {
    HELD.lock().unwrap().contains(step)
}

fn is_to_fail(function: &str) -> bool {
    let count_down = |(name, left): &mut (String, usize)| {
        name == function && std::mem::replace(left, left.saturating_sub(1)) == 0
    };
    FAILING.try_with(|failing| failing.borrow_mut().take_if(count_down).is_some()) == Ok(true)
}

fn count(name: &'static str, amount: usize) {
    *COUNTS.lock().unwrap().entry(name).or_default() += amount;
}

#[inline]
fn note_call(function: &'static str) {
    if !*DOES_NOTHING {
        count(function, 1);
        let _ = CALLS.try_with(|calls| calls.borrow_mut().push(function));
    }
}

/// How often any thread has called a function, or something else has happened that is passed to `count`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn simCount(name: *const c_char) -> usize {
    let name = unsafe { CStr::from_ptr(name) }.to_str().unwrap();
    COUNTS.lock().unwrap().get(name).copied().unwrap_or(0)
}

/// The functions that this thread has called since it last asked, with spaces between.
#[unsafe(no_mangle)]
pub extern "C" fn simTakeCalls() -> *const c_char {
    CString::new(CALLS.take().join(" ")).unwrap().into_raw()
}

/// Makes one of this thread's calls of a function of the driver fail, after `successes` others.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn simFail(function: *const c_char, successes: usize) {
    FAILING
        .set(Some((unsafe { CStr::from_ptr(function) }.to_str().unwrap().to_owned(), successes)));
}

/// Holds NCCL up in each `launch` or `free`, even after an abort, or lets it go on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn simHold(step: *const c_char, is_held: bool) {
    let (step, mut held) =
        (unsafe { CStr::from_ptr(step) }.to_str().unwrap(), HELD.lock().unwrap());
    if is_held {
        held.insert(step.to_owned())
    } else {
        held.remove(step)
    };
}

/// The nanoseconds since an NCCL kernel of this process last ended.
#[unsafe(no_mangle)]
pub extern "C" fn simSinceLastKernel() -> u64 {
    comm::LAST_END.lock().unwrap().map_or(u64::MAX, |end| end.elapsed().as_nanos() as u64)
}
