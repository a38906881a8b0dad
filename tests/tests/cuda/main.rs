//! The NCCL back end.
//!
//! A test in `everywhere!` runs on the simulator in both of NCCL's modes, and as an ignored test on
//! real GPUs, where `ci/gpu` runs it. The others need the simulator's faults or counters.

#![allow(unsafe_code)]

/// Makes `NAME::simulated`, `NAME::nonblocking` and `NAME::on_real_gpus` from a function that is given
/// a way to make a job. That has two ranks, or after `on_all_gpus:` one for each GPU.
macro_rules! everywhere {
    (on_all_gpus: $($tests:tt)*) => { everywhere! { (4, crate::support::real_gpus().max(2)) $($tests)* } };
    (($simulated:expr, $real:expr) $(fn $name:ident($job:ident) $body:block)*) => {$(
        fn $name($job: fn() -> leancomm_tests::Job) $body

        mod $name {
            use leancomm_tests::Job;

            #[test]
            fn simulated() {
                super::$name(|| Job::simulated($simulated));
            }

            #[test]
            fn nonblocking() {
                super::$name(|| Job::simulated($simulated).env(crate::support::MODE, "nonblocking"));
            }

            #[test]
            #[ignore = "needs a GPU and NCCL"]
            fn on_real_gpus() {
                super::$name(|| crate::support::real_job($real));
            }
        }
    )*};
    ($($tests:tt)*) => { everywhere! { (2, 2) $($tests)* } };
}

mod collectives;
mod concurrent;
mod connecting;
mod failures;
mod lifetimes;
mod nonblocking;
mod order;
mod real_nccl;
mod setup;
mod slices;
mod stuck;
mod suite;
mod support;
mod windows;
