//! Entering and leaving the part of a model whose weights are split among the ranks.
//!
//! Outside that part all ranks hold the same activations, and compute the same loss. With these
//! functions at its edges, every weight gets the gradient of that one loss.
//!
//! | Layer | Its input | Its output |
//! |---|---|---|
//! | Split by its outputs | [`replicate`] | A shard, or [`join_shards`] |
//! | Split by its inputs | A shard, or [`take_shard`] | [`sum_partials`], and then the bias |

use candle_core::shape::Dim;
use candle_core::{Result, Tensor};
use leancomm::{CommContext, ReduceOp};

use crate::backward_order::{Position, Run, Series};
use crate::call::{Call, share};
use crate::error::wrap;
use crate::hook::{self, Value};
use crate::{bytes, lock};

/// The tensor itself. Its gradient is the sum of all ranks' gradients.
///
/// It is a collective, although only its backward pass communicates: all ranks call it in one order.
pub fn replicate(comm: &CommContext, tensor: &Tensor) -> Result<Tensor> {
    if !tensor.track_op() {
        return Ok(tensor.clone());
    }
    let (comm, position) = (comm.clone(), Position::next(comm, Series::Collectives));
    let run = position.join_run(tensor);
    hook::derived(tensor, Value::copy_of(tensor)?, move |[input, _, gradient]| {
        let comm = position.handle(&comm, "replicate");
        check_input(&comm, input, &run)?;
        Call::Allreduce(ReduceOp::Sum).run_backward(&comm, gradient)
    })
}

/// Within a run, nothing in the forward pass shows that the ranks have made their calls in one order.
/// So this fails if a peer is at what this rank knows as another input of the run.
fn check_input(comm: &CommContext, input: &Tensor, run: &Run) -> Result<()> {
    let mut alike = lock(run).clone();
    alike.retain(|other| other.elem_count() == input.elem_count());
    // By age, which candle shows only as text.
    alike.sort_by_cached_key(|tensor| format!("{:020?}", tensor.id()));
    alike.dedup_by_key(|tensor| tensor.id());
    if alike.len() < 2 {
        return Ok(());
    }
    // An input is known by its values, and among those with equal values by its age.
    let checksums = alike.iter().map(bytes::checksum).collect::<Result<Vec<_>>>()?;
    let name = |at: usize| {
        [checksums[at], checksums[..at].iter().filter(|&&it| it == checksums[at]).count() as u32]
    };
    let own = name(alike.iter().position(|it| it.id() == input.id()).expect("it is in its run"));
    let all = comm.allgather_vec(&own).map_err(wrap)?;
    if all.iter().all(|theirs| *theirs == own) {
        return Ok(());
    }
    // Values that merely differ among the ranks are no sign of another order.
    let is_another =
        |theirs: &Vec<u32>| *theirs != own && (0..alike.len()).any(|at| *theirs == name(at));
    let verdicts = comm.allgather_vec(&[u8::from(all.iter().any(is_another))]).map_err(wrap)?;
    if !verdicts.concat().contains(&1) {
        return Ok(());
    }
    let which = format!("tensor {} with the checksum {:08x}", own[1] + 1, own[0]);
    leancomm_training::agree(comm, "the order of their calls to replicate", &which).map_err(wrap)
}

/// The sum of all ranks' tensors. The gradient passes through unchanged.
pub fn sum_partials(comm: &CommContext, tensor: &Tensor) -> Result<Tensor> {
    Call::SumOfPartials.run(comm, tensor, 0)
}

/// All ranks' tensors, joined along `dim`. Each rank's gradient is its share of the result's.
pub fn join_shards(comm: &CommContext, tensor: &Tensor, dim: impl Dim) -> Result<Tensor> {
    Call::JoinOfShards.run(comm, tensor, dim)
}

/// This rank's share along `dim`. The gradient is all ranks' shares of it, joined.
pub fn take_shard(comm: &CommContext, tensor: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let dim = dim.to_index(tensor.shape(), "take_shard")?;
    let len = share(comm, tensor.dim(dim)?)?;
    replicate(comm, tensor)?.narrow(dim, comm.rank() * len, len)
}
