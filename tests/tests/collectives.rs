//! Allreduce and broadcast on one host against a plain loop over the ranks, bit for bit, at every
//! offset and in every form of the call.

use leancomm::half::{bf16, f16};
use leancomm::{CommContext, CommContextManager, Element, HostBuffer, Place, ReduceOp};
use leancomm_tests::suite::{OPS, Reference};
use leancomm_tests::{Job, assert_sums, processes, world};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

#[derive(Clone, Copy, Debug)]
struct Case {
    bytes: usize,
    /// Where the data starts in its allocation, in elements.
    offset: usize,
    seed: u64,
}

/// The same cases on every rank. There is no shrinking, which would take the ranks out of step.
fn cases(largest: usize) -> impl FnMut() -> Case {
    let near_an_edge = (5..18u32, -9..9isize)
        .prop_map(|(power, distance)| 2usize.pow(power).saturating_add_signed(distance));
    let bytes = prop_oneof![1 => Just(0), 4 => 0..300usize, 4 => 0..12_000usize, 4 => near_an_edge, 2 => 0..largest];
    let case = (bytes, 0..17usize, any::<u64>());
    let mut runner = TestRunner::deterministic();
    move || {
        let (bytes, offset, seed) = case.new_tree(&mut runner).unwrap().current();
        Case { bytes, offset, seed }
    }
}

impl Case {
    fn inputs<T: Reference>(&self, ranks: usize) -> Vec<Vec<T>> {
        let mut rng = fastrand::Rng::with_seed(self.seed);
        (0..ranks)
            .map(|_| (0..self.bytes / size_of::<T>()).map(|_| T::random(&mut rng)).collect())
            .collect()
    }

    /// Runs `call` on a copy of `data` amid guards, checks those, and returns the copy.
    fn amid_guards<T: Reference>(&self, data: &[T], call: impl FnOnce(&mut [T])) -> Vec<T> {
        let guard =
            vec![bytemuck::pod_read_unaligned::<T>(&[0x5a; 8][..size_of::<T>()]); self.offset + 64];
        let mut whole = [&guard[..self.offset], data, &guard[self.offset..]].concat();
        call(&mut whole[self.offset..][..data.len()]);
        let result = whole.drain(self.offset..self.offset + data.len()).collect();
        assert!(bits(&whole) == bits(&guard), "{self:?} wrote outside its buffer");
        result
    }
}

fn bits<T: Element>(elements: &[T]) -> &[u8] {
    bytemuck::cast_slice(elements)
}

fn check_allreduce<T: Reference>(comm: &CommContext, op: ReduceOp, case: Case) {
    let inputs = case.inputs::<T>(comm.size());
    let (own, stale) = (&inputs[comm.rank()], vec![T::zeroed(); inputs[0].len()]);
    // Ranks need not agree on the form of the call.
    let result = match (case.seed as usize % 5 + comm.rank()) % 5 {
        0 => case.amid_guards(own, |buf| comm.allreduce(buf, op).unwrap()),
        1 => case.amid_guards(&stale, |dst| comm.allreduce_into(own, dst, op).unwrap()),
        2 => case.amid_guards(&stale, |dst| {
            comm.allreduce_into(&HostBuffer::from(own.clone()), dst, op).unwrap()
        }),
        3 => {
            let mut buf = HostBuffer::from(own.clone());
            comm.allreduce(&mut buf, op).unwrap();
            buf.into_vec().unwrap()
        }
        _ => {
            let (src, mut dst) = (HostBuffer::from(own.clone()), HostBuffer::from(stale));
            comm.allreduce_into(&src, &mut dst, op).unwrap();
            assert!(bits(src.read().unwrap()) == bits(own), "{case:?} changed its source");
            dst.into_vec().unwrap()
        }
    };
    let (mut column, hosts) = (Vec::new(), [(0..comm.size()).collect()]);
    for (index, &got) in result.iter().enumerate() {
        column.clear();
        column.extend(inputs.iter().map(|input| input[index]));
        let expected = T::reduce(op, &column, &hosts).unwrap();
        assert!(
            got.same(expected),
            "{case:?}: {op} of {column:?} at {index} is {got:?}, not {expected:?}"
        );
    }

    let mut of_rank_0 = result.clone();
    comm.broadcast(&mut of_rank_0, 0).unwrap();
    assert!(bits(&of_rank_0) == bits(&result), "{case:?}: the ranks' NaNs differ");
}

fn check_type<T: Reference>(comm: &CommContext, next_case: &mut impl FnMut() -> Case) {
    for op in OPS.into_iter().filter(|&op| T::reduce(op, &[T::zeroed()], &[vec![0]]).is_some()) {
        check_allreduce::<T>(comm, op, next_case());
    }
    let case = next_case();
    let (inputs, root) = (case.inputs::<T>(comm.size()), case.seed as usize % comm.size());
    let result = case.amid_guards(&inputs[comm.rank()], |buf| comm.broadcast(buf, root).unwrap());
    assert!(bits(&result) == bits(&inputs[root]), "{case:?}: broadcast from {root}");
}

fn check_everything(manager: CommContextManager, rounds: usize, largest: usize) {
    let (comm, next_case) = (&world(&manager), &mut cases(largest));
    // So that each number of ranks gets other cases.
    (0..1000 * comm.size()).for_each(|_| _ = next_case());
    for _ in 0..rounds {
        macro_rules! check {
            ($($ty:ty),*) => { $(check_type::<$ty>(comm, next_case);)* };
        }
        check!(f16, bf16, f32, f64, i8, u8, i32, u32, i64, u64);
        comm.barrier().unwrap();
    }
}

#[test]
fn every_type_and_op_matches_the_reference() {
    for ranks in 1..=8 {
        processes(ranks, |manager| check_everything(manager, 3, 1_200_000));
    }
}

#[test]
fn so_they_do_with_tiny_staging_or_none() {
    for (ranks, staging) in [(2, "4K"), (3, "4K"), (5, "12K"), (8, "4K"), (2, "0"), (3, "0")] {
        Job::of(ranks)
            .env("LEANCOMM_STAGING_BYTES", staging)
            .run(|manager| check_everything(manager, 1, 200_000));
    }
}

#[test]
fn so_they_do_when_the_ranks_have_different_caps() {
    for staging in ["8K", "0"] {
        Job::of(3)
            .env_of(1, "LEANCOMM_STAGING_BYTES", staging)
            .run(|manager| check_everything(manager, 1, 200_000));
    }
}

#[test]
fn contexts_that_compete_for_one_staging_buffer_all_get_their_results() {
    Job::of(3).env("LEANCOMM_STAGING_BYTES", "64K").run(|manager| {
        std::thread::scope(|scope| {
            for key in ["a", "b", "c"] {
                let comm = manager.create(key, Place::Cpu).unwrap();
                scope.spawn(move || {
                    let next_case = &mut cases(900_000);
                    (0..8).for_each(|_| check_type::<u64>(&comm, next_case));
                });
            }
        });
    });
}

#[test]
fn the_corners_of_arithmetic_have_their_stated_values() {
    processes(3, |manager| {
        let comm = world(&manager);
        fn reduce<T: Element>(comm: &CommContext, op: ReduceOp, inputs: [T; 3]) -> T {
            // Long enough for each tile width.
            let mut data = [inputs[comm.rank()]; 64 + 32 + 8 + 1];
            comm.allreduce(&mut data, op).unwrap();
            assert!(data.iter().all(|element| bits(&[*element]) == bits(&data[..1])));
            data[0]
        }
        assert_eq!(reduce(&comm, ReduceOp::Sum, [1e8f32, 1.0, -1e8]), 0.0);
        assert_eq!(reduce(&comm, ReduceOp::Sum, [1e8f32, -1e8, 1.0]), 1.0);
        assert_eq!(
            reduce(&comm, ReduceOp::Sum, [2048.0, 1.0, 1.0].map(f16::from_f32)).to_f32(),
            2050.0
        );
        assert_eq!(
            reduce(&comm, ReduceOp::Sum, [256.0, 1.0, 1.0].map(bf16::from_f32)).to_f32(),
            258.0
        );
        assert_eq!(reduce(&comm, ReduceOp::Avg, [f16::MAX; 3]), f16::MAX);
        assert_eq!(reduce(&comm, ReduceOp::Sum, [127i8, 1, 0]), -128);
        assert_eq!(reduce(&comm, ReduceOp::Max, [1, u64::MAX, 2]), u64::MAX);
        for turn in 0..3 {
            let one_of = |odd: f64, rest: f64| {
                std::array::from_fn(|rank| if rank == turn { odd } else { rest })
            };
            assert_eq!(
                reduce(&comm, ReduceOp::Min, one_of(-0.0, 0.0)).to_bits(),
                (-0.0f64).to_bits()
            );
            assert_eq!(reduce(&comm, ReduceOp::Max, one_of(0.0, -0.0)).to_bits(), 0);
            for op in OPS {
                let odd_nan = f64::from_bits(0xfff0_0000_0000_1234);
                assert_eq!(reduce(&comm, op, one_of(odd_nan, 1.0)).to_bits(), 0x7ff8 << 48);
            }
        }
    });
}

#[test]
fn a_broadcast_that_goes_past_the_cache_arrives_whole() {
    processes(3, |manager| {
        let (comm, len) = (world(&manager), (10 << 20) + 7);
        let mut data: Vec<u32> = (0..len).map(|index| index * (comm.rank() as u32 + 1)).collect();
        comm.broadcast(&mut data[3..], 1).unwrap();
        assert!(data[3..].iter().copied().eq((3..len).map(|index| 2 * index)));
        assert_eq!(data[2], 2 * (comm.rank() as u32 + 1));
    });
}

#[test]
fn ranks_within_one_process_work_alike() {
    std::thread::scope(|scope| {
        for manager in CommContextManager::local(4).unwrap() {
            scope.spawn(move || check_everything(manager, 1, 600_000));
        }
    });
}

#[test]
fn sixty_four_ranks_rendezvous_within_the_usual_limit_on_descriptors() {
    use rustix::process::{Resource, Rlimit, setrlimit};
    Job::of(64).run_bare(|_| {
        setrlimit(Resource::Nofile, Rlimit { current: Some(1024), maximum: Some(1024) }).unwrap();
        let comm = world(&CommContextManager::from_env().unwrap());
        [1, 200, 100_000].into_iter().for_each(|len| assert_sums(&comm, len));
    });
}

#[test]
#[ignore = "needs 9 GiB of memory"]
fn counts_go_past_32_bits() {
    processes(2, |manager| {
        let (comm, len) = (world(&manager), (1 << 32) + 5);
        let mut data = vec![comm.rank() as u8 + 1; len];
        data[len - 1] = 10;
        comm.allreduce(&mut data, ReduceOp::Sum).unwrap();
        assert_eq!(data.pop(), Some(20));
        assert!(data.iter().all(|&sum| sum == 3));
        data[len - 2] = comm.rank() as u8;
        comm.broadcast(&mut data, 1).unwrap();
        assert_eq!(data[len - 3..], [3, 1]);
    });
}
