//! A model that is cut into stages, one on each rank.
//!
//! A stage is a closure. It gets the number of a micro-batch, and the previous rank's output, or `None`
//! on the first rank. Outputs may differ in shape and type from one micro-batch to the next.
//!
//! On a GPU the context must be `concurrent`. If a stage fails, its rank aborts the context.
//!
//! ```
//! # use candle_core::{DType, Device, Module, Tensor};
//! # use candle_nn::{Optimizer, SGD, VarBuilder, VarMap};
//! # use leancomm::{CommContextManager, Place};
//! # let comm = CommContextManager::from_env()?.create("stages", Place::Cpu)?;
//! # let inputs = Tensor::ones((32, 4), DType::F32, &Device::Cpu)?.chunk(8, 0)?;
//! let vars = VarMap::new();
//! let layer = candle_nn::linear(4, 4, VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu))?;
//! let (loss, gradients) = leancomm_candle::pipeline::train(&comm, &Device::Cpu, 8, |micro, input| {
//!     let output = layer.forward(input.unwrap_or(&inputs[micro]))?;
//!     if comm.rank() + 1 == comm.size() { output.sqr()?.mean_all() } else { output.relu() }
//! })?;
//! SGD::new(vars.all_vars(), 0.1)?.step(&gradients)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::collections::VecDeque;

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor, Var};
use leancomm::{CommContext, Event};

use crate::error::{invalid, or_abort, wrap};
use crate::shapes::Header;
use crate::staging::{Call, Staging};
use crate::{hook, storage};

/// Far from the tags that a program would choose for its own messages.
const TAG: u32 = u32::from_be_bytes(*b"pipe");

/// One rank's messages. No send waits, so no order of them can deadlock.
struct Neighbours<'a> {
    comm: CommContext,
    device: &'a Device,
    /// On a GPU, dropping a buffer would make candle's stream wait for its send.
    sends: VecDeque<(Event, Staging)>,
}

impl<'a> Neighbours<'a> {
    fn meet(comm: &CommContext, name: &str, device: &'a Device, count: usize) -> Result<Self> {
        let comm = comm.labelled(name);
        leancomm_training::agree(&comm, name, &format!("{count} micro-batches")).map_err(wrap)?;
        Ok(Self { comm, device, sends: VecDeque::new() })
    }

    fn next(&self) -> Option<usize> {
        Some(self.comm.rank() + 1).filter(|&next| next < self.comm.size())
    }

    fn send(&mut self, tensor: &Tensor, peer: usize) -> Result<()> {
        storage::check(&self.comm, tensor)?;
        self.end_sends(self.sends.iter().take_while(|(send, _)| send.is_done()).count())?;
        let mut message = Staging::copy_of(tensor)?;
        let send = message.queue(&self.comm, Call::Send { peer, tag: TAG })?;
        self.sends.extend(send.map(|send| (send, message)));
        Ok(())
    }

    fn recv(&self, Header { dtype, shape }: Header, peer: usize) -> Result<Tensor> {
        let mut message = Staging::zeros(shape.elem_count(), dtype, self.device)?;
        if let Some(arrival) = message.queue(&self.comm, Call::Recv { peer, tag: TAG })? {
            arrival.synchronize().map_err(wrap)?;
        }
        message.tensor(0, shape)
    }

    fn recv_input(&self) -> Result<Option<Tensor>> {
        let Some(previous) = self.comm.rank().checked_sub(1) else { return Ok(None) };
        let header = Header { dtype: Header::DTYPE, shape: Header::LEN.into() };
        self.recv(Header::decode(&self.recv(header, previous)?)?, previous).map(Some)
    }

    fn send_output(&mut self, output: &Tensor, next: usize) -> Result<()> {
        self.send(&Header::of(output).encode(self.device)?, next)?;
        self.send(output, next)
    }

    /// Waits for the oldest `count`.
    fn end_sends(&mut self, count: usize) -> Result<()> {
        self.sends.drain(..count).try_for_each(|(send, _kept)| send.synchronize()).map_err(wrap)
    }

    fn finish(&mut self) -> Result<()> {
        self.end_sends(self.sends.len())
    }
}

/// A micro-batch between its forward and its backward pass.
struct Open {
    /// If it needs a gradient.
    input: Option<Tensor>,
    output: Tensor,
}

fn forward(
    neighbours: &mut Neighbours<'_>,
    stage: impl FnOnce(Option<&Tensor>) -> Result<Tensor>,
) -> Result<Open> {
    let input = match neighbours.recv_input()? {
        Some(input) if input.dtype().is_float() => Some(Var::from_tensor(&input)?.into_inner()),
        input => input,
    };
    let output = stage(input.as_ref())?;
    match neighbours.next() {
        Some(next) => neighbours.send_output(&output, next)?,
        None if output.elem_count() == 1 && output.dtype().is_float() => {}
        None => {
            let found = Header::of(&output);
            return Err(invalid(format!("the last stage must return a loss, and not {found}")));
        }
    }
    Ok(Open { input: input.filter(Tensor::is_variable), output })
}

/// Adds the gradients of this stage's variables to `sums`.
fn backward(
    neighbours: &mut Neighbours<'_>,
    Open { input, output }: Open,
    share: f64,
    sums: &mut GradStore,
) -> Result<()> {
    let start = match neighbours.next() {
        None => (output * share)?,
        Some(_) if output.dtype().is_int() => output.detach(),
        Some(next) => hook::seeded(&output, &neighbours.recv(Header::of(&output), next)?)?,
    };
    let (mut all, mut own) = (start.backward()?, GradStore::default());
    if let Some(input) = input {
        let gradient = all.remove(&input).map_or_else(|| input.zeros_like(), Ok)?;
        neighbours.send(&gradient, neighbours.comm.rank() - 1)?;
    }
    // candle also keeps gradients for constants, such as masks.
    for node in start.sorted_nodes() {
        if let Some(gradient) = all.remove(node) {
            own.insert(node, gradient.detach());
        }
    }
    sums.extend(own)
}

/// Runs `micro_batches` forward and backward through all stages, with the 1F1B schedule. It is a
/// collective. The last rank's stage returns the micro-batch's loss.
///
/// Returns the mean of those losses on all ranks, and its gradients for this rank's variables. Rank
/// `r` of `n` holds the activations of at most `n - r` micro-batches at a time.
pub fn train(
    comm: &CommContext,
    device: &Device,
    micro_batches: usize,
    mut stage: impl FnMut(usize, Option<&Tensor>) -> Result<Tensor>,
) -> Result<(f64, GradStore)> {
    let mut neighbours = Neighbours::meet(comm, "pipeline::train", device, micro_batches)?;
    if micro_batches == 0 {
        return Err(invalid("pipeline::train needs at least one micro-batch"));
    }
    or_abort(comm, || {
        let (share, most_open) = (1.0 / micro_batches as f64, comm.size() - comm.rank());
        let (mut open, mut sums, mut losses) = (VecDeque::new(), GradStore::default(), Vec::new());
        for micro in 0..micro_batches {
            let latest = forward(&mut neighbours, |input| stage(micro, input))?;
            if neighbours.next().is_none() {
                losses.push(latest.output.detach().to_dtype(DType::F64)?.reshape(())?);
            }
            open.push_back(latest);
            if open.len() == most_open {
                let oldest = open.pop_front().expect("one is open");
                backward(&mut neighbours, oldest, share, &mut sums)?;
            }
        }
        for oldest in open {
            backward(&mut neighbours, oldest, share, &mut sums)?;
        }
        neighbours.finish()?;
        let mut losses = losses.iter().map(Tensor::to_scalar::<f64>).collect::<Result<Vec<_>>>()?;
        neighbours.comm.broadcast_vec(&mut losses, comm.size() - 1).map_err(wrap)?;
        Ok((losses.iter().sum::<f64>() * share, sums))
    })
}

/// Runs `micro_batches` forward through all stages, and keeps no graph. It is a collective. Returns the
/// last stage's outputs on the last rank, and none on the others.
pub fn infer(
    comm: &CommContext,
    device: &Device,
    micro_batches: usize,
    mut stage: impl FnMut(usize, Option<&Tensor>) -> Result<Tensor>,
) -> Result<Vec<Tensor>> {
    /// A fast stage must not pile up its outputs before a slow one.
    const MOST_OPEN_SENDS: usize = 4;
    let mut neighbours = Neighbours::meet(comm, "pipeline::infer", device, micro_batches)?;
    or_abort(comm, || {
        let mut outputs = Vec::new();
        for micro in 0..micro_batches {
            let output = stage(micro, neighbours.recv_input()?.as_ref())?.detach();
            match neighbours.next() {
                Some(next) => neighbours.send_output(&output, next)?,
                None => outputs.push(output),
            }
            neighbours.end_sends(neighbours.sends.len().saturating_sub(MOST_OPEN_SENDS))?;
        }
        neighbours.finish().map(|()| outputs)
    })
}
