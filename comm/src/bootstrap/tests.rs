//! From a launcher's variables to a rank, a world size and a way to find the peers.

use super::identity::{Given, Identity};
use super::method::JoinMethod;
use super::settings::Settings;
use crate::os::Environment;
use crate::types::{ErrorKind, Result};

const BY_HAND: &str = "RANK=1 WORLD_SIZE=4 MASTER_ADDR=localhost MASTER_PORT=29500";
const OPEN_MPI: &str =
    "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 PMIX_NAMESPACE=77 PMIX_RANK=2";
const SRUN: &str = "SLURM_PROCID=4 SLURM_STEP_NUM_TASKS=5 SLURM_JOB_ID=9 SLURM_STEP_ID=0";

/// The rank, the size and the route.
type Found = (usize, usize, JoinMethod);

fn env(variables: &str) -> Environment {
    variables.split(' ').filter_map(|entry| entry.split_once('=')).collect()
}

/// `layers` are what each process from the outermost to this one added to the environment.
fn find_under(given: &Given, layers: &[&str]) -> Result<Found> {
    let ancestors = || (0..layers.len()).rev().map(|count| env(&layers[..count].join(" ")));
    let own = env(&layers.join(" "));
    let identity = Identity::find(given, &own, ancestors)?;
    Ok((
        identity.rank,
        identity.size,
        JoinMethod::choose(&identity, given, &Settings::read(&own, None, None)?, &own)?,
    ))
}

fn find(variables: &str) -> Result<Found> {
    find_under(&Given::default(), &[variables])
}

fn numbers(identity: Result<Found>) -> (usize, usize) {
    identity.map(|(rank, size, _)| (rank, size)).unwrap()
}

#[test]
fn a_process_that_is_no_rank_is_alone() {
    for variables in [
        "",
        "RANK= WORLD_SIZE=",
        "WORLD_SIZE=1",
        "RANK=0 WORLD_SIZE=1",
        "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=9 SLURM_LOCALID=0",
        "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=9 SLURM_STEP_ID=4294967290",
    ] {
        assert_eq!(find(variables).unwrap(), (0, 1, JoinMethod::Alone), "{variables}");
    }
}

#[test]
fn a_partial_or_contradictory_environment_names_the_variable() {
    for (variables, named) in [
        ("RANK=0", "WORLD_SIZE is not"),
        ("WORLD_SIZE=2", "RANK is not"),
        ("LOCAL_RANK=0", "LOCAL_RANK is set"),
        ("MASTER_PORT=1", "MASTER_PORT is set"),
        ("PMIX_RANK=1", "PMIX_RANK is set"),
        ("OMPI_COMM_WORLD_SIZE=2", "OMPI_COMM_WORLD_SIZE is set"),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2", "PMIX_NAMESPACE"),
        ("PMI_RANK=0 PMI_SIZE=2", "PMI_FD"),
        ("PMI_RANK=0 PMI_SIZE=2 PMI_FD=987", "PMI_FD=\"987\""),
        ("SLURM_PROCID=0 SLURM_STEP_ID=0", "SLURM_STEP_NUM_TASKS"),
        ("RANK=0 WORLD_SIZE=2", "MASTER_ADDR"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a", "MASTER_PORT"),
        (&format!("{BY_HAND} MASTER_PORT=70000"), "MASTER_PORT=\"70000\""),
        (&format!("{BY_HAND} RANK=-1"), "RANK=\"-1\""),
        (&format!("{BY_HAND} RANK=4"), "RANK=4 must be below WORLD_SIZE=4"),
        (&format!("{BY_HAND} WORLD_SIZE=0"), "WORLD_SIZE=0"),
        (&format!("{BY_HAND} WORLD_SIZE=99999999999"), "1 to 65536"),
        (&format!("{BY_HAND} WORLD_SIZE=1025"), "1 to 1024 ranks on a host"),
        (&format!("{BY_HAND} LOCAL_RANK=4"), "LOCAL_RANK=4"),
        (&format!("{BY_HAND} LOCAL_WORLD_SIZE=5"), "LOCAL_WORLD_SIZE=5"),
        (&format!("{BY_HAND} {OPEN_MPI}"), "contradicts OMPI_COMM_WORLD_RANK=2"),
        (&format!("WORLD_SIZE=8 {OPEN_MPI}"), "WORLD_SIZE=8 contradicts"),
    ] {
        let error = find(variables).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{variables}");
        assert!(error.to_string().contains(named), "{variables}: {error}");
    }
}

#[test]
fn a_job_across_hosts_takes_the_launchers_channel_or_needs_a_secret() {
    let (open_mpi, srun) = (
        format!("{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=1"),
        format!("{SRUN} SLURM_STEP_NUM_NODES=2"),
    );
    let method = |layers: &[&str]| find_under(&Given::default(), layers).map(|found| found.2);
    for layers in [
        &[&open_mpi[..]][..],
        &[&srun, "PMIX_RANK=4"],
        &[&open_mpi, "RANK=2 WORLD_SIZE=3 MASTER_ADDR=a MASTER_PORT=1"],
    ] {
        assert_eq!(method(layers).unwrap(), JoinMethod::Pmix, "{layers:?}");
    }
    assert!(method(&[&srun]).unwrap_err().to_string().contains("--mpi=pmix"));

    // No host has an address from the range for documentation, and nothing is sent to it.
    let by_address = [
        format!("{BY_HAND} LOCAL_WORLD_SIZE=2"),
        format!("{BY_HAND} MASTER_ADDR=192.0.2.1"),
        format!("{srun} MASTER_ADDR=a MASTER_PORT=1"),
    ];
    for variables in by_address {
        assert!(
            method(&[&variables]).unwrap_err().to_string().contains("needs LEANCOMM_SECRET"),
            "{variables}"
        );
        assert!(
            matches!(method(&[&variables, "LEANCOMM_SECRET=x"]), Ok(JoinMethod::Master(_))),
            "{variables}"
        );
    }
    for variables in ["", "MASTER_ADDR=a LOCAL_WORLD_SIZE=4"] {
        assert!(
            matches!(
                method(&[BY_HAND, variables, "LEANCOMM_SECRET=x"]),
                Ok(JoinMethod::OneHost(_))
            ),
            "{variables}"
        );
    }
}

#[test]
fn the_innermost_launcher_counts() {
    let under = |layers: &[&str]| numbers(find_under(&Given::default(), layers));
    assert_eq!(under(&[SRUN, BY_HAND]), (1, 4));
    assert_eq!(under(&[BY_HAND, SRUN]), (4, 5));
    assert_eq!(under(&[SRUN, "", OPEN_MPI, ""]), (2, 3));
    assert_eq!(under(&["RANK=0 WORLD_SIZE=1", OPEN_MPI]), (2, 3));
    assert_eq!(under(&["MASTER_ADDR=a MASTER_PORT=1 WORLD_SIZE=5", SRUN]), (4, 5));
    assert_eq!(under(&[&format!("{SRUN} PMI_RANK=4 PMI_SIZE=5")]), (4, 5));
}

#[test]
fn a_script_may_copy_the_launchers_numbers() {
    let copied = find_under(&Given::default(), &[OPEN_MPI, "RANK=2 WORLD_SIZE=3"]);
    assert_eq!(copied.unwrap(), find(OPEN_MPI).unwrap());
}

#[test]
fn jobs_differ_and_spellings_do_not() {
    let job = |base: &str, change: &str| find(&format!("{base} {change}")).unwrap().2;
    assert_eq!(job(BY_HAND, ""), job(BY_HAND, "RANK=0 MASTER_ADDR=127.0.0.1 MASTER_PORT=029500\r"));
    for (base, change) in [
        (BY_HAND, "MASTER_PORT=29501"),
        (BY_HAND, "TORCHELASTIC_RUN_ID=x"),
        (BY_HAND, "TORCHELASTIC_RESTART_COUNT=1"),
        (OPEN_MPI, "PMIX_SERVER_TMPDIR=/tmp/other"),
        (SRUN, "SLURM_STEP_ID=1"),
    ] {
        assert_ne!(job(base, ""), job(base, change), "{change}");
    }
}

#[test]
fn the_builder_goes_before_the_environment() {
    let rendezvous = Some("[::1]:29500".to_owned());
    let all = Given { rank: Some(1), world_size: Some(4), rendezvous };
    assert_eq!(find_under(&all, &[OPEN_MPI]).unwrap(), find(BY_HAND).unwrap());
    assert_eq!(
        numbers(find_under(&Given { rank: Some(3), ..Given::default() }, &[BY_HAND])),
        (3, 4)
    );
    let nonsense = Given { rendezvous: Some("nowhere".to_owned()), ..all };
    assert!(find_under(&nonsense, &[]).unwrap_err().to_string().contains("HOST:PORT"));
}

#[test]
fn other_launchers_are_understood_or_an_error() {
    const PALS: &str = "PALS_RANKID=1 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=2 PALS_APID=a";
    const FLUX: &str = "FLUX_TASK_RANK=1 FLUX_JOB_SIZE=2 FLUX_JOB_NNODES=1 FLUX_JOB_ID=f";
    const JSRUN: &str = "JSM_NAMESPACE_RANK=1 JSM_NAMESPACE_SIZE=2 PMIX_NAMESPACE=j PMIX_RANK=1";
    for variables in [PALS, FLUX, JSRUN, &format!("{PALS} PMI_RANK=1 PMI_SIZE=2")] {
        assert!(matches!(find(variables), Ok((1, 2, JoinMethod::OneHost(_)))), "{variables}");
    }
    assert_ne!(find(PALS).unwrap(), find(&format!("{PALS} PALS_APID=b")).unwrap());
    assert_eq!(numbers(find(&format!("{PALS} PALS_RANKID=0 {BY_HAND}"))), (1, 4));
    assert_eq!(numbers(find(&format!("{PALS} {SRUN}"))), (4, 5));
    assert_eq!(numbers(find("PBS_TASKNUM=00000001 PBS_JOBID=7")), (0, 1));
    assert_eq!(numbers(find("LSF_PM_TASKID=2 WORLD_SIZE=1")), (0, 1));

    let apinfo = std::env::temp_dir().join(format!("leancomm-apinfo-{}", std::process::id()));
    let mut header = [0u32; 32];
    (header[0], header[20]) = (5, 6);
    std::fs::write(&apinfo, bytemuck::bytes_of(&header)).unwrap();
    let across = format!("{PALS} PALS_APINFO={}", apinfo.display());
    let found = [&format!("{across} PMIX_RANK=1"), &across].map(|variables| find(variables));
    std::fs::remove_file(apinfo).unwrap();
    let [with_channel, without] = found;
    assert_eq!(with_channel.unwrap(), (1, 6, JoinMethod::Pmix));
    assert!(without.unwrap_err().to_string().contains("set MASTER_ADDR"));

    for (variables, named) in [
        (&format!("{PALS} PALS_RANKID=3")[..], "PALS_WORLD_SIZE is not"),
        (&across, "PALS_WORLD_SIZE is not"),
        (&format!("{FLUX} FLUX_JOB_NNODES=2"), "FLUX_JOB_NNODES is 2"),
        ("LSF_PM_TASKID=1", "LSF_PM_TASKID is set"),
        ("PBS_TASKNUM=2", "PBS_TASKNUM is set"),
    ] {
        let error = find(variables).unwrap_err();
        assert!(error.to_string().contains(named), "{variables}: {error}");
    }
}

#[test]
fn pmis_numbers_serve_without_its_channel() {
    let found = find("PMI_RANK=1 PMI_SIZE=4 MASTER_ADDR=a MASTER_PORT=1 LEANCOMM_SECRET=x");
    assert!(matches!(found, Ok((1, 4, JoinMethod::Master(_)))));
}
