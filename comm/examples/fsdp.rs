//! Fully sharded data-parallel training on one flat parameter buffer.
//!
//! Each rank updates only its shard of each layer. The next layer is gathered while this one computes,
//! and a layer's gradients are scattered while the one before it computes. Each rank checks its
//! shards against one process that has all the ranks' batches.

use std::ops::Range;

use leancomm::{CommContext, CommContextManager, HostBuffer, Place, ReduceOp, Result, Stream};

const LAYERS: usize = 4;
/// Each rank's share of a layer.
const SHARD: usize = 1 << 14;
const STEPS: usize = 3;
const RATE: f32 = 0.1;

fn batch(rank: usize, step: usize, width: usize) -> Vec<f32> {
    (0..width).map(|index| ((index + 5 * rank + step) % 11) as f32 / 11.0).collect()
}

fn first_parameters(width: usize) -> Vec<f32> {
    (0..LAYERS * width).map(|index| 0.5 + (index % 7) as f32 / 7.0).collect()
}

fn forward(weights: &[f32], input: &[f32]) -> Vec<f32> {
    weights.iter().zip(input).map(|(weight, x)| weight * x).collect()
}

/// The loss is half the sum of the squares, so the last output is its own gradient.
fn backward(weights: &[f32], input: &[f32], of_output: &[f32], of_weights: &mut [f32]) -> Vec<f32> {
    of_weights.copy_from_slice(&forward(input, of_output));
    forward(weights, of_output)
}

fn update(weights: &mut [f32], gradients: &[f32]) {
    weights.iter_mut().zip(gradients).for_each(|(weight, gradient)| *weight -= RATE * gradient);
}

fn layer(index: usize, width: usize) -> Range<usize> {
    index * width..(index + 1) * width
}

fn own_shard(comm: &CommContext, index: usize) -> Range<usize> {
    layer(index * comm.size() + comm.rank(), SHARD)
}

/// Returns the parameters, of which only this rank's shards are up to date.
fn train(comm: &CommContext) -> Result<Vec<f32>> {
    let (width, optimizer) = (SHARD * comm.size(), Stream::new(Place::Cpu)?);
    let mut parameters = HostBuffer::from(first_parameters(width));
    let mut gradients = HostBuffer::from(vec![0.0; LAYERS * width]);
    for step in 0..STEPS {
        let mut inputs = vec![batch(comm.rank(), step, width)];
        comm.allgather_in_place(&mut parameters.slice_mut(layer(0, width))?)?;
        for index in 0..LAYERS {
            if index + 1 < LAYERS {
                comm.allgather_in_place(&mut parameters.slice_mut(layer(index + 1, width))?)?;
            }
            // This waits for the layer's own gather, and not for the prefetch.
            inputs.push(forward(parameters.slice(layer(index, width))?.read()?, &inputs[index]));
        }
        let mut of_output = inputs[LAYERS].clone();
        for index in (0..LAYERS).rev() {
            let (weights, mut of_weights) =
                (parameters.slice(layer(index, width))?, gradients.slice_mut(layer(index, width))?);
            of_output = backward(weights.read()?, &inputs[index], &of_output, of_weights.write()?);
            comm.reduce_scatter_in_place(&mut of_weights, ReduceOp::Avg)?;
            let shard = own_shard(comm, index);
            let shards = (&mut parameters.slice_mut(shard.clone())?, &gradients.slice(shard)?);
            optimizer.launch_on(shards, |(weights, gradients)| update(weights, gradients))?;
        }
    }
    parameters.into_vec()
}

fn train_alone(ranks: usize) -> Vec<f32> {
    let width = SHARD * ranks;
    let (mut parameters, mut gradients) = (first_parameters(width), vec![0.0; LAYERS * width]);
    for step in 0..STEPS {
        let mut sums = vec![0.0; LAYERS * width];
        for rank in 0..ranks {
            let mut inputs = vec![batch(rank, step, width)];
            (0..LAYERS).for_each(|index| {
                inputs.push(forward(&parameters[layer(index, width)], &inputs[index]))
            });
            (0..LAYERS).rfold(inputs[LAYERS].clone(), |of_output, index| {
                let layer = layer(index, width);
                backward(
                    &parameters[layer.clone()],
                    &inputs[index],
                    &of_output,
                    &mut gradients[layer],
                )
            });
            sums.iter_mut().zip(&gradients).for_each(|(sum, gradient)| *sum += gradient);
        }
        update(&mut parameters, &sums.iter().map(|sum| sum / ranks as f32).collect::<Vec<_>>());
    }
    parameters
}

fn main() -> Result<()> {
    let comm = CommContextManager::from_env()?.create("fsdp", Place::Cpu)?;
    let (sharded, alone) = (train(&comm)?, train_alone(comm.size()));
    // Across hosts the gradients are summed in another order.
    let mut own = (0..LAYERS).flat_map(|index| own_shard(&comm, index));
    assert!(own.all(|index| (sharded[index] - alone[index]).abs() <= 1e-4 * alone[index].abs().max(1.0)));
    println!("rank {}: after {STEPS} steps its shards are those of one process", comm.rank());
    Ok(())
}
