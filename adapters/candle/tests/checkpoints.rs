//! Checkpoints: from N ranks to M, after a kill, and with damaged files.

mod common;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use candle_core::DType::{BF16, F64};
use common::*;
use leancomm::CommContextManager;
use leancomm::ErrorKind::{InvalidArgument, Io, PeerLost};
use leancomm_tests::{Job, mentions, processes, raise, world};

/// Three steps of the common model, saved on three ranks. Every release must go on loading it.
const VERSION_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/checkpoint-version-1");

/// A folder that all of a test's jobs share.
struct Shared(Option<tempfile::TempDir>);

impl Shared {
    fn new() -> Self {
        Self(std::env::var_os("FOLDER").is_none().then(|| tempfile::tempdir().unwrap()))
    }

    fn path(&self) -> PathBuf {
        let made = self.0.as_ref().map(|parent| parent.path().join("my run/ü"));
        made.unwrap_or_else(|| std::env::var_os("FOLDER").unwrap().into())
    }

    fn run(&self, job: Job, body: impl FnOnce(CommContextManager, &Path)) {
        let path = self.path();
        job.env("FOLDER", path.to_str().unwrap()).run(|manager| body(manager, &path));
    }
}

fn metadata() -> BTreeMap<String, String> {
    [("epoch \"1\"".to_owned(), "two\nlines".to_owned())].into()
}

fn assert_trained(model: &Sharded, steps: u64) {
    assert_eq!(model.optimizer.steps(), steps);
    assert_weights(&model.weights(), &trained_alone(steps, f64::INFINITY).unwrap().0, 1e-9);
}

#[test]
fn training_goes_on_with_any_number_of_ranks_and_any_split() {
    let shared = Shared::new();
    let jobs = [(3, "ggg"), (2, "vvv"), (4, "rvg"), (1, "gvv"), (6, "ggv")];
    for (earlier, (ranks, kinds)) in (0..).zip(jobs) {
        shared.run(Job::of(ranks), |manager, folder| {
            let mut model = Sharded::new(&world(&manager), kinds, F64, ADAMW).unwrap();
            assert_eq!(model.optimizer.load(folder).unwrap(), (earlier > 0).then(metadata));
            for _ in 0..2 {
                model.step().unwrap();
                model.optimizer.save(folder, &metadata()).unwrap();
            }
            assert_trained(&model, 2 * earlier + 2);
            assert_eq!(fs::read_dir(folder).unwrap().count(), 1);
        });
    }
}

#[test]
fn master_weights_come_back_to_the_bit() {
    Shared::new().run(Job::of(2), |manager, folder| {
        let comm = world(&manager);
        let model = || Sharded::new(&comm, "vgv", BF16, ADAMW).unwrap();
        let (mut first, mut second) = (model(), model());
        first.step().unwrap();
        first.optimizer.save(folder, &metadata()).unwrap();
        second.optimizer.load(folder).unwrap();
        for _ in 0..20 {
            assert_eq!(first.step().unwrap(), second.step().unwrap());
        }
    });
}

#[test]
fn version_1_loads() {
    processes(2, |manager| {
        let comm = world(&manager);
        for folder in [VERSION_1.into(), Path::new(VERSION_1).join("sharded-000001")] {
            let mut model = Sharded::new(&comm, "gvg", F64, ADAMW).unwrap();
            assert_eq!(model.optimizer.load(folder).unwrap(), Some(metadata()));
            model.step().unwrap();
            assert_trained(&model, 4);
        }
    });
}

#[test]
fn a_kill_while_saving_leaves_a_whole_checkpoint() {
    let shared = Shared::new();
    for case in 0..8 {
        shared.run(Job::of(2).doomed(case % 2), |manager, folder| {
            let mut model = Sharded::new(&world(&manager), "gvg", F64, ADAMW).unwrap();
            assert_eq!(model.optimizer.load(folder).unwrap().is_some(), case > 0);
            assert_trained(&model, model.optimizer.steps());
            model.step().unwrap();
            model.optimizer.save(folder, &metadata()).unwrap();
            assert_eq!(fs::read_dir(folder).unwrap().count(), 1);
            model.comm.barrier().unwrap();
            if manager.rank() == case % 2 {
                let delay =
                    Duration::from_micros(fastrand::Rng::with_seed(case as u64).u64(..9000));
                std::thread::spawn(move || {
                    std::thread::sleep(delay);
                    raise(rustix::process::Signal::KILL)
                });
            }
            // Nothing but saving, so that the kill falls into a save.
            let saves = std::iter::repeat_with(|| model.optimizer.save(folder, &metadata()));
            refusal(saves.take(100_000).collect::<Result<(), _>>(), PeerLost);
        });
    }
}

type Damage = fn(&Path);

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

fn replace(path: &Path, old: &str, new: &str) {
    edit(path, |bytes| {
        let at = bytes.windows(old.len()).position(|found| found == old.as_bytes()).unwrap();
        bytes.splice(at..at + old.len(), new.bytes());
    })
}

#[test]
fn a_missing_or_damaged_file_is_named_on_all_ranks_and_changes_nothing() {
    let (shard, manifest) = ("rank-2.safetensors", "manifest.json");
    let cases: [(&str, Damage, _, &str); 10] = [
        (shard, |path| fs::remove_file(path).unwrap(), Io, "No such file"),
        (shard, |path| edit(path, |bytes| _ = bytes.pop()), Io, "bytes, and not"),
        (shard, |path| edit(path, |bytes| *bytes.last_mut().unwrap() ^= 1), Io, "checksum"),
        (shard, |path| edit(path, |bytes| bytes[7] = 255), Io, "header's length"),
        (shard, |path| replace(path, "F64", "I64"), Io, "has changed"),
        (shard, |path| replace(path, "{", "["), Io, "is damaged"),
        (manifest, |path| fs::remove_file(path).unwrap(), Io, "No such file"),
        (manifest, |path| edit(path, |bytes| bytes.truncate(300)), Io, "is damaged"),
        (manifest, |path| replace(path, "\"steps\": 3", "\"steps\": 4"), Io, "checksum"),
        (manifest, |path| replace(path, "n\": 1", "n\": 2"), InvalidArgument, "version 2"),
    ];
    Shared::new().run(Job::of(2), |manager, folder| {
        let (comm, copy) = (world(&manager), folder.join("sharded-000001"));
        let prepare = |file: &str, damage: Damage| {
            if comm.rank() == 0 {
                fs::create_dir_all(&copy).unwrap();
                for file in fs::read_dir(Path::new(VERSION_1).join("sharded-000001")).unwrap() {
                    let file = file.unwrap();
                    fs::copy(file.path(), copy.join(file.file_name())).unwrap();
                }
                damage(&copy.join(file));
            }
            comm.barrier().unwrap();
        };
        let mut model = Sharded::new(&comm, "gvg", F64, ADAMW).unwrap();
        for (file, damage, kind, text) in cases {
            prepare(file, damage);
            let error = refusal(model.optimizer.load(folder), kind);
            mentions(&error, &format!("{:?}", copy.join(file)));
            mentions(&error, text);
            assert_trained(&model, 0);
        }

        // As an editor on Windows saves it.
        prepare(manifest, |path| {
            let text = fs::read_to_string(path).unwrap().replace('\n', "\r\n");
            fs::write(path, format!("\u{feff}{text}")).unwrap()
        });
        model.optimizer.load(folder).unwrap();
        assert_trained(&model, 3);

        let mut other = Sharded::new(&comm, "gv", F64, ADAMW).unwrap();
        let error = refusal(other.optimizer.load(folder), InvalidArgument);
        mentions(error, "\"2.bias\" is [1] x f64 there, and missing here");
    });
}

#[test]
fn a_save_that_fails_on_one_rank_keeps_the_last_checkpoint_and_other_files() {
    Shared::new().run(Job::of(2), |manager, folder| {
        let mut model = Sharded::new(&world(&manager), "gvg", F64, ADAMW).unwrap();
        let others = [folder.join("sharded-1"), folder.join("checkpoint-000001")];
        others.iter().for_each(|other| fs::create_dir_all(other).unwrap());
        model.optimizer.save(folder, &metadata()).unwrap();
        model.step().unwrap();
        let own = folder.join(["", "elsewhere"][manager.rank()]);
        let error = refusal(model.optimizer.save(own, &metadata()), Io);
        assert_eq!(error.ranks(), [1]);
        mentions(error, "use a shared folder");
        model.optimizer.load(folder).unwrap();
        assert_trained(&model, 0);
        model.optimizer.save(folder, &metadata()).unwrap();
        assert!(others.iter().all(|other| other.is_dir()));
    });
}
