//! Which rank of which job this process is.

use super::launcher::{Launcher, TORCHRUN};
use super::nesting::innermost_first;
use crate::os::Environment;
use crate::types::{Error, MAX_RANKS, Result};

/// Variables that only a rank has. If one is set without a rank number, the launch is wrong.
const RANK_VARIABLES: [&str; 17] = [
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "PMIX_RANK",
    "PMI_SIZE",
    "PMI_FD",
    "PMI_PORT",
    "MPI_LOCALRANKID",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_RANK",
    // LSF's `blaunch` and Cray's `aprun` number their tasks, but do not say how many there are.
    "LSF_PM_TASKID",
    "ALPS_APP_PE",
];

/// What the program has set through the builder.
#[derive(Clone, Debug, Default)]
pub(crate) struct Given {
    pub rank: Option<usize>,
    pub world_size: Option<usize>,
    pub rendezvous: Option<String>,
}

#[derive(Clone, Copy)]
pub(super) struct Identity {
    pub rank: usize,
    pub size: usize,
    /// `None` where the launcher sets no such variable.
    pub local_rank: Option<usize>,
    pub local_size: Option<usize>,
    pub launcher: &'static Launcher,
    /// An outer launcher whose numbers a script has copied into `RANK` and `WORLD_SIZE`.
    pub copied_from: Option<&'static Launcher>,
}

/// A number, and the name of the variable or builder method that gave it.
#[derive(Clone, Copy)]
struct Sourced(usize, &'static str);

impl std::fmt::Display for Sourced {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}={}", self.1, self.0)
    }
}

fn sourced(env: &Environment, name: &'static str) -> Result<Option<Sourced>> {
    Ok(env.number(name)?.map(|number| Sourced(number, name)))
}

impl Identity {
    pub fn find<I: Iterator<Item = Environment>>(
        given: &Given,
        env: &Environment,
        ancestors: impl FnOnce() -> I,
    ) -> Result<Self> {
        let nested = innermost_first(env, ancestors);
        let launcher = nested.first().map_or(&TORCHRUN, |innermost| innermost.0);
        let rank = match given.rank {
            Some(rank) => Some(Sourced(rank, "the builder's rank")),
            None => sourced(env, launcher.rank)?,
        };
        let size = match given.world_size {
            Some(size) => Some(Sourced(size, "the builder's world_size")),
            None => launcher.size_in(env)?.map(|(size, name)| Sourced(size, name)),
        };
        let (rank, size) = match (rank, size) {
            (Some(rank), Some(size)) => (rank, size),
            (Some(rank), None) => return Err(partial(rank, launcher.size)),
            (None, Some(size)) if size.0 != 1 => return Err(partial(size, launcher.rank)),
            (None, Some(size)) => (Sourced(0, "the rank"), size),
            (None, None) => return Self::alone(given, env),
        };
        check_range(rank, size)?;
        let (mut local_rank, mut local_size) = (None, None);
        if given.rank.is_none() && given.world_size.is_none() {
            check_conflicts(env, &nested, size)?;
            (local_rank, local_size) = local_numbers(env, launcher, size)?;
        }
        let is_script = launcher == &TORCHRUN && env.get("TORCHELASTIC_RUN_ID").is_none();
        let copied_from = nested
            .iter()
            .skip(1)
            .map(|(outer, _)| *outer)
            .find(|outer| is_script && agree(env, launcher, outer));
        Ok(Self { rank: rank.0, size: size.0, local_rank, local_size, launcher, copied_from })
    }

    fn alone(given: &Given, env: &Environment) -> Result<Self> {
        if given.rendezvous.is_some() {
            return Err(partial("the builder's rendezvous", "RANK"));
        }
        // A batch script is task 1 of its PBS job, and `pbsdsh` starts the later ones.
        let is_pbsdsh =
            env.get("PBS_TASKNUM").is_some_and(|task| task.trim_start_matches('0') != "1");
        let stray = RANK_VARIABLES.into_iter().find(|name| env.get(name).is_some());
        match stray.or(is_pbsdsh.then_some("PBS_TASKNUM")) {
            Some(name) => Err(Error::invalid(format!(
                "{name} is set, but no launcher's rank is (RANK, OMPI_COMM_WORLD_RANK, PMI_RANK or \
                 srun's); set RANK and WORLD_SIZE, or unset {name} to run alone"
            ))),
            None => Ok(Self {
                rank: 0,
                size: 1,
                local_rank: None,
                local_size: None,
                launcher: &TORCHRUN,
                copied_from: None,
            }),
        }
    }
}

fn partial(present: impl std::fmt::Display, missing: &str) -> Error {
    Error::invalid(format!("{present} is set, but {missing} is not; a rank needs both"))
}

fn check_range(rank: Sourced, size: Sourced) -> Result<()> {
    if !(1..=MAX_RANKS).contains(&size.0) {
        return Err(Error::invalid(format!("{size}, but a job has 1 to {MAX_RANKS} ranks")));
    }
    if rank.0 >= size.0 {
        return Err(Error::invalid(format!("{rank} must be below {size}; ranks count from 0")));
    }
    Ok(())
}

fn agree(env: &Environment, one: &Launcher, other: &Launcher) -> bool {
    let numbers = |launcher: &Launcher| {
        (
            env.number(launcher.rank).ok(),
            launcher.size_in(env).ok().map(|size| size.map(|(size, _)| size)),
        )
    };
    numbers(one) == numbers(other)
}

/// Refuses variables that contradict the innermost launcher's and are not an outer launcher's.
fn check_conflicts(env: &Environment, nested: &[(&Launcher, usize)], size: Sourced) -> Result<()> {
    let contradiction = |one: String, other: String| {
        Err(Error::invalid(format!("{one} contradicts {other}; unset the one that does not apply")))
    };
    if let [(innermost, depth), outer @ ..] = nested
        && let Some((conflicting, _)) = outer.iter().find(|(conflicting, at)| {
            at == depth && !conflicting.may_be_overridden() && !agree(env, innermost, conflicting)
        })
    {
        let numbers = |launcher: &Launcher| {
            let shown = |name| format!("{name}={}", env.get(name).unwrap_or_default());
            format!("{} with {}", shown(launcher.rank), shown(launcher.size))
        };
        return contradiction(numbers(innermost), numbers(conflicting));
    }
    match sourced(env, TORCHRUN.size) {
        _ if TORCHRUN.is_present(env) => Ok(()),
        Ok(Some(stray)) if stray.0 != size.0 => contradiction(stray.to_string(), size.to_string()),
        other => other.map(drop),
    }
}

fn local_numbers(
    env: &Environment,
    launcher: &Launcher,
    size: Sourced,
) -> Result<(Option<usize>, Option<usize>)> {
    let (local_rank, local_size) =
        (sourced(env, launcher.local_rank)?, sourced(env, launcher.local_size)?);
    if let Some(local_size) = local_size.filter(|local_size| local_size.0 > size.0) {
        return Err(Error::invalid(format!("{local_size} cannot be above {size}")));
    }
    check_range(local_rank.unwrap_or(Sourced(0, launcher.local_rank)), local_size.unwrap_or(size))?;
    Ok((local_rank.map(|sourced| sourced.0), local_size.map(|sourced| sourced.0)))
}
