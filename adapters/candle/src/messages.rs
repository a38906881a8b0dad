//! Tensors from one rank to another.

use candle_core::{Result, Tensor};
use leancomm::CommContext;

use crate::call::Call;
use crate::shapes::{self, Header};
use crate::{in_place, storage};

/// Sends the tensor to the next [`recv_in_place`] from this rank on `peer`, and may wait for that.
pub fn send(comm: &CommContext, tensor: &Tensor, peer: usize) -> Result<()> {
    storage::check(comm, tensor)?;
    let tensor = storage::contiguous(&tensor.detach())?;
    if shapes::are_compared() {
        Call::Send(peer).run(comm, &Header::of(&tensor).encode(tensor.device())?, 0)?;
    }
    Call::Send(peer).run(comm, &tensor, 0).map(drop)
}

/// Fills `tensor`, [in place](crate::allreduce_in_place), with the next message from `peer`.
pub fn recv_in_place(comm: &CommContext, tensor: &Tensor, peer: usize) -> Result<()> {
    if shapes::are_compared() {
        let header = Tensor::zeros(Header::LEN, Header::DTYPE, tensor.device())?;
        in_place::recv(comm, &header, peer)?;
        Header::of(tensor).expect(comm, peer, &header)?;
    }
    in_place::recv(comm, tensor, peer)
}

/// Sends the tensor `to` one rank while it receives one like it `from` another, so that a ring of
/// ranks cannot deadlock. It has a gradient.
pub fn sendrecv(comm: &CommContext, tensor: &Tensor, to: usize, from: usize) -> Result<Tensor> {
    if shapes::are_compared() {
        let own = Header::of(tensor);
        let theirs = Call::Exchange(to, from).run(comm, &own.encode(tensor.device())?, 0)?;
        own.expect(comm, from, &theirs)?;
    }
    Call::Exchange(to, from).run(comm, tensor, 0)
}
