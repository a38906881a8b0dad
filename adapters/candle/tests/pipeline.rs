//! The 1F1B pipeline, against one process that has all stages.

mod common;

use std::cell::RefCell;

use candle_core::DType::{F64, U32};
use candle_core::{CpuStorage, CustomOp1, Device, Layout, Module, Result, Shape, Tensor};
use common::*;
use leancomm::ErrorKind::{Aborted, InvalidArgument, Mismatch};
use leancomm_candle::pipeline;
use leancomm_tests::{Job, mentions, processes, world};

/// Each has another number of rows. Some are too large to be sent before their receive is posted.
fn micro_batch(micro: usize) -> Tensor {
    random(micro, &[1 + 900 * micro, WIDTHS[0]])
}

#[test]
fn gradients_and_outputs_are_those_of_one_process() {
    for layout in ["a", "aa", "aab", "aaaa"] {
        Job::of(layout.len()).on(layout).run(|manager| {
            let (comm, vars) = (world(&manager), vars(0, &[0, 1, 2], F64));
            // Of four stages, one has no variables.
            let own = 3 * comm.rank() / comm.size()..3 * (comm.rank() + 1) / comm.size();
            let stage = |micro, input: Option<&Tensor>| {
                let layer = |x, at| linear(at, builder(&vars, F64).pp(at))?.forward(&x)?.tanh();
                let input = input.cloned().unwrap_or_else(|| micro_batch(micro));
                let output = own.clone().try_fold(input, layer)?;
                if comm.rank() + 1 == comm.size() { output.sqr()?.mean_all() } else { Ok(output) }
            };
            for count in [1, 2, 7] {
                let loss = |micro| loss_of(&builder(&vars, F64), &micro_batch(micro)).unwrap();
                let losses: Vec<_> = (0..count).map(loss).collect();
                let mean = Tensor::stack(&losses, 0).unwrap().mean_all().unwrap();
                let (loss, gradients) = pipeline::train(&comm, &Device::Cpu, count, stage).unwrap();
                assert!((loss - mean.to_scalar::<f64>().unwrap()).abs() < 1e-12);
                assert_eq!(gradients.get_ids().count(), 2 * own.len());
                let expected = mean.backward().unwrap();
                for &id in gradients.get_ids() {
                    let [got, expected] =
                        [&gradients, &expected].map(|all| all.get_id(id).unwrap());
                    assert!(distance(got, expected) < 1e-12);
                }

                let outputs = pipeline::infer(&comm, &Device::Cpu, count, stage).unwrap();
                assert_eq!(outputs.len(), if comm.rank() + 1 == comm.size() { count } else { 0 });
                assert!(outputs.iter().zip(&losses).all(|(got, loss)| distance(got, loss) == 0.0));
            }
        });
    }
}

thread_local!(static PASSES: RefCell<String> = const { RefCell::new(String::new()) });

/// The identity, which notes its passes.
struct Noted;

impl CustomOp1 for Noted {
    fn name(&self) -> &'static str {
        "noted"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        PASSES.with_borrow_mut(|passes| passes.push('F'));
        Ok((storage.clone(), layout.shape().clone()))
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        PASSES.with_borrow_mut(|passes| passes.push('B'));
        Ok(Some(gradient.clone()))
    }
}

#[test]
fn the_schedule_is_one_forward_one_backward() {
    processes(3, |manager| {
        let start = candle_core::Var::new(1f32, &Device::Cpu).unwrap();
        let stage = |_, input: Option<&Tensor>| input.unwrap_or(&start).apply_op1(Noted);
        pipeline::train(&world(&manager), &Device::Cpu, 5, stage).unwrap();
        assert_eq!(PASSES.take(), ["FFFBFBFBBB", "FFBFBFBFBB", "FBFBFBFBFB"][manager.rank()]);
    });
}

#[test]
fn integers_pass_between_stages_without_a_gradient() {
    processes(2, |manager| {
        let table = candle_core::Var::new(&[1.0, 2.0, 4.0], &Device::Cpu).unwrap();
        let stage = |micro, tokens: Option<&Tensor>| match tokens {
            None => Tensor::new(&[micro as f64], &Device::Cpu)?.to_dtype(U32),
            Some(tokens) => table.index_select(tokens, 0),
        };
        let (loss, gradients) = pipeline::train(&world(&manager), &Device::Cpu, 2, stage).unwrap();
        let gradient = gradients.get(&table).map(|it| it.to_vec1::<f64>().unwrap());
        assert_eq!((loss, gradient), (1.5, (manager.rank() == 1).then(|| vec![0.5, 0.5, 0.0])));
    });
}

#[test]
fn a_stage_that_fails_or_differs_is_named() {
    processes(3, |manager| {
        let (comm, rank) = (world(&manager), manager.rank());
        let stage = |micro, _: Option<&Tensor>| match (micro, rank) {
            (0..2, 2) => batch(0).sum_all(),
            _ => Ok(batch(0)),
        };
        let error = refusal(pipeline::train(&comm, &Device::Cpu, 4 + rank % 2, stage), Mismatch);
        mentions(error, "rank 1: 5 micro-batches");
        refusal(pipeline::train(&comm, &Device::Cpu, 0, stage), InvalidArgument);

        let outcome = pipeline::train(&comm, &Device::Cpu, 4, stage);
        match rank {
            2 => mentions(refusal(outcome, InvalidArgument), "a loss, and not [12, 3] x f64"),
            _ => assert_eq!(refusal(outcome, Aborted).ranks(), [2]),
        }
    });
}
