//! One rank of a case. It panics at anything that breaks a promise.
//!
//! All ranks run one seeded schedule on two contexts, until the fault has failed both. Meanwhile
//! those that are spared run another program among themselves. Then they shrink or recover, and go
//! on. An outage and slow links must fail nothing.

use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;
use leancomm::{
    CommContext, CommContextManager, ContextOptions, DeviceBuffer, Error, ErrorKind, Place,
    ReduceOp, Result,
};
use leancomm_tests::suite::{KINDS, Program};
use leancomm_tests::{pid_of, raise, sabotage, world};
use rustix::process::{Signal, kill_process};
use rustix::time::{ClockId, clock_gettime};

use crate::case::{Case, Choices, Fault};

pub const STRUCK: &str = "struck at";
pub const NOTICED: &str = "noticed at";
pub const PLANNED_PANIC: &str = "this panic is the fault";
/// A file in the case's folder, which frees a rank that is stuck.
const RELEASE: &str = "release";
const SLOW_BYTES_PER_SECOND: i32 = 2_000_000;
const KEYS: [&str; 2] = ["first", "second"];

fn announce(event: &str) {
    println!(
        "{event} {}",
        Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap().as_nanos()
    );
}

fn await_file(name: &str) {
    while !Path::new(name).exists() {
        sleep(Duration::from_millis(1));
    }
}

struct Rank<'a> {
    case: &'a Case,
    manager: CommContextManager,
    own: usize,
    place: Place,
    is_victim: bool,
    largest: usize,
}

pub fn run(case: &Case, choices: &Choices) {
    let manager = CommContextManager::from_env().unwrap();
    let (own, largest) = (
        manager.rank(),
        if case.is_on_gpus || case.size() > 16 || case.fault == Fault::SlowLinks {
            3000
        } else {
            [2000, 40_000, 300_000][case.seed as usize / 36 % 3]
        },
    );
    let place = choices.place(case.is_on_gpus, own);
    Rank { case, own, place, is_victim: case.victims.contains(&own), manager, largest }.run();
}

impl Rank<'_> {
    fn run(self) {
        let (case, patient) = (self.case, world(&self.manager));
        let (victims_pid, survivors) =
            (pid_of(&patient, case.victims[0]), case.survivors(self.own));
        let spared = ContextOptions::new(Place::Cpu).ranks(survivors.clone());
        let is_survivor = survivors.contains(&self.own);
        // A reset cuts every context that has both its ranks.
        let spared = (is_survivor
            && !matches!(case.fault, Fault::Reset | Fault::Outage | Fault::SlowLinks))
        .then(|| self.manager.create_with("spared", spared).unwrap());

        let mut options = ContextOptions::new(self.place).concurrent(self.is_concurrent());
        if case.fault.kind() == Some(ErrorKind::Timeout)
            || case.fault == Fault::SlowLinks && !case.is_on_gpus
        {
            options = options.timeout(Duration::from_secs(if case.size() > 16 { 10 } else { 3 }));
        }
        let mut shuffled: Vec<_> = (0..case.size()).collect();
        Rng::with_seed(case.seed).shuffle(&mut shuffled);
        let contexts = [(KEYS[0], options.clone()), (KEYS[1], options.ranks(shuffled))].map(
            |(key, options)| {
                patient.barrier().unwrap();
                self.manager.create_with(key, options).unwrap()
            },
        );
        let programs = [0, 1].map(|index| {
            Program::new(&contexts[index], 2 * case.seed + index as u64, self.largest)
                .unwrap()
                .concurrent(self.is_concurrent())
        });
        // A fault must not strike while others are in a context with a long deadline.
        self.barrier_through_files("ready");
        if case.fault.kind().is_none() {
            return self.ride_out(&contexts, programs);
        }

        let error = std::thread::scope(|scope| {
            scope.spawn(|| self.strike_from_aside(&contexts));
            if let Some(spared) = &spared {
                scope.spawn(|| {
                    Program::new(spared, case.seed, self.largest).unwrap().run(1).unwrap()
                });
            }
            self.run_into_the_fault(&contexts, programs)
        });

        if case.fault == Fault::Partition {
            // The filter ends with its socket, and a closed port would answer.
            self.barrier_through_files("failed");
        }
        let mut own_choice = Rng::with_seed(case.seed ^ (self.own as u64) << 48);
        for key in own_choice
            .choose_multiple(KEYS, 2)
            .into_iter()
            .filter(|&key| key == KEYS[0] || own_choice.bool())
            .collect::<Vec<_>>()
        {
            self.manager.remove(key).unwrap_or_else(|error| self.check(&error));
        }
        if !is_survivor {
            return;
        }
        if let Some(spared) = spared.filter(|_| case.fault.kind() == Some(ErrorKind::Timeout)) {
            // The deadline is short, and the survivors may be one of it apart.
            spared.barrier().unwrap();
        }
        if self.own == survivors[0] {
            match case.fault {
                Fault::Stop => kill_process(victims_pid, Signal::CONT).unwrap(),
                Fault::Stuck => std::fs::write(RELEASE, "").unwrap(),
                _ => {}
            }
        }
        self.go_on(&contexts[0], error, &survivors);
        if case.fault == Fault::Partition {
            self.barrier_through_files("done");
            sabotage::mend_network();
        }
    }

    fn ride_out(&self, contexts: &[CommContext; 2], mut programs: [Program; 2]) {
        let mut schedule = Rng::with_seed(self.case.seed);
        std::thread::scope(|scope| {
            scope.spawn(|| self.strike_from_aside(contexts));
            for _ in 0..30 {
                programs[schedule.usize(..2)].step(schedule.usize(..KINDS + 2).min(KINDS)).unwrap();
            }
        });
        if self.case.fault == Fault::SlowLinks && !self.case.is_on_gpus {
            // One message takes longer than the deadline, and all the others wait behind it.
            let (comm, mut data) =
                (&contexts[0], vec![self.own as u8; 4 * SLOW_BYTES_PER_SECOND as usize]);
            let last = comm.size() - 1;
            sabotage::limit_rate(SLOW_BYTES_PER_SECOND);
            match self.own {
                0 => comm.send(&data, last).unwrap(),
                own if own == last => comm
                    .recv(&mut data, 0)
                    .map(|()| assert!(data.iter().all(|&byte| byte == 0)))
                    .unwrap(),
                _ => {}
            }
        }
        contexts.iter().for_each(|comm| comm.barrier().unwrap());
    }

    /// On GPUs, only such a context has `isend` and `irecv`.
    fn is_concurrent(&self) -> bool {
        Rng::with_seed(!self.case.seed).bool()
    }

    fn barrier_through_files(&self, name: &str) {
        std::fs::write(format!("{name}-{}", self.own), "").unwrap();
        (0..self.case.size()).for_each(|rank| await_file(&format!("{name}-{rank}")));
    }

    /// The faults that come in the middle of anything.
    fn strike_from_aside(&self, contexts: &[CommContext; 2]) {
        if !self.is_victim
            && !matches!(self.case.fault, Fault::Partition | Fault::Outage | Fault::SlowLinks)
        {
            return;
        }
        sleep(self.case.delay(self.own));
        announce(STRUCK);
        match self.case.fault {
            Fault::Kill | Fault::KillTwo => raise(Signal::KILL),
            Fault::Stop => raise(Signal::STOP),
            Fault::Abort => contexts.iter().for_each(CommContext::abort),
            // Again and again, for connections that are being made.
            Fault::Partition => (0..50).for_each(|_| {
                sabotage::cut_network();
                sleep(Duration::from_millis(10));
            }),
            Fault::Reset => {
                while !sabotage::reset_connection(self.case.seed as usize / 12) {
                    sleep(Duration::from_millis(1));
                }
            }
            Fault::Outage => {
                sabotage::cut_network();
                sleep(Duration::from_secs(1));
                // Again and again, for connections that have inherited the cut from a listener.
                (0..20).for_each(|_| {
                    sabotage::mend_network();
                    sleep(Duration::from_millis(10));
                });
            }
            Fault::SlowLinks => sabotage::limit_rate(SLOW_BYTES_PER_SECOND),
            Fault::Exit | Fault::Panic | Fault::Mismatch | Fault::Stuck => {}
        }
    }

    /// Returns the first failure.
    fn run_into_the_fault(&self, contexts: &[CommContext; 2], programs: [Program; 2]) -> Error {
        let (case, start, mut schedule) =
            (self.case, Instant::now(), Rng::with_seed(self.case.seed));
        let (mut programs, mut first, odd_step) = (programs.map(Some), None, schedule.usize(..40));
        for step in 0.. {
            if self.is_victim && start.elapsed() >= case.delay(self.own) {
                match case.fault {
                    Fault::Exit => std::process::exit(0),
                    Fault::Panic => panic!("{PLANNED_PANIC}"),
                    Fault::Stuck => await_file(RELEASE),
                    _ => {}
                }
            }
            let (index, kind) = (schedule.usize(..2), schedule.usize(..KINDS + 2).min(KINDS));
            let outcome = match &mut programs[index] {
                Some(_) if case.fault == Fault::Mismatch && step >= odd_step => {
                    Err(self.disagree(&contexts[index], kind))
                }
                Some(program) => program.step(kind),
                None => continue,
            };
            if let Err(error) = outcome {
                if first.is_none() {
                    announce(NOTICED);
                }
                self.check(&error);
                self.check(&contexts[index].barrier().expect_err("a failed context stays failed"));
                first.get_or_insert(error);
                programs[index] = None;
            }
            if programs.iter().all(Option::is_none) {
                break;
            }
        }
        first.expect("both have failed")
    }

    /// A call in which the victim differs, in one of several ways.
    fn disagree(&self, comm: &CommContext, way: usize) -> Error {
        let (odd, len) = (usize::from(self.is_victim), 6 * self.largest / 8);
        let differs = |which| if way % 5 == which { odd } else { 0 };
        let (own_len, op) =
            (len * (1 - differs(0)) + differs(1), [ReduceOp::Sum, ReduceOp::Max][differs(2)]);
        macro_rules! call {
            ($buffer:expr) => {
                match way % 5 {
                    3 => comm.reduce($buffer, op, odd),
                    4 if self.is_victim => comm.broadcast($buffer, 0),
                    _ => comm.allreduce($buffer, op),
                }
            };
        }
        let mut data = vec![self.own as i32 + 1; own_len];
        let outcome = match comm.place() {
            Place::Cpu => call!(&mut data),
            place => call!(&mut DeviceBuffer::from_slice(place, &data).unwrap())
                .and_then(|()| comm.sync_comm_stream()),
        };
        assert!(data.iter().all(|&element| element == self.own as i32 + 1), "a buffer has changed");
        outcome.expect_err("the ranks disagree")
    }

    fn check(&self, error: &Error) {
        println!("{error:?}");
        let are_at_fault = error.ranks().is_empty() == (self.case.fault == Fault::Reset)
            && error.ranks().iter().all(|&rank| self.case.blames(self.own, rank));
        assert!(
            Some(error.kind()) == self.case.fault.kind() && are_at_fault,
            "that error is not the fault's"
        );
    }

    /// Shrinks or recovers until only the `survivors` are left, and has them run a program.
    fn go_on(&self, failed: &CommContext, mut error: Error, survivors: &[usize]) {
        let mut comm = failed.clone();
        loop {
            let exclude: Vec<_> =
                error.ranks().iter().copied().filter(|rank| !survivors.contains(rank)).collect();
            comm = if !self.case.recovers() {
                comm.shrink(KEYS[0], &exclude).unwrap()
            } else if 2 * survivors.len() > self.case.size() {
                comm.recover(KEYS[0], &error).unwrap()
            } else {
                let refusal = comm.recover(KEYS[0], &error).expect_err("a minority has gone on");
                return assert_eq!(refusal.kind(), ErrorKind::Unavailable, "{refusal}");
            };
            let rounds = if comm.world_ranks() == survivors { 1 } else { usize::MAX };
            let outcome: Result<()> = Program::new(&comm, !self.case.seed, self.largest)
                .and_then(|program| program.concurrent(self.is_concurrent()).run(rounds));
            let Err(next) = outcome else { return };
            self.check(&next);
            self.manager.remove(KEYS[0]).unwrap();
            error = next;
        }
    }
}
