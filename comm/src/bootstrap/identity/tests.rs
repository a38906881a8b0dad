use super::*;

const BY_HAND: &str = "RANK=1 WORLD_SIZE=4 MASTER_ADDR=localhost MASTER_PORT=29500";
const OPEN_MPI: &str =
    "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 PMIX_NAMESPACE=77 PMIX_RANK=2";
const SRUN: &str = "SLURM_PROCID=4 SLURM_STEP_NUM_TASKS=5 SLURM_JOB_ID=9 SLURM_STEP_ID=0";

fn env(variables: &str) -> Environment {
    variables.split(' ').filter_map(|entry| entry.split_once('=')).collect()
}

/// `layers` are what each process from the outermost to this one added to the environment.
fn find_under(given: &Given, layers: &[&str]) -> Result<Identity> {
    let ancestors = || (0..layers.len()).rev().map(|count| env(&layers[..count].join(" ")));
    Identity::find(given, &env(&layers.join(" ")), ancestors)
}

fn find(variables: &str) -> Result<Identity> {
    find_under(&Given::default(), &[variables])
}

fn numbers(identity: Result<Identity>) -> (usize, usize) {
    identity.map(|identity| (identity.rank, identity.size)).unwrap()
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
        assert_eq!(
            find(variables).unwrap(),
            Identity { rank: 0, size: 1, job: None },
            "{variables}"
        );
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
        (&format!("{BY_HAND} WORLD_SIZE=99999999999"), "1 to 1024"),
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
fn a_job_across_hosts_is_refused_at_once() {
    for variables in [
        format!("{BY_HAND} LOCAL_WORLD_SIZE=2"),
        format!("{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=1"),
        format!("{SRUN} SLURM_STEP_NUM_NODES=2"),
    ] {
        assert_eq!(find(&variables).unwrap_err().kind(), ErrorKind::Unavailable);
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
    let job = |base: &str, change: &str| find(&format!("{base} {change}")).unwrap().job;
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
