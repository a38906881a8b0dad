//! Sharded training, against candle's own AdamW in one process.

mod common;

use candle_core::DType::{BF16, F8E4M3, F32, F64};
use candle_core::{Device, Module, Result, Tensor, Var};
use candle_nn::{AdamW, Init, Linear, Optimizer, ParamsAdamW, VarBuilder, VarMap};
use common::*;
use leancomm::ErrorKind::{Aborted, InvalidArgument, Mismatch, PeerLost};
use leancomm_candle::{ShardedAdamW, ShardedOptions};
use leancomm_tests::{Job, mentions, processes, raise, world};

#[test]
fn any_mix_of_variables_and_layers_trains_as_one_process_does() {
    for layout in ["a", "aa", "aab", "aaaa"] {
        Job::of(layout.len()).on(layout).run(|manager| {
            let comm = world(&manager);
            for kinds in ["vvv", "ggg", "rrr", "vgr", "rvg"] {
                let (expected, norms) = trained_alone(6, 0.1).unwrap();
                assert!(norms[0] > 0.1 && norms[1] < 0.1, "only some steps clip: {norms:?}");
                let options = ShardedOptions::from(ADAMW).clip_norm(0.1);
                let mut model = Sharded::new(&comm, kinds, F64, options).unwrap();
                for norm in norms {
                    assert!((model.step().unwrap() - norm).abs() < 1e-12);
                }
                assert_weights(&model.weights(), &expected, 1e-10);
            }
        });
    }
}

#[test]
fn weighted_losses_accumulate_to_the_mean_of_all_samples() {
    processes(3, |manager| {
        let comm = world(&manager);
        for kinds in ["vvv", "grg"] {
            let mut model = Sharded::new(&comm, kinds, F64, ADAMW).unwrap();
            for step in 0..3 {
                for (start, len) in
                    [[(0, 5), (5, 2)], [(7, 4), (0, 0)], [(0, 0), (11, 1)]][comm.rank()]
                {
                    let own = batch(step).narrow(0, start, len.max(1)).unwrap();
                    // What has no weight must not count, whatever it is.
                    let own = if len == 0 { (own * f64::NAN).unwrap() } else { own };
                    let loss = (len > 0 || kinds != "vvv").then(|| model.loss(&own).unwrap());
                    model.optimizer.backward_weighted(loss.as_ref(), len as f64).unwrap();
                }
                model.optimizer.step().unwrap();
            }
            assert_weights(&model.weights(), &trained_alone(3, f64::INFINITY).unwrap().0, 1e-10);
        }
    });
}

#[test]
fn master_weights_keep_updates_that_bf16_would_lose() {
    processes(2, |manager| {
        let (comm, vars) = (world(&manager), VarMap::new());
        let ones = |builder: VarBuilder<'_>| builder.get_with_hints(3, "ones", Init::Const(1.0));
        let adamw = ParamsAdamW { lr: 1e-3, weight_decay: 0.0, ..ADAMW };
        let (whole, mut optimizer) =
            (ones(builder(&vars, BF16)).unwrap(), ShardedAdamW::new(&comm, adamw).unwrap());
        optimizer.add_vars(&vars).unwrap();
        let layer = optimizer.add_layer(builder(&VarMap::new(), BF16).pp("layer"), ones).unwrap();
        for _ in 0..125 {
            let loss = (&whole + layer.gather().unwrap()).unwrap().sum_all().unwrap();
            optimizer.backward(&loss).and_then(|()| optimizer.step()).unwrap();
        }
        let expected = Tensor::full(0.875, 3, &Device::Cpu).unwrap();
        assert_eq!(
            [&whole, &layer.gather().unwrap()].map(|got| distance(got, &expected)),
            [0.0; 2]
        );
    });
}

#[test]
fn ranks_may_have_different_graphs_and_what_none_uses_is_left_alone() {
    processes(2, |manager| {
        let (comm, dtype) = (world(&manager), F64);
        let mut model = Sharded::new(&comm, "ggv", dtype, ADAMW).unwrap();
        let reference = vars(0, &[0, 1, 2], dtype);
        // Rank 1 has the sum in the other order, and only rank 0 uses a bias.
        let loss = |[first, second]: [Linear; 2], rank| -> Result<Tensor> {
            let [one, other] = [&first, &second].map(|it| it.weight().sin()?.sum_all());
            if rank == 0 { one? + other? + first.bias().unwrap().sum_all()? } else { other? + one? }
        };
        let layers = [0, 1].map(|at| model.layers[at].1.as_ref().unwrap().gather().unwrap());
        model.optimizer.backward(&loss(layers, comm.rank()).unwrap()).unwrap();
        model.optimizer.step().unwrap();

        let layers = || [0, 1].map(|at| linear(at, builder(&reference, dtype).pp(at)).unwrap());
        let mean = (loss(layers(), 0).unwrap() + loss(layers(), 1)).unwrap() / 2.0;
        AdamW::new(reference.all_vars(), ADAMW).unwrap().backward_step(&mean.unwrap()).unwrap();
        assert_weights(&model.weights(), &reference, 1e-12);
    });
}

#[test]
fn a_frozen_fp8_base_is_split_beside_lora_weights() {
    processes(3, |manager| {
        let base = |rank| random(rank, &[4, 4]).to_dtype(F8E4M3).unwrap();
        let tensors = [("base", base(manager.rank())), ("frozen", random(7, &[4, 4]))];
        let tensors = tensors.into_iter().chain([("lora", random(8, &[4, 4]))]);
        let tensors = tensors.map(|(name, tensor)| (name.to_owned(), tensor)).collect();
        let options =
            ShardedOptions::from(ADAMW).freeze(|name| name == "frozen").no_decay(|_| true);
        let mut optimizer = ShardedAdamW::new(&world(&manager), options).unwrap();
        let sum = |builder: VarBuilder<'_>| {
            let base = builder.get_with_hints_dtype((4, 4), "base", Init::default(), F8E4M3)?;
            base.to_dtype(F32)?.to_dtype(F64)?
                + builder.get((4, 4), "frozen")?
                + builder.get((4, 4), "lora")?
        };
        let source = VarBuilder::from_tensors(tensors, F64, &Device::Cpu);
        let layer = optimizer.add_layer(source, sum).unwrap();
        optimizer.backward(&layer.gather().unwrap().sum_all().unwrap()).unwrap();
        assert_eq!(optimizer.step().unwrap(), 4.0);
        if let Some(all) = optimizer.gather_weights(2).unwrap() {
            assert_eq!((all["base"].dtype(), distance(&all["base"], &base(0))), (F8E4M3, 0.0));
            assert_eq!(distance(&all["frozen"], &random(7, &[4, 4])), 0.0);
            assert!(distance(&all["lora"], &(random(8, &[4, 4]) - ADAMW.lr).unwrap()) < 1e-6);
        }
    });
}

#[test]
fn a_gradient_that_is_not_finite_changes_nothing() {
    processes(2, |manager| {
        let mut model = Sharded::new(&world(&manager), "vgv", F64, ADAMW).unwrap();
        let factor = [1.0, f64::INFINITY][manager.rank()];
        let loss = (model.loss(&batch(0)).unwrap() * factor).unwrap();
        model.optimizer.backward(&loss).unwrap();
        assert!(!model.optimizer.step().unwrap().is_finite());
        assert_eq!((model.optimizer.step().unwrap(), model.optimizer.steps()), (0.0, 0));
        model.step().unwrap();
        assert_weights(&model.weights(), &trained_alone(1, f64::INFINITY).unwrap().0, 1e-12);
    });
}

fn tied() -> VarMap {
    let (vars, var) = (VarMap::new(), Var::zeros(2, F64, &Device::Cpu).unwrap());
    vars.data().lock().unwrap().extend(["in", "out"].map(|name| (name.to_owned(), var.clone())));
    vars
}

#[test]
fn a_tied_variable_is_updated_once_and_keeps_its_names() {
    processes(2, |manager| {
        let (vars, mut optimizer) = (tied(), ShardedAdamW::new(&world(&manager), ADAMW).unwrap());
        optimizer.add_vars(&vars).unwrap();
        optimizer.backward(&vars.all_vars()[0]).and_then(|()| optimizer.step()).unwrap();
        let expected = Tensor::full(-ADAMW.lr, 2, &Device::Cpu).unwrap();
        assert!(distance(&vars.all_vars()[0], &expected) < 1e-6);
        optimizer.gather_weights(0).unwrap().inspect(|all| assert_weights(all, &vars, 0.0));
    });
}

#[test]
fn misuse_is_refused_and_not_trained_on() {
    processes(1, |manager| {
        type Misuse = fn(&mut Sharded, &leancomm_candle::Layer<Linear>) -> Result<()>;
        let cases: [(Misuse, &str); 9] = [
            (|model, _| model.loss(&batch(0))?.backward().map(drop), "need ShardedAdamW::backward"),
            (
                |model, layer| {
                    let stale = layer.gather()?;
                    model.step()?;
                    model.optimizer.backward(&stale.forward(&batch(0))?)
                },
                "gathered before the last step",
            ),
            (
                |model, layer| {
                    let dropout =
                        |it: &Linear, x: &_| candle_nn::ops::dropout(&it.forward(x)?, 0.5);
                    model.optimizer.backward(&layer.recomputed(&batch(0), dropout)?)
                },
                "another result",
            ),
            (
                |_, layer| {
                    let other = Var::ones((12, 7), F64, &Device::Cpu)?.into_inner();
                    layer.recomputed(&batch(0), move |it, x| it.forward(x)? + &other).map(drop)
                },
                "a gradient besides its input",
            ),
            (|model, _| model.optimizer.add_vars(&vars(0, &[0], F32)), "\"0.bias\" already"),
            (|model, _| model.optimizer.add_vars(&VarMap::new()), "no parameters"),
            (
                |model, _| {
                    let both = |it: VarBuilder<'_>| it.get(2, "in").and(it.get(2, "out"));
                    model.optimizer.add_layer(builder(&tied(), F64), both).map(drop)
                },
                "\"in\" and \"out\" are one variable",
            ),
            (
                |model, _| {
                    let norm = |it: VarBuilder<'_>| candle_nn::batch_norm(3, 1e-5, it);
                    model.optimizer.add_layer(builder(&VarMap::new(), F64), norm).map(drop)
                },
                "lose the updates of \"running_mean\"",
            ),
            (|model, _| model.optimizer.backward_weighted(Some(&batch(0)), -1.0), "weight is -1"),
        ];
        for (case, (misuse, text)) in cases.into_iter().enumerate() {
            let comm = manager.create(&case.to_string(), leancomm::Place::Cpu).unwrap();
            let mut model = Sharded::new(&comm, "ggg", F64, ADAMW).unwrap();
            let layer = model.layers[0].1.clone().unwrap();
            mentions(refusal(misuse(&mut model, &layer), InvalidArgument), text);
        }
        let bad = ShardedAdamW::new(&world(&manager), ParamsAdamW { beta2: 1.0, ..ADAMW });
        mentions(refusal(bad, InvalidArgument), "beta2 is 1");
    });
}

#[test]
fn a_rank_that_differs_is_named_with_its_call() {
    processes(3, |manager| {
        let (comm, is_odd) = (world(&manager), manager.rank() == 1);
        let blames = |outcome: Result<()>, text| {
            let error = refusal(outcome, Mismatch);
            assert_eq!(error.ranks(), [1]);
            mentions(error, text);
        };
        let options = ShardedOptions::from(ADAMW).clip_norm(if is_odd { 2.0 } else { 1.0 });
        blames(ShardedAdamW::new(&comm, options).map(drop), "rank 1: clip_norm: 2.0");
        let options = ShardedOptions::from(ADAMW).freeze(move |_| is_odd);
        blames(Sharded::new(&comm, "gvg", F64, options).map(drop), "[5] x f64, frozen");

        let mut model = Sharded::new(&comm, "ggg", F64, ADAMW).unwrap();
        model.optimizer.set_learning_rate(if is_odd { 0.5 } else { 0.25 });
        blames(model.step().map(drop), "learning rate");
        let layer = model.layers[usize::from(is_odd)].1.as_ref().unwrap();
        blames(layer.gather().map(drop), "Layer::gather of \"1\"");
    });
}

#[test]
fn a_rank_that_fails_or_dies_in_a_step_is_named() {
    for (job, kind) in [(Job::of(3), Aborted), (Job::of(3).doomed(2), PeerLost)] {
        job.run(|manager| {
            let mut model = Sharded::new(&world(&manager), "vvv", F64, ADAMW).unwrap();
            model.step().unwrap();
            match manager.rank() {
                2 if kind == PeerLost => raise(rustix::process::Signal::KILL),
                2 => _ = model.optimizer.backward_weighted(Some(&batch(0)), f64::NAN).unwrap_err(),
                _ => assert_eq!(refusal(model.step(), kind).ranks(), [2]),
            }
        });
    }
}
