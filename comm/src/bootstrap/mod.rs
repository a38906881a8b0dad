//! From a process's environment to its links with the other ranks.

mod identity;
mod launcher;
mod nesting;
mod notice;
mod rendezvous;
mod settings;

use std::sync::Arc;

pub(crate) use identity::Given;
pub(crate) use settings::{Settings, check_timeout};

use crate::link::shm::Link;
use crate::os::Environment;
use crate::vocabulary::{Error, MAX_LOCAL_RANKS, Result};
use identity::Identity;
use notice::Notices;

/// This rank's place in its job.
pub(crate) struct Job {
    pub rank: usize,
    /// Every world rank, in order.
    pub ranks: Arc<[usize]>,
    pub link: Arc<Link>,
    notices: Notices,
}

impl Job {
    /// Finds the other ranks. What the program has `given` goes before the environment.
    pub fn join(given: &Given, settings: &Settings, env: &Environment) -> Result<Self> {
        let Identity { rank, size, job } = Identity::find(given, env, Environment::of_ancestors)?;
        let notices = Notices::from_env(env);
        let link = match job {
            None => Link::within_process(1, settings.staging_bytes)?.remove(0),
            Some(job) => Link::between_processes(rank, settings.staging_bytes, |credentials| {
                let Settings { timeout, secret, .. } = settings;
                rendezvous::Meeting { job: &job, rank, size, secret, timeout: *timeout }
                    .attend(credentials)
            })
            .inspect_err(|error| notices.send(error))
            .map_err(|error| error.within(format_args!("starting rank {rank} of {size}")))?,
        };
        Ok(Self { rank, ranks: (0..size).collect(), link: Arc::new(link), notices })
    }

    /// A job whose ranks all live in this process.
    pub fn local(size: usize, settings: &Settings) -> Result<Vec<Self>> {
        if !(1..=MAX_LOCAL_RANKS).contains(&size) {
            return Err(Error::invalid(format!(
                "a local job has 1 to {MAX_LOCAL_RANKS} ranks, not {size}"
            )));
        }
        let ranks: Arc<[usize]> = (0..size).collect();
        let job = |(rank, link)| Self {
            rank,
            ranks: ranks.clone(),
            link: Arc::new(link),
            notices: Notices::default(),
        };
        Ok(Link::within_process(size, settings.staging_bytes)?
            .into_iter()
            .enumerate()
            .map(job)
            .collect())
    }

    /// The launcher that counts for this process.
    pub fn launcher_name() -> &'static str {
        let nested = nesting::innermost_first(&Environment::current(), Environment::of_ancestors);
        nested.first().map_or("none", |(launcher, _)| launcher.name)
    }

    /// Lets the launcher know if this rank has failed because of another.
    pub fn tell_launcher(&self, error: &Error) {
        self.notices.send(error);
    }
}
