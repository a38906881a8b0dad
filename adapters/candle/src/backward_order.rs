//! Making sure that the ranks' backward passes meet in the same calls.
//!
//! candle orders a backward pass by its graph, so `f(a) + g(b)` and `g(b) + f(a)` visit `f` and `g` in
//! opposite orders. A forward call is known by how many have come after it, which is the same on all
//! ranks whatever they did before.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use candle_core::Tensor;
use leancomm::CommContext;

use crate::lock;

/// Calls of a context that match the peers' in order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Series {
    Collectives,
    To(usize),
    From(usize),
}

/// By the address of the context's key, which all its handles share. A count lives only as long as
/// a graph needs it, and that graph keeps the context alive.
static COUNTS: Mutex<BTreeMap<(usize, Series), Weak<Calls>>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
struct Calls {
    count: AtomicUsize,
    /// The run that a further `replicate` would join.
    run: Mutex<Weak<Run>>,
}

/// The inputs of calls to `replicate` between which the ranks have not communicated.
pub type Run = Mutex<Vec<Tensor>>;

fn key(comm: &CommContext, series: Series) -> (usize, Series) {
    (comm.key().as_ptr().addr(), series)
}

/// `None` unless a graph needs them.
fn live_calls(comm: &CommContext, series: Series) -> Option<Arc<Calls>> {
    lock(&COUNTS).get(&key(comm, series)).and_then(Weak::upgrade)
}

/// Counts a call that will have no backward pass.
pub fn count(comm: &CommContext, series: Series) {
    if let Some(calls) = live_calls(comm, series) {
        calls.count.fetch_add(1, Relaxed);
    }
}

/// The ranks are about to communicate.
pub fn end_run(comm: &CommContext) {
    if let Some(calls) = live_calls(comm, Series::Collectives) {
        *lock(&calls.run) = Weak::new();
    }
}

/// A forward call's place in its series.
pub struct Position {
    calls: Arc<Calls>,
    own: usize,
}

impl Position {
    pub fn next(comm: &CommContext, series: Series) -> Self {
        let (mut counts, key) = (lock(&COUNTS), key(comm, series));
        let calls = counts.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let calls = Arc::<Calls>::default();
            counts.retain(|_, calls| calls.strong_count() > 0);
            counts.insert(key, Arc::downgrade(&calls));
            calls
        });
        Self { own: calls.count.fetch_add(1, Relaxed), calls }
    }

    /// Adds the input of a `replicate` to the current run.
    pub fn join_run(&self, input: &Tensor) -> Arc<Run> {
        let mut current = lock(&self.calls.run);
        let run = current.upgrade().unwrap_or_default();
        lock(&run).push(input.clone());
        *current = Arc::downgrade(&run);
        run
    }

    /// 1 for the latest call, 2 for the one before it, and so on.
    pub fn age(&self) -> usize {
        self.calls.count.load(Relaxed) - self.own
    }

    /// The handle for the backward pass of this collective.
    pub fn handle(&self, comm: &CommContext, name: &str) -> CommContext {
        comm.labelled(&describe(name, self.age()))
    }
}

pub fn describe(name: &str, age: usize) -> String {
    format!("the backward pass of {name} (forward call {age} from the end)")
}
