//! The tracker and the watchdog, with all ranks in this process, on a vendor whose kernels end when
//! the test says so.

use std::sync::Arc;
use std::time::Duration;

use super::Watchdog;
use super::backend::CclBackend;
use super::communicator::CclOptions;
use crate::backend::Backend;
use crate::backend::interface::InitArgs;
use crate::backend::operation::Operation;
use crate::bootstrap::{Job, Settings};
use crate::device::accel::Device;
use crate::device::{Operands, Stream};
use crate::op::{Collective, Data, Op, Request};
use crate::os::{Backoff, Environment};
use crate::trace::Trace;
use crate::types::ErrorKind::{Aborted, Backend as BackendFailure, Mismatch, PeerLost, Timeout};
use crate::types::{ElementType, ErrorKind, Result};
use crate::vendor::mock;

const LONG_TIMEOUT: Duration = Duration::from_secs(100);

struct Rank {
    backend: CclBackend,
    stream: Stream,
    ordinal: usize,
}

/// Only the first rank has this `timeout`.
fn ranks<const N: usize>(timeout: Duration) -> [Rank; N] {
    let settings = Settings::read(&Environment::default(), None, None).unwrap();
    let options = CclOptions { max_ctas: None, is_concurrent: false, settings: settings.gpu };
    let create = |job: Job| {
        let (job, key, ordinal) = (&Arc::new(job), &Arc::from("mock"), mock::new_device());
        let device = Device::of(&mock::VENDOR, ordinal).unwrap();
        let args = InitArgs {
            job,
            key,
            ranks: job.ranks.clone(),
            timeout: crate::os::Timeout::from(if job.rank == 0 { timeout } else { LONG_TIMEOUT })
                .into(),
            id: Default::default(),
            first_sequence: 0,
            follows_agreement: false,
            forced_algorithm: None,
            trace: Trace::create(None, key, device.place(), &job.ranks),
        };
        let watchdog = Watchdog::new(&job.endpoint);
        let (backend, stream) =
            CclBackend::create(&args, device.place(), Ok(device), options, &watchdog).unwrap();
        Rank { backend, stream, ordinal }
    };
    std::thread::scope(|scope| {
        let jobs = Job::local(N, &settings).unwrap().into_iter();
        let mut threads =
            jobs.map(|job| scope.spawn(move || create(job))).collect::<Vec<_>>().into_iter();
        std::array::from_fn(|_| threads.next().unwrap().join().unwrap())
    })
}

impl Rank {
    fn broadcast(&self, count: usize) {
        let data = Data { element: ElementType::U8, count };
        let request = Request::of(Op::Collective(Collective::Broadcast { data, root: 0 }));
        let operands = Operands { source: None, target: None, reads_target: false };
        // A failure may come from the call or later, so the tests ask the tracker.
        let _ = self.backend.issue(&mut Operation { request, operands }, &self.stream);
    }

    fn end_kernels(&self, kernels: usize) {
        mock::device(self.ordinal).ended = kernels;
    }

    /// What is known of an operation once the rank has polled.
    fn outcome(&self, operation: u64) -> Option<Result<()>> {
        let _ = self.backend.main.tracker.catch_up();
        self.backend.main.outcomes.known(operation)
    }

    /// Does not poll the tracker, so the watchdog must have found the failure.
    #[track_caller]
    fn is_aborted_with(&self, kind: ErrorKind, ranks: &[usize]) {
        assert!(Backoff::until(LONG_TIMEOUT, || mock::device(self.ordinal).is_aborted));
        let error = self.backend.main.tracker.failure.check().unwrap_err();
        assert_eq!((error.kind(), error.ranks()), (kind, ranks), "{error}");
    }
}

#[test]
fn an_operation_has_ended_well_once_its_kernel_has_and_the_calls_agree() {
    let [first, second] = ranks(LONG_TIMEOUT);
    first.broadcast(1);
    first.end_kernels(1);
    assert!(first.outcome(1).is_none());
    second.broadcast(1);
    assert!(first.outcome(1).unwrap().is_ok() && second.outcome(1).is_none());
    second.end_kernels(1);
    assert!(second.outcome(1).unwrap().is_ok());
}

#[test]
fn the_last_ended_kernel_is_found_in_a_queue_of_any_length() {
    let all = ranks::<2>(LONG_TIMEOUT);
    (0..60).for_each(|_| all.iter().for_each(|rank| rank.broadcast(1)));
    for ended in [1, 2, 3, 17, 32, 59] {
        all[0].end_kernels(ended);
        assert!(all[0].outcome(ended as u64).unwrap().is_ok());
        assert!(all[0].outcome(ended as u64 + 1).is_none());
    }
}

#[test]
fn a_mismatch_fails_its_operation_on_all_ranks_and_not_an_earlier_one() {
    let all = ranks::<3>(LONG_TIMEOUT);
    all.iter().for_each(|rank| rank.broadcast(1));
    for rank in &all {
        rank.end_kernels(1);
        assert!(rank.outcome(1).unwrap().is_ok());
    }
    all.iter().zip([1, 2, 1]).for_each(|(rank, count)| rank.broadcast(count));
    for rank in &all {
        rank.is_aborted_with(Mismatch, &[1]);
        assert!(rank.outcome(1).unwrap().is_ok() && rank.outcome(2).unwrap().is_err());
    }
}

#[test]
fn a_kernel_that_ends_after_a_peers_abort_has_failed() {
    let [first, second] = ranks(LONG_TIMEOUT);
    first.broadcast(1);
    second.broadcast(1);
    second.backend.abort();
    first.end_kernels(1);
    first.is_aborted_with(Aborted, &[1]);
    assert!(first.outcome(1).unwrap().is_err());
}

#[test]
fn an_error_in_the_background_is_blamed_on_its_rank() {
    let all = ranks::<2>(LONG_TIMEOUT);
    all.iter().for_each(|rank| rank.broadcast(1));
    mock::device(all[1].ordinal).has_async_error = true;
    all.iter().for_each(|rank| rank.is_aborted_with(BackendFailure, &[1]));
}

#[test]
fn a_blocked_driver_holds_up_neither_a_loss_nor_a_deadline() {
    for leaves in [true, false] {
        let [first, second] = ranks(if leaves { LONG_TIMEOUT } else { Duration::from_secs(2) });
        mock::device(first.ordinal).is_driver_blocked = true;
        first.broadcast(1);
        let _second = (!leaves).then_some(second);
        first.is_aborted_with(if leaves { PeerLost } else { Timeout }, &[1]);
    }
}
