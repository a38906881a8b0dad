//! Streams, events and graphs, and the clocks that say what is ordered after what.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock};
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use crate::memory::{Access, Memory};
use crate::{number, require, setting, violated};

/// For each stream, how much of its work is known to come before.
#[derive(Clone, Default)]
pub struct Clock(pub BTreeMap<usize, u64>);

impl Clock {
    fn merge(&mut self, other: &Self) {
        for (&stream, &ticks) in &other.0 {
            let own = self.0.entry(stream).or_default();
            *own = ticks.max(*own);
        }
    }
}

#[derive(Clone)]
pub struct Work {
    pub name: &'static str,
    pub accesses: Vec<Access>,
    pub run: Arc<dyn Fn() + Send + Sync>,
}

impl Work {
    pub fn new(
        name: &'static str,
        accesses: Vec<Access>,
        run: impl Fn() + Send + Sync + 'static,
    ) -> Self {
        Self { name, accesses, run: Arc::new(run) }
    }
}

pub struct Stream {
    pub device: usize,
    pub priority: i32,
    /// The graph that takes its work at present.
    pub capture: Option<usize>,
    clock: Clock,
    queue: Sender<Work>,
}

/// A recording of an event.
#[derive(Clone)]
pub enum Point {
    Queued { clock: Clock, reached: Arc<OnceLock<Instant>> },
    Captured { graph: usize },
}

#[derive(Default)]
pub struct World {
    handles: usize,
    pub streams: HashMap<usize, Stream>,
    /// By device, and by thread for the per-thread ones.
    default_streams: HashMap<(usize, Option<ThreadId>), usize>,
    pub events: HashMap<usize, (usize, Option<Point>)>,
    pub graphs: HashMap<usize, Vec<Work>>,
    /// What the host has waited for. A query does not count, so a poller hides no missing order.
    pub host: Clock,
    pub memory: Memory,
}

thread_local! {
    pub static CURRENT: Cell<Option<usize>> = const { Cell::new(None) };
    pub static IS_RELAXED: Cell<bool> = const { Cell::new(false) };
}

pub fn world() -> MutexGuard<'static, World> {
    static WORLD: LazyLock<Mutex<World>> = LazyLock::new(Mutex::default);
    WORLD.lock().unwrap()
}

#[track_caller]
pub fn current() -> usize {
    CURRENT.get().unwrap_or_else(|| violated("no device is current"))
}

impl World {
    pub fn new_handle(&mut self) -> usize {
        self.handles += 1;
        0x1000 * self.handles
    }

    pub fn create_stream(&mut self, priority: i32) -> usize {
        let (handle, (queue, queued)) = (self.new_handle(), channel::<Work>());
        let mut rng = fastrand::Rng::with_seed((handle + number("RANK").unwrap_or(0)) as u64);
        let has_delays = setting("SIM_NO_DELAYS").is_none();
        std::thread::spawn(move || {
            for work in queued {
                if has_delays && rng.u8(..4) == 0 {
                    std::thread::sleep(Duration::from_micros(rng.u64(..400)));
                }
                (work.run)();
            }
        });
        self.streams.insert(
            handle,
            Stream { device: current(), priority, capture: None, clock: Clock::default(), queue },
        );
        handle
    }

    /// The stream that a handle means on this thread.
    pub fn resolve(&mut self, handle: usize) -> usize {
        if handle > 2 {
            require(self.streams.contains_key(&handle), "a stream is used that does not exist");
            return handle;
        }
        let key = (current(), (handle == 2).then(|| std::thread::current().id()));
        if !self.default_streams.contains_key(&key) {
            let stream = self.create_stream(0);
            self.default_streams.insert(key, stream);
        }
        self.default_streams[&key]
    }

    /// As `resolve`, for a stream that must be on the current device.
    pub fn own(&mut self, handle: usize) -> usize {
        let stream = self.resolve(handle);
        require(
            self.streams[&stream].device == current(),
            "a stream is used while another device is current",
        );
        stream
    }

    pub fn submit(&mut self, handle: usize, work: Work) {
        let stream = self.streams.get_mut(&handle).unwrap();
        if let Some(graph) = stream.capture {
            return self.graphs.get_mut(&graph).unwrap().push(work);
        }
        stream.clock.merge(&self.host);
        *stream.clock.0.entry(handle).or_default() += 1;
        for access in &work.accesses {
            self.memory.check(access, work.name, stream.device, handle, &stream.clock);
        }
        stream.queue.send(work).unwrap();
    }

    pub fn record(&mut self, stream: usize) -> Point {
        if let Some(graph) = self.streams[&stream].capture {
            return Point::Captured { graph };
        }
        let reached = Arc::new(OnceLock::new());
        let flag = reached.clone();
        self.submit(
            stream,
            Work::new("an event", Vec::new(), move || flag.set(Instant::now()).unwrap()),
        );
        Point::Queued { clock: self.streams[&stream].clock.clone(), reached }
    }

    pub fn record_all(&mut self, device: usize) -> Vec<Point> {
        let on_it = self.streams.iter().filter(|(_, stream)| stream.device == device);
        let streams: Vec<_> = on_it.map(|(&handle, _)| handle).collect();
        streams.into_iter().map(|stream| self.record(stream)).collect()
    }

    pub fn wait(&mut self, handle: usize, point: Point) {
        let stream = self.streams.get_mut(&handle).unwrap();
        match point {
            Point::Captured { graph } => {
                require(
                    self.graphs.contains_key(&graph),
                    "a stream waits for an event of a capture that has ended",
                );
                require(
                    stream.capture.replace(graph).is_none_or(|own| own == graph),
                    "two captures are merged",
                );
            }
            Point::Queued { clock, reached } => {
                require(
                    stream.capture.is_none(),
                    "a capturing stream waits for an event from outside its capture",
                );
                stream.clock.merge(&clock);
                self.submit(handle, Work::new("a wait", Vec::new(), move || _ = reached.wait()));
            }
        }
    }

    /// The event's last recording, if it has one.
    pub fn point(&self, event: usize) -> Option<Point> {
        self.events
            .get(&event)
            .unwrap_or_else(|| violated("an event is used that does not exist"))
            .1
            .clone()
    }

    /// As `point`, for asking about it from the host.
    pub fn observed(&self, event: usize) -> Option<Point> {
        let point = self.point(event);
        require(
            self.events[&event].0 == current(),
            "an event is observed while another device is current",
        );
        let capturing = self.streams.values().any(|stream| stream.capture.is_some());
        require(
            IS_RELAXED.get() || !capturing,
            "an event is observed during a capture, which spoils the graph",
        );
        point
    }
}

impl Point {
    /// When the stream got there, if it has.
    pub fn time(&self) -> Option<Instant> {
        match self {
            Self::Queued { reached, .. } => reached.get().copied(),
            Self::Captured { .. } => violated("the host asks about work that is only captured"),
        }
    }

    /// The caller must not hold the world.
    pub fn synchronize(&self) {
        self.time();
        if let Self::Queued { clock, reached } = self {
            reached.wait();
            world().host.merge(clock);
        }
    }
}

pub fn submit(handle: usize, work: Work) {
    let mut world = world();
    let stream = world.own(handle);
    world.submit(stream, work);
}

pub fn synchronize(handle: usize) {
    let mut world = world();
    let stream = world.own(handle);
    let point = world.record(stream);
    drop(world);
    point.synchronize();
}
