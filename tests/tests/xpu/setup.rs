//! Creating contexts, and all that can be missing.

use std::fs;
use std::process::Command;

use leancomm::ErrorKind::{Backend, InvalidArgument, Mismatch, PeerLost, Timeout, Unavailable};
use leancomm::{CommContextManager, Place};
use leancomm_tests::{Job, Simulator, fails, mentions, raise, world};
use rustix::process::Signal;

use crate::support::*;

/// All ranks must learn at once what rank 1 lacks, and the CPU must still work.
fn assert_unavailable(job: Job, texts: &[&str]) {
    job.run(|manager| {
        let error = fails(manager.create("world", Place::Xpu(manager.rank())), Unavailable, &[1]);
        texts.iter().for_each(|text| mentions(&error, text));
        leancomm_tests::assert_sums(&world(&manager), 5);
    });
}

#[test]
fn without_a_shim_the_error_names_the_files_and_the_remedy() {
    Job::of(2).run(|manager| {
        let error = fails(manager.create("world", Place::Xpu(0)), Unavailable, &[0, 1]);
        for text in ["libleancomm_xpu.so", "libxpurt.so", "libbkcl.so", "leancomm xpu-shim --sdk"] {
            mentions(&error, text);
        }
        fails(manager.local_xpu_place(), Unavailable, &[]);
    });
}

everywhere! {
    fn two_ranks_on_one_xpu_are_both_named(sdk) {
        sdk.job(2).run(|manager| {
            mentions(fails(manager.create("world", Place::Xpu(0)), InvalidArgument, &[0, 1]), "ranks 0, 1 are on the same XPU");
        });
    }

    fn a_rank_on_an_xpu_and_one_on_a_gpu_disagree(sdk) {
        sdk.job(2).run(|manager| {
            let error = fails(manager.create("world", [Place::Xpu(0), Place::Cuda(1)][manager.rank()]), Mismatch, &[1]);
            mentions(&error, "rank 0: create(xpu)");
            mentions(&error, "rank 1: create(cuda)");
        });
    }
}

on_stand_ins! {
    fn each_rank_finds_its_xpu(sdk) {
        sdk.job(2).env("SIM_GPUS", "1").env_of(1, "SIM_FIRST_GPU", "1").run(|manager| {
            assert_eq!(warm(&manager, "world").place(), Place::Xpu(0));
        });
        sdk.job(3).env("SIM_GPUS", "2").run(|manager| match manager.rank() {
            2 => mentions(fails(manager.local_xpu_place(), Unavailable, &[]), "local rank 2"),
            rank => assert_eq!(manager.local_xpu_place().unwrap(), Place::Xpu(rank)),
        });
    }

    fn what_one_rank_lacks_all_learn_at_once(sdk) {
        let job = |name, value: &str| sdk.job(3).env_of(1, name, value);
        assert_unavailable(job(SHIM, "/nowhere"), &["/nowhere/libleancomm_xpu.so", "leancomm xpu-shim"]);
        assert_unavailable(job("SIM_GPUS", "0"), &["libxpurt.so found no XPU", "XPU_VISIBLE_DEVICES"]);
        assert_unavailable(job("SIM_GPUS", "1"), &["there is no xpu:1"]);
        let other = Simulator::default();
        assert_unavailable(job(SHIM, &format!("{}/libcuda.so", other.path())), &["is not leancomm's shim"]);
    }

    fn ranks_with_different_sdks_disagree(sdk) {
        let other = if sdk == Sdk::Old { Sdk::New } else { Sdk::Old };
        sdk.job(3).env_of(2, SHIM, &other.shim()).run(|manager| {
            mentions(fails(manager.create("world", Place::Xpu(manager.rank())), Mismatch, &[2]), "a BKCL whose id has 248 bytes");
        });
    }

    fn a_failed_start_fails_all_ranks(sdk) {
        for (fault, text) in [("id", "bkcl_get_unique_id failed: BKCL_SYSTEM_ERROR"), ("throw", "it threw an exception")] {
            sdk.job(2).env("SIM_FAULT", fault).run(|manager| {
                mentions(fails(manager.create("world", Place::Xpu(manager.rank())), Backend, &[0]), text);
            });
        }
        sdk.job(3).env_of(1, "SIM_FAULT", "init").run(|manager| {
            let host = world(&manager);
            mentions(fails(manager.create("xpu", Place::Xpu(manager.rank())), Backend, &[1]), "bkcl_init_rank failed");
            host.barrier().unwrap();
            warm(&manager, "xpu");
        });
    }

    fn a_start_that_blocks_has_a_deadline_and_notices_a_death(sdk) {
        for layout in ["aa", "aabc"] {
            sdk.on_hosts(layout).env_of(1, "SIM_FAULT", "init-hangs").run(|manager| {
                let host = world(&manager);
                mentions(fails(impatient(&manager, &host), Timeout, &[]), "BKCL, which all ranks have entered");
                host.barrier().unwrap();
            });
        }
        sdk.job(2).env_of(1, "SIM_FAULT", "init-hangs").doomed(1).run_bare(|rank| {
            if rank == 1 {
                std::thread::spawn(move || {
                    Simulator::await_count("communicators", 1);
                    raise(Signal::KILL);
                });
            }
            fails(CommContextManager::from_env().unwrap().create("world", Place::Xpu(rank)), PeerLost, &[1]);
        });
    }
}

/// Builds a shim of this `version` against a copy of the old SDK, and then lets `change` alter that
/// copy's libraries. Only the test's own process does so, and its ranks get the folder.
fn changed_sdk(version: u32, change: fn(&str)) -> (Option<tempfile::TempDir>, Job) {
    let job = Sdk::Old.job(3);
    if std::env::var_os("RANK").is_some() {
        return (None, job);
    }
    let folder = tempfile::tempdir().unwrap();
    let (path, sdk) = (folder.path().to_str().unwrap(), Sdk::Old.shim().replace("-shim", ""));
    fs::write(format!("{path}/shim.cc"), leancomm_sys::xpu::SOURCE).unwrap();
    let mut compiler = Command::new("c++");
    compiler.current_dir(path).args(["-shared", "-fPIC", "shim.cc", "-o", leancomm_sys::xpu::FILE]);
    for (name, size) in [("libxpurt.so", "RUNTIME_BYTES"), ("libbkcl.so", "LIBRARY_BYTES")] {
        let bytes = fs::copy(format!("{sdk}/so/{name}"), format!("{path}/{name}")).unwrap();
        compiler.args([format!("-D{size}={bytes}"), format!("-l:{name}")]);
    }
    compiler.args([
        format!("-DSHIM_VERSION={version}"),
        format!("-I{sdk}/include"),
        format!("-I{sdk}/include/xpu"),
    ]);
    assert!(compiler.args(["-L.", &format!("-Wl,-rpath,{path}")]).status().unwrap().success());
    change(path);
    let job = job.env_of(1, SHIM, path);
    (Some(folder), job)
}

#[test]
#[ignore = "needs the stand-in SDKs of ci/xpu"]
fn a_shim_of_another_version_or_without_its_sdk_is_refused() {
    let version = leancomm_sys::xpu::VERSION;
    let upgrade = |folder: &str| {
        let file = format!("{folder}/libbkcl.so");
        fs::write(&file, [fs::read(&file).unwrap(), vec![0]].concat()).unwrap();
    };
    type Change = fn(&str);
    let cases: [(_, Change, _); 4] = [
        (999, |_| (), "is a shim of version 999, and this leancomm needs version"),
        (version, |path| fs::remove_file(format!("{path}/libbkcl.so")).unwrap(), "(libbkcl.so: "),
        (version, |path| fs::remove_file(format!("{path}/libxpurt.so")).unwrap(), "(libxpurt.so: "),
        (version, upgrade, "was built against another version of"),
    ];
    for (version, change, text) in cases {
        let (_folder, job) = changed_sdk(version, change);
        assert_unavailable(job, &[text, "leancomm xpu-shim"]);
    }
}
