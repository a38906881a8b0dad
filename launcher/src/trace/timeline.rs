//! The merged timeline, in the JSON trace event format that Perfetto and Chrome open.
//!
//! A rank is a process, and each of its contexts a thread. What is posted overlaps at will, so it
//! goes on the process's tracks for asynchronous events.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use serde_json::{Value, json};

use super::matching::Waits;
use super::model::{Job, Kind, Outcome, Spot};

pub fn write(job: &Job, waits: &Waits, path: &Path) -> io::Result<()> {
    let (mut file, origin) = (BufWriter::new(File::create(path)?), job.start());
    let events =
        labels(job, origin).chain(job.spots().flat_map(|spot| slices(job, waits, spot, origin)));
    file.write_all(br#"{"displayTimeUnit":"ns","traceEvents":["#)?;
    for (index, event) in events.enumerate() {
        file.write_all(if index == 0 { b"\n" } else { b",\n" })?;
        serde_json::to_writer(&mut file, &event)?;
    }
    file.write_all(b"\n]}\n")?;
    file.flush()
}

fn microseconds(nanoseconds: i64) -> f64 {
    nanoseconds as f64 / 1e3
}

/// Perfetto takes 0 for the kernel's idle task, and a thread with its process's number for the main one.
fn track(job: &Job, rank: usize, context: usize) -> (usize, usize) {
    (rank + 1, (context + 1) * job.world_size + rank + 1)
}

fn labels(job: &Job, origin: i64) -> impl Iterator<Item = Value> {
    job.ranks.iter().flat_map(move |(&rank, traced)| {
        let name = format!("rank {rank} ({}, pid {})", traced.host, traced.pid);
        let contexts = traced.contexts.iter().enumerate().flat_map(move |(place, context)| {
            let ((pid, tid), name) = (track(job, rank, place), format!("{} ({})", context.key, context.place));
            let failure = context.failure.as_ref().map(|failure| {
                let (ts, args) = (microseconds(failure.time - origin), json!({"ranks": failure.ranks, "message": failure.message}));
                json!({"ph": "i", "s": "t", "name": failure.kind, "pid": pid, "tid": tid, "ts": ts, "args": args})
            });
            [json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}})].into_iter().chain(failure)
        });
        [json!({"ph": "M", "name": "process_name", "pid": track(job, rank, 0).0, "args": {"name": name}})].into_iter().chain(contexts)
    })
}

/// The operation, and within it the wait for a late rank.
fn slices(
    job: &Job,
    waits: &Waits,
    spot: Spot,
    origin: i64,
) -> impl Iterator<Item = Value> + use<> {
    let (operation, (pid, tid)) = (job.operation(spot), track(job, spot.rank, spot.context));
    let (name, end) = match operation.outcome {
        Outcome::Done => (operation.name.to_string(), operation.end),
        Outcome::Failed => (format!("{} (failed)", operation.name), operation.end),
        Outcome::Cancelled => (format!("{} (cancelled)", operation.name), operation.end),
        Outcome::Unfinished => (format!("{} (never ended)", operation.name), job.end()),
    };
    let mut args = json!({"call": *operation.call, "bytes": operation.bytes});
    if let Kind::Collective(number) = operation.kind {
        args["number"] = number.into();
    }
    if operation.is_posted {
        let id = format!("{}.{}.{}", spot.rank, spot.context, spot.operation);
        let edge = |phase: &str, time: i64| {
            let (ts, key) = (microseconds(time - origin), &job.context(spot).key);
            json!({"ph": phase, "cat": key, "id": id, "name": name, "pid": pid, "tid": tid, "ts": ts, "args": args})
        };
        return [edge("b", operation.begin)].into_iter().chain(Some(edge("e", end)));
    }
    let slice = |name: String, nanoseconds: i64, args: Value| {
        let (ts, dur) = (microseconds(operation.begin - origin), microseconds(nanoseconds));
        json!({"ph": "X", "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args})
    };
    let wait = waits
        .get(spot)
        .map(|wait| slice(format!("waiting for rank {}", wait.rank), wait.nanoseconds, json!({})));
    [slice(name, end - operation.begin, args)].into_iter().chain(wait)
}
