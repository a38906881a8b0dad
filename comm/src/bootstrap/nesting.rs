//! Which launcher to follow when several have left their variables.
//!
//! It is the innermost. No fixed order finds it: torchrun runs under srun, but mpirun also runs in
//! a pod whose `RANK` is 0. So we look up the process tree for where each launcher's variables begin.

use super::launcher::{LAUNCHERS, Launcher};
use crate::os::Environment;

/// The launchers that are present, innermost first, each with the number of ancestors that have
/// the same variables.
pub(super) fn innermost_first<I: Iterator<Item = Environment>>(
    env: &Environment,
    ancestors: impl FnOnce() -> I,
) -> Vec<(&'static Launcher, usize)> {
    let present = LAUNCHERS.into_iter().filter(|launcher| launcher.is_present(env));
    let mut nested: Vec<_> = present.map(|launcher| (launcher, 0)).collect();
    if nested.len() > 1 {
        let ancestors: Vec<_> = ancestors().collect();
        for (launcher, depth) in &mut nested {
            let names = [&[launcher.rank, launcher.size], launcher.job_variables].concat();
            let same = |ancestor: &&Environment| {
                names.iter().all(|name| ancestor.get(name) == env.get(name))
            };
            *depth = ancestors.iter().take_while(same).count();
        }
        nested.sort_by_key(|&(_, depth)| depth);
    }
    nested
}
