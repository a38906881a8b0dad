//! Checking that the ranks start from the same weights. Averaging would never make them equal.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hasher};

use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::tensor::Tensor;
use leancomm::{CommContext, Result};
use leancomm_training::agree;

use super::running;
use crate::transfer::host::download;

struct Digest<'a> {
    comm: &'a CommContext,
    /// They may differ, as they are averaged.
    running_states: HashSet<ParamId>,
    hasher: Result<DefaultHasher>,
}

impl ModuleVisitor for Digest<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if let Ok(hasher) = &mut self.hasher
            && !self.running_states.contains(&param.id)
        {
            match download(self.comm, param.val()) {
                Ok(data) => hasher.write(data.as_bytes()),
                Err(error) => self.hasher = Err(error),
            }
        }
    }
}

pub fn check(comm: &CommContext, module: &impl Module) -> Result<()> {
    if comm.size() == 1 {
        return Ok(());
    }
    let (running_states, hasher) = (running::ids(module), Ok(DefaultHasher::new()));
    let mut digest = Digest { comm, running_states, hasher };
    module.visit(&mut digest);
    let subject = "the learner's weights, which must come from DataParallel::new or broadcast";
    agree(comm, subject, &format!("weights with the digest {:016x}", digest.hasher?.finish()))
}
