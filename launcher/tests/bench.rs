//! `leancomm bench`.

mod common;

use std::process::Stdio;

use common::{LEANCOMM, leancomm, outcome};
use leancomm::{CommContextManager, Place, ReduceOp};
use leancomm_tests::{Simulator, mentions};
use serde_json::Value;

fn json(arguments: &str) -> Value {
    let (code, out, err) = outcome(&mut leancomm(&format!("bench {arguments} --json -n 1 -w 0")));
    assert_eq!((code, err.as_str()), (0, ""));
    serde_json::from_str(&out).unwrap()
}

fn column(document: &Value, name: &str) -> Value {
    document["results"].as_array().unwrap().iter().map(|row| row[name].clone()).collect()
}

#[test]
fn the_table_has_the_columns_of_nccl_tests() {
    let (code, out, _) = outcome(&mut leancomm(
        "bench allreduce --ranks 4 -b 1k -e 1M -f 32 -g 1 -t 1 -d bfloat16 -o AVG",
    ));
    assert_eq!(code, 0);
    let rows: Vec<Vec<_>> = out
        .lines()
        .filter(|line| !line.starts_with('#'))
        .map(|line| line.split_whitespace().collect())
        .collect();
    assert_eq!(rows.len(), 3);
    assert_eq!(
        (&rows[2][..5], rows[2][8], rows[2][12]),
        (&["1048576", "524288", "bf16", "avg", "-1"][..], "0", "0")
    );
    mentions(
        out.split_whitespace().collect::<Vec<_>>().join(" "),
        "size count type redop root time algbw busbw #wrong time",
    );
    mentions(out, "Out of bounds values : 0 OK");
}

#[test]
fn every_type_op_and_root_checks_out() {
    let document = json("allreduce --ranks 5 -d all -o all -b 100 -e 100K -f 1000");
    assert_eq!((&document["ranks"], &document["wrong"]), (&5.into(), &0.into()));
    assert_eq!(column(&document, "size").as_array().unwrap().len(), 2 * (10 * 4 + 4));
    let timing = |name: &str| document["results"][1]["in_place"][name].as_f64().unwrap();
    assert!((timing("algbw_gbps") * timing("time_us") - 100.0).abs() < 1e-6);
    assert!((timing("busbw_gbps") / timing("algbw_gbps") - 1.6).abs() < 1e-9);

    let document = json("broadcast --ranks 3 -r all -b 50K -e 50K -c 2");
    assert_eq!((column(&document, "root"), &document["wrong"]), ([0, 1, 2].into(), &0.into()));
    assert_eq!(json("barrier --ranks 2 -c 0")["wrong"], Value::Null);
}

#[test]
fn every_operation_checks_out_on_the_cpu_and_on_simulated_gpus() {
    let operations = [
        "reduce",
        "allgather",
        "allgatherv",
        "reduce_scatter",
        "alltoall",
        "alltoallv",
        "gather",
        "scatter",
        "sendrecv",
        "isendrecv",
        "broadcast_vec",
        "allgather_vec",
        "alltoall_vec",
    ];
    for (operation, place) in
        operations.into_iter().flat_map(|operation| [(operation, "cpu"), (operation, "cuda")])
    {
        let simulator = Simulator::default();
        let mut command = leancomm(&format!(
            "bench {operation} --ranks 3 --place {place} -r 2 -o prod -b 0 -e 50K -i 50K -n 1 -w 0 --json"
        ));
        let (code, out, err) = outcome(command.envs(simulator.variables()));
        assert_eq!((code, err.as_str()), (0, ""), "{operation} on {place}");
        let document: Value = serde_json::from_str(&out).unwrap();
        let (row, is_whole) = (
            &document["results"][1],
            ["reduce", "sendrecv", "isendrecv", "broadcast_vec"].contains(&operation),
        );
        assert_eq!(
            (&document["wrong"], &row["size"]),
            (&0.into(), &if is_whole { 51_200 } else { 51_192 }.into())
        );
        let has_in_place = ["reduce", "allgather", "reduce_scatter"].contains(&operation);
        assert_eq!(row["in_place"]["wrong"], Value::from(has_in_place.then_some(0)), "{operation}");
    }
}

#[test]
fn the_types_and_ops_that_all_leaves_out_check_out() {
    for (flags, rows) in [
        ("allreduce -d i16 -o all", 4),
        ("reduce_scatter -d uint16 -o bitxor", 1),
        ("allreduce -d all -o bitand", 6),
        ("reduce -d i16 -o bor", 1),
    ] {
        let document = json(&format!("{flags} --ranks 3 -b 48K -e 48K"));
        assert_eq!(column(&document, "size"), Value::from(vec![48 << 10; rows]), "{flags}");
        assert_eq!(document["wrong"], 0, "{flags}");
    }
}

#[test]
fn it_runs_on_simulated_gpus() {
    for flags in ["allreduce -d all -o all", "broadcast -r all", "barrier"] {
        let simulator = Simulator::default();
        let mut command = leancomm(&format!(
            "bench {flags} --ranks 5 --place cuda -b 0 -e 4K -i 4K -n 1 -w 0 --json"
        ));
        let (code, out, err) = outcome(command.envs(simulator.variables()));
        assert_eq!((code, err.as_str()), (0, ""));
        let document: Value = serde_json::from_str(&out).unwrap();
        assert_eq!((&document["place"], &document["wrong"]), (&"cuda:0".into(), &0.into()));
    }
    let (code, _, err) = outcome(&mut leancomm("bench allreduce --place cuda:99"));
    assert_eq!(code, 1);
    mentions(err, "libcuda.so.1");
}

#[test]
fn sizes_step_by_a_factor_or_by_an_amount() {
    let sizes = |flags: &str| column(&json(&format!("allreduce -d u8 {flags}")), "size");
    assert_eq!(sizes("-e 40"), Value::from([8, 16, 32]));
    assert_eq!(sizes("-b 0 -e 9 -f 3"), Value::from([0, 1, 3, 9]));
    assert_eq!(sizes("-b 1K -e 2kib -i 0.5K"), Value::from([1024, 1536, 2048]));
    assert_eq!(sizes("-b 1M -e 2M -f 1"), Value::from([1 << 20, 2 << 20]));
}

#[test]
fn it_is_a_rank_under_a_launcher() {
    let (code, out, _) =
        outcome(leancomm("run -n 3").args([LEANCOMM, "bench", "broadcast", "-e", "8", "--json"]));
    assert_eq!((code, &serde_json::from_str::<Value>(&out).unwrap()["ranks"]), (0, &3.into()));
}

#[test]
fn it_does_not_start_ranks_under_a_launcher() {
    let (code, _, err) =
        outcome(leancomm("bench barrier --ranks 2").env("OMPI_COMM_WORLD_SIZE", "2"));
    assert_eq!(code, 1);
    mentions(err, "OMPI_COMM_WORLD_SIZE=2");
}

#[test]
fn a_mistake_is_reported_once() {
    for (flags, text) in [
        ("allreduce -b 2M -e 1M", "is above -e"),
        ("allreduce -b lots", "expected a size"),
        ("allreduce -e 1T", "more than this host's memory"),
        ("allreduce -i 1 -e 1G", "more than 100000 sizes"),
        ("allreduce -i 0", "-i must be above 0"),
        ("allreduce -n 0", "--iters"),
        ("allreduce -d i32 -o avg", "floating-point"),
        ("allreduce -d f32 -o bitor", "needs an integer type"),
        ("allreduce --place gpu", "not a place"),
        ("broadcast -r 2", "-r must be below"),
        ("allredcue", "possible values"),
    ] {
        let (code, out, err) = outcome(&mut leancomm(&format!("bench {flags} --ranks 2")));
        assert!(code != 0 && out.is_empty() && err.matches(text).count() == 1, "{flags}: {err}");
    }
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let (code, _, err) = outcome(leancomm("bench allreduce --ranks 2").stdout(writer));
    assert_eq!((code, err.as_str()), (0, ""));
}

/// This test is rank 1. It makes the benchmark's calls, with data of its own.
#[test]
fn a_wrong_element_makes_it_fail() {
    // An address of loopback's that no other test has.
    let [_, a, b, c] = std::process::id().to_be_bytes();
    let job = format!("127.{a}.{b}.{c}");
    let mut command = leancomm("bench broadcast -r 1 -b 8 -e 8 -n 1 -w 0");
    command.env_clear().envs([
        ("RANK", "0"),
        ("WORLD_SIZE", "2"),
        ("MASTER_ADDR", &job),
        ("MASTER_PORT", "1"),
    ]);
    let bench = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();

    let manager =
        CommContextManager::builder().rank(1).world_size(2).rendezvous(format!("{job}:1")).build();
    let comm = manager.unwrap().create("host", Place::Cpu).unwrap();
    for _out_of_place_and_in_place in 0..2 {
        comm.barrier().unwrap();
        comm.broadcast(&mut [-1f32; 2], 1).and(comm.allreduce(&mut [1f64], ReduceOp::Avg)).unwrap();
        comm.broadcast(&mut [-1f32; 2], 1).and(comm.allreduce(&mut [0u64], ReduceOp::Sum)).unwrap();
    }
    comm.broadcast(&mut [0u8], 0).unwrap();

    let output = bench.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    mentions(String::from_utf8_lossy(&output.stdout), "Out of bounds values : 4 FAILED");
}

#[test]
fn nccl_tests_flags_choose_the_gpus_or_say_what_to_use() {
    let simulator = leancomm_tests::Simulator::default();
    let bench = |flags: &str, gpus: &str| {
        let mut command = leancomm(&format!("bench allreduce -e 8 -n 1 -w 0 --json {flags}"));
        outcome(command.envs(simulator.variables()).env("SIM_GPUS", gpus))
    };
    for (flags, gpus, ranks, place) in [
        ("-g 1 -m 1 -z 0 -G 0 -p 1", "4", 1, "cuda"),
        ("-g 2 -t 2", "4", 4, "cuda"),
        ("-g 1 --ranks 2 --place cpu", "4", 2, "cpu"),
        ("-g 1 --ranks 2", "0", 2, "cpu"),
    ] {
        let (_, out, err) = bench(flags, gpus);
        let report: serde_json::Value = serde_json::from_str(&out).expect(&err);
        assert!(
            report["ranks"] == ranks && report["place"].as_str().unwrap().starts_with(place),
            "{flags}: {out}"
        );
        assert_eq!(err.contains("measuring the CPU"), gpus == "0");
    }
    mentions(bench("-g 8", "4").2, "this host has 4");
    mentions(bench("-g 2", "0").2, "use --ranks 2 for the CPU");
    mentions(bench("-T 30", "4").2, "set LEANCOMM_TIMEOUT");
}
