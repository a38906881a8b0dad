//! Plans and shardings, with real processes.

use leancomm::ErrorKind::{InvalidArgument, Mismatch};
use leancomm::{CommContextManager, Place};
use leancomm_tests::{Job, assert_sums, fails, mentions, processes, world};
use leancomm_training::{Parameter, Plan, Sharding, weighted_mean};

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

#[test]
fn an_exact_sharding_has_each_sample_once_in_the_batches_of_one_rank_alone() {
    processes(4, |manager| {
        let (comm, alone) = (world(&manager), world(&CommContextManager::local(1).unwrap()[0]));
        for (samples, batch_size) in [(37, 3), (37, 100), (36, 3), (2, 1), (0, 5)] {
            let batches = |comm, batch_size| {
                let sharding = Sharding::new(comm, samples, 7).unwrap();
                sharding.exact(comm, batch_size).unwrap().batches(1).unwrap()
            };
            let (own, whole) = (batches(&comm, batch_size), batches(&alone, 4 * batch_size));
            assert_eq!(own.len(), whole.len());
            for (own, whole) in own.iter().zip(whole) {
                assert!(own.iter().eq(whole.iter().skip(comm.rank()).step_by(4)));
            }
        }
    });
}

#[test]
fn an_exact_sharding_names_a_rank_that_shards_otherwise() {
    processes(3, |manager| {
        let (comm, alone) = (world(&manager), world(&CommContextManager::local(1).unwrap()[0]));
        let usual = Sharding::new(&comm, 37, 7).unwrap();
        let cases = [
            (usual.clone().unshuffled(), 4, "rank 1: unshuffled"),
            (usual.clone().drop_last(), 4, "rank 1: with drop_last"),
            (usual.clone(), 5, "rank 1: batches of 5"),
            (Sharding::new(&alone, 37, 7).unwrap(), 4, "rank 1: made for another context"),
        ];
        for (odd, size, text) in cases {
            let (own, size) = if comm.rank() == 1 { (odd, size) } else { (usual.clone(), 4) };
            mentions(fails(own.exact(&comm, size), Mismatch, &[1]), text);
        }
        fails(usual.exact(&comm, 0), InvalidArgument, &[]);
    });
}

#[test]
fn a_rank_without_weight_does_not_count() {
    processes(3, |manager| {
        let (comm, rank) = (world(&manager), manager.rank());
        let (value, weight) = [(2.0, 3.0), (f64::NAN, 0.0), (6.0, 1.0)][rank];
        assert_eq!(weighted_mean(&comm, value, weight).unwrap(), 3.0);
        assert!(weighted_mean(&comm, 1.0, 0.0).unwrap().is_nan());
        let bad = weighted_mean(&comm, 1.0, [1.0, -1.0, f64::NAN][rank]);
        mentions(fails(bad, InvalidArgument, &[1, 2]), "rank 1 has the weight -1");

        let plan = Plan::new(&comm, &[parameter("a", &[1]), parameter("b", &[1])]).unwrap();
        let (buckets, factor) = plan.weighted_buckets([true, rank == 1], weight).unwrap();
        assert_eq!((buckets, factor), (vec![vec![0]], [2.25, 0.0, 0.75][rank]));
    });
}
