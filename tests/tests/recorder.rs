//! What errors quote from the flight recorder, and where warnings go.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use leancomm::ErrorKind::{PeerLost, Timeout};
use leancomm::{ContextOptions, Place, ReduceOp};
use leancomm_tests::{Job, await_end_of, fails, mentions, pid_of, processes, raise, world};
use rustix::process::Signal;
use tracing::span;

#[test]
fn an_error_quotes_the_last_calls_of_a_rank_that_has_died_and_its_own() {
    Job::of(2).doomed(1).run(|manager| {
        let comm = world(&manager);
        (0..1000).for_each(|_| comm.barrier().unwrap());
        comm.broadcast(&mut [0u8; 3], 0).unwrap();
        if comm.rank() == 1 {
            comm.send(&[1u32], 0).unwrap();
            raise(Signal::KILL);
        }
        let error = fails(comm.allreduce(&mut [1f32], ReduceOp::Sum), PeerLost, &[1]);
        let shared = "#996-1000 barrier; #1001 broadcast(root 0, 3 x u8)";
        mentions(&error, &format!("\n  last calls of rank 1: {shared}; send(1 x u32, to 0)\n"));
        mentions(
            &error,
            &format!("\n  last calls of rank 0: {shared}; #1002 allreduce(sum, 1 x f32)"),
        );
    });
}

#[derive(Clone, Default)]
struct Warnings(Arc<Mutex<String>>);

impl tracing::Subscriber for Warnings {
    fn enabled(&self, what: &tracing::Metadata<'_>) -> bool {
        what.target() == "leancomm" && *what.level() == tracing::Level::WARN
    }
    fn event(&self, event: &tracing::Event<'_>) {
        event.record(&mut |_: &tracing::field::Field, value: &dyn std::fmt::Debug| {
            *self.0.lock().unwrap() += &format!("{value:?}")
        });
    }
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[test]
fn a_subscriber_gets_the_warning_with_the_silent_ranks_latest_call_in_any_context() {
    let outputs = processes(2, |manager| {
        let (patient, warnings) = (world(&manager), Warnings::default());
        tracing::subscriber::set_global_default(warnings.clone()).unwrap();
        let comm = manager
            .create_with("dp", ContextOptions::new(Place::Cpu).timeout(Duration::from_secs(2)))
            .unwrap();
        comm.barrier().unwrap();
        let first = pid_of(&patient, 0);
        if comm.rank() == 1 {
            return await_end_of(first);
        }
        fails(comm.barrier(), Timeout, &[1]);
        mentions(
            warnings.0.lock().unwrap(),
            "rank 1 (last seen in operation 1, barrier; its latest call was in context \"world\", operation 1, broadcast",
        );
    });
    assert!(!outputs[0].contains("warning"), "{}", outputs[0]);
}
