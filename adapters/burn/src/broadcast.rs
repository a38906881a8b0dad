//! Giving a module the values of one rank.

use std::any::Any;
use std::collections::{HashMap, HashSet};
use std::hash::BuildHasher;

use burn::module::{Module, ModuleMapper, Param, ParamId, list_param_ids};
use burn::tensor::kind::Autodiff;
use burn::tensor::{Bool, DType, Int, Tensor, TensorData};
use leancomm::{CommContext, Place, Result};

use crate::error::invalid;
use crate::transfer::host::{download, upload};
use crate::transfer::{self, Call, Operand};

struct Broadcast<'a> {
    comm: &'a CommContext,
    root: usize,
    /// The ids that more than one of the module's tensors have.
    tied: HashSet<ParamId>,
    /// What each tensor has become, by its id, its need for a gradient, and a digest of its data.
    done: HashMap<(ParamId, bool, u64), Box<dyn Any>>,
    outcome: Result<()>,
}

impl Broadcast<'_> {
    /// `finish` makes a parameter's value of a new tensor.
    fn map<const D: usize, K: Autodiff + 'static>(
        &mut self,
        (id, needs_gradient): (ParamId, bool),
        own: Tensor<D, K>,
        finish: impl FnOnce(Tensor<D, K>) -> Tensor<D, K>,
    ) -> Tensor<D, K> {
        // Only the host can compare tied tensors bit by bit, or take a quantized one apart.
        let needs_host = self.comm.place() == Place::Cpu
            || self.tied.contains(&id)
            || matches!(own.dtype(), DType::QFloat(_));
        let roots = self.outcome.clone().and_then(|()| {
            if needs_host {
                self.through_host((id, needs_gradient), own.clone(), finish)
            } else {
                self.on_device(own.clone(), finish)
            }
        });
        roots.map_err(|error| self.outcome = Err(error)).unwrap_or(own)
    }

    fn on_device<const D: usize, K: Autodiff + 'static>(
        &self,
        own: Tensor<D, K>,
        finish: impl FnOnce(Tensor<D, K>) -> Tensor<D, K>,
    ) -> Result<Tensor<D, K>> {
        let operand = Operand::of(self.comm, own.clone()).inspect_err(|_| self.comm.abort())?;
        let flat = transfer::run(self.comm, &Call::Broadcast(self.root), vec![operand])?.remove(0);
        Ok(finish(transfer::unflatten(flat, own.shape())))
    }

    fn through_host<const D: usize, K: Autodiff + 'static>(
        &mut self,
        (id, needs_gradient): (ParamId, bool),
        tensor: Tensor<D, K>,
        finish: impl FnOnce(Tensor<D, K>) -> Tensor<D, K>,
    ) -> Result<Tensor<D, K>> {
        let own = download(self.comm, tensor.clone())?;
        let (mut bytes, shape, dtype) = own.clone().into_parts();
        if self.comm.place() == Place::Cpu {
            self.comm.broadcast(&mut bytes[..], self.root)?;
        } else {
            let mut roots = bytes.to_vec();
            self.comm.broadcast_vec(&mut roots, self.root)?;
            if roots.len() != bytes.len() {
                self.comm.abort();
                return Err(invalid(self.comm, "a tensor differs in size from that of the root"));
            }
            bytes.copy_from_slice(&roots);
        }
        let roots = TensorData::from_bytes(bytes, shape, dtype);

        // A tied parameter stays one tensor. A transposed, frozen or lagging copy has the same id too.
        let digest =
            self.done.hasher().hash_one((&own.shape()[..], own.as_bytes(), roots.as_bytes()));
        let key = (id, needs_gradient, digest);
        if let Some(twin) = self.done.get(&key).and_then(|twin| twin.downcast_ref::<Tensor<D, K>>())
        {
            return Ok(twin.clone());
        }
        let tensor = if own.as_bytes() == roots.as_bytes() {
            tensor
        } else {
            finish(upload(roots, &tensor.device()))
        };
        self.done.insert(key, Box::new(tensor.clone()));
        Ok(tensor)
    }
}

impl ModuleMapper for Broadcast<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let (id, needs_gradient) = (param.id, param.is_require_grad());
        let finish = |new: Tensor<D>| new.set_require_grad(needs_gradient);
        param.map(|tensor| self.map((id, needs_gradient), tensor, finish))
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        let id = param.id;
        param.map(|tensor| self.map((id, false), tensor, |new| new))
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        let id = param.id;
        param.map(|tensor| self.map((id, false), tensor, |new| new))
    }
}

pub fn run<M: Module>(comm: &CommContext, module: M, root: usize) -> Result<M> {
    // Running states hold each thread's last update aside, and this takes those in.
    drop(module.valid());
    let mut seen = HashSet::new();
    let tied = list_param_ids(&module).into_iter().filter(|&id| !seen.insert(id)).collect();
    let mut broadcast = Broadcast { comm, root, tied, done: HashMap::new(), outcome: Ok(()) };
    let module = module.map(&mut broadcast);
    broadcast.outcome.map(|()| module)
}
