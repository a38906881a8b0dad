//! Giving a module the values of one rank.

use std::any::Any;
use std::collections::HashMap;
use std::hash::BuildHasher;

use burn::module::{Module, ModuleMapper, Param, ParamId};
use burn::tensor::{Bool, Int, Tensor, TensorData};
use leancomm::{CommContext, Result};

use crate::{on_device, on_host};

struct Broadcast<'a> {
    comm: &'a CommContext,
    root: usize,
    /// What each tensor has become, by its id, its need for a gradient, and a digest of its data.
    done: HashMap<(ParamId, bool, u64), Box<dyn Any>>,
    outcome: Result<()>,
}

impl Broadcast<'_> {
    /// `rebuild` gets the root's data, where that differs from this rank's.
    fn map<T: Clone + 'static>(
        &mut self,
        (id, needs_gradient): (ParamId, bool),
        tensor: T,
        read: impl FnOnce(&T) -> Result<TensorData>,
        rebuild: impl FnOnce(T, TensorData) -> T,
    ) -> T {
        let received = self.outcome.clone().and_then(|()| read(&tensor)).and_then(|own| {
            let (mut bytes, shape, dtype) = own.clone().into_parts();
            self.comm.broadcast(&mut bytes[..], self.root)?;
            Ok((own, TensorData::from_bytes(bytes, shape, dtype)))
        });
        let Ok((own, roots)) = received.map_err(|error| self.outcome = Err(error)) else {
            return tensor;
        };
        // A tied parameter stays one tensor. A transposed, frozen or lagging copy has the same id too.
        let digest =
            self.done.hasher().hash_one((&own.shape()[..], own.as_bytes(), roots.as_bytes()));
        let key = (id, needs_gradient, digest);
        if let Some(twin) = self.done.get(&key).and_then(|twin| twin.downcast_ref::<T>()) {
            return twin.clone();
        }
        let tensor =
            if own.as_bytes() == roots.as_bytes() { tensor } else { rebuild(tensor, roots) };
        self.done.insert(key, Box::new(tensor.clone()));
        tensor
    }
}

impl ModuleMapper for Broadcast<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let (id, needs_gradient, comm) = (param.id, param.is_require_grad(), self.comm);
        let rebuild =
            |old: Tensor<D>, data| on_device(data, &old.device()).set_require_grad(needs_gradient);
        param.map(|tensor| {
            self.map(
                (id, needs_gradient),
                tensor,
                |tensor| on_host(comm, tensor.try_to_data()),
                rebuild,
            )
        })
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        let (id, comm) = (param.id, self.comm);
        let rebuild =
            |old: Tensor<D, Int>, data| Tensor::from_data(data, (&old.device(), old.dtype()));
        param.map(|tensor| {
            self.map((id, false), tensor, |tensor| on_host(comm, tensor.try_to_data()), rebuild)
        })
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        let (id, comm) = (param.id, self.comm);
        let rebuild =
            |old: Tensor<D, Bool>, data| Tensor::from_data(data, (&old.device(), old.dtype()));
        param.map(|tensor| {
            self.map((id, false), tensor, |tensor| on_host(comm, tensor.try_to_data()), rebuild)
        })
    }
}

pub fn run<M: Module>(comm: &CommContext, module: M, root: usize) -> Result<M> {
    // Running states hold each thread's last update aside, and this takes those in.
    drop(module.valid());
    let mut broadcast = Broadcast { comm, root, done: HashMap::new(), outcome: Ok(()) };
    let module = module.map(&mut broadcast);
    broadcast.outcome.map(|()| module)
}
