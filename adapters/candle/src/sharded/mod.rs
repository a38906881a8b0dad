//! Training with the optimizer's state, the gradients and the weights split among the ranks.

mod backward;
mod bucket;
mod checkpoint;
mod layer;
mod model;
mod options;
mod parameter;
mod step;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use bucket::Given;
use candle_core::{Result, Tensor};
use candle_nn::{VarBuilder, VarMap};
pub use layer::Layer;
use leancomm::CommContext;
use model::{Model, Unit};
pub use options::ShardedOptions;

use crate::error::{invalid, or_abort, wrap};
use crate::lock;

/// AdamW for data-parallel training, in which each rank keeps only its share of the gradients, the
/// moments and the `f32` master weights, as in ZeRO. A [`Layer`]'s weights are split too, as in FSDP.
///
/// All methods that return a `Result` are collectives. A failure in the middle of a backward pass or
/// a step aborts the context.
///
/// ```
/// # use candle_core::{DType, Device, Module, Tensor};
/// # use candle_nn::{ParamsAdamW, VarBuilder, VarMap};
/// # use leancomm::{CommContextManager, Place};
/// # use leancomm_candle::ShardedAdamW;
/// # let comm = CommContextManager::from_env()?.create("dp", Place::Cpu)?;
/// let vars = VarMap::new();
/// let model = candle_nn::linear(4, 1, VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu))?;
/// let mut optimizer = ShardedAdamW::new(&comm, ParamsAdamW::default())?;
/// optimizer.add_vars(&vars)?;
///
/// let loss = model.forward(&Tensor::ones((8, 4), DType::F32, &Device::Cpu)?)?.sqr()?.mean_all()?;
/// optimizer.backward(&loss)?;
/// optimizer.step()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct ShardedAdamW {
    /// Shared with the layers, and with their hooks in candle's graphs.
    model: Arc<Mutex<Model>>,
}

impl ShardedAdamW {
    /// An optimizer without parameters. `options` may be candle's `ParamsAdamW`.
    pub fn new(comm: &CommContext, options: impl Into<ShardedOptions>) -> Result<Self> {
        let (options, labelled) = (options.into(), comm.labelled("ShardedAdamW::new"));
        let lines = format!("{options:#?}").replace("  ", "").replace(',', "");
        leancomm_training::agree(&labelled, "the optimizer's options", &lines).map_err(wrap)?;
        options.check()?;
        Ok(Self { model: Arc::new(Mutex::new(Model::new(comm, options))) })
    }

    /// Trains variables that stay whole on each rank, so that the model needs no change. It checks
    /// that all ranks have the same names, shapes and types, and gives all the values of rank 0.
    pub fn add_vars(&mut self, vars: &VarMap) -> Result<()> {
        let mut model = lock(&self.model);
        let vars: BTreeMap<_, _> = lock(vars.data()).clone().into_iter().collect();
        let known = model.parameters().filter(|parameter| parameter.var.is_some());
        let mut names: HashMap<_, _> = known.map(|it| (it.origin, it.name.clone())).collect();
        let (mut given, mut aliases) = (Vec::new(), Vec::new());
        for (name, var) in vars {
            match names.entry(Some(var.id())).or_insert_with(|| name.clone()) {
                first if *first != name => aliases.push((name, first.clone())),
                _ => given.push(Given {
                    name,
                    values: var.detach(),
                    origin: Some(var.id()),
                    var: Some(var),
                }),
            }
        }
        for bucket in model.shard("ShardedAdamW::add_vars", Ok(given))? {
            let (name, buckets) = (String::new(), vec![bucket]);
            model.units.push(Unit { name, buckets, parent: None, is_recomputed: false });
        }
        model.aliases.extend(aliases);
        Ok(())
    }

    /// Trains a module whose weights are split among the ranks. Add the layers in the order of their use.
    ///
    /// `build` runs once on `source`, and each rank keeps its share of the tensors that rank 0 has
    /// taken from there. It runs again at each use, so it should do little else, and the module can
    /// keep no state, such as running statistics. To tie weights, take them once and use them twice.
    pub fn add_layer<M>(
        &mut self,
        source: VarBuilder<'_>,
        build: impl Fn(VarBuilder<'_>) -> Result<M> + Send + Sync + 'static,
    ) -> Result<Layer<M>> {
        Layer::new(&self.model, source, Arc::new(build))
    }

    /// Adds the gradients of `loss` to those for the next step. Call it several times to accumulate.
    pub fn backward(&mut self, loss: &Tensor) -> Result<()> {
        self.backward_weighted(Some(loss), 1.0)
    }

    /// As [`backward`](Self::backward), for a loss that counts `weight` times in the step's mean, such as
    /// the length of its batch.
    ///
    /// A rank without a batch passes `None`. If the model has layers, which that rank must use too, it
    /// passes the loss of any input, with the weight 0. As with
    /// [`DataParallel`](crate::DataParallel::backward_weighted), weights do not suit a graph with collectives.
    pub fn backward_weighted(&mut self, loss: Option<&Tensor>, weight: f64) -> Result<()> {
        let (comm, weight) = (self.comm()?, if loss.is_some() { weight } else { 0.0 });
        or_abort(&comm, || backward::run(&self.model, loss, weight))
            .inspect_err(|_| lock(&self.model).pass = None)
    }

    /// Updates the weights with the mean gradient of all ranks' losses since the last step. Returns that
    /// gradient's norm, before clipping.
    ///
    /// If the norm is not finite, or no loss had a weight, it drops the gradients and changes nothing
    /// else. A parameter of which no rank has had a gradient is left as it is.
    pub fn step(&mut self) -> Result<f64> {
        self.comm()?;
        lock(&self.model).step()
    }

    fn comm(&self) -> Result<CommContext> {
        let model = lock(&self.model);
        if model.units.is_empty() {
            return Err(invalid("the optimizer has no parameters; call add_vars or add_layer"));
        }
        Ok(model.comm.clone())
    }

    /// How many steps have changed the weights, with those before a loaded checkpoint.
    pub fn steps(&self) -> u64 {
        lock(&self.model).steps
    }

    /// The learning rate of the next step.
    pub fn learning_rate(&self) -> f64 {
        lock(&self.model).options.adamw.lr
    }

    /// The next step checks that all ranks have the same.
    pub fn set_learning_rate(&mut self, rate: f64) {
        lock(&self.model).options.adamw.lr = rate;
    }

    /// On `root`, all parameters whole and on the CPU, as `candle_core::safetensors::save` takes them.
    /// Elsewhere `None`.
    pub fn gather_weights(&self, root: usize) -> Result<Option<HashMap<String, Tensor>>> {
        lock(&self.model).gather_weights(root)
    }

    /// Writes the weights, the optimizer's state and `metadata` of rank 0 into `folder`, which all
    /// ranks must share. The checkpoint that was there is removed once this one is whole.
    ///
    /// Gradients since the last step are not saved, and neither are the options.
    ///
    /// # Errors
    ///
    /// If any rank fails, all get its error, with the file's name. The context stays usable.
    pub fn save(
        &self,
        folder: impl AsRef<Path>,
        metadata: &BTreeMap<String, String>,
    ) -> Result<()> {
        self.comm()?;
        checkpoint::save(&lock(&self.model), folder.as_ref(), metadata)
    }

    /// Goes on from the checkpoint in `folder`, which any number of ranks may have saved. Returns its
    /// metadata, or `None` if no checkpoint has been finished there. Add all parameters first.
    ///
    /// # Errors
    ///
    /// `Io` on all ranks if a file is missing or damaged, and `InvalidArgument` if the checkpoint is of
    /// another model. Both name the file, and leave the optimizer as it was.
    pub fn load(&mut self, folder: impl AsRef<Path>) -> Result<Option<BTreeMap<String, String>>> {
        self.comm()?;
        checkpoint::load(&mut lock(&self.model), folder.as_ref())
    }
}

impl fmt::Debug for ShardedAdamW {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let model = lock(&self.model);
        f.debug_struct("ShardedAdamW")
            .field("options", &model.options)
            .field("parameters", &model.parameters().count())
            .field("steps", &model.steps)
            .finish_non_exhaustive()
    }
}
