//! Jobs across hosts, on real networks and under the real launchers. `ci/full` runs these tests one
//! at a time within `ci/on-hosts`, which describes the hosts.

mod networks;
mod support;

use std::process::Child;

use leancomm_tests::{Simulator, mentions};
use support::{BY_HAND, PROBE, assert_layout, by_hand, error_of, lines_of, start};

const OPEN_MPI: &str = "mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none --mca plm_rsh_agent at-host \
                        --mca oob_tcp_if_include eth0 --mca btl_tcp_if_include eth0 --mca btl tcp,self --host";
const OPEN_MPI_5: &str = "mpirun.openmpi5 --allow-run-as-root --oversubscribe --bind-to none --prtemca plm_ssh_agent at-host \
                          --prtemca oob_tcp_if_include eth0 --host";
const HYDRA: &str =
    "-launcher rsh -launcher-exec $(command -v at-host) -localhost 10.77.0.1 -hosts";
const INTEL_MPI: &str = "mpirun.intel -bootstrap rsh -bootstrap-exec $(command -v at-host) -localhost 10.77.0.1 -hosts host-a,host-b -ppn 2";
/// Over TCP, MPICH 4.0.2 now and then hangs in `MPI_Finalize`, with or without leancomm.
const MPICH_TRANSPORT: &str = "UCX_TLS=sysv,self";

fn assert_mpirun(mpirun: &str) {
    for (hosts, layout) in [("host-a:2,host-b:2", "aabb"), ("host-a:1,host-b:3,host-c:2", "abbbcc")]
    {
        assert_layout(
            [start("host-a", &format!("{mpirun} {hosts} -n {} {PROBE}", layout.len()))],
            layout,
        );
    }
}

#[test]
#[ignore = "needs ci/on-hosts and Debian's Open MPI"]
fn open_mpi_4() {
    assert_mpirun(OPEN_MPI);
    assert_layout(
        [start("host-a", &format!("{OPEN_MPI} host-b:2,host-c:2 --map-by node -n 4 {PROBE}"))],
        "bcbc",
    );
}

#[test]
#[ignore = "needs ci/on-hosts and Open MPI 5 as mpirun.openmpi5"]
fn open_mpi_5() {
    assert_mpirun(OPEN_MPI_5);
}

#[test]
#[ignore = "needs ci/on-hosts, Debian's MPICH, and MPICH 5 as mpirun.mpich5"]
fn mpich() {
    assert_mpirun(&format!("mpirun.mpich {HYDRA}"));
    assert_mpirun(&format!("mpirun.mpich5 {HYDRA}"));
}

#[test]
#[ignore = "needs ci/on-hosts and Intel MPI as mpirun.intel"]
fn intel_mpi() {
    assert_layout([start("host-a", &format!("{INTEL_MPI} -n 4 {PROBE}"))], "aabb");
}

#[test]
#[ignore = "needs ci/on-hosts and a Slurm allocation on them"]
fn slurm() {
    for (variables, channel) in [("", "pmix"), ("", "pmi2"), (BY_HAND, "none")] {
        assert_layout(
            [start(
                "host-a",
                &format!(
                    "{variables} srun --overcommit --overlap --mpi={channel} -N 2 -n 4 {PROBE}"
                ),
            )],
            "aabb",
        );
    }
}

#[test]
#[ignore = "needs ci/on-hosts and torchrun"]
fn torchrun_and_leancomm_run() {
    let leancomm =
        std::env::var("LEANCOMM_COMMAND").expect("LEANCOMM_COMMAND is the path of the command");
    for launcher in ["torchrun --no-python".to_owned(), format!("{leancomm} run")] {
        let flags = "--nnodes 2 --nproc-per-node 2 --master-addr 10.77.0.1 --master-port 29400";
        let node = |(node, host)| {
            start(
                host,
                &format!("LEANCOMM_SECRET=sesame {launcher} {flags} --node-rank {node} {PROBE}"),
            )
        };
        assert_layout(
            ["host-a", "host-b"].into_iter().enumerate().map(node).collect::<Vec<_>>(),
            "aabb",
        );
    }
}

#[test]
#[ignore = "needs ci/on-hosts and Debian's MPICH"]
fn ranks_with_one_host_name_need_not_share_memory() {
    let wrapper =
        "sh -c 'exec nsenter --net=/run/netns/host-$(echo bcbc | cut -c $((PMI_RANK + 1))) $0'";
    assert_eq!(
        lines_of([start("host-a", &format!("mpirun.mpich -launcher fork -n 4 {wrapper} {PROBE}"))])
            .len(),
        4
    );
}

#[test]
#[ignore = "needs ci/on-hosts"]
fn by_hand_over_ipv4_and_over_ipv6() {
    assert_layout(by_hand("abcb", ""), "abcb");
    assert_layout(by_hand("aab", "LEANCOMM_IFNAME=docker0,eth0 LEANCOMM_TRANSPORT=tcp"), "aab");

    let change = |verb: &str| {
        lines_of([("host-b", 2), ("host-c", 3)].map(|(host, number)| {
            start(host, &format!("ip address {verb} 10.77.0.{number}/24 dev eth0"))
        }))
    };
    change("del");
    let outputs: Vec<_> =
        by_hand("bccb", "MASTER_ADDR=[fd77::2]").into_iter().map(Child::wait_with_output).collect();
    change("add");
    assert!(outputs.iter().flatten().all(|output| output.status.success()), "{outputs:?}");
}

#[test]
#[ignore = "needs ci/on-hosts"]
fn an_address_that_cannot_be_reached_is_named() {
    let lone = |variables: &str| {
        error_of(start("host-b", &format!("RANK=1 WORLD_SIZE=2 {BY_HAND} {variables} {PROBE}")))
    };
    mentions(
        lone("MASTER_ADDR=10.78.0.1 LEANCOMM_TIMEOUT=1"),
        "cannot reach rank 0 at MASTER_ADDR \"10.78.0.1\" (10.78.0.1:29500: Network is unreachable",
    );
    mentions(lone("MASTER_ADDR=10.77.0.9 LEANCOMM_TIMEOUT=5"), "10.77.0.9:29500: No route to host");
    mentions(
        lone("LEANCOMM_SECRET="),
        "MASTER_ADDR \"host-a\" is not this host, so the job spans hosts and needs LEANCOMM_SECRET",
    );

    for (variables, named) in [
        ("LEANCOMM_IFNAME=docker0", "172.17.0.1:"),
        ("LEANCOMM_IFNAME=ib0", "LEANCOMM_IFNAME names \"ib0\", but the interfaces"),
        ("LEANCOMM_TRANSPORT=shm", "shares memory only with rank"),
    ] {
        by_hand("ab", variables).into_iter().for_each(|rank| mentions(error_of(rank), named));
    }
}

#[test]
#[ignore = "needs ci/on-hosts and Debian's Open MPI"]
fn simulated_gpus_under_mpirun() {
    let simulator = Simulator::default();
    let variables = simulator.variables().map(|(name, value)| format!("{name}={value}")).join(" ");
    let own_gpus = "sh -c 'SIM_FIRST_GPU=$((OMPI_COMM_WORLD_RANK / 2 * 8)) exec $0 cuda'";
    assert_layout(
        [start(
            "host-a",
            &format!("{OPEN_MPI} host-a:2,host-b:2 -n 4 env {variables} {own_gpus} {PROBE}"),
        )],
        "aabb",
    );
}

/// The path of `mpi-probe` as built against this MPI.
fn mpi_probe(mpi: &str) -> String {
    std::env::var(format!("MPI_PROBE_{mpi}")).expect("ci/full builds mpi-probe")
}

#[test]
#[ignore = "needs ci/on-hosts, and mpi-probe built against Open MPI and MPICH"]
fn a_program_can_use_mpi_too_in_any_order() {
    for (mpirun, mpi) in [
        (OPEN_MPI.to_owned(), "OPENMPI"),
        (format!("env {MPICH_TRANSPORT} mpirun.mpich {HYDRA}"), "MPICH"),
    ] {
        for hosts in ["host-a:4", "host-a:2,host-b:2"] {
            let run = |steps: &str| {
                lines_of([start(
                    "host-a",
                    &format!("{mpirun} {hosts} -n 4 {} {steps}", mpi_probe(mpi)),
                )])
            };
            assert_eq!(run("init world halves"), ["world of 4; halves of 2; MPI of 4"; 4]);
            assert_eq!(run("env init env"), ["env of 4; env of 4; MPI of 4"; 4]);
            assert_eq!(run("init env"), ["env of 4; MPI of 4"; 4]);
            for line in run("init finalize env") {
                assert!(line == "env of 4; " || line.contains("from_mpi"), "{line}");
            }
        }
    }
}

#[test]
#[ignore = "needs ci/on-hosts, and mpi-probe built against Open MPI"]
fn the_mpirun_of_another_mpi_is_noticed() {
    for line in lines_of([start(
        "host-a",
        &format!(
            "mpirun.mpich -launcher fork -n 2 sh -c 'TMPDIR=$(mktemp -d -p $TEST_HOSTS) exec $0 init world' {}",
            mpi_probe("OPENMPI")
        ),
    )]) {
        mentions(
            line,
            "MPI's world has 1 of the 2 ranks that the launcher (MPICH or Intel MPI) has started, so the binary and mpirun come from different MPIs",
        );
    }
}

#[test]
#[ignore = "needs ci/on-hosts, a Slurm allocation on them, and mpi-probe built against MPICH"]
fn under_slurms_pmi_a_program_with_mpi_is_sent_to_from_mpi() {
    let srun = format!("{MPICH_TRANSPORT} srun --overcommit --overlap --mpi=pmi2 -N 2 -n 2");
    let run = |steps: &str| {
        lines_of([start("host-a", &format!("{srun} {} {steps}", mpi_probe("MPICH")))])
    };
    assert_eq!(run("init world"), ["world of 2; MPI of 2"; 2]);
    for line in run("env init").into_iter().chain(run("init env")) {
        assert!(line.contains("from_mpi") && line.ends_with("MPI of 2"), "{line}");
    }
}

#[test]
#[ignore = "needs ci/on-hosts, and mpi-probe built against Open MPI"]
fn a_rank_that_cannot_start_fails_from_mpi_on_all() {
    let probe = format!("{} init world", mpi_probe("OPENMPI"));
    for line in lines_of([start(
        "host-a",
        &format!("{OPEN_MPI} host-a:2 -n 1 {probe} : -n 1 env LEANCOMM_STAGING_BYTES=lots {probe}"),
    )]) {
        assert!(
            line.contains("LEANCOMM_STAGING_BYTES=\"lots\"") && line.ends_with("MPI of 2"),
            "{line}"
        );
    }
}

#[test]
#[ignore = "needs ci/on-hosts"]
fn a_host_whose_link_goes_down_is_named_whole_and_the_others_go_on() {
    let rank = |(rank, host)| {
        start(
            &format!("host-{host}"),
            &format!("RANK={rank} WORLD_SIZE=5 {BY_HAND} {}", env!("CARGO_BIN_EXE_cut-probe")),
        )
    };
    let children: Vec<_> = "abbcc".chars().enumerate().map(rank).collect();
    let lines = std::panic::catch_unwind(|| lines_of(children));
    let mend = "ip link set eth0 up && ip address replace fd77::3/64 dev eth0 nodad && until ip link show eth0 | grep -q 'state UP'; do sleep 0.1; done";
    lines_of([start("host-c", mend)]);
    let (rest, cut_off) = ("Timeout [3, 4], then [0, 1, 2]", "Timeout, of its own host: false");
    assert_eq!(lines.unwrap(), [rest, rest, rest, cut_off, cut_off]);
}

/// Of four ranks on two hosts, rank 2 never calls leancomm. The first to give up ends the job.
fn assert_absent_rank_is_listed(launcher: &str) {
    let rank = format!(
        "sh -c '[ ${{PMIX_RANK-$PMI_RANK}} = 2 ] && exec sleep 12; LEANCOMM_TIMEOUT=5 exec {PROBE}'"
    );
    let errors = error_of(start("host-a", &format!("{launcher} -n 4 {rank}")));
    mentions(&errors, "(of 5s) for rank 2 to start");
    mentions(&errors, "waited 5s for rank 2 to start");
}

#[test]
#[ignore = "needs ci/on-hosts and all of its MPIs"]
fn under_mpirun_a_rank_that_never_starts_is_listed() {
    for mpirun in [
        OPEN_MPI.to_owned(),
        OPEN_MPI_5.to_owned(),
        format!("mpirun.mpich {HYDRA}"),
        format!("mpirun.mpich5 {HYDRA}"),
    ] {
        assert_absent_rank_is_listed(&format!("{mpirun} host-a:2,host-b:2"));
    }
    assert_absent_rank_is_listed(INTEL_MPI);
}

#[test]
#[ignore = "needs ci/on-hosts and a Slurm allocation on them"]
fn under_slurm_a_rank_that_never_starts_is_listed() {
    for channel in ["pmix", "pmi2"] {
        assert_absent_rank_is_listed(&format!(
            "srun --overcommit --overlap --kill-on-bad-exit --mpi={channel} -N 2"
        ));
    }
}
