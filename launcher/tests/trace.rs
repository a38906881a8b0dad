//! `LEANCOMM_TRACE` and `leancomm trace`.

mod common;

use std::fs;
use std::path::{Path, PathBuf};

use common::{leancomm, outcome};
use leancomm::{CommContextManager, DeviceBuffer, ErrorKind, HostBuffer, Place, ReduceOp::*};
use leancomm_tests::{Job, assert_sums, fails, mentions, raise, suite, world};
use rustix::process::{Resource, Rlimit, Signal, setrlimit};
use serde_json::Value;

/// Two ranks on hosts whose clocks are 5 s apart. Every release must go on reading it.
const VERSION_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/trace-version-1");

struct Merged {
    summary: String,
    remarks: String,
    events: Vec<Value>,
}

fn merge(folder: &Path, flags: &str) -> Merged {
    let timeline = tempfile::NamedTempFile::new().unwrap();
    let (code, summary, remarks) =
        outcome(leancomm(&format!("trace {flags} -o")).args([timeline.path(), folder]));
    assert_eq!(code, 0, "{remarks}");
    let timeline: Value = serde_json::from_reader(timeline).unwrap();
    Merged { summary, remarks, events: timeline["traceEvents"].as_array().unwrap().clone() }
}

impl Merged {
    fn named(&self, name: &str) -> Vec<&Value> {
        self.events.iter().filter(|event| event["name"] == name).collect()
    }
}

/// `None` in the ranks of the test's later jobs.
fn traced(job: Job, body: impl FnOnce(CommContextManager)) -> Option<Merged> {
    let parent = std::env::var_os("LEANCOMM_TRACE").is_none().then(|| tempfile::tempdir().unwrap());
    let folder = parent.as_ref().map_or(PathBuf::new(), |parent| parent.path().join("my traces/ü"));
    job.env("LEANCOMM_TRACE", folder.to_str().unwrap()).run(body);
    parent.is_some().then(|| merge(&folder, ""))
}

fn copy_of_version_1(change: impl Fn(String) -> String) -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    for file in fs::read_dir(VERSION_1).unwrap().flatten() {
        fs::write(
            copy.path().join(file.file_name()),
            change(fs::read_to_string(file.path()).unwrap()),
        )
        .unwrap();
    }
    copy
}

#[test]
fn version_1_is_read_with_its_clocks_aligned() {
    let merged = merge(VERSION_1.as_ref(), "");
    assert_eq!(
        merged.summary,
        fs::read_to_string(Path::new(VERSION_1).join("summary.txt")).unwrap()
    );
    let spans = |name| {
        merged
            .named(name)
            .iter()
            .map(|event| [&event["ts"], &event["dur"]].map(|time| time.as_f64().unwrap()))
            .collect::<Vec<_>>()
    };
    assert_eq!(spans("allreduce"), [[2000.0, 4000.0], [5000.0, 1000.0]]);
    assert_eq!(spans("waiting for rank 1"), [[2000.0, 3000.0], [9000.0, 1000.0]]);
}

#[test]
fn files_are_read_as_editors_and_crashes_leave_them() {
    let original = merge(VERSION_1.as_ref(), "").summary;
    let saved = copy_of_version_1(|text| format!("\u{feff}{}\r\n", text.replace('\n', "\r\n\r\n")));
    fs::write(saved.path().join("empty.jsonl"), "").unwrap();
    assert_eq!(merge(saved.path(), "").summary, original);

    for tail in [
        "{\"event\":\"en",
        "\0\0\0\0",
        "{\"event\":\"end\",\"t\":0,\"context\":9}",
        &"x".repeat(2 << 20),
    ] {
        let merged = merge(copy_of_version_1(|text| text + tail).path(), "");
        assert_eq!(merged.summary, original);
        mentions(merged.remarks, "rank-0.jsonl is read only up to line");
    }
}

#[test]
fn no_damage_makes_the_command_panic() {
    for seed in 0..60 {
        let damage = |text: String| {
            let (mut rng, mut parts): (_, Vec<_>) = (
                fastrand::Rng::with_seed(seed + text.len() as u64),
                text.split_inclusive([':', ',', '}', '[', ']']).collect(),
            );
            let numbers: Vec<_> = (0..parts.len())
                .filter(|&at| parts[at].starts_with(|first: char| first.is_ascii_digit()))
                .collect();
            let Some(&at) = rng.choice(&numbers) else { return text };
            let number =
                ["0", "1", "-9223372036854775808", "9223372036854775807", "65535"][rng.usize(..5)];
            let changed = format!(
                "{number}{}",
                parts[at].trim_start_matches(|digit: char| digit.is_ascii_digit())
            );
            parts[at] = &changed;
            parts.concat()
        };
        let (code, _, remarks) = outcome(leancomm("trace").arg(copy_of_version_1(damage).path()));
        assert!(code <= 1, "seed {seed}: {remarks}");
    }
}

#[test]
fn what_cannot_be_read_is_named() {
    let error = |folder: &Path, flags: &str| {
        let (code, _, remarks) = outcome(leancomm(&format!("trace {flags}")).arg(folder));
        assert_eq!(code, 1);
        remarks
    };
    let newer = copy_of_version_1(|text| text.replace("\"version\":1", "\"version\":2"));
    mentions(error(newer.path(), ""), "version 2 of the format, and this command reads up to 1");
    mentions(error(&newer.path().join("nowhere"), ""), "cannot read the folder");
    mentions(
        error(tempfile::tempdir().unwrap().path(), ""),
        "has no traces; run the job with LEANCOMM_TRACE",
    );
    mentions(
        error(VERSION_1.as_ref(), "--job 77"),
        "fits 0 of the folder's jobs:\n  00000000000000a1  2026-",
    );
}

#[test]
fn a_folder_keeps_each_job_apart() {
    let folder = copy_of_version_1(|text| text.replace("\"unix_ns\":17", "\"unix_ns\":11"));
    assert_eq!(
        outcome(leancomm("bench allreduce --ranks 3 -e 64").env("LEANCOMM_TRACE", folder.path())).0,
        0
    );
    let latest = merge(folder.path(), "");
    mentions(latest.summary, ": 3 ranks on 1 host,");
    mentions(latest.remarks, "--job chooses another");
    mentions(merge(folder.path(), "--job 00000000000000A").summary, ": 2 ranks on 2 hosts,");
}

#[test]
fn every_operation_is_traced_on_every_link_and_back_end() {
    for (layout, is_on_gpus) in [("aaa", false), ("aab", false), ("aab", true)] {
        let merged = traced(Job::simulated(3).on(layout), |manager| {
            let place = if is_on_gpus { Place::Cuda(manager.rank()) } else { Place::Cpu };
            suite::run(&manager, place, 2, 3000);
        });
        let Some(merged) = merged else { continue };
        assert!(
            merged.summary.ends_with("The ranks did not diverge, and nothing failed.\n"),
            "{}",
            merged.summary
        );
        let collectives = "allreduce broadcast reduce allgather allgatherv reduce_scatter alltoall alltoallv gather scatter";
        for name in
            collectives.split(' ').chain(["create", "split", "group", "send", "recv", "messages"])
        {
            assert!(!merged.named(name).is_empty(), "{name}");
        }
    }
}

#[test]
fn after_a_crash_the_trace_shows_who_stopped_where() {
    const KEY: &str = "a \"key\"\\\n\u{1}é";
    let merged = traced(Job::of(3).doomed(1), |manager| {
        let (comm, other) = (manager.create(KEY, Place::Cpu).unwrap(), world(&manager));
        assert_sums(&comm, 1000);
        other
            .allreduce(&mut HostBuffer::from(vec![0u8; 5]), Max)
            .and(other.sync_comm_stream())
            .unwrap();
        if comm.rank() == 1 {
            raise(Signal::KILL);
        }
        fails(comm.barrier(), ErrorKind::PeerLost, &[1]);
    });
    let Some(merged) = merged else { return };
    mentions(&merged.summary, &format!("in context {KEY:?}, at operation 2"));
    mentions(
        &merged.summary,
        "ranks 0, 2: barrier\n    rank 1: did not make this call; its last call was in context \"world\", operation 1, allreduce(max, 5 x u8)",
    );
    mentions(&merged.summary, "on ranks 0, 2, after");
    assert_eq!(merged.named("barrier (failed)").len(), 2);
    assert!(
        merged
            .named("thread_name")
            .iter()
            .any(|event| event["args"]["name"] == format!("{KEY} (cpu)"))
    );
}

#[test]
fn a_mismatch_on_gpus_shows_who_called_what() {
    let merged = traced(Job::simulated(3), |manager| {
        let comm = manager.create("gpu", Place::Cuda(manager.rank())).unwrap();
        let mut buffer = DeviceBuffer::<u8>::zeros(comm.place(), 4).unwrap();
        let outcome = comm.allreduce(&mut buffer, [Sum, Max, Sum][comm.rank()]);
        fails(outcome.and_then(|()| comm.sync_comm_stream()), ErrorKind::Mismatch, &[1]);
    });
    merged.inspect(|merged| {
        mentions(
            &merged.summary,
            "ranks 0, 2: allreduce(sum, 4 x u8)\n    rank 1: allreduce(max, 4 x u8)",
        )
    });
}

#[test]
fn a_folder_that_cannot_be_written_is_an_error_and_a_full_file_a_warning() {
    let (code, _, remarks) =
        outcome(leancomm("bench allreduce").env("LEANCOMM_TRACE", "/dev/null/traces"));
    assert_eq!(code, 1);
    mentions(remarks, "could not write to the folder in LEANCOMM_TRACE, \"/dev/null/traces\"");

    let merged = traced(Job::of(2), |manager| {
        let comm = world(&manager);
        setrlimit(Resource::Fsize, Rlimit { current: Some(5000), maximum: Some(5000) }).unwrap();
        (0..200).for_each(|_| assert_sums(&comm, 2));
    });
    merged.inspect(|merged| assert!((2..200).contains(&merged.named("allreduce").len())));
}

#[test]
fn a_rank_that_never_calls_create_is_shown() {
    let merged = traced(Job::of(3), |manager| {
        if manager.rank() != 1 {
            fails(manager.create("late", Place::Cpu), ErrorKind::PeerLost, &[1]);
        }
    });
    merged.inspect(|merged| {
        mentions(
            &merged.summary,
            "ranks 0, 2: create\n    rank 1: did not make this call; it made no call",
        )
    });
}

#[test]
fn posts_end_in_any_order_and_are_matched_by_their_tags() {
    let merged = merge(format!("{VERSION_1}-posts").as_ref(), "");
    let times = |name| {
        merged.named(name).iter().map(|event| event["ts"].as_f64().unwrap()).collect::<Vec<_>>()
    };
    assert_eq!(times("isend"), [1000.0, 6000.0, 3000.0, 3100.0]);
    assert_eq!(times("irecv (cancelled)"), [500.0, 7000.0]);
    // The `recv` has waited for the second `isend`, whose tag it has.
    assert_eq!(merged.named("waiting for rank 0")[0]["dur"], 2000.0);
    mentions(merged.summary, "The ranks did not diverge, and nothing failed");
}

#[test]
fn messages_and_vec_calls_are_traced_on_every_place() {
    for is_on_gpus in [false, true] {
        let merged = traced(Job::simulated(2), |manager| {
            let place = if is_on_gpus { manager.local_cuda_place().unwrap() } else { Place::Cpu };
            let comm = manager
                .create_with("pp", leancomm::ContextOptions::new(place).concurrent(true))
                .unwrap();
            let peer = 1 - comm.rank();
            macro_rules! exchange {
                ($buffer:expr) => {{
                    let events = [comm.irecv(&mut $buffer, peer, 3), comm.isend(&$buffer, peer, 3)];
                    events.into_iter().try_for_each(|event| event?.synchronize()).unwrap();
                    comm.irecv(&mut $buffer, peer, 4).unwrap();
                }};
            }
            match place {
                Place::Cpu => exchange!(HostBuffer::from(vec![0u32; 5])),
                _ => exchange!(DeviceBuffer::<u32>::zeros(place, 5).unwrap()),
            }
            comm.allgather_vec(&[1u8]).unwrap();
            match place {
                Place::Cpu => drop(comm.alloc_host::<u32>(5).unwrap()),
                _ => drop(comm.alloc_device::<u32>(5).unwrap()),
            }
            // On a GPU the free of its buffer waits for the last receive, which so needs its peer.
            let _ = manager.remove("pp");
        });
        let Some(merged) = merged else { continue };
        assert!(merged.remarks.starts_with("leancomm: the timeline is in"), "{}", merged.remarks);
        assert_eq!(merged.named("isend")[0]["args"]["call"], "isend(5 x u32, to 1, tag 3)");
        assert_eq!(
            ["isend", "irecv", "allgather_vec"].map(|name| merged.named(name).len()),
            [4, 4, 2]
        );
        let allocation = if is_on_gpus { "alloc_device" } else { "alloc_host" };
        assert_eq!(merged.named(allocation)[0]["args"]["call"], format!("{allocation}(5 x u32)"));
        assert!(is_on_gpus || merged.named("irecv (cancelled)").len() == 4, "{}", merged.summary);
    }
}

#[test]
fn while_a_job_hangs_the_trace_tells_the_culprit_from_its_victims() {
    traced(Job::of(3), |manager| {
        let (comm, rank) = (world(&manager), manager.rank());
        if rank == 2 {
            let folder = PathBuf::from(std::env::var("LEANCOMM_TRACE").unwrap());
            let summaries = std::iter::repeat_with(|| merge(&folder, "").summary);
            let summary = summaries
                .take(10_000)
                .find(|summary| summary.contains("others: ranks 0, 1"))
                .unwrap();
            mentions(
                &summary,
                "At fault:\n  rank 2: its last call was in context \"world\", create",
            );
            mentions(&summary, "ago, and the job is still running");
        }
        (rank < 2).then(|| comm.recv(&mut [0u8], rank + 1).unwrap());
        (rank > 0).then(|| comm.send(&[0u8], rank - 1).unwrap());
    });
}

#[test]
fn a_label_is_an_operations_name() {
    let label = r#"Model::"sync""#;
    let Some(merged) =
        traced(Job::of(2), |manager| assert_sums(&world(&manager).labelled(label), 3))
    else {
        return;
    };
    assert_eq!(merged.named(label).len(), 2);
    mentions(&merged.summary, label);
    assert!(!merged.summary.contains("allreduce"), "{}", merged.summary);

    let stored = copy_of_version_1(|text| {
        text.replace(r#""op":"allreduce","#, r#""op":"allreduce","label":"step","#)
    });
    assert_eq!(merge(stored.path(), "").named("step").len(), 2);
}
