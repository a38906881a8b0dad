//! Plans and shardings, with real processes.

use leancomm::ErrorKind::{InvalidArgument, Mismatch};
use leancomm::{CommContextManager, Place};
use leancomm_tests::{Job, assert_sums, fails, mentions, processes, world};
use leancomm_training::{Parameter, Plan, Sharding};

fn parameter(name: &str, shape: &[usize]) -> Parameter {
    Parameter::new(name, shape, "f32", 4)
}

#[test]
fn a_rank_with_other_parameters_is_named_with_the_first_difference() {
    processes(3, |manager| {
        let (comm, usual) = (world(&manager), [parameter("a", &[2]), parameter("b\n", &[2, 3])]);
        let cases = [
            (
                0,
                vec![parameter("a", &[2]), parameter("b\n", &[3, 2])],
                "rank 1 and 1 more: \"b\\n\", [2, 3] x f32\n  rank 0: \"b\\n\", [3, 2] x f32",
            ),
            (1, vec![parameter("c", &[2])], "rank 1: \"c\", [2] x f32"),
            (2, vec![], "rank 2: nothing further"),
        ];
        for (odd, own, text) in cases {
            mentions(
                fails(
                    Plan::new(&comm, if comm.rank() == odd { &own } else { &usual }),
                    Mismatch,
                    &[odd],
                ),
                text,
            );
        }
        assert_sums(&comm, 3);
    });
}

fn check_buckets(manager: &CommContextManager, place: Place) {
    let comm = manager.create("dp", place).unwrap();
    let mebibytes = [20, 10, 1, 10, 40, 0];
    let mut parameters = mebibytes.map(|size| parameter("large", &[size << 18])).to_vec();
    parameters.resize(306, parameter("small", &[1]));
    let plan = Plan::new(&comm, &parameters).unwrap();
    let buckets =
        plan.buckets((0..306).map(|place| place != 2 && place % 2 == comm.rank())).unwrap();
    assert_eq!(buckets, [vec![0], vec![1, 3], vec![4], (5..261).collect(), (261..306).collect()]);
    fails(plan.buckets([true]), InvalidArgument, &[]);
}

#[test]
fn buckets_have_what_any_rank_has_and_are_the_same_everywhere() {
    processes(2, |manager| check_buckets(&manager, Place::Cpu));
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the feature cuda")]
fn so_they_are_on_simulated_gpus() {
    Job::simulated(2).run(|manager| check_buckets(&manager, Place::Cuda(manager.rank())));
}

#[test]
fn the_ranks_together_have_the_order_of_one_rank_alone() {
    processes(3, |manager| {
        let (comm, alone) = (world(&manager), world(&CommContextManager::local(1).unwrap()[0]));
        for samples in [0, 1, 2, 3, 10, 99] {
            let (sharding, whole) = (
                Sharding::new(&comm, samples, 7).unwrap(),
                Sharding::new(&alone, samples, 7).unwrap(),
            );
            let order = whole.indices(5).unwrap();
            let mut sorted = order.clone();
            sorted.sort_unstable();
            assert!(sorted.into_iter().eq(0..samples));
            let share = |len| {
                order
                    .iter()
                    .copied()
                    .cycle()
                    .skip(comm.rank())
                    .step_by(3)
                    .take(len)
                    .collect::<Vec<_>>()
            };
            assert_eq!(sharding.indices(5).unwrap(), share(samples.div_ceil(3)));
            assert_eq!(sharding.drop_last().indices(5).unwrap(), share(samples / 3));
        }
        let sharding = Sharding::new(&comm, 99, 7).unwrap();
        assert_ne!(sharding.indices(0).unwrap(), sharding.indices(1).unwrap());
        assert_ne!(
            sharding.indices(1).unwrap(),
            Sharding::new(&comm, 99, 8).unwrap().indices(0).unwrap()
        );
        assert!(
            sharding.unshuffled().indices(4).unwrap().into_iter().eq((comm.rank()..99).step_by(3))
        );

        mentions(
            fails(Sharding::new(&comm, 5, comm.rank() as u64 / 2), Mismatch, &[2]),
            "5 samples, with the seed 1",
        );
        fails(Sharding::new(&comm, usize::MAX, 0), InvalidArgument, &[]);
    });
}
