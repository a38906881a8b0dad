//! Giving a module the values of one rank.

use std::any::Any;
use std::collections::HashMap;

use burn::module::{Module, ModuleMapper, Param, ParamId};
use burn::tensor::{Bool, Int, Tensor, TensorData};
use leancomm::{CommContext, Result};

use crate::on_host;

struct Broadcast<'a> {
    comm: &'a CommContext,
    root: usize,
    /// A parameter that is in several places stays one tensor.
    done: HashMap<ParamId, Box<dyn Any>>,
    outcome: Result<()>,
}

impl Broadcast<'_> {
    /// `rebuild` gets the root's data, as bytes of any type, where that differs from this rank's.
    fn map<T: Clone + 'static>(
        &mut self,
        id: ParamId,
        tensor: T,
        read: impl FnOnce(&T) -> Result<TensorData>,
        rebuild: impl FnOnce(T, TensorData) -> T,
    ) -> T {
        if let Some(done) = self.done.get(&id).and_then(|done| done.downcast_ref::<T>()) {
            return done.clone();
        }
        let received = self.outcome.clone().and_then(|()| read(&tensor)).and_then(|own| {
            let (mut bytes, shape, dtype) = own.clone().into_parts();
            self.comm.broadcast(&mut bytes[..], self.root)?;
            Ok((&bytes[..] != own.as_bytes()).then(|| TensorData::from_bytes(bytes, shape, dtype)))
        });
        let tensor = match received {
            Ok(Some(data)) => rebuild(tensor, data),
            other => {
                self.outcome = other.map(drop);
                tensor
            }
        };
        self.done.insert(id, Box::new(tensor.clone()));
        tensor
    }
}

macro_rules! map_kinds {
    ($($method:ident: $tensor:ty, $finish:expr;)*) => {$(
        fn $method<const D: usize>(&mut self, param: Param<$tensor>) -> Param<$tensor> {
            let (id, comm) = (param.id, self.comm);
            let rebuild = |old: $tensor, data: TensorData| {
                let dtype = data.dtype();
                $finish(<$tensor>::from_data(data, (&old.device(), dtype)), old)
            };
            param.map(|tensor| self.map(id, tensor, |tensor| on_host(comm, tensor.try_to_data()), rebuild))
        }
    )*};
}

impl ModuleMapper for Broadcast<'_> {
    map_kinds! {
        map_float: Tensor<D>, |new: Tensor<D>, old: Tensor<D>| new.set_require_grad(old.is_require_grad());
        map_int: Tensor<D, Int>, |new, _| new;
        map_bool: Tensor<D, Bool>, |new, _| new;
    }
}

pub fn run<M: Module>(comm: &CommContext, module: M, root: usize) -> Result<M> {
    let mut broadcast = Broadcast { comm, root, done: HashMap::new(), outcome: Ok(()) };
    let module = module.map(&mut broadcast);
    broadcast.outcome.map(|()| module)
}
