//! Keeping the ranks' copies of a model the same.

mod overlap;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var};
use candle_nn::VarMap;
use leancomm::CommContext;
use leancomm_training::Plan;

pub use overlap::Overlapped;

use crate::error::{invalid, skip, wrap};
use crate::{buckets, in_place, lock, storage};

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
    names: Vec<String>,
}

impl DataParallel {
    /// Checks that all ranks have the same names, shapes and types, and gives all the values of rank
    /// 0. It is a collective. Build the model first: later variables are not seen.
    pub fn new(comm: &CommContext, vars: &VarMap) -> Result<Self> {
        let vars = lock(vars.data()).clone();
        Self::from_vars(comm, vars)
    }

    /// As [`new`](Self::new), for variables that are in no `VarMap`. Their order does not matter.
    pub fn from_vars(
        comm: &CommContext,
        vars: impl IntoIterator<Item = (impl AsRef<str>, Var)>,
    ) -> Result<Self> {
        let mut vars: Vec<_> = vars.into_iter().collect();
        vars.sort_by(|(one, _), (other, _)| one.as_ref().cmp(other.as_ref()));
        let parameters: Vec<_> =
            vars.iter().map(|(name, var)| buckets::parameter(name.as_ref(), var)).collect();
        let plan = Plan::new(&comm.labelled("DataParallel::new"), &parameters).map_err(wrap)?;
        if vars.is_empty() {
            return Err(invalid(
                "there are no variables; build the model before its DataParallel".to_owned(),
            ));
        }
        let (names, vars) = vars.into_iter().map(|(name, var)| (name.as_ref().into(), var)).unzip();
        let this = Self { plan, vars, names };
        this.broadcast_on(this.plan.comm(), 0).map(|()| this)
    }

    /// Gives all ranks the variables of `root`, such as running statistics or a loaded checkpoint.
    /// After a failure of the context the variables are unspecified on the other ranks.
    pub fn broadcast(&self, root: usize) -> Result<()> {
        self.broadcast_on(&self.plan.comm().labelled("DataParallel::broadcast"), root)
    }

    fn broadcast_on(&self, comm: &CommContext, root: usize) -> Result<()> {
        self.vars.iter().try_for_each(|var| in_place::broadcast_in_place(comm, var, root))?;
        comm.sync_comm_stream().map_err(wrap)
    }

    /// `loss.backward()`, and then [`average`](Self::average).
    pub fn backward(&self, loss: &Tensor) -> Result<GradStore> {
        let mut gradients = loss.backward().inspect_err(|_| skip(self.plan.comm()))?;
        self.average(&mut gradients).map(|()| gradients)
    }

    /// As [`backward`](Self::backward), for the mean in which this rank's loss has `weight`, such as
    /// the length of its batch. A rank without a batch passes `None`, and its weight is ignored.
    ///
    /// The weight scales this rank's gradients. If a collective in the graph mixes the peers' into
    /// them, scale the loss instead.
    pub fn backward_weighted(&self, loss: Option<&Tensor>, weight: f64) -> Result<GradStore> {
        let gradients = loss.map(Tensor::backward).transpose();
        let mut gradients = gradients.inspect_err(|_| skip(self.plan.comm()))?.unwrap_or_default();
        let weight = if loss.is_some() { weight } else { 0.0 };
        self.average_weighted(&mut gradients, weight).map(|()| gradients)
    }

    /// Starts a step whose averaging overlaps its backward pass. It copies the variables.
    pub fn overlapped(&self) -> Result<Overlapped> {
        Overlapped::new(self)
    }

    /// Replaces each variable's gradient, in place, with the mean over all ranks. One that only some
    /// ranks have counts as zero on the others, and one that none has stays absent.
    ///
    /// It returns once the means are known to be good, on a GPU too.
    pub fn average(&self, gradients: &mut GradStore) -> Result<()> {
        let plan = self.plan.labelled("DataParallel::average");
        let own = self.gradients_in(gradients);
        let buckets = plan.buckets(own.iter().map(Option::is_some)).map_err(wrap)?;
        self.average_buckets(plan.comm(), &buckets, own, gradients)
    }

    /// As [`average`](Self::average), for the mean in which this rank's gradients have `weight`. With
    /// the weight 0 they are ignored, even if they are NaN.
    pub fn average_weighted(&self, gradients: &mut GradStore, weight: f64) -> Result<()> {
        let plan = self.plan.labelled("DataParallel::average_weighted");
        let has_gradient = self.gradients_in(gradients).into_iter().map(|own| own.is_some());
        let (buckets, factor) = plan.weighted_buckets(has_gradient, weight).map_err(wrap)?;
        for (var, own) in self.vars.iter().zip(self.gradients_in(gradients)) {
            match own {
                Some(_) if factor == 0.0 => _ = gradients.remove(var),
                Some(own) if factor != 1.0 => {
                    let scaled = (own.detach() * factor).inspect_err(|_| skip(plan.comm()))?;
                    gradients.insert(var, scaled);
                }
                _ => {}
            }
        }
        self.average_buckets(plan.comm(), &buckets, self.gradients_in(gradients), gradients)
    }

    fn gradients_in(&self, gradients: &GradStore) -> Vec<Option<Tensor>> {
        let own = |var: &Var| gradients.get(var).filter(|_| var.dtype().is_float()).cloned();
        self.vars.iter().map(own).collect()
    }

    fn average_buckets(
        &self,
        comm: &CommContext,
        buckets: &[Vec<usize>],
        mut own: Vec<Option<Tensor>>,
        gradients: &mut GradStore,
    ) -> Result<()> {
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
