//! A part of a model whose weights exist whole only while it runs.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::{Arc, Mutex, Weak};

use candle_core::{DType, Device, Module, Result, Shape, Tensor, Var};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

use super::bucket::Given;
use super::model::{Model, Unit};
use crate::error::{invalid, or_abort};
use crate::hook::{self, Value};
use crate::lock;
use crate::staging::Staging;

type Build<M> = dyn Fn(VarBuilder<'_>) -> Result<M> + Send + Sync;

/// A module whose weights are split among the ranks, from
/// [`ShardedAdamW::add_layer`](crate::ShardedAdamW::add_layer).
///
/// Each use gathers the weights, builds the module from them, and starts to gather the next layer's.
/// So it is a collective: all ranks use the same layers in the same order, in evaluation too.
pub struct Layer<M> {
    model: Arc<Mutex<Model>>,
    unit: usize,
    build: Arc<Build<M>>,
    dtype: DType,
    device: Device,
}

/// Notes which tensors a module takes from `source`.
struct Recorder<'a> {
    source: VarBuilder<'a>,
    taken: &'a Mutex<BTreeMap<String, Tensor>>,
}

impl Recorder<'_> {
    fn note(&self, name: &str, tensor: Tensor) -> Tensor {
        lock(self.taken).insert(name.to_owned(), tensor.clone());
        tensor
    }
}

impl SimpleBackend for Recorder<'_> {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        _: &Device,
    ) -> Result<Tensor> {
        Ok(self.note(name, self.source.get_with_hints_dtype(shape, name, init, dtype)?))
    }

    fn get_unchecked(&self, name: &str, dtype: DType, _: &Device) -> Result<Tensor> {
        Ok(self.note(name, self.source.get_unchecked_dtype(name, dtype)?))
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.source.contains_tensor(name)
    }
}

fn with_prefix<'a>(builder: VarBuilder<'a>, prefix: &str) -> VarBuilder<'a> {
    if prefix.is_empty() { builder } else { builder.set_prefix(prefix) }
}

/// A graph may outlive its optimizer, and the optimizer holds a part of each graph.
fn upgrade(model: &Weak<Mutex<Model>>) -> Result<Arc<Mutex<Model>>> {
    model.upgrade().ok_or_else(|| invalid("this layer's ShardedAdamW has been dropped"))
}

impl Model {
    /// The weights of the layer `unit`. Those of `next` are gathered meanwhile.
    fn gather(&mut self, unit: usize, next: Option<usize>) -> Result<Vec<Staging>> {
        let queue = |unit: usize| -> Result<Vec<_>> {
            let Unit { name, buckets, .. } = &self.units[unit];
            let comm = self.comm.labelled(&format!("Layer::gather of {name:?}, number {unit}"));
            buckets.iter().map(|bucket| bucket.queue_gather(&comm)).collect()
        };
        let own = match self.prefetched.take() {
            Some((prefetched, flats)) if prefetched == unit => flats,
            _ => queue(unit)?,
        };
        self.prefetched = next.map(|next| queue(next).map(|flats| (next, flats))).transpose()?;
        Ok(own)
    }
}

/// What a layer is gathered for.
#[derive(PartialEq)]
enum Purpose {
    Graph,
    OutputOnly,
    Recomputation,
}

impl<M> Layer<M> {
    pub(super) fn new(
        model: &Arc<Mutex<Model>>,
        source: VarBuilder<'_>,
        build: Arc<Build<M>>,
    ) -> Result<Self> {
        let (name, dtype, device) = (source.prefix(), source.dtype(), source.device().clone());
        let taken = Mutex::default();
        let recorder = Box::new(Recorder { source: source.root(), taken: &taken });
        let recorder = VarBuilder::from_backend(recorder, dtype, device.clone());
        let built = build(with_prefix(recorder, &name)).map(drop);
        drop(source);
        let given = std::mem::take(&mut *lock(&taken)).into_iter();
        let given = given.map(|(name, taken): (_, Tensor)| {
            let origin = taken.is_variable().then(|| taken.id());
            Given { name, values: taken.detach(), var: None, origin }
        });

        let (weak, mut state) = (Arc::downgrade(model), lock(model));
        let buckets = state.shard("ShardedAdamW::add_layer", built.map(|()| given.collect()))?;
        let (unit, root) = (state.units.len(), hook::root(&device)?);
        let complete = move |_: &Tensor| lock(&*upgrade(&weak)?).complete(unit);
        let parent = Some(hook::hooked(&root, Value::copy_of(&root)?, complete)?);
        state.units.push(Unit { name, buckets, parent, is_recomputed: false });
        Ok(Self { model: model.clone(), unit, build, dtype, device })
    }

    /// The module with its whole weights, which live as long as it and the graphs that use them do.
    /// It serves until the next step.
    pub fn gather(&self) -> Result<M> {
        self.module(Purpose::Graph)
    }

    fn module(&self, purpose: Purpose) -> Result<M> {
        let mut model = lock(&self.model);
        let tensors = or_abort(&model.comm.clone(), || self.tensors(&mut model, purpose))?;
        let name = model.units[self.unit].name.clone();
        drop(model);
        (self.build)(with_prefix(
            VarBuilder::from_tensors(tensors, self.dtype, &self.device),
            &name,
        ))
    }

    fn tensors(&self, model: &mut Model, purpose: Purpose) -> Result<HashMap<String, Tensor>> {
        let (unit, units, version) = (self.unit, &mut model.units, model.version);
        let (next, parent) = if purpose == Purpose::Recomputation {
            // The layer's own parent must get its turn in the outer pass alone.
            ((0..unit).rfind(|&at| units[at].is_recomputed), Some(hook::root(&self.device)?))
        } else {
            units[unit].is_recomputed = purpose == Purpose::OutputOnly;
            let parent = units[unit].parent.clone().filter(|_| purpose == Purpose::Graph);
            ((unit + 1..units.len()).find(|&at| units[at].parent.is_some()), parent)
        };
        let (flats, mut tensors) = (model.gather(unit, next)?, HashMap::new());
        for (at, (bucket, mut flat)) in model.units[unit].buckets.iter().zip(flats).enumerate() {
            for (place, it) in bucket.parameters.iter().enumerate() {
                let weak = Arc::downgrade(&self.model);
                let receive = move |gradient: &Tensor| {
                    let model = upgrade(&weak)?;
                    let mut model = lock(&model);
                    model.check_pass(unit, version)?;
                    model.units[unit].buckets[at].parameters[place].receive(gradient)
                };
                let tensor = match parent.as_ref().filter(|_| bucket.is_trained) {
                    Some(parent) => {
                        let storage = flat.storage(it.offset, it.shape.elem_count())?;
                        hook::hooked(parent, Value::new(storage, it.shape.clone()), receive)?
                    }
                    None => flat.tensor(it.offset, &it.shape)?,
                };
                tensors.insert(it.name.clone(), tensor);
            }
        }
        Ok(tensors)
    }
}

impl<M: 'static> Layer<M> {
    /// `forward(&module, input)`, after which the weights and the activations are freed. The backward
    /// pass gathers the weights and calls `forward` again, which adds about a third to the work.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if `forward` uses any other tensor that has a gradient, and in the backward
    /// pass if its result is not the same again, as with dropout.
    pub fn recomputed(
        &self,
        input: &Tensor,
        forward: impl Fn(&M, &Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        let output = forward(&self.module(Purpose::OutputOnly)?, &input.detach())?;
        let (name, parent, version) = {
            let model = lock(&self.model);
            let Unit { name, parent, .. } = &model.units[self.unit];
            (name.clone(), parent.clone().expect("it is a layer"), model.version)
        };
        if output.track_op() {
            return Err(invalid(format!(
                "the recomputed layer {name:?} uses a tensor with a gradient besides its input; \
                 detach that tensor, or use gather"
            )));
        }
        let this = self.clone();
        let backward = move |[input, output, gradient]: [&Tensor; 3]| {
            lock(&this.model).check_pass(this.unit, version)?;
            let mut leaf = input.detach();
            if input.track_op() && input.dtype().is_float() {
                leaf = Var::from_tensor(&leaf)?.into_inner();
            }
            let again = forward(&this.module(Purpose::Recomputation)?, &leaf)?;
            if !is_same(&output.detach(), &again.detach())? {
                return Err(invalid(format!(
                    "the layer {name:?} gave another result when it was recomputed; \
                     make it deterministic, or use gather"
                )));
            }
            let mut gradients = hook::seeded(&again, gradient)?.backward()?;
            gradients.remove(&leaf).map_or_else(|| leaf.zeros_like(), |it| Ok(it.detach()))
        };
        hook::derived_and_hooked(input, &parent, Value::copy_of(&output)?, backward)
    }
}

/// Up to the rounding of a GPU's kernels, which may sum in any order. NaN is left to the step.
fn is_same(first: &Tensor, again: &Tensor) -> Result<bool> {
    if first.shape() != again.shape() || first.elem_count() == 0 {
        return Ok(first.shape() == again.shape());
    }
    let tolerance = match first.device() {
        Device::Cpu => 0.0,
        _ if first.dtype().size_in_bytes() > 2 => 1e-4,
        _ => 2e-2,
    };
    let [first, again] = [first, again].map(|it| it.to_dtype(DType::F32));
    let (first, again) = (first?, again?);
    // Against each element's own size, as one outlier must not hide all other changes.
    let sizes = first.abs()?.broadcast_add(&first.abs()?.mean_all()?)?;
    let excess = ((first - again)?.abs()? - (sizes * tolerance)?)?;
    let differs = excess.max_all()?.to_scalar::<f32>()? > 0.0;
    Ok(!differs)
}

/// [`gather`](Layer::gather), and then the module's `forward`.
impl<M: Module> Module for Layer<M> {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        self.gather()?.forward(input)
    }
}

impl<M> Clone for Layer<M> {
    fn clone(&self) -> Self {
        let Self { model, unit, build, dtype, device } = self;
        let (model, build, device) = (model.clone(), build.clone(), device.clone());
        Self { model, unit: *unit, build, dtype: *dtype, device }
    }
}

impl<M> fmt::Debug for Layer<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Layer").field(&lock(&self.model).units[self.unit].name).finish()
    }
}
