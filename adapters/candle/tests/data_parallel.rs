//! Weighted and overlapped averaging, against one process with the whole batch.

mod common;

use candle_core::DType::{F8E4M3, F32, F64};
use candle_core::backprop::GradStore;
use candle_core::{Device, Tensor, Var};
use candle_nn::VarMap;
use common::*;
use leancomm::ErrorKind::{InvalidArgument, Mismatch};
use leancomm_candle::{DataParallel, Sharding, weighted_mean};
use leancomm_tests::{Job, mentions, processes, world};

#[track_caller]
fn assert_gradients(got: &GradStore, expected: &GradStore, vars: &[Var]) {
    for var in vars {
        match (got.get(var), expected.get(var)) {
            (Some(got), Some(expected)) => assert!(distance(got, expected) < 1e-9, "{got}"),
            (got, expected) => assert_eq!(got.is_some(), expected.is_some()),
        }
    }
}

#[test]
fn thirty_seven_samples_count_as_thirty_seven_on_four_ranks() {
    processes(4, |manager| {
        let (comm, vars) = (world(&manager), vars(manager.rank(), &[0, 1, 2], F64));
        let (parallel, data) = (DataParallel::new(&comm, &vars).unwrap(), random(1, &[37, 3]));
        let sharding = Sharding::new(&comm, 37, 0).unwrap().unshuffled().exact(&comm, 3).unwrap();
        let (whole, mut sum, mut seen) = (builder(&vars, F64), 0.0, 0.0);
        for (own, start) in sharding.batches(0).unwrap().iter().zip((0..37).step_by(12)) {
            let rows = Tensor::from_iter(own.iter().map(|&row| row as u32), &Device::Cpu).unwrap();
            let loss = |builder: &_| {
                (!own.is_empty())
                    .then(|| loss_of(builder, &data.index_select(&rows, 0).unwrap()).unwrap())
            };
            let all = data.narrow(0, start, 12.min(37 - start)).unwrap();
            let (expected, weight) =
                (loss_of(&whole, &all).unwrap().backward().unwrap(), own.len() as f64);
            let got = parallel.backward_weighted(loss(&whole).as_ref(), weight).unwrap();
            assert_gradients(&got, &expected, &vars.all_vars());
            let step = parallel.overlapped().unwrap();
            let own_loss = loss(&step.var_builder(F64));
            let got = step.backward_weighted(own_loss.as_ref(), weight).unwrap();
            assert_gradients(&got, &expected, &vars.all_vars());
            sum += own_loss.map_or(0.0, |loss| loss.to_scalar::<f64>().unwrap() * weight);
            seen += weight;
        }
        let expected = loss_of(&whole, &data).unwrap().to_scalar::<f64>().unwrap();
        assert!((weighted_mean(&comm, sum / seen, seen).unwrap() - expected).abs() < 1e-14);
    });
}

#[test]
fn overlapped_ranks_may_have_any_graphs() {
    Job::of(3).on("aab").run(|manager| {
        // Each fills a bucket.
        let var = |at| Var::from_tensor(&random(at, &[40_000])).unwrap();
        let mut vars: Vec<_> = (0..8).map(var).collect();
        vars.push(vars[2].clone());
        let named = vars.iter().enumerate().map(|(at, var)| (at.to_string(), var.clone()));
        let parallel = DataParallel::from_vars(&world(&manager), named).unwrap();
        for seed in 0..20 {
            // Some variables in some order, of which some are used twice, and some not through a copy.
            let loss = |rank: usize, copy: &dyn Fn(usize) -> Tensor| {
                let mut rng = fastrand::Rng::with_seed(10 * seed + rank as u64);
                let terms = (0..5).map(|term| {
                    let at = rng.usize(..vars.len());
                    let used =
                        if rng.u8(..4) == 0 { vars[at].as_tensor().clone() } else { copy(at) };
                    (used * (1 + term + rank) as f64).unwrap().sin().unwrap().sum_all().unwrap()
                });
                terms.reduce(|sum, term| (sum + term).unwrap()).unwrap()
            };
            let all = [0, 1, 2].map(|rank| loss(rank, &|at| vars[at].as_tensor().clone()));
            let expected = Tensor::stack(&all, 0).unwrap().mean_all().unwrap().backward().unwrap();
            let step = parallel.overlapped().unwrap();
            let copies = step.var_builder(F64);
            let own = loss(manager.rank(), &|at| copies.get(40_000, &at.to_string()).unwrap());
            assert_gradients(&step.backward(&own).unwrap(), &expected, &vars);
        }
    });
}

#[test]
fn a_model_of_an_earlier_step_is_refused() {
    processes(1, |manager| {
        let parallel = DataParallel::new(&world(&manager), &vars(0, &[0, 1, 2], F64)).unwrap();
        let loss = loss_of(&parallel.overlapped().unwrap().var_builder(F64), &batch(0)).unwrap();
        mentions(refusal(parallel.backward(&loss), InvalidArgument), "build it again");
        let next = parallel.overlapped().unwrap();
        mentions(refusal(next.backward(&loss), InvalidArgument), "build it again");
    });
}

#[test]
fn a_frozen_fp8_base_works_beside_lora_weights() {
    processes(2, |manager| {
        let (vars, own) = (VarMap::new(), manager.rank());
        let of =
            |seed, dtype| Var::from_tensor(&random(seed, &[4]).to_dtype(dtype).unwrap()).unwrap();
        let (base, lora) = (of(own, F8E4M3), of(7, F32));
        vars.data()
            .lock()
            .unwrap()
            .extend([("base".into(), base.clone()), ("lora".into(), lora.clone())]);
        let parallel = DataParallel::new(&world(&manager), &vars).unwrap();
        let loss = (base.detach().to_dtype(F32).unwrap() * lora.as_tensor()).unwrap();
        let gradients = parallel.backward(&loss).unwrap();
        assert_eq!(distance(gradients.get(&lora).unwrap(), &of(0, F8E4M3)), 0.0);
    });
}

#[test]
fn an_error_names_the_users_call_and_nothing_else() {
    processes(2, |manager| {
        let comm = world(&manager);
        let parallel = DataParallel::new(&comm, &vars(0, &[0], F32)).unwrap();
        let outcome = match comm.rank() {
            0 => parallel.average(&mut GradStore::default()),
            _ => parallel.broadcast(0),
        };
        let text = outcome.as_ref().unwrap_err().to_string();
        let sides =
            "ranks disagree\n  rank 0: DataParallel::average\n  rank 1: DataParallel::broadcast";
        mentions(refusal(outcome, Mismatch), sides);
        assert!(text.starts_with("Mismatch: context") && !text.contains("\"leancomm\""), "{text}");
        assert!(!text.contains("allreduce"), "{text}");
    });
}

#[test]
fn an_overlapped_step_updates_running_statistics() {
    processes(1, |manager| {
        let (vars, build) = (VarMap::new(), |builder| candle_nn::batch_norm(3, 1e-5, builder));
        build(builder(&vars, F64)).unwrap();
        let step = DataParallel::new(&world(&manager), &vars).unwrap().overlapped().unwrap();
        let output = build(step.var_builder(F64)).unwrap().forward_train(&batch(0)).unwrap();
        step.backward(&output).unwrap();
        let expected = (batch(0).mean(0).unwrap() * 0.1).unwrap();
        assert!(distance(&values_of(&vars)["running_mean"], &expected) < 1e-12);
    });
}
