//! Saving each rank's pieces, and loading them on any number of ranks.

mod failure;
mod folder;
mod manifest;
mod shard_file;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use candle_core::{Result, Tensor};
use failure::{Failure, Outcome, could_not, damaged, from_all_ranks, from_rank_0};
use leancomm::CommContext;
use manifest::{Description, Manifest, Shard};
use shard_file::Reader;

use super::model::Model;
use super::parameter::{Parameter, PieceState};
use crate::error::or_abort;

type Metadata = BTreeMap<String, String>;

/// The names in a file of a parameter's weights and its two moments.
fn names(parameter: &Parameter) -> [String; 3] {
    ["weights", "first_moment", "second_moment"].map(|kind| format!("{kind}/{}", parameter.name))
}

fn descriptions(model: &Model) -> BTreeMap<String, Description> {
    let describe = |it: &Parameter| {
        let (shape, dtype) = (it.shape.dims().to_vec(), it.dtype.as_str().to_owned());
        (it.name.clone(), Description { shape, dtype })
    };
    model.parameters().map(describe).collect()
}

fn write_shard(model: &Model, folder: &Path) -> Outcome<Shard> {
    if !folder.is_dir() {
        let message = format!("rank 0 has made {folder:?}, which is not here; use a shared folder");
        return Err(Failure::Io(message));
    }
    let (path, mut tensors) = (shard_file::path(folder, model.comm.rank()), Vec::new());
    for parameter in model.parameters().filter(|it| !it.piece.is_empty()) {
        let weights = parameter.weights().map_err(could_not("write", &path))?;
        let all =
            [weights].into_iter().chain(parameter.state.moments.clone().into_iter().flatten());
        let named = names(parameter).into_iter().zip(all);
        tensors.extend(named.map(|(name, tensor)| (name, parameter.piece.clone(), tensor)));
    }
    shard_file::write(&path, tensors)
}

pub fn save(model: &Model, parent: &Path, metadata: &Metadata) -> Result<()> {
    let comm = model.comm.labelled("ShardedAdamW::save");
    let id = from_rank_0(&comm, || folder::begin(parent))?;
    let folder = folder::unfinished(parent, id);
    let shards = from_all_ranks(&comm, write_shard(model, &folder))?;
    from_rank_0(&comm, || {
        let (metadata, parameters) = (metadata.clone(), descriptions(model));
        Manifest { steps: model.steps, metadata, parameters, shards }.write(&folder)?;
        folder::finish(parent, id)
    })
}

/// One checkpoint, of whose files only those with this rank's pieces are opened.
struct Source<'a> {
    folder: &'a Path,
    manifest: &'a Manifest,
    readers: BTreeMap<usize, Reader>,
}

impl Source<'_> {
    fn check(&self, model: &Model) -> Outcome<()> {
        let (own, saved) = (descriptions(model), &self.manifest.parameters);
        let names: BTreeSet<_> = own.keys().chain(saved.keys()).collect();
        let Some(name) = names.into_iter().find(|&name| own.get(name) != saved.get(name)) else {
            return Ok(());
        };
        let [there, here] = [saved.get(name), own.get(name)].map(|found| {
            found.map_or("missing".to_owned(), |it| format!("{:?} x {}", it.shape, it.dtype))
        });
        let path = self.folder.join(manifest::NAME);
        Err(Failure::Invalid(format!(
            "{path:?} is of another model: {name:?} is {there} there, and {here} here"
        )))
    }

    /// This rank's piece of the tensor `name`, if any of it was saved.
    fn read(&mut self, name: &str, parameter: &Parameter) -> Outcome<Option<Tensor>> {
        let (mut missing, mut parts) = (parameter.piece.clone(), Vec::new());
        for (rank, shard) in self.manifest.shards.iter().enumerate() {
            let Some(piece) = shard.pieces.get(name) else { continue };
            if missing.is_empty() || !(piece.start..piece.end).contains(&missing.start) {
                continue;
            }
            let reader = match self.readers.entry(rank) {
                Entry::Occupied(open) => open.into_mut(),
                Entry::Vacant(it) => {
                    it.insert(Reader::open(shard_file::path(self.folder, rank), shard)?)
                }
            };
            let end = piece.end.min(missing.end);
            parts.push(reader.read(name, piece, missing.start..end)?);
            missing.start = end;
        }
        match parts.len() {
            0 => Ok(None),
            _ if !missing.is_empty() => Err(self.incomplete(name)),
            _ => Tensor::cat(&parts, 0).map(Some).map_err(could_not("read", self.folder)),
        }
    }

    fn incomplete(&self, name: &str) -> Failure {
        damaged(&self.folder.join(manifest::NAME), format!("a part of {name:?} is in no file"))
    }

    fn state(&mut self, parameter: &Parameter) -> Outcome<PieceState> {
        if parameter.piece.is_empty() {
            return Ok(PieceState::default());
        }
        let names = names(parameter);
        let [weights, first, second] = names.each_ref().map(|name| self.read(name, parameter));
        let weights = Some(weights?.ok_or_else(|| self.incomplete(&names[0]))?);
        // A thousand ranks' files would use up the descriptors.
        if self.readers.len() > 64 {
            self.readers.clear();
        }
        Ok(PieceState { weights, moments: first?.zip(second?).map(Into::into) })
    }
}

pub fn load(model: &mut Model, parent: &Path) -> Result<Option<Metadata>> {
    let comm = model.comm.labelled("ShardedAdamW::load");
    // `None` in place of a number if the user has named the checkpoint's own folder.
    let found = from_rank_0(&comm, || {
        let number = folder::latest(parent)?;
        let is_own = [parent.join(manifest::NAME), shard_file::path(parent, 0)];
        if number.is_none() && !is_own.iter().any(|file| file.is_file()) {
            return Ok(None);
        }
        let folder = number.map_or(parent.to_owned(), |number| folder::finished(parent, number));
        Ok(Some((number, Manifest::read(&folder)?)))
    })?;
    let Some((number, manifest)) = found else { return Ok(None) };
    let folder = number.map_or(parent.to_owned(), |number| folder::finished(parent, number));

    let mut source = Source { folder: &folder, manifest: &manifest, readers: BTreeMap::new() };
    let mut states = Vec::new();
    let read = source.check(model).and_then(|()| {
        model.parameters().try_for_each(|it| source.state(it).map(|state| states.push(state)))
    });
    from_all_ranks(&comm, read)?;
    or_abort(&comm, || install(model, &comm, states))?;
    model.steps = manifest.steps;
    Ok(Some(manifest.metadata))
}

fn install(model: &mut Model, comm: &CommContext, states: Vec<PieceState>) -> Result<()> {
    let (all, mut states) = (vec![true; states.len()], states.into_iter());
    for bucket in model.units.iter_mut().flat_map(|unit| &mut unit.buckets) {
        for (parameter, PieceState { weights, moments }) in
            bucket.parameters.iter_mut().zip(&mut states)
        {
            // The old state goes first, so that the device never holds both.
            parameter.state = PieceState::default();
            let moved = |tensor: Tensor| tensor.to_device(&bucket.device);
            parameter.state.weights = weights.map(moved).transpose()?;
            if let Some([first, second]) = moments {
                parameter.state.moments = Some([moved(first)?, moved(second)?]);
            }
        }
    }
    model.publish(comm, &all)
}
