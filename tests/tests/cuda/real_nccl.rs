//! The real `libnccl.so.2`, as far as it goes without a driver. `ci/full` runs these with the
//! newest and the oldest version, on loopback alone.

use leancomm::ErrorKind::Backend;
use leancomm::Place;
use leancomm_sys::{Nccl, ncclConfig_t, ncclResult_t, ncclUniqueId};
use leancomm_tests::{Job, fails, mentions, world};

#[test]
#[ignore = "needs the real NCCL in LEANCOMM_NCCL_LIB, its version in EXPECTED_NCCL, and no driver"]
fn it_loads_makes_ids_and_fails_cleanly() {
    let nccl = Nccl::load().unwrap();
    assert_eq!(nccl.version.to_string(), std::env::var("EXPECTED_NCCL").unwrap());
    assert!(nccl.path.starts_with(std::env::var("LEANCOMM_NCCL_LIB").unwrap()));
    mentions(nccl.describe(ncclResult_t::ncclInvalidUsage), "invalid usage");

    let ids = [(); 2].map(|()| {
        let mut id = ncclUniqueId { internal: [0; _] };
        // SAFETY: it writes one id.
        assert_eq!(unsafe { nccl.api.ncclGetUniqueId(&mut id) }, ncclResult_t::ncclSuccess);
        id
    });
    assert_ne!(ids[0].internal, ids[1].internal);

    let (mut comm, mut config) =
        (std::ptr::null_mut(), ncclConfig_t { blocking: 0, ..Default::default() });
    // SAFETY: it writes one handle at most.
    let result = unsafe { nccl.api.ncclCommInitRankConfig(&mut comm, 1, ids[0], 0, &mut config) };
    assert_eq!((result, comm), (ncclResult_t::ncclUnhandledCudaError, std::ptr::null_mut()));
}

/// leancomm sees the simulated driver, which the CUDA runtime within NCCL cannot use.
#[test]
#[ignore = "needs the real NCCL in LEANCOMM_NCCL_LIB"]
fn its_failure_in_create_reaches_the_caller() {
    let job =
        Job::simulated(2).env("LEANCOMM_NCCL_LIB", &std::env::var("LEANCOMM_NCCL_LIB").unwrap());
    job.env("NCCL_SOCKET_IFNAME", "lo").run(|manager| {
        let host = world(&manager);
        let error = manager.create("gpu", Place::Cuda(manager.rank())).unwrap_err();
        assert_eq!(error.ranks().len(), 1, "{error}");
        mentions(fails::<()>(Err(error.clone()), Backend, error.ranks()), "NCCL");
        host.barrier().unwrap();
    });
}
