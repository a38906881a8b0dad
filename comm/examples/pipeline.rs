//! A pipeline with the 1F1B schedule: each rank is a stage with one layer.
//!
//! A stage posts all its receives ahead, and never waits for a send, so the schedule cannot deadlock
//! at any size of activation. Each rank checks its gradient against one process that runs all stages.

use leancomm::{CommContext, CommContextManager, HostBuffer, Place, Result};

const MICROBATCHES: usize = 8;
const WIDTH: usize = 1 << 16;
const ACTIVATIONS: u32 = 1;
const GRADIENTS: u32 = 2;

fn weight(stage: usize) -> f32 {
    1.0 + 1.0 / (2 + stage) as f32
}

fn input(microbatch: usize) -> Vec<f32> {
    (0..WIDTH).map(|index| ((index + 7 * microbatch) % 13) as f32 / 13.0 - 0.5).collect()
}

fn forward(weight: f32, input: &[f32]) -> Vec<f32> {
    input.iter().map(|x| (weight * x).tanh()).collect()
}

/// Returns the gradients of the weight and of the input. For the loss, half the sum of the squares,
/// the last stage's output is its own gradient.
fn backward(weight: f32, input: &[f32], of_output: &[f32]) -> (f32, Vec<f32>) {
    let slopes = forward(weight, input).into_iter().zip(of_output).map(|(y, g)| g * (1.0 - y * y));
    let slopes: Vec<_> = slopes.collect();
    (
        slopes.iter().zip(input).map(|(slope, x)| slope * x).sum(),
        slopes.iter().map(|slope| slope * weight).collect(),
    )
}

/// Returns the gradient of this stage's weight.
fn run_stage(comm: &CommContext) -> Result<f32> {
    let (stage, last, weight) = (comm.rank(), comm.size() - 1, weight(comm.rank()));
    let [mut inputs, mut gradients] =
        [(); 2].map(|()| HostBuffer::from(vec![0.0; MICROBATCHES * WIDTH]));
    let part = |microbatch: usize| microbatch * WIDTH..(microbatch + 1) * WIDTH;
    for microbatch in 0..MICROBATCHES {
        match stage {
            0 => inputs.slice_mut(part(microbatch))?.write()?.copy_from_slice(&input(microbatch)),
            _ => {
                _ = comm.irecv(&mut inputs.slice_mut(part(microbatch))?, stage - 1, ACTIVATIONS)?
            }
        }
        if stage < last {
            comm.irecv(&mut gradients.slice_mut(part(microbatch))?, stage + 1, GRADIENTS)?;
        }
    }

    // Each stage runs as many forward passes ahead as there are stages after it.
    let (ahead, mut total, mut sends) = (last - stage, 0.0, Vec::new());
    for step in 0..MICROBATCHES + ahead {
        if step < MICROBATCHES {
            let output = forward(weight, inputs.slice(part(step))?.read()?); // waits for this one only
            if stage < last {
                sends.push(comm.isend(&HostBuffer::from(output), stage + 1, ACTIVATIONS)?);
            } else {
                gradients.slice_mut(part(step))?.write()?.copy_from_slice(&output);
            }
        }
        if let Some(part) = step.checked_sub(ahead).map(part) {
            let (of_weight, of_input) = backward(
                weight,
                inputs.slice(part.clone())?.read()?,
                gradients.slice(part)?.read()?,
            );
            total += of_weight;
            if stage > 0 {
                sends.push(comm.isend(&HostBuffer::from(of_input), stage - 1, GRADIENTS)?);
            }
        }
    }
    sends.iter().try_for_each(|send| send.synchronize())?;
    Ok(total)
}

/// The gradients of all stages' weights.
fn run_alone(stages: usize) -> Vec<f32> {
    let mut totals = vec![0.0; stages];
    for microbatch in 0..MICROBATCHES {
        let mut inputs = vec![input(microbatch)];
        (0..stages).for_each(|stage| inputs.push(forward(weight(stage), &inputs[stage])));
        (0..stages).rfold(inputs[stages].clone(), |of_output, stage| {
            let (of_weight, of_input) = backward(weight(stage), &inputs[stage], &of_output);
            totals[stage] += of_weight;
            of_input
        });
    }
    totals
}

fn main() -> Result<()> {
    let manager = CommContextManager::from_env()?;
    let comm = manager.create("pipeline", Place::Cpu)?;
    let gradient = run_stage(&comm)?;
    assert_eq!(gradient, run_alone(comm.size())[comm.rank()]);
    println!("stage {}: the gradient is {gradient}, as in one process", comm.rank());
    manager.remove("pipeline")
}
