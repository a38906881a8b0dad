//! Creating a context under a reserved key.

use std::sync::Arc;

use super::context::CommContext;
use super::options::ContextOptions;
use super::registry::{Registry, Reservation};
use crate::backend::{Backend, CclBackend, CclOptions, HostBackend, InitArgs, Limited};
use crate::device::Stream;
use crate::device::accel::Device;
use crate::op::Call;
use crate::os::lock;
use crate::trace::Trace;
use crate::types::{Place, Result};

impl Reservation<'_, CommContext> {
    /// Creates the context, and registers it under the key.
    pub fn fill(self, options: &ContextOptions) -> Result<CommContext> {
        self.build(options).map(|context| self.keep(context))
    }

    pub fn keep(self, context: CommContext) -> CommContext {
        lock(&self.registry.contexts).insert(self.key.clone(), Some(context.clone()));
        context
    }

    /// Creates a context under the key, without registering it with the manager.
    pub fn build(&self, options: &ContextOptions) -> Result<CommContext> {
        self.init(options).map_err(|error| error.within(Call::CREATE.scope(&self.key)))
    }

    fn init(&self, options: &ContextOptions) -> Result<CommContext> {
        let Registry { job, first_sequence, trace, .. } = &**self.registry;
        options.check()?;
        let timeout = self.registry.timeout_for(options).into();
        options.ranks.iter().try_for_each(|ranks| self.registry.check_ranks(ranks))?;
        let ranks = options.ranks.as_ref().unwrap_or(&job.ranks).clone();
        let trace = Trace::create(trace.as_ref(), &self.key, options.place, &ranks);
        let args = InitArgs {
            job,
            key: &self.key,
            ranks,
            timeout,
            first_sequence: *first_sequence,
            follows_agreement: self.follows_agreement,
            trace,
            id: Default::default(),
            forced_algorithm: self.registry.forced_algorithm,
        };
        let (backend, stream) =
            self.backend(&args, options).inspect_err(|error| args.trace.fail(error))?;
        args.trace.end();
        let backend = match options.max_queued {
            Some(limit) => Arc::new(Limited::new(backend, limit)),
            None => backend,
        };
        Ok(CommContext::new(self.registry, args, options, backend, stream))
    }

    /// Creates the back end and the context's own stream.
    fn backend(
        &self,
        args: &InitArgs<'_>,
        options: &ContextOptions,
    ) -> Result<(Arc<dyn Backend>, Stream)> {
        if options.place == Place::Cpu {
            return Ok((
                Arc::new(HostBackend::create(args, &self.registry.message_thread)?),
                Stream::new(Place::Cpu)?,
            ));
        }
        let Registry { gpu_settings: settings, watchdog, .. } = &**self.registry;
        let ContextOptions { place, max_ctas, is_concurrent, .. } = *options;
        let options = CclOptions { max_ctas, is_concurrent, settings: *settings };
        let (backend, stream) =
            CclBackend::create(args, place, Device::at(place), options, watchdog)?;
        Ok((Arc::new(backend), stream))
    }
}
