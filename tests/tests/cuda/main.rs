//! The NCCL back end.
//!
//! A test in `everywhere!` runs on the simulator, and as an ignored test on real GPUs, where
//! `ci/gpu` runs it. The others need the simulator's faults or counters.

#![allow(unsafe_code)]

/// Makes `NAME::simulated` and `NAME::on_real_gpus` from a function that is given a way to make a
/// job of two ranks.
macro_rules! everywhere {
    ($(fn $name:ident($job:ident) $body:block)*) => {$(
        fn $name($job: fn() -> leancomm_tests::Job) $body

        mod $name {
            #[test]
            fn simulated() {
                super::$name(|| leancomm_tests::Job::simulated(2));
            }

            #[test]
            #[ignore = "needs a GPU and NCCL"]
            fn on_real_gpus() {
                super::$name(crate::support::real_job);
            }
        }
    )*};
}

mod collectives;
mod failures;
mod order;
mod real_nccl;
mod setup;
mod suite;
mod support;
