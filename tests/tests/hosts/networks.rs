//! Networks as clusters have them: late, slow, doubled, firewalled, and down for a moment.

use std::process::Child;

use leancomm_tests::mentions;

use crate::support::{BY_HAND, PROBE, assert_layout, by_hand, error_of, lines_of, start};

const LINK_PROBE: &str = env!("CARGO_BIN_EXE_link-probe");

/// Changes the hosts' networks until it is dropped. In both scripts `$N` is the host's number.
struct Change(&'static str, &'static str);

fn on_hosts(letters: &str, script: &str) -> Vec<String> {
    let on = |letter: char| {
        start(
            &format!("host-{letter}"),
            &format!("set -e; N={}; {script}", letter as u8 - b'a' + 1),
        )
    };
    lines_of(letters.chars().map(on).collect::<Vec<_>>())
}

impl Change {
    fn new(letters: &'static str, make: &str, undo: &'static str) -> Self {
        on_hosts(letters, make);
        Self(letters, undo)
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        on_hosts(self.0, self.1);
    }
}

const LINK_UP: &str = "ip link set eth0 up; ip address replace fd77::$N/64 dev eth0 nodad; ip neighbour flush all; \
                       until ip link show eth0 | grep -q 'state UP'; do sleep 0.1; done";

fn link_probes(layout: &str, variables: &str, part: &str) -> Vec<Child> {
    let rank = |(rank, host)| {
        let numbers = format!("RANK={rank} WORLD_SIZE={}", layout.len());
        start(
            &format!("host-{host}"),
            &format!("{numbers} {BY_HAND} {variables} {LINK_PROBE} {part}"),
        )
    };
    layout.chars().enumerate().map(rank).collect()
}

#[test]
#[ignore = "needs ci/on-hosts"]
fn a_link_that_is_down_when_a_pair_first_connects_or_a_rank_ends_loses_nothing() {
    for part in ["first-connection", "last-message"] {
        let _mended = Change::new("b", "true", LINK_UP);
        assert_eq!(lines_of(link_probes("ab", "", part)), ["ok"; 2], "{part}");
    }
}

#[test]
#[ignore = "needs ci/on-hosts"]
fn an_allgather_over_a_slow_link_outlasts_its_deadline() {
    let limit = "tc qdisc add dev eth0 root tbf rate 20mbit burst 32kb latency 100ms";
    let _slow = Change::new("ab", limit, "tc qdisc del dev eth0 root");
    assert_eq!(lines_of(link_probes("aabb", "", "allgather")), ["ok"; 4]);
}

#[test]
#[ignore = "needs ci/on-hosts"]
fn the_data_takes_nccls_network_or_else_the_masters() {
    on_hosts("a", "ip link add fast0 type veth peer name fast0 netns host-b");
    let _removed = Change("a", "ip link del fast0");
    on_hosts("ab", "ip address add 10.88.0.$N/24 dev fast0; ip link set fast0 up");
    for (variables, network) in [
        ("MASTER_ADDR=10.88.0.1", "10.88."),
        ("NCCL_SOCKET_IFNAME=fast", "10.88."),
        ("MASTER_ADDR=10.88.0.1 NCCL_SOCKET_IFNAME=eth", "10.77."),
        ("MASTER_ADDR=10.77.0.1", "10.77."),
        ("MASTER_ADDR=10.77.0.1 LEANCOMM_IFNAME=^eth,docker", "10.88."),
    ] {
        let peers = lines_of(link_probes("aabb", variables, "peers"));
        assert!(
            peers.len() == 8 && peers.iter().all(|peer| peer.starts_with(network)),
            "{variables}: {peers:?}"
        );
    }
    // Only interfaces that the user has named share the connections.
    for (variables, on_fast) in [("", 0), ("LEANCOMM_IFNAME=eth,fast", 8)] {
        let peers =
            lines_of(link_probes("aabb", &format!("LEANCOMM_CONNECTIONS=2 {variables}"), "peers"));
        let fast = peers.iter().filter(|peer| peer.starts_with("10.88.")).count();
        assert_eq!((peers.len(), fast), (16, on_fast), "{variables}: {peers:?}");
    }
}

#[test]
#[ignore = "needs ci/on-hosts"]
fn hosts_with_only_link_local_addresses_run() {
    let _renumbered = Change::new(
        "ab",
        "ip address flush dev eth0; ip address add 169.254.77.$N/24 dev eth0",
        "ip address flush dev eth0; ip address add 10.77.0.$N/24 dev eth0; ip address add fd77::$N/64 dev eth0 nodad",
    );
    assert_layout(by_hand("aab", "MASTER_ADDR=169.254.77.1"), "aab");
}

#[test]
#[ignore = "needs ci/on-hosts"]
fn a_master_whose_name_or_route_comes_late_is_waited_for() {
    let rank = |rank, master| {
        format!(
            "RANK={rank} WORLD_SIZE=2 {BY_HAND} MASTER_ADDR={master} LEANCOMM_TIMEOUT=8 {PROBE}"
        )
    };
    // After the warning, at half the deadline.
    let late = |change| format!("(sleep 5; {change}) & exec env");
    let named =
        format!("{} {}", late("echo 10.77.0.1 late-master >>/etc/hosts"), rank(1, "late-master"));
    let routed = format!("{} {}", late("ip route add 10.79.0.1 dev eth0"), rank(1, "10.79.0.1"));
    let _address = Change::new(
        "a",
        "ip address add 10.79.0.1/32 dev lo",
        "ip address del 10.79.0.1/32 dev lo",
    );
    for client in [named, routed] {
        let server = start("host-a", &rank(0, "host-a").replace("TIMEOUT=8", "TIMEOUT=30"));
        let output = start("host-b", &client).wait_with_output().unwrap();
        assert!(output.status.success(), "{output:?}");
        mentions(String::from_utf8_lossy(&output.stderr), "still waiting");
        assert_eq!(lines_of([server]), ["0/2 local 0/1"]);
    }
    on_hosts("b", "ip route del 10.79.0.1 dev eth0");
}

#[test]
#[ignore = "needs ci/on-hosts"]
fn a_firewall_that_leaves_a_few_ports_open_is_named_and_can_be_lived_with() {
    // Only the TCP packets to or from those ports have a route.
    let _firewall = Change::new(
        "ab",
        "for end in sport dport; do ip rule add priority 1 ipproto tcp $end 29500-29600 lookup main; done; \
         ip rule add priority 2 ipproto tcp blackhole; ip -6 rule add priority 2 ipproto tcp blackhole",
        "ip rule del priority 1; ip rule del priority 1; ip rule del priority 2; ip -6 rule del priority 2",
    );
    for rank in by_hand("ab", "LEANCOMM_TIMEOUT=3") {
        mentions(error_of(rank), "LEANCOMM_PORTS");
    }
    assert_layout(by_hand("aabb", "LEANCOMM_PORTS=29500-29600"), "aabb");
}

#[test]
#[ignore = "needs ci/on-hosts"]
fn a_rank_offers_the_address_under_which_the_others_know_it() {
    // The hosts take packets for an address that none of their interfaces has, as behind NAT.
    let _outer = Change::new(
        "ab",
        "ip route add local 10.66.0.$N dev lo; ip route add 10.66.0.$((3 - N)) via 10.77.0.$((3 - N))",
        "ip route del local 10.66.0.$N dev lo; ip route del 10.66.0.$((3 - N))",
    );
    let variables = "LEANCOMM_IFNAME=docker0 LEANCOMM_ADDRESS=10.66.0.$((RANK + 1))";
    assert_layout(by_hand("ab", variables), "ab");
}

#[test]
#[ignore = "needs ci/on-hosts"]
fn ranks_that_run_different_programs_are_warned_unless_their_job_has_an_id() {
    for (id, is_warned) in [("", true), ("TORCHELASTIC_RUN_ID=one", false)] {
        let rank = |(rank, host)| {
            start(
                host,
                &format!("RANK={rank} WORLD_SIZE=2 {BY_HAND} {id} {PROBE} --rate={rank} 2>&1"),
            )
        };
        let lines =
            lines_of(["host-a", "host-b"].into_iter().enumerate().map(rank).collect::<Vec<_>>());
        assert_eq!(
            lines.concat().contains("run different programs or arguments"),
            is_warned,
            "{lines:?}"
        );
    }
}

#[test]
#[ignore = "needs ci/on-hosts"]
fn leancomm_run_takes_localhost_on_host_0_an_endpoint_and_kubeflows_variables() {
    let run = format!("LEANCOMM_SECRET=sesame {} run", std::env::var("LEANCOMM_COMMAND").unwrap());
    let job = |commands: [String; 2], layout| {
        let hosts = ["host-a", "host-b"].into_iter().zip(commands);
        assert_layout(
            hosts
                .map(|(host, command)| start(host, &format!("{command} {PROBE}")))
                .collect::<Vec<_>>(),
            layout,
        );
    };
    job(
        [
            format!("{run} --nnodes 2 --master-addr localhost -n 1"),
            format!("{run} --nnodes 2 --master-addr host-a --node-rank 1 -n 3"),
        ],
        "abbb",
    );
    let endpoint =
        "--nnodes=2:2 --rdzv-backend=c10d --rdzv-endpoint=host-b --rdzv-id=7 --no-python";
    job([1, 2].map(|ranks| format!("{run} {endpoint} --nproc-per-node={ranks}")), "bba");
    let pod = |node| {
        format!(
            "PET_NNODES=2 PET_NODE_RANK={node} PET_MASTER_ADDR=host-a PET_MASTER_PORT=29444 {run} --nproc_per_node=2"
        )
    };
    job([0, 1].map(pod), "aabb");
}

#[test]
#[ignore = "needs ci/on-hosts"]
fn status_reaches_the_other_hosts() {
    let status = format!("STATUS={}", std::env::var("LEANCOMM_COMMAND").unwrap());
    // The hosts share their processes here, which a namespace of its own hides from the command.
    let rank = |(rank, host)| {
        let command = format!("unshare --pid --fork --mount-proc {LINK_PROBE} status");
        start(host, &format!("RANK={rank} WORLD_SIZE=3 {BY_HAND} {status} {command}"))
    };
    let lines = lines_of(
        ["host-a", "host-b", "host-c"].into_iter().enumerate().map(rank).collect::<Vec<_>>(),
    );
    mentions(lines.join("\n"), "The others wait for rank 0.");
    assert!(!lines.concat().contains("Not reached"), "{lines:?}");
}
