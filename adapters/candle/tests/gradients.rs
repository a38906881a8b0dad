//! Gradients across ranks, against those of one process that computes everything.

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor, Var};
use leancomm::ReduceOp::{Avg, Max, Sum};
use leancomm::{CommContext, ErrorKind};
use leancomm_candle::tensor_parallel::{join_shards, replicate, sum_partials, take_shard};
use leancomm_candle::*;
use leancomm_tests::{mentions, processes, world};

fn random(seed: usize, shape: (usize, usize)) -> Var {
    let mut rng = fastrand::Rng::with_seed(seed as u64);
    Var::from_vec((0..shape.0 * shape.1).map(|_| rng.f64() - 0.5).collect(), shape, &Device::Cpu)
        .unwrap()
}

#[track_caller]
fn assert_close(got: Option<&Tensor>, expected: &Tensor) {
    let difference = (got.expect("there is a gradient") - expected)
        .and_then(|all| all.abs()?.max_all()?.to_dtype(DType::F64)?.to_scalar::<f64>());
    assert!(difference.unwrap() < 1e-12, "{got:?}");
}

/// `alone` gives what each rank's call gives, from all ranks' inputs.
fn check(
    comm: &CommContext,
    call: impl Fn(&Tensor) -> Result<Tensor>,
    alone: impl Fn(&[Tensor], usize) -> Result<Tensor>,
) -> Result<()> {
    let inputs = [0, 1, 2].map(|rank| random(rank, (3, 6)).into_inner());
    let loss = |output: Tensor, rank: usize| {
        (output.sin()? * random(9 + rank, output.dims2()?).as_tensor())?.sum_all()
    };
    let losses: Result<Vec<_>> = (0..3).map(|rank| loss(alone(&inputs, rank)?, rank)).collect();
    let (own, expected) =
        (&inputs[comm.rank()], Tensor::stack(&losses?, 0)?.sum_all()?.backward()?);
    assert_close(loss(call(own)?, comm.rank())?.backward()?.get(own), expected.get(own).unwrap());
    Ok(())
}

#[test]
fn collectives_have_the_gradient_of_the_sum_of_all_losses() {
    processes(3, |manager| {
        let (comm, sum) = (&world(&manager), |all: &[Tensor]| Tensor::stack(all, 0)?.sum(0));
        check(comm, |own| allreduce(comm, own, Sum), |all, _| sum(all)).unwrap();
        check(comm, |own| allreduce(comm, own, Avg), |all, _| sum(all)? / 3.0).unwrap();
        check(
            comm,
            |own| sendrecv(comm, own, (comm.rank() + 1) % 3, (comm.rank() + 2) % 3),
            |all, rank| Ok(all[(rank + 2) % 3].clone()),
        )
        .unwrap();
        for dim in 0..2 {
            let share = |whole: &Tensor, rank| whole.chunk(3, dim).unwrap().remove(rank);
            let dealt = |all: &[Tensor], rank| {
                Tensor::cat(&all.iter().map(|whole| share(whole, rank)).collect::<Vec<_>>(), dim)
            };
            check(comm, |own| allgather(comm, own, dim), |all, _| Tensor::cat(all, dim)).unwrap();
            check(
                comm,
                |own| reduce_scatter(comm, own, dim, Sum),
                |all, rank| Ok(share(&sum(all)?, rank)),
            )
            .unwrap();
            check(
                comm,
                |own| reduce_scatter(comm, own, dim, Avg),
                |all, rank| share(&sum(all)?, rank) / 3.0,
            )
            .unwrap();
            check(comm, |own| alltoall(comm, own, dim), dealt).unwrap();
        }
        let dealt = |all: &[Tensor], rank| {
            Tensor::cat(
                &all.iter()
                    .map(|whole| whole.narrow(1, [0, 1, 3][rank], rank + 1).unwrap())
                    .collect::<Vec<_>>(),
                1,
            )
        };
        check(comm, |own| alltoallv(comm, own, 1, &[1, 2, 3], &[comm.rank() + 1; 3]), dealt)
            .unwrap();

        let greatest =
            allreduce(comm, &random(0, (2, 2)), Max).and_then(|all| all.sum_all()).unwrap();
        mentions(greatest.backward().unwrap_err(), "has no gradient");
    });
}

#[test]
fn a_tensor_parallel_model_has_the_gradients_of_the_whole_one() {
    processes(3, |manager| {
        let comm = &world(&manager);
        let compare = || -> Result<()> {
            let (input, whole) = (
                random(0, (4, 5)),
                [(5, 6), (6, 3), (3, 9), (9, 2)].map(|shape| random(shape.0, shape)),
            );
            let loss = whole
                .iter()
                .try_fold(input.as_tensor().clone(), |hidden, matrix| {
                    hidden.matmul(matrix)?.tanh()
                })?
                .sqr()?
                .sum_all()?;
            let expected = loss.backward()?;

            let share = |layer: usize, whole: &Tensor| {
                whole.chunk(3, 1 - layer % 2).unwrap().remove(comm.rank())
            };
            let own = [0, 1, 2, 3]
                .map(|layer| Var::from_tensor(&share(layer, &whole[layer]).detach()).unwrap());
            let hidden = replicate(comm, &input)?.matmul(&own[0])?.tanh()?;
            let hidden = sum_partials(comm, &hidden.matmul(&own[1])?)?.tanh()?;
            let hidden =
                join_shards(comm, &replicate(comm, &hidden)?.matmul(&own[2])?, 1)?.tanh()?;
            let output =
                sum_partials(comm, &take_shard(comm, &hidden, 1)?.matmul(&own[3])?)?.tanh()?;
            let gradients = output.sqr()?.sum_all()?.backward()?;

            assert_close(gradients.get(&input), expected.get(&input).unwrap());
            (0..4).for_each(|layer| {
                assert_close(
                    gradients.get(&own[layer]),
                    &share(layer, expected.get(&whole[layer]).unwrap()),
                )
            });
            Ok(())
        };
        compare().unwrap();
    });
}

#[test]
fn data_parallel_starts_from_rank_0_and_averages_whatever_any_rank_has() {
    processes(2, |manager| {
        let (comm, own) = (world(&manager), manager.rank());
        let mut vars: Vec<_> = (0..600)
            .map(|place| (format!("w{place}"), random(place + 1000 * own, (2, 2))))
            .collect();
        vars.push(("half".to_owned(), Var::ones(3, DType::BF16, &Device::Cpu).unwrap()));
        vars.push(("steps".to_owned(), Var::new(own as u32 + 5, &Device::Cpu).unwrap()));
        vars.push(("tied".to_owned(), vars[4].1.clone()));
        let mut shuffled = vars.clone();
        fastrand::Rng::with_seed(own as u64).shuffle(&mut shuffled);
        let parallel = DataParallel::from_vars(&comm, shuffled).unwrap();
        (0..600).for_each(|place| assert_close(Some(&vars[place].1), &random(place, (2, 2))));
        assert_eq!(vars[601].1.to_scalar::<u32>().unwrap(), 5);

        // Of each four: on no rank, on one, transposed on one, and the same tensor as the last.
        let gradient = |place: usize, rank: usize| match (place % 4, rank) {
            (0, _) if place != 4 => None,
            (1, 0) => None,
            (2, 0) => Some(random(place, (2, 2)).t().unwrap().detach()),
            (3, 1) => Some(random(place - 1 + 7, (2, 2)).detach()),
            _ => Some(random(place + 7 * rank, (2, 2)).detach()),
        };
        let mut gradients = GradStore::default();
        for (place, (_, var)) in vars.iter().enumerate().take(600) {
            let shared = (place % 4 == 3 && own == 1)
                .then(|| gradients.get(&vars[place - 1].1).unwrap().clone());
            shared.or(gradient(place, own)).map(|tensor| gradients.insert(var, tensor));
        }
        gradients.insert(&vars[600].1, (vars[600].1.detach() * own as f64).unwrap());
        parallel.average(&mut gradients).unwrap();

        for (place, (_, var)) in vars.iter().enumerate().take(600) {
            match (0..2)
                .filter_map(|rank| gradient(place, rank))
                .reduce(|sum, next| (sum + next).unwrap())
            {
                Some(sum) => assert_close(gradients.get(var), &(sum / 2.0).unwrap()),
                None => assert!(gradients.get(var).is_none()),
            }
        }
        assert_close(gradients.get(&vars[600].1), &(vars[600].1.detach() / 2.0).unwrap());
    });
}

#[test]
fn data_parallel_names_the_rank_whose_model_differs() {
    processes(3, |manager| {
        let var = random(0, if manager.rank() == 0 { (3, 2) } else { (2, 3) });
        let error = DataParallel::from_vars(&world(&manager), [("layer.weight", var)]).unwrap_err();
        assert_eq!(
            cause(&error).map(|error| (error.kind(), error.ranks())),
            Some((ErrorKind::Mismatch, &[0][..]))
        );
        mentions(error, "rank 0: \"layer.weight\", [3, 2] x f64");
    });
}

#[test]
fn backward_passes_that_meet_in_different_calls_are_a_mismatch() {
    type Call = fn(&CommContext, &Tensor) -> Result<Tensor>;
    let calls: [Call; 6] = [
        |comm, own| allreduce(comm, own, Sum),
        |comm, own| allgather(comm, own, 0),
        |comm, own| reduce_scatter(comm, own, 0, Sum),
        |comm, own| alltoall(comm, own, 0),
        |comm, own| sendrecv(comm, own, 1 - comm.rank(), 1 - comm.rank()),
        replicate,
    ];
    processes(2, |manager| {
        for (case, call) in calls.into_iter().enumerate() {
            let comm = manager.create(&case.to_string(), leancomm::Place::Cpu).unwrap();
            let (a, b) = (random(0, (2, 2)), random(1, (2, 2)));
            let sum = |is_swapped: bool| {
                let (f, g) = (call(&comm, &a)?.sum_all()?, (call(&comm, &b)? * 10.0)?.sum_all()?);
                if is_swapped { g + f } else { f + g }
            };
            // Only one rank keeps an earlier graph.
            let _kept = sum(false).ok().filter(|_| comm.rank() == 0);
            let gradients = sum(true).unwrap().backward().unwrap();
            assert_close(gradients.get(&b), &(gradients.get(&a).unwrap() * 10.0).unwrap());

            let error = sum(comm.rank() == 1).unwrap().backward().unwrap_err();
            let kind = cause(&error).unwrap().kind();
            // The peer of a message may have found it first.
            if case == 4 && kind == ErrorKind::Aborted {
                continue;
            }
            assert_eq!(kind, ErrorKind::Mismatch);
            mentions(error, "(forward call 2 from the end)");
        }
    });
}

#[test]
fn so_are_calls_to_replicate_in_different_orders() {
    processes(2, |manager| {
        let (comm, own) = (world(&manager), manager.rank());
        // Two tensors that differ, two with equal values, and two that differ among the ranks.
        for seeds in [[0, 1], [0, 0], [own, 2 + own]] {
            let [a, b] = seeds.map(|seed| random(seed, (2, 2)));
            let f = || replicate(&comm, &a)?.sum_all();
            let g = || replicate(&comm, &b)?.sum_all()? * 10.0;
            let gradients = (g().unwrap() + f()).unwrap().backward().unwrap();
            for (var, expected) in [(&a, 2.0), (&b, 20.0)] {
                assert_close(gradients.get(var), &(var.ones_like().unwrap() * expected).unwrap());
            }
            if seeds[1] < 2 {
                let sum = if own == 0 { f().unwrap() + g() } else { g().unwrap() + f() };
                let error = sum.unwrap().backward().unwrap_err();
                assert_eq!(cause(&error).unwrap().kind(), ErrorKind::Mismatch);
                mentions(error, "the order of their calls to replicate");
            }
        }
    });
}
