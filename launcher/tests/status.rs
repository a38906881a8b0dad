//! `leancomm status`, run by one of the job's own ranks.

mod common;

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use common::{LEANCOMM, leancomm, outcome};
use leancomm::{CommContextManager, ContextOptions, DeviceBuffer, Place, ReduceOp};
use leancomm_tests::{Job, LAYOUTS, mentions, pid_of, raise, world};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

/// The first status of the process that `is_ready`, as text and as JSON.
fn await_status(pid: u32, is_ready: impl Fn(&Value) -> bool) -> (String, Value) {
    loop {
        let (_, text, _) = outcome(&mut leancomm(&format!("status {pid} --json")));
        let job = serde_json::from_str::<Value>(&text).unwrap_or_default()["jobs"][0].take();
        if is_ready(&job) {
            return (outcome(&mut leancomm(&format!("status {pid}"))).1, job);
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

fn open_of(job: &Value, rank: usize) -> Option<&Value> {
    let contexts = job["ranks"][rank]["contexts"].as_array()?;
    contexts.iter().map(|context| &context["open"]).find(|open| open["age_s"].as_f64() > Some(0.3))
}

#[test]
fn the_rank_that_waits_for_nobody_is_told_from_those_that_wait() {
    for layout in LAYOUTS {
        Job::of(4).on(layout).run(|manager| {
            let (comm, other) =
                (world(&manager), manager.create("a \"pipe\"", Place::Cpu).unwrap());
            comm.barrier().unwrap();
            if comm.rank() == 3 {
                let (text, job) = await_status(std::process::id(), |job| {
                    (0..3).all(|rank| open_of(job, rank).is_some())
                });
                assert_eq!(
                    (&job["culprits"], &job["waiting_for_nobody"]),
                    (&json!([3]), &json!([3]))
                );
                assert_eq!(open_of(&job, 0).unwrap()["waits_for"], json!([1]));
                mentions(&text, r#"context "a \"pipe\"", recv(1 x u8, from 3): waits for rank 3"#);
                mentions(
                    &text,
                    "running; its last call was in context \"world\", operation 1, barrier",
                );
                mentions(&text, "The others wait for rank 3.");
            }
            let chain = [&comm, &comm, &other];
            let rank = comm.rank();
            (rank < 3).then(|| chain[rank].recv(&mut [0u8], rank + 1).unwrap());
            (rank > 0).then(|| chain[rank - 1].send(&[0u8], rank - 1).unwrap());
        });
    }
}

#[test]
fn a_stopped_rank_and_a_gpus_operation_are_shown() {
    Job::simulated(3).run(|manager| {
        let (host, place) = (world(&manager), manager.local_cuda_place().unwrap());
        let (comm, stopped) =
            (manager.create_with("gpu", ContextOptions::new(place)).unwrap(), pid_of(&host, 1));
        let mut buffer = DeviceBuffer::<f32>::zeros(place, 8).unwrap();
        let mut step = || {
            comm.allreduce(&mut buffer, ReduceOp::Sum)
                .and_then(|()| comm.sync_comm_stream())
                .unwrap()
        };
        step();
        host.barrier().unwrap();
        if comm.rank() == 1 {
            raise(Signal::STOP);
        } else if comm.rank() == 2 {
            let is_ready =
                |job: &Value| open_of(job, 0).is_some() && job["ranks"][1]["state"] == "stopped";
            let (text, _) = await_status(std::process::id(), is_ready);
            mentions(
                text,
                "context \"gpu\", operation 2, allreduce(sum, 8 x f32): waits for ranks 1, 2",
            );
            kill_process(stopped, Signal::CONT).unwrap();
        }
        step();
    });
}

#[test]
fn a_process_that_is_no_rank_is_named() {
    mentions(outcome(&mut leancomm("status 4194305")).2, "there is no process 4194305");
    Job::of(1).run_bare(|_| {
        let status = || outcome(&mut leancomm(&format!("status {}", std::process::id())));
        mentions(status().2, "is a rank of a leancomm job");
        let _managers = CommContextManager::local(2).unwrap();
        mentions(status().1, "ranks 0, 1: running; it has made no call");
    });
}

#[test]
fn a_launcher_shows_its_ranks_and_prints_the_status_of_a_stuck_job_that_it_ends() {
    let rank = format!("echo $RANK $$; exec {LEANCOMM} bench barrier -n 4000000000 >/dev/null");
    let mut job = leancomm("run -n 2 --grace 1 sh -c")
        .arg(rank)
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(job.stdout.take().unwrap()).lines().map(Result::unwrap);
    let second =
        lines.find_map(|line| Pid::from_raw(line.strip_prefix("1 ")?.parse().ok()?)).unwrap();
    await_status(job.id(), |job| job["ranks"][1]["contexts"][0]["last_call"].is_string());
    kill_process(second, Signal::STOP).unwrap();
    await_status(job.id(), |job| {
        open_of(job, 0).is_some_and(|open| open["age_s"].as_f64() > Some(2.0))
    });
    kill_process(Pid::from_child(&job), Signal::TERM).unwrap();
    let errors = String::from_utf8(job.wait_with_output().unwrap().stderr).unwrap();
    mentions(&errors, "ending a job that seems stuck");
    mentions(&errors, "The others wait for rank 1.");
}
