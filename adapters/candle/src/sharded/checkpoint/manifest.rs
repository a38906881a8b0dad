//! The list of what a checkpoint holds. `docs/candle.md` has the format.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::failure::{Failure, Outcome, could_not, damaged};

pub const NAME: &str = "manifest.json";
const FORMAT: &str = "leancomm-candle-checkpoint";
const VERSION: u64 = 1;
const MOST_BYTES: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub steps: u64,
    pub metadata: BTreeMap<String, String>,
    pub parameters: BTreeMap<String, Description>,
    /// One for each rank that has saved it.
    pub shards: Vec<Shard>,
}

#[derive(Serialize, Deserialize, PartialEq)]
pub struct Description {
    pub shape: Vec<usize>,
    pub dtype: String,
}

#[derive(Serialize, Deserialize)]
pub struct Shard {
    pub bytes: u64,
    /// By their names in the file.
    pub pieces: BTreeMap<String, Piece>,
}

/// Some consecutive elements of a parameter's weights or moments.
#[derive(Serialize, Deserialize)]
pub struct Piece {
    pub start: usize,
    pub end: usize,
    pub dtype: String,
    pub crc32: u32,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: String,
    version: u64,
    /// Of the contents as compact JSON, so that it outlives a change of the white space.
    crc32: u32,
    contents: T,
}

impl Manifest {
    fn crc32(&self) -> u32 {
        crc32fast::hash(&serde_json::to_vec(self).expect("all its keys are text"))
    }

    pub fn write(&self, folder: &Path) -> Outcome<()> {
        let (path, format) = (folder.join(NAME), FORMAT.to_owned());
        let all = Versioned { format, version: VERSION, crc32: self.crc32(), contents: self };
        let text = serde_json::to_string_pretty(&all).expect("all its keys are text") + "\n";
        if text.len() as u64 > MOST_BYTES {
            return Err(Failure::Invalid(format!("{path:?} would have more than 256 MiB")));
        }
        let write = |mut file: File| file.write_all(text.as_bytes()).and_then(|()| file.sync_all());
        File::create(&path).and_then(write).map_err(could_not("write", &path))
    }

    pub fn read(folder: &Path) -> Outcome<Self> {
        let (path, mut text) = (folder.join(NAME), String::new());
        let read =
            File::open(&path).and_then(|file| file.take(MOST_BYTES).read_to_string(&mut text));
        read.map_err(could_not("read", &path))?;
        let all: Versioned<serde_json::Value> =
            serde_json::from_str(text.trim_start_matches('\u{feff}'))
                .map_err(|cause| damaged(&path, cause))?;
        if all.format != FORMAT || all.version != VERSION {
            return Err(Failure::Invalid(format!(
                "{path:?} has the format {:?}, version {}, but this release reads {FORMAT:?} up to \
                 version {VERSION}",
                all.format, all.version
            )));
        }
        let this = Self::deserialize(all.contents).map_err(|cause| damaged(&path, cause))?;
        if this.crc32() == all.crc32 {
            Ok(this)
        } else {
            Err(damaged(&path, "its checksum is wrong"))
        }
    }
}
