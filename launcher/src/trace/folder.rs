//! Finding one job's files in a folder.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};

use super::model::Job;
use super::read::{Texts, TraceFile};
use crate::console::report;

/// Reading takes about as much memory as the files have bytes.
const MAX_JOB_BYTES: u64 = 8 << 30;

#[derive(Default)]
struct Found {
    start: i64,
    world_size: usize,
    bytes: u64,
    paths: BTreeMap<usize, PathBuf>,
}

fn jobs_in(folder: &Path) -> Result<BTreeMap<String, Found>> {
    let mut jobs = BTreeMap::<_, Found>::new();
    for entry in std::fs::read_dir(folder)
        .with_context(|| format!("cannot read the folder {}", folder.display()))?
    {
        let path = entry?.path();
        if path.extension().is_none_or(|extension| extension != "jsonl") || !path.is_file() {
            continue;
        }
        let Some((header, _)) =
            TraceFile::open(&path).with_context(|| format!("cannot read {}", path.display()))?
        else {
            report(&format!("passing over {}, which is empty or not a trace", path.display()));
            continue;
        };
        let job = jobs.entry(header.job).or_default();
        (job.start, job.world_size) =
            (job.start.max(header.unix_ns), job.world_size.max(header.world_size));
        job.bytes += path.metadata()?.len();
        if let Some(other) = job.paths.insert(header.rank, path.clone()) {
            bail!(
                "{} and {} are both of rank {}; move one away",
                other.display(),
                path.display(),
                header.rank
            );
        }
    }
    ensure!(
        !jobs.is_empty(),
        "{} has no traces; run the job with LEANCOMM_TRACE set to that folder",
        folder.display()
    );
    Ok(jobs)
}

/// The job whose id starts with `wanted`, or else the latest.
pub fn read_job(folder: &Path, wanted: Option<&str>) -> Result<Job> {
    let mut jobs: Vec<_> = jobs_in(folder)?.into_iter().collect();
    jobs.sort_by_key(|(_, found)| found.start);
    let line = |(id, found): &(String, Found)| {
        let start = SystemTime::UNIX_EPOCH + Duration::from_nanos(found.start as u64);
        format!(
            "\n  {id}  {}  {} ranks",
            humantime::format_rfc3339_seconds(start),
            found.world_size
        )
    };
    let all: String = jobs.iter().map(line).collect();
    if let Some(wanted) = wanted {
        jobs.retain(|(id, _)| id.starts_with(&wanted.trim().to_ascii_lowercase()));
        ensure!(jobs.len() == 1, "--job {wanted} fits {} of the folder's jobs:{all}", jobs.len());
    } else if jobs.len() > 1 {
        report(&format!("this is the last of the folder's jobs; --job chooses another:{all}"));
    }
    let (id, Found { world_size, bytes, paths, .. }) = jobs.pop().expect("one is left");
    ensure!(
        bytes <= MAX_JOB_BYTES,
        "the job's traces have more than 8 GiB; trace a shorter run, or move some ranks' files away"
    );

    let mut texts = Texts::default();
    let mut read = |path: &Path| {
        let (header, file) = TraceFile::open(path)?.context("it has changed")?;
        file.read(path, header, &mut texts)
    };
    let ranks = paths.iter().map(|(&rank, path)| {
        Ok((rank, read(path).with_context(|| format!("cannot read {}", path.display()))?))
    });
    Ok(Job { id, world_size, ranks: ranks.collect::<Result<_>>()? })
}
