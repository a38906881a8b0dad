//! Ending a wait on Ctrl-C.
//!
//! Python's handler only notes a signal, for a main thread that may be in a wait of ours, or in
//! PyTorch's wait for one of our futures. So a handler in front of Python's wakes a thread, which aborts
//! the contexts that the main thread and the threads behind the futures are waiting for.

use std::cell::{Cell, UnsafeCell};
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use leancomm::CommContext;
use pyo3::prelude::*;

use crate::error::exception;

/// The waits that have begun, and that number when the last signal came.
static BEGUN: AtomicUsize = AtomicUsize::new(0);
static BEGUN_AT_SIGNAL: AtomicUsize = AtomicUsize::new(0);
static WAITS: Mutex<Vec<(usize, CommContext)>> = Mutex::new(Vec::new());
static PYTHONS_HANDLER: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    // SAFETY: the calls have no conditions.
    static IS_INTERRUPTED: Cell<bool> = Cell::new(unsafe { libc::gettid() == libc::getpid() });
}

/// Makes Ctrl-C end this thread's waits, as it does those of the main thread.
#[pyfunction]
pub fn interrupt_this_thread() {
    IS_INTERRUPTED.set(true);
}

/// Unlike a pipe, it is not shared with a forked data loader that gets a signal of its own.
struct Semaphore(UnsafeCell<MaybeUninit<libc::sem_t>>);
// SAFETY: a semaphore is made to be shared.
unsafe impl Sync for Semaphore {}
static SIGNALS: Semaphore = Semaphore(UnsafeCell::new(MaybeUninit::zeroed()));

fn waits() -> MutexGuard<'static, Vec<(usize, CommContext)>> {
    WAITS.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn on_signal(signal: c_int) {
    // SAFETY: it was installed as a handler of this type, before this one was.
    let pythons: extern "C" fn(c_int) =
        unsafe { std::mem::transmute(PYTHONS_HANDLER.load(SeqCst)) };
    pythons(signal);
    BEGUN_AT_SIGNAL.store(BEGUN.load(SeqCst), SeqCst);
    // SAFETY: the semaphore is initialized, and the call is allowed in a handler.
    unsafe { libc::sem_post(SIGNALS.0.get().cast()) };
}

/// A program's own handler may mean to finish the step first.
fn raises_keyboard_interrupt(py: Python<'_>) -> PyResult<bool> {
    let signal = py.import("signal")?;
    Ok(signal
        .call_method1("getsignal", (libc::SIGINT,))?
        .is(signal.getattr("default_int_handler")?))
}

fn abort_waits() {
    loop {
        // SAFETY: the semaphore is initialized.
        if unsafe { libc::sem_wait(SIGNALS.0.get().cast()) } != 0 {
            continue;
        }
        let mut interrupted = waits().clone();
        interrupted.retain(|(number, _)| *number < BEGUN_AT_SIGNAL.load(SeqCst));
        if !interrupted.is_empty()
            && Python::try_attach(|py| raises_keyboard_interrupt(py).unwrap_or(false)) == Some(true)
        {
            interrupted.iter().for_each(|(_, comm)| comm.abort());
        }
    }
}

/// Each `signal.signal` puts Python's handler back, so every wait checks.
fn install_handler() {
    static START: Once = Once::new();
    START.call_once(|| {
        // SAFETY: nothing uses the semaphore yet.
        unsafe { libc::sem_init(SIGNALS.0.get().cast(), 0, 0) };
        // Without the thread, waits still end by their deadlines.
        let _ = std::thread::Builder::new().name("leancomm-ctrl-c".into()).spawn(abort_waits);
    });
    // SAFETY: zeros are a valid `sigaction`, and the GIL keeps Python from changing it meanwhile.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGINT, null_mut(), &mut action);
        let current = action.sa_sigaction;
        if [libc::SIG_DFL, libc::SIG_IGN].contains(&current)
            || action.sa_flags & libc::SA_SIGINFO != 0
        {
            return;
        }
        // Any later handler may pass the signal on to ours, and must not be called back.
        let first = PYTHONS_HANDLER.compare_exchange(0, current, SeqCst, SeqCst);
        if first.is_ok() || first == Err(current) {
            action.sa_sigaction = on_signal as extern "C" fn(c_int) as usize;
            libc::sigaction(libc::SIGINT, &action, null_mut());
        }
    }
}

/// Runs `wait` without the GIL. On Ctrl-C it aborts `comm`, and raises `KeyboardInterrupt`.
pub fn wait<T: Send>(
    py: Python<'_>,
    comm: &CommContext,
    wait: impl FnOnce() -> leancomm::Result<T> + Send,
) -> PyResult<T> {
    install_handler();
    let number = BEGUN.fetch_add(1, SeqCst);
    if IS_INTERRUPTED.get() {
        waits().push((number, comm.clone()));
    }
    // For a signal that has come just before.
    let outcome = py.check_signals().map(|()| py.detach(wait));
    waits().retain(|(other, _)| *other != number);
    match outcome? {
        Ok(value) => Ok(value),
        Err(error) => py.check_signals().and_then(|()| Err(exception(py, error, Some(comm.key())))),
    }
}
