//! From a process's environment to its links with the other ranks.
//!
//! A job on one host only needs a `meeting`. Any other first has its ranks swap `cards` through an
//! `exchange`, and each host then holds its own meeting.

mod cards;
mod exchange;
mod identity;
mod launcher;
mod meeting;
mod nesting;
mod notice;
mod route;
mod setbacks;
mod settings;

use std::sync::Arc;

pub(crate) use cards::send_regrets;
pub(crate) use exchange::Exchange;
pub(crate) use identity::Given;
#[cfg(feature = "mpi")]
pub(crate) use setbacks::check_deadline;
#[cfg(feature = "mpi")]
pub(crate) use settings::DEFAULT_TIMEOUT;
pub(crate) use settings::{GpuSettings, NcclMode, Settings, check_timeout};

use crate::control::{Handler, Link, new_link};
use crate::os::Environment;
use crate::transport::Service;
use crate::transport::shm::Host;
use crate::types::{Error, MAX_LOCAL_RANKS, Result};
use identity::Identity;
use meeting::Meeting;
use notice::Notices;
use route::Route;
use settings::Transport;

/// This rank's place among those on its host.
#[derive(Clone, Copy)]
pub(crate) struct Neighbourhood {
    pub rank: usize,
    pub size: usize,
    /// Its number among all that the launcher has started there, of which the job may be a part.
    pub device: usize,
}

/// This rank's place in its job.
pub(crate) struct Job {
    pub rank: usize,
    /// Every world rank, in order.
    pub ranks: Arc<[usize]>,
    pub local: Neighbourhood,
    pub link: Arc<Link>,
    notices: Notices,
    _service: Option<Service<Handler>>,
}

impl Job {
    /// Finds the other ranks. What the program has `given` goes before the environment.
    pub fn join(
        given: &Given,
        exchange: Option<Exchange<'_>>,
        settings: &Settings,
        env: &Environment,
    ) -> Result<Self> {
        if let Some(exchange) = exchange {
            let mut job = cards::swap(exchange, (given.rank, given.world_size), settings)
                .map_err(|error| error.within("starting"))?;
            let launched = Identity::find(&Given::default(), env, Environment::of_ancestors).ok();
            job.local.device =
                launched.and_then(|launched| launched.local_rank).unwrap_or(job.local.rank);
            return Ok(job);
        }
        let identity = Identity::find(given, env, Environment::of_ancestors)?;
        let (Identity { rank, size, .. }, notices) = (identity, Notices::from_env(env));
        let mut job = Route::choose(&identity, given, settings, env)
            .and_then(|route| Self::follow(route, rank, size, settings))
            .inspect_err(|error| notices.send(error))
            .map_err(|error| error.within(format_args!("starting rank {rank} of {size}")))?;
        // The launcher knows better where containers divide a host, or several launchers share one.
        job.local.device = identity.local_rank.unwrap_or(job.local.rank);
        if let (Some(rank), Some(size)) = (identity.local_rank, identity.local_size) {
            job.local = Neighbourhood { rank, size, ..job.local };
        }
        Ok(Self { notices, ..job })
    }

    fn follow(route: Route, rank: usize, size: usize, settings: &Settings) -> Result<Self> {
        let exchange = match route {
            Route::Alone => {
                return Ok(Self::of_one_island(
                    Host::alone(0, settings.staging_bytes)?,
                    0,
                    [0].into(),
                ));
            }
            Route::OneHost(name) => {
                let ranks: Arc<[usize]> = (0..size).collect();
                let meeting =
                    Meeting { job: &name, rank, ranks: &ranks, secret: &settings.secret, settings };
                let job = Self::of_one_island(meeting.attend()?, rank, ranks);
                if settings.transport != Transport::Tcp && settings.pretended_host.is_none() {
                    return Ok(job);
                }
                exchange::through_memory(&job, settings.timeout)?
            }
            Route::Pmi(socket) => exchange::through_pmi(socket, rank, size, settings.timeout),
            Route::Pmix => exchange::through_pmix(rank, size, settings.timeout),
            Route::Master(master) => exchange::through_master(master, rank, size, settings),
        };
        cards::swap(exchange, (Some(rank), Some(size)), settings)
    }

    fn of_one_island(host: Host, rank: usize, ranks: Arc<[usize]>) -> Self {
        let local = Neighbourhood { rank, size: ranks.len(), device: rank };
        Self {
            rank,
            ranks,
            local,
            link: new_link(host, None),
            notices: Notices::default(),
            _service: None,
        }
    }

    /// A job whose ranks all live in this process.
    pub fn local(size: usize, settings: &Settings) -> Result<Vec<Self>> {
        if !(1..=MAX_LOCAL_RANKS).contains(&size) {
            return Err(Error::invalid(format!(
                "a local job has 1 to {MAX_LOCAL_RANKS} ranks, not {size}"
            )));
        }
        let (hosts, ranks) =
            (Host::within_process(size, settings.staging_bytes)?, Arc::from_iter(0..size));
        Ok(hosts
            .into_iter()
            .enumerate()
            .map(|(rank, host)| Self::of_one_island(host, rank, ranks.clone()))
            .collect())
    }

    /// The launcher that counts for this process.
    pub fn launcher_name() -> &'static str {
        let nested = nesting::innermost_first(&Environment::current(), Environment::of_ancestors);
        nested.first().map_or("none", |(launcher, _)| launcher.name)
    }

    /// Fails if MPI has not found the ranks that the launcher has started.
    #[cfg(feature = "mpi")]
    pub fn check_mpi_world(size: usize) -> Result<()> {
        let env = Environment::current();
        let nested = nesting::innermost_first(&env, Environment::of_ancestors);
        let mut claims = nested
            .iter()
            .filter_map(|(launcher, _)| Some((launcher, env.number(launcher.size).ok()??)));
        match claims.clone().next() {
            Some((launcher, started)) if claims.all(|(_, started)| started != size) => {
                Err(Error::new(
                    crate::ErrorKind::Mismatch,
                    format!(
                        "MPI's world has {size} of the {started} ranks that the launcher ({}) has started, so the binary and mpirun come from \
                     different MPIs; use the mpirun of the MPI that it is linked to, or from_env, which needs no MPI",
                        launcher.name
                    ),
                ))
            }
            _ => Ok(()),
        }
    }

    /// Lets the launcher know if this rank has failed because of another.
    pub fn tell_launcher(&self, error: &Error) {
        self.notices.send(error);
    }
}
