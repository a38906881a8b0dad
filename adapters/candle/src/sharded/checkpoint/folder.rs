//! The folders of checkpoints. One is written under another name, and a rename makes it the latest.

use std::fs::{self, File};
use std::io::ErrorKind::{InvalidInput, NotFound, Unsupported};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::failure::{Outcome, could_not};
use super::manifest;

const FINISHED: &str = "sharded-";
const UNFINISHED: &str = "unfinished-sharded-";

fn path(parent: &Path, prefix: &str, number: u64) -> PathBuf {
    parent.join(format!("{prefix}{number:06}"))
}

pub fn finished(parent: &Path, number: u64) -> PathBuf {
    path(parent, FINISHED, number)
}

pub fn unfinished(parent: &Path, id: u64) -> PathBuf {
    path(parent, UNFINISHED, id)
}

/// Of the entries that `path` would name, in ascending order.
fn numbers(parent: &Path, prefix: &str) -> Outcome<Vec<u64>> {
    let entries = match fs::read_dir(parent.join(".")) {
        Err(cause) if cause.kind() == NotFound => return Ok(Vec::new()),
        entries => entries.map_err(could_not("list", parent))?,
    };
    let mut numbers = Vec::new();
    for entry in entries {
        let name = entry.map_err(could_not("list", parent))?.file_name();
        let number = name.to_str().and_then(|name| name.strip_prefix(prefix)?.parse().ok());
        numbers.extend(number.filter(|&number| path(parent, prefix, number).ends_with(&name)));
    }
    numbers.sort_unstable();
    Ok(numbers)
}

pub fn latest(parent: &Path) -> Outcome<Option<u64>> {
    Ok(numbers(parent, FINISHED)?.pop())
}

/// Makes a folder to write into, and removes those of saves that never ended. Returns its id.
pub fn begin(parent: &Path) -> Outcome<u64> {
    for id in numbers(parent, UNFINISHED)? {
        // It only wastes space.
        let _ = fs::remove_dir_all(unfinished(parent, id));
    }
    // No rank of an earlier job, which may still be running, has this name.
    let id = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
    let folder = unfinished(parent, id);
    fs::create_dir_all(&folder).map_err(could_not("create", &folder)).map(|()| id)
}

/// Makes the folder the latest checkpoint, and removes the earlier ones.
pub fn finish(parent: &Path, id: u64) -> Outcome<()> {
    let sync = |folder: &Path| {
        let synced = File::open(folder.join(".")).and_then(|folder| folder.sync_all());
        match synced {
            // Some network file systems cannot sync a folder.
            Err(cause) if matches!(cause.kind(), InvalidInput | Unsupported) => Ok(()),
            synced => synced.map_err(could_not("sync", folder)),
        }
    };
    let (earlier, folder) = (numbers(parent, FINISHED)?, unfinished(parent, id));
    sync(&folder)?;
    let number = earlier.last().map_or(1, |latest| latest.saturating_add(1));
    fs::rename(&folder, finished(parent, number)).map_err(could_not("rename", &folder))?;
    sync(parent)?;
    for old in earlier.into_iter().map(|number| finished(parent, number)) {
        // Renamed first, so that the next save removes whatever a kill leaves of it.
        if old.join(manifest::NAME).is_file() && fs::rename(old, &folder).is_ok() {
            let _ = fs::remove_dir_all(&folder);
        }
    }
    Ok(())
}
