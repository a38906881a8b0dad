//! Averaging running states, such as batch norm's, which each rank updates from its own batches.

use std::collections::HashSet;

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::Tensor;
use leancomm::Result;
use leancomm_training::Plan;

use crate::averaging;

struct Empty;

impl ModuleMapper for Empty {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|tensor| Tensor::empty([0; D], &tensor.device()))
    }
}

struct FindEmpty(HashSet<ParamId>);

impl ModuleVisitor for FindEmpty {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if param.dims() == [0; D] {
            self.0.insert(param.id);
        }
    }
}

/// A visitor cannot tell a running state from a frozen parameter, but only the state is shared
/// between a module and its clone. So this empties a clone of a copy, and looks at the copy.
pub fn ids(module: &impl Module) -> HashSet<ParamId> {
    // The copy has states of its own. Making it also takes in the module's pending updates.
    let copy = module.valid();
    drop(copy.clone().map(&mut Empty));
    let mut found = FindEmpty(HashSet::new());
    copy.visit(&mut found);
    found.0
}

/// The values go where gradients would, to be averaged as those are.
struct States {
    ids: HashSet<ParamId>,
    values: GradientsParams,
}

impl ModuleVisitor for States {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if self.ids.contains(&param.id) {
            self.values.register(param.id, param.val().without_autodiff());
        }
    }
}

impl ModuleMapper for States {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Some(mean) = self.values.get::<D>(param.id) else { return param };
        param.map(|old| match old.gradient_checkpointing_strategy() {
            Some(strategy) => mean.autodiff().with_gradient_checkpointing_strategy(strategy),
            None => mean,
        })
    }
}

/// Gives the states of `module`, and so of all its clones, their weighted mean over the ranks.
pub fn average(plan: &Plan, module: impl Module, weight: f64) -> Result<()> {
    let mut states = States { ids: ids(&module), values: GradientsParams::new() };
    module.visit(&mut states);
    averaging::run(plan, &module, &mut states.values, Some(weight))?;
    drop(module.map(&mut states));
    Ok(())
}
