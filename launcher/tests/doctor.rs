//! `leancomm doctor`.

mod common;

use common::{LEANCOMM, leancomm, outcome};
use leancomm_tests::{Simulator, mentions};

fn doctor(ranks: usize, variables: &[(&str, &str)]) -> (i32, String, String) {
    let (simulator, mut command) = (Simulator::default(), leancomm(&format!("run -n {ranks}")));
    outcome(
        command
            .args([LEANCOMM, "doctor"])
            .envs(simulator.variables())
            .envs(variables.iter().copied()),
    )
}

#[test]
fn it_reports_what_it_sees_and_checks_each_place() {
    let (code, out, _) = doctor(2, &[("SIM_GPUS", "2")]);
    assert_eq!(code, 0);
    for text in [
        "launcher   torchrun, leancomm run",
        "ranks      2,",
        "driver     libcuda.so.1, for CUDA 12.8\ncuda:0     Simulated GPU\ncuda:1     Simulated GPU\nNCCL       2.",
        "allreduce  on cpu: ok\nallreduce  on cuda: ok\n",
    ] {
        mentions(&out, text);
    }
}

#[test]
fn having_no_gpu_or_too_few_is_no_failure() {
    for (gpus, reason) in
        [("0", "found no GPU"), ("1", "on the same GPU"), ("2", "on rank 2: CUDA is unavailable")]
    {
        let (code, out, _) = doctor(3, &[("SIM_GPUS", gpus)]);
        assert_eq!(code, 0);
        mentions(&out, "on cpu: ok\nallreduce  on cuda: not run");
        mentions(&out, reason);
    }
}

#[test]
fn a_broken_nccl_or_environment_is_a_failure() {
    let (code, out, _) = doctor(2, &[("SIM_FAULT", "id")]);
    assert_eq!(code, 1);
    mentions(out, "on cuda: FAILED");
    let (code, out, _) = outcome(leancomm("doctor").env_clear().env("RANK", "1"));
    assert_eq!(code, 1);
    mentions(out, "FAILED: RANK=1 is set, but WORLD_SIZE is not");
}
