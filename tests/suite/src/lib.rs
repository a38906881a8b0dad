//! The one suite for every back end and transport: seeded programs of all operations, alone and in
//! groups, whose results each rank works out for itself.

mod lacking;
mod reference;
mod registered;
mod standalone;
mod trial;

use std::hash::{DefaultHasher, Hash, Hasher};

use fastrand::Rng;
use lacking::Lacking;
use leancomm::half::{bf16, f16};
use leancomm::{
    CommContext, CommContextManager, ContextOptions, DeviceBuffer, HostBuffer, Place, Stream,
};
pub use reference::{BIT_OPS, OPS, Reference};
use trial::{GROUP_KINDS, Setting, Trial, prepare};

/// How many kinds of operation there are.
pub const KINDS: usize = GROUP_KINDS + standalone::STANDALONE_KINDS;

/// A seeded program on one context. All its ranks make the same calls on it.
pub struct Program {
    /// The context, on its own stream and on another.
    handles: [CommContext; 2],
    hosts: Vec<Vec<usize>>,
    lacking: Lacking,
    rng: Rng,
    /// The most bytes in a block.
    largest: usize,
    has_isend: bool,
}

/// The same for all ranks on one host, real or pretended.
fn host_label() -> u64 {
    let mut hasher = DefaultHasher::new();
    (std::fs::read_link("/proc/self/ns/net").ok(), std::env::var("_LEANCOMM_HOST").ok())
        .hash(&mut hasher);
    hasher.finish()
}

impl Program {
    /// It is a collective on `comm`.
    pub fn new(comm: &CommContext, seed: u64, largest: usize) -> leancomm::Result<Self> {
        let mut labels = vec![0; comm.size()];
        if comm.place() == Place::Cpu {
            comm.allgather(&[host_label()], &mut labels)?;
        }
        let firsts = (0..comm.size()).filter(|&rank| !labels[..rank].contains(&labels[rank]));
        let hosts = firsts
            .map(|first| {
                (first..comm.size()).filter(|&rank| labels[rank] == labels[first]).collect()
            })
            .collect();
        let handles = [comm.clone(), comm.on(&Stream::new(comm.place())?)];
        Ok(Self {
            handles,
            hosts,
            lacking: Lacking::on(comm)?,
            rng: Rng::with_seed(seed),
            largest,
            has_isend: comm.place() == Place::Cpu,
        })
    }

    /// Says whether a GPU's context is concurrent, and so has `isend` and `irecv`.
    #[must_use]
    pub fn concurrent(self, yes: bool) -> Self {
        let is_on_gpu = matches!(self.handles[0].place(), Place::Cuda(_));
        Self { has_isend: self.has_isend || yes && is_on_gpu, ..self }
    }

    fn random_size(&mut self, largest: usize) -> usize {
        let rng = &mut self.rng;
        let bytes = match rng.u8(..15) {
            0 => 0,
            1..5 => rng.usize(..300),
            5..9 => rng.usize(..12_000),
            // Buffers and pieces end at powers of two.
            9..13 => ((1usize << rng.usize(5..19)) / rng.usize(1..4))
                .saturating_add_signed(rng.isize(-9..9)),
            _ => rng.usize(..largest),
        };
        bytes % largest
    }

    fn trial(&mut self, kind: usize, bytes: usize, own_choice: u64) -> Box<dyn Trial> {
        let rng = &mut self.rng;
        let (comm, hosts, lacking) = (&self.handles[0], &self.hosts, &self.lacking);
        let setting = Setting { comm, hosts, lacking, kind, bytes, seed: rng.u64(..) };
        macro_rules! as_one_of {
            ($($ty:ty),*) => {
                rng.choice([$(match (setting.comm.place(), own_choice % 2) {
                    (Place::Cpu, 0) => prepare::<$ty, Vec<$ty>>,
                    (Place::Cpu, _) => prepare::<$ty, HostBuffer<$ty>>,
                    _ => prepare::<$ty, DeviceBuffer<$ty>>,
                }),*])
            };
        }
        let prepare = as_one_of!(f16, bf16, f32, f32, f64, i8, u32, i64).unwrap();
        // A GPU cannot reduce it.
        if setting.comm.place() == Place::Cpu && rng.u8(..9) == 0 {
            return trial::prepare::<i16, Vec<i16>>(&setting);
        }
        prepare(&setting)
    }

    fn run_one(
        &mut self,
        comm: &CommContext,
        kind: usize,
        bytes: usize,
        own_choice: u64,
    ) -> leancomm::Result<()> {
        if let Some(standalone) = kind.checked_sub(GROUP_KINDS) {
            let (hosts, lacking) = (&self.hosts, &self.lacking);
            let setting = Setting { comm, hosts, lacking, kind, bytes, seed: self.rng.u64(..) };
            return standalone::run(&setting, standalone, self.has_isend);
        }
        let mut trial = self.trial(kind, bytes, own_choice);
        trial.call(comm)?;
        trial.verify()
    }

    /// Runs the operation of this kind, or for `KINDS` a group of any. It panics at a wrong result.
    pub fn step(&mut self, kind: usize) -> leancomm::Result<()> {
        // The ranks need not agree on the stream, or on the kind of buffer.
        let mut own = Rng::with_seed(self.rng.u64(..).wrapping_add(self.handles[0].rank() as u64));
        let comm = own.choice(&self.handles).unwrap().clone();
        if kind < KINDS {
            let bytes = self.random_size(self.largest);
            return self.run_one(&comm, kind, bytes, own.u64(..));
        }
        let (count, mostly_allreduces, all_owned) =
            (self.rng.usize(..14), self.rng.bool(), own.bool());
        let mut trials = Vec::new();
        for _ in 0..count {
            let kind = self.rng.usize(..if mostly_allreduces { 2 } else { GROUP_KINDS });
            let bytes = self.random_size(self.largest / 4 + 1);
            trials.push(self.trial(kind, bytes, if all_owned { 1 } else { own.u64(..) }));
        }
        trials.iter_mut().fold(comm.group(), |group, trial| trial.add_to(group)).launch()?;
        trials.into_iter().try_for_each(|trial| trial.verify())
    }

    /// As `step`, for one operation with about this many `bytes` in a block.
    pub fn step_of_size(&mut self, kind: usize, bytes: usize) -> leancomm::Result<()> {
        self.run_one(&self.handles[0].clone(), kind, bytes, 0)
    }

    /// Runs every kind of operation, and some groups, `rounds` times.
    pub fn run(&mut self, rounds: usize) -> leancomm::Result<()> {
        let kinds = (0..rounds).flat_map(|_| (0..KINDS).chain([KINDS; 2]));
        kinds.into_iter().try_for_each(|kind| self.step(kind))?;
        self.handles.iter().try_for_each(CommContext::sync_comm_stream)
    }
}

/// Runs programs on the world, on its halves in reverse order, and on all but rank 0, whose context
/// is concurrent.
pub fn run(manager: &CommContextManager, place: Place, rounds: usize, largest: usize) {
    let (rank, size) = (manager.rank(), manager.world_size());
    let check = |comm: &CommContext, rounds| {
        Program::new(comm, (size * 100 + comm.size() + largest) as u64, largest)
            .unwrap()
            .concurrent(comm.key() == "rest")
            .run(rounds)
            .unwrap();
        manager.remove(comm.key()).unwrap();
    };
    let world = manager.create("suite", place).unwrap();
    let half = world.split("half", Some(rank as u32 % 2), -(rank as i64)).unwrap().unwrap();
    assert!(half.world_ranks().iter().copied().eq((rank % 2..size).step_by(2).rev()));
    check(&world, rounds);
    check(&half, rounds.div_ceil(4));
    if rank > 0 {
        check(
            &manager
                .create_with("rest", ContextOptions::new(place).ranks(1..size).concurrent(true))
                .unwrap(),
            rounds.div_ceil(4),
        );
    }
}
