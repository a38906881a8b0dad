//! All the parameters of a sharded optimizer, in the units that the ranks exchange together.

use std::collections::{HashMap, HashSet};

use candle_core::{Result, Tensor};
use leancomm::CommContext;
use leancomm_training::agree;

use super::ShardedOptions;
use super::backward::Pass;
use super::bucket::{Bucket, Given};
use super::parameter::Parameter;
use crate::error::{invalid, or_abort, wrap};
use crate::staging::Staging;
use crate::{buckets, bytes, storage};

/// A layer, or a bucket of variables.
pub struct Unit {
    pub name: String,
    pub buckets: Vec<Bucket>,
    /// Of a layer: the parent of its hooks, which so learns when all their gradients have come.
    pub parent: Option<Tensor>,
    /// Whether the backward pass will gather it again.
    pub is_recomputed: bool,
}

pub struct Model {
    pub comm: CommContext,
    pub options: ShardedOptions,
    pub units: Vec<Unit>,
    /// The further names of tied variables, each with the name that it goes by.
    pub aliases: Vec<(String, String)>,
    /// A layer whose weights are on their way.
    pub prefetched: Option<(usize, Vec<Staging>)>,
    /// Only during a backward pass.
    pub pass: Option<Pass>,
    /// Of this rank's losses since the last step.
    pub weight: f64,
    pub steps: u64,
    /// Rises whenever the weights change, which makes gathered ones stale.
    pub version: u64,
}

impl Model {
    pub fn new(comm: &CommContext, options: ShardedOptions) -> Self {
        let (comm, units) = (comm.clone(), Vec::new());
        Self {
            comm,
            options,
            units,
            aliases: Vec::new(),
            prefetched: None,
            pass: None,
            weight: 0.0,
            steps: 0,
            version: 0,
        }
    }

    pub fn buckets(&self) -> impl Iterator<Item = &Bucket> {
        self.units.iter().flat_map(|unit| &unit.buckets)
    }

    pub fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        self.buckets().flat_map(|bucket| &bucket.parameters)
    }

    pub fn parameters_mut(&mut self) -> impl Iterator<Item = &mut Parameter> {
        let buckets = self.units.iter_mut().flat_map(|unit| &mut unit.buckets);
        buckets.flat_map(|bucket| &mut bucket.parameters)
    }

    /// Checks that all ranks have the same, and shards it. `given` is in the order of the names.
    pub fn shard(&self, call: &str, given: Result<Vec<Given>>) -> Result<Vec<Bucket>> {
        let comm = self.comm.labelled(call);
        let given = given.and_then(|given| self.check(&given).map(|()| given));
        let lines = match &given {
            Ok(given) => given.iter().map(|given| self.describe(given)).collect(),
            Err(error) => format!("it failed: {}", error.to_string().replace('\n', " ")),
        };
        let agreement = agree(&comm, "the model's parameters", &lines);
        let given = given?;
        agreement.map_err(wrap)?;

        let (trained, frozen) = given.into_iter().partition(|it| it.is_trained(&self.options));
        let cut = |given: Vec<Given>| buckets::cut(given, |given| &given.values);
        or_abort(&comm, || {
            let all = [trained, frozen].into_iter().flat_map(cut);
            let all = all.map(|given| Bucket::new(&comm, given, &self.options));
            let all = all.collect::<Result<_>>()?;
            comm.sync_comm_stream().map_err(wrap).map(|()| all)
        })
    }

    fn describe(&self, given: &Given) -> String {
        let (shape, dtype) = (given.values.dims(), given.values.dtype().as_str());
        let role = match given.is_trained(&self.options) {
            true if (self.options.skips_decay)(&given.name) => ", without decay",
            true => "",
            false => ", frozen",
        };
        format!("{:?}, {shape:?} x {dtype}{role}\n", given.name)
    }

    fn check(&self, given: &[Given]) -> Result<()> {
        if given.is_empty() {
            return Err(invalid("there are no parameters; build the model before you add it"));
        }
        let mut names: HashSet<_> = self.parameters().map(|parameter| &parameter.name).collect();
        let mut origins: HashMap<_, _> =
            self.parameters().map(|it| (it.origin, &it.name)).collect();
        for it @ Given { name, values, origin, var } in given {
            storage::check(&self.comm, values)?;
            if !names.insert(name) {
                return Err(invalid(format!(
                    "the optimizer has a parameter {name:?} already; give each layer its own prefix"
                )));
            }
            if let Some(other) = origins.insert(*origin, name).filter(|_| origin.is_some()) {
                return Err(invalid(format!(
                    "{other:?} and {name:?} are one variable, which a layer would split in two; \
                     take it once, and use it twice"
                )));
            }
            if var.is_none() && buckets::is_running_statistic(name) && it.is_trained(&self.options)
            {
                return Err(invalid(format!(
                    "a layer would lose the updates of {name:?}; freeze it, or pass it to add_vars"
                )));
            }
            if bytes::reducible_type(values.dtype()).is_none() {
                let dtype = values.dtype().as_str();
                return Err(invalid(format!("{name:?} is of {dtype}, which cannot be sharded")));
            }
        }
        Ok(())
    }

    /// After the pieces have changed: forgets what is stale, and updates the variables.
    /// `have_changed` has an entry for each parameter.
    pub fn publish(&mut self, comm: &CommContext, mut have_changed: &[bool]) -> Result<()> {
        self.forget_gradients();
        let mut earlier = None;
        for bucket in self.units.iter_mut().flat_map(|unit| &mut unit.buckets) {
            let changed = have_changed.split_off(..bucket.parameters.len()).unwrap_or_default();
            if bucket.parameters[0].var.is_none() || !changed.contains(&true) {
                continue;
            }
            let flat = bucket.queue_gather(comm)?;
            if let Some((bucket, flat, changed)) = earlier.replace((bucket, flat, changed)) {
                bucket.set_vars(flat, changed)?;
            }
        }
        earlier.map_or(Ok(()), |(bucket, flat, changed)| bucket.set_vars(flat, changed))?;
        comm.sync_comm_stream().map_err(wrap)
    }

    pub fn forget_gradients(&mut self) {
        (self.prefetched, self.weight, self.version) = (None, 0.0, self.version + 1);
        for parameter in self.parameters_mut() {
            (parameter.gradient, parameter.has_gradient) = (None, false);
        }
    }

    pub fn gather_weights(&self, root: usize) -> Result<Option<HashMap<String, Tensor>>> {
        let (comm, mut all) =
            (self.comm.labelled("ShardedAdamW::gather_weights"), HashMap::<_, Tensor>::new());
        if root >= comm.size() {
            return Err(invalid(format!("the root must be below the size, {}", comm.size())));
        }
        or_abort(&comm, || {
            for bucket in self.buckets() {
                let mut flat = bucket.queue_gather(&comm)?;
                comm.sync_comm_stream().map_err(wrap)?;
                for it in bucket.parameters.iter().filter(|_| comm.rank() == root) {
                    let whole = flat.tensor(it.offset, &it.shape)?;
                    all.insert(it.name.clone(), whole.to_device(&candle_core::Device::Cpu)?);
                }
            }
            for (alias, name) in self.aliases.iter().filter(|_| comm.rank() == root) {
                all.insert(alias.clone(), all[name].clone());
            }
            Ok((comm.rank() == root).then_some(all))
        })
    }
}
