//! Finding the peers under the real launchers. `ci/full` installs them and runs these tests.

use std::process::{Command, Stdio};

const PROBE: &str = env!("CARGO_BIN_EXE_probe");

const OPEN_MPI: &str = "mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none";
const OPEN_MPI_5: &str = "mpirun.openmpi5 --allow-run-as-root --oversubscribe";
const MPICH: &str = "mpirun.mpich";
const TORCHRUN: &str = "torchrun --standalone --local-addr 127.0.0.1 --no-python";
const SRUN: &str = "srun --overcommit --overlap";

/// Runs several jobs of `launcher` at once, and expects each to be a world of `ranks` of its own.
fn assert_jobs(launcher: &str, jobs: usize, ranks: usize) {
    let words: Vec<_> = launcher.split(' ').collect();
    // Open MPI's launchers race with each other over a shared folder for their sessions.
    let folders: Vec<_> = (0..jobs).map(|_| tempfile::tempdir().unwrap()).collect();
    let start = |job: usize| {
        let mut command = Command::new(words[0]);
        command
            .args(&words[1..])
            .args([PROBE, &job.to_string()])
            .stdin(Stdio::null())
            .stdout(Stdio::piped());
        command.env("LEANCOMM_TIMEOUT", "60").env("TMPDIR", folders[job].path());
        command.spawn().unwrap_or_else(|error| panic!("cannot start {}: {error}", words[0]))
    };
    for (job, child) in (0..jobs).map(start).collect::<Vec<_>>().into_iter().enumerate() {
        let output = child.wait_with_output().unwrap();
        assert!(output.status.success(), "{launcher}: {}", output.status);
        let mut lines: Vec<_> = str::from_utf8(&output.stdout).unwrap().lines().collect();
        lines.sort_unstable();
        let expected: Vec<_> =
            (0..ranks).map(|rank| format!("job {job}: rank {rank} of {ranks}")).collect();
        assert_eq!(lines, expected, "{launcher}");
    }
}

fn assert_launcher(launcher: &str, ranks_flag: &str) {
    assert_jobs(&format!("{launcher} {ranks_flag} 1"), 1, 1);
    assert_jobs(&format!("{launcher} {ranks_flag} 4"), 3, 4);
}

#[test]
#[ignore = "needs Debian's Open MPI"]
fn open_mpi_4() {
    assert_launcher(OPEN_MPI, "-n");
}

#[test]
#[ignore = "needs Open MPI 5 as mpirun.openmpi5"]
fn open_mpi_5() {
    assert_launcher(OPEN_MPI_5, "-n");
}

#[test]
#[ignore = "needs Debian's MPICH"]
fn mpich() {
    assert_launcher(MPICH, "-n");
}

#[test]
#[ignore = "needs torchrun"]
fn torchrun() {
    assert_launcher(TORCHRUN, "--nproc-per-node");
}

#[test]
#[ignore = "needs a Slurm allocation"]
fn srun() {
    assert_launcher(SRUN, "-n");
    assert_launcher(&format!("{SRUN} --mpi=pmi2"), "-n");
    // A plain child of the batch script has Slurm's variables, and is no rank.
    assert_jobs("env", 1, 1);
}

#[test]
#[ignore = "needs Open MPI, MPICH, torchrun and a Slurm allocation"]
fn the_innermost_launcher_counts() {
    assert_jobs(&format!("{SRUN} -n 1 {TORCHRUN} --nproc-per-node 3"), 1, 3);
    assert_jobs(&format!("{OPEN_MPI} -n 1 {TORCHRUN} --nproc-per-node 3"), 1, 3);
    assert_jobs(&format!("{OPEN_MPI} -n 1 {MPICH} -n 3"), 1, 3);
    for launcher in [OPEN_MPI, MPICH] {
        assert_jobs(&format!("env RANK=0 WORLD_SIZE=1 {launcher} -n 3"), 1, 3);
    }
    // srun's ranks descend from a daemon, so nothing shows which variables came first.
    let mut srun = Command::new("srun");
    let refused =
        srun.args(["-n", "3", PROBE]).envs([("RANK", "0"), ("WORLD_SIZE", "1")]).output().unwrap();
    leancomm_tests::mentions(
        String::from_utf8_lossy(&refused.stderr),
        "WORLD_SIZE=1 contradicts SLURM_PROCID",
    );
}
