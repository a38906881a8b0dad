//! `xpu-shim`, and `doctor` and `bench` on XPUs.

mod common;

use std::fs;
use std::path::Path;

use common::{LEANCOMM, leancomm, outcome};
use leancomm_tests::{Simulator, mentions};

/// A stand-in SDK, as `ci/xpu` has built it.
fn sdk(name: &str) -> String {
    format!("{}/{name}", std::env::var("XPU_SDKS").expect("ci/xpu sets it"))
}

fn on_stand_in(name: &str, arguments: &str) -> (i32, String, String) {
    let (simulator, mut command) = (Simulator::default(), leancomm("run -n 2"));
    command.arg(LEANCOMM).args(arguments.split(' ')).envs(simulator.variables());
    outcome(command.env("LEANCOMM_XPU_SHIM", sdk(&format!("{name}-shim"))))
}

#[test]
#[ignore = "needs the stand-in SDKs of ci/xpu"]
fn one_command_builds_a_shim_that_is_then_found() {
    let (home, simulator) = (tempfile::tempdir().unwrap(), Simulator::default());
    let odd = home.path().join("an SDK, it's \"new\"");
    let copied = std::process::Command::new("cp").arg("-r").arg(sdk("new")).arg(&odd).status();
    assert!(copied.unwrap().success());
    let at_home = |arguments| {
        let mut command = leancomm(arguments);
        command.current_dir(home.path()).env("HOME", home.path()).envs(simulator.variables());
        command.env_remove("XDG_DATA_HOME");
        command
    };
    let (code, out, _) =
        outcome(at_home("xpu-shim --sdk").arg(odd.join("xccl")).arg("--sdk").arg(odd.join("xre/")));
    assert_eq!((code, out.contains("to use it")), (0, false));
    mentions(out, ".local/share/leancomm/libleancomm_xpu.so\nruntime ");
    mentions(outcome(&mut at_home("doctor")).1, "allreduce  on xpu: ok");

    for (output, variable) in
        [("a.so", " a.so "), ("folder/", "~/folder"), ("other", "other/libleancomm_xpu.so")]
    {
        let (code, out, _) = outcome(at_home("xpu-shim --sdk").args([&sdk("old"), "-o", output]));
        assert_eq!((code, out.contains("set LEANCOMM_XPU_SHIM to /")), (0, true));
        mentions(
            outcome(at_home("doctor").env("LEANCOMM_XPU_SHIM", variable)).1,
            "an id of 96 bytes",
        );
    }
}

#[test]
fn a_bad_sdk_or_compiler_is_named_and_keeps_the_old_shim() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| {
        let file = folder.path().join(name);
        fs::create_dir_all(file.parent().unwrap()).and_then(|()| fs::write(file, text)).unwrap();
    };
    let refusal = |sdks: &str, compiler| {
        let mut command = leancomm(&format!("xpu-shim -o shim.so {sdks}"));
        let (code, _, error) = outcome(command.current_dir(folder.path()).env("CXX", compiler));
        assert_eq!((code, fs::read(folder.path().join("shim.so")).unwrap()), (1, b"old".into()));
        error
    };
    write("shim.so", "old");
    mentions(refusal("--sdk a", "false"), "cannot open the folder a");
    write("a/include/bkcl.h", "1");
    mentions(refusal("--sdk a", "false"), "found no xpu/runtime.h in a");
    ["a/include/xpu/runtime.h", "a/so/libxpurt.so"].into_iter().for_each(|name| write(name, ""));
    mentions(refusal("--sdk a", "false"), "found no libbkcl.so in a");
    write("b:c/libbkcl.so", "");
    mentions(refusal("--sdk a --sdk b:c", "false"), "its path has a : or a $");
    write("a/so/libbkcl.so", "");
    mentions(refusal("--sdk a", "false"), "false cannot compile the shim against this SDK");
    mentions(refusal("--sdk a", "/nowhere/c++ -v"), "cannot start the compiler /nowhere/c++;");
    write("d/include/xpu/bkcl.h", "2");
    mentions(refusal("--sdk a --sdk d", "false"), "have different versions of bkcl.h");
}

#[test]
fn the_doctor_tells_a_p800_from_a_gpu() {
    let simulator = Simulator::default();
    let doctor = || outcome(leancomm("doctor").envs(simulator.variables())).1;
    assert!(!doctor().contains("P800"));
    let [driver, kunluns] =
        ["libcuda.so.1", "libxpucuda.so.515.58"].map(|name| Path::new(simulator.path()).join(name));
    fs::copy(&driver, &kunluns).and_then(|_| fs::remove_file(&driver)).unwrap();
    std::os::unix::fs::symlink(&kunluns, &driver).unwrap();
    // cudarc would load a second simulator under this name.
    fs::remove_file(driver.with_extension("")).unwrap();
    mentions(doctor(), "hint       libcuda.so.1 is Kunlun's libxpucuda.so here");
}

#[test]
#[ignore = "needs the stand-in SDKs of ci/xpu"]
fn the_doctor_lists_what_the_sdk_has_and_tries_it() {
    for (name, lacks) in
        [("old", "bkcl_comm_abort, xpu_event_query, xpu_memcpy_async"), ("new", "no optional call")]
    {
        let (code, out, _) = on_stand_in(name, "doctor");
        assert_eq!(code, 0);
        mentions(&out, &format!("lacks      {lacks}\nXPUs       8\n"));
        mentions(&out, "allreduce  on xpu: ok");
    }
}

#[test]
#[ignore = "needs the stand-in SDKs of ci/xpu"]
fn the_benchmark_checks_each_operation_and_leaves_out_what_the_sdk_lacks() {
    for (name, reductions) in [("old", 6 * 4), ("new", 10 * 4 + 4)] {
        let bench = |flags: &str| {
            on_stand_in(name, &format!("bench {flags} --place XPU -b 4K -e 4K -n 1 -w 0"))
        };
        let operations = "broadcast reduce allgather allgatherv reduce_scatter alltoall alltoallv gather scatter sendrecv barrier";
        for operation in operations.split(' ') {
            let (code, out, error) = bench(operation);
            assert_eq!(code, 0, "{out}{error}");
            mentions(out, "place xpu:0");
        }
        let (code, out, _) = bench("allreduce -d all -o all");
        assert_eq!(
            (code, out.lines().filter(|line| !line.starts_with('#')).count()),
            (0, reductions)
        );
        mentions(bench("allreduce -d i16").2, "has no sum of i16");
        mentions(bench("allreduce -d i16 -o all").2, "has none of these reductions");
    }
}
