//! Keeping the ranks' copies of a model the same.

use std::sync::PoisonError;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var};
use candle_nn::VarMap;
use leancomm::CommContext;
use leancomm_training::{Parameter, Plan};

use crate::error::{skip, wrap};
use crate::{in_place, storage};

/// Trains one model on all ranks of a context, each with its own part of the batch.
///
/// ```
/// # use candle_core::{DType, Device, Module, Tensor};
/// # use candle_nn::{Optimizer, SGD, VarBuilder, VarMap};
/// # use leancomm::{CommContextManager, Place};
/// # use leancomm_candle::DataParallel;
/// # let comm = CommContextManager::from_env()?.create("dp", Place::Cpu)?;
/// let vars = VarMap::new();
/// let model = candle_nn::linear(4, 1, VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu))?;
/// let parallel = DataParallel::new(&comm, &vars)?;
///
/// let loss = model.forward(&Tensor::ones((8, 4), DType::F32, &Device::Cpu)?)?.sqr()?.mean_all()?;
/// SGD::new(vars.all_vars(), 0.1)?.step(&parallel.backward(&loss)?)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct DataParallel {
    plan: Plan,
    /// In the order of their names.
    vars: Vec<Var>,
}

impl DataParallel {
    /// Checks that all ranks have the same names, shapes and types, and gives all the values of rank
    /// 0. It is a collective. Build the model first: later variables are not seen.
    pub fn new(comm: &CommContext, vars: &VarMap) -> Result<Self> {
        let vars = vars.data().lock().unwrap_or_else(PoisonError::into_inner).clone();
        Self::from_vars(comm, vars)
    }

    /// As [`new`](Self::new), for variables that are in no `VarMap`. Their order does not matter.
    pub fn from_vars(
        comm: &CommContext,
        vars: impl IntoIterator<Item = (impl AsRef<str>, Var)>,
    ) -> Result<Self> {
        let mut vars: Vec<_> = vars.into_iter().collect();
        vars.sort_by(|(one, _), (other, _)| one.as_ref().cmp(other.as_ref()));
        let parameters: Vec<_> = vars
            .iter()
            .map(|(name, var)| {
                Parameter::new(
                    name.as_ref(),
                    var.dims(),
                    var.dtype().as_str(),
                    var.dtype().size_in_bytes(),
                )
            })
            .collect();
        let plan = Plan::new(comm, &parameters).map_err(wrap)?;
        if vars.is_empty() {
            return Err(crate::error::invalid(
                "there are no variables; build the model before its DataParallel".to_owned(),
            ));
        }
        let this = Self { plan, vars: vars.into_iter().map(|(_, var)| var).collect() };
        this.broadcast(0).map(|()| this)
    }

    /// Gives all ranks the variables of `root`, such as running statistics or a loaded checkpoint.
    /// After a failure of the context the variables are unspecified on the other ranks.
    pub fn broadcast(&self, root: usize) -> Result<()> {
        let comm = self.plan.comm();
        self.vars.iter().try_for_each(|var| in_place::broadcast_in_place(comm, var, root))?;
        comm.sync_comm_stream().map_err(wrap)
    }

    /// `loss.backward()`, and then [`average`](Self::average).
    pub fn backward(&self, loss: &Tensor) -> Result<GradStore> {
        let mut gradients = loss.backward().inspect_err(|_| skip(self.plan.comm()))?;
        self.average(&mut gradients).map(|()| gradients)
    }

    /// Replaces each variable's gradient, in place, with the mean over all ranks. One that only some
    /// ranks have counts as zero on the others, and one that none has stays absent.
    ///
    /// It returns once the means are known to be good, on a GPU too.
    pub fn average(&self, gradients: &mut GradStore) -> Result<()> {
        let comm = self.plan.comm();
        let mut own: Vec<_> = self
            .vars
            .iter()
            .map(|var| gradients.get(var).filter(|_| var.dtype().is_float()).cloned())
            .collect();
        let buckets = self.plan.buckets(own.iter().map(Option::is_some)).map_err(wrap)?;

        // All before the first is averaged, so that no copy is made of a mean.
        let is_shared = shared_storages(&own);
        let mut writable = |&place: &usize| {
            let gradient = match own[place].take() {
                Some(gradient) if gradient.is_contiguous() && !is_shared[place] => gradient,
                other => {
                    let fresh = other.map_or_else(
                        || self.vars[place].zeros_like(),
                        |gradient| gradient.detach().force_contiguous(),
                    )?;
                    gradients.insert(&self.vars[place], fresh.clone());
                    fresh
                }
            };
            storage::check(comm, &gradient).map(|()| gradient)
        };
        let buckets: Result<Vec<Vec<_>>> =
            buckets.iter().map(|bucket| bucket.iter().map(&mut writable).collect()).collect();
        for bucket in buckets.inspect_err(|_| skip(comm))? {
            in_place::average_together(comm.group(), &bucket)?;
        }
        comm.sync_comm_stream().map_err(wrap)
    }
}

/// For each tensor, whether an earlier one has the same storage.
fn shared_storages(tensors: &[Option<Tensor>]) -> Vec<bool> {
    let address = |tensor: &Tensor| std::ptr::from_ref(&*tensor.storage_and_layout().0).addr();
    let mut storages: Vec<_> = tensors
        .iter()
        .enumerate()
        .filter_map(|(place, tensor)| Some((address(tensor.as_ref()?), place)))
        .collect();
    storages.sort_unstable();
    let mut is_shared = vec![false; tensors.len()];
    storages.windows(2).for_each(|pair| is_shared[pair[1].1] = pair[0].0 == pair[1].0);
    is_shared
}
