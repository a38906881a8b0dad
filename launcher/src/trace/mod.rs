//! `leancomm trace`: from the ranks' files to one timeline and a summary.

mod clocks;
mod culprits;
mod divergence;
mod folder;
mod matching;
mod model;
mod read;
mod summary;
mod timeline;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::console::report;

#[derive(clap::Args)]
pub struct Options {
    /// The folder that LEANCOMM_TRACE named, with the files of all hosts
    #[arg(value_name = "DIR")]
    folder: PathBuf,

    /// Where the timeline goes, for ui.perfetto.dev [default: DIR/timeline.json]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// The start of a job's id, if the folder has several [default: the latest]
    #[arg(long, value_name = "ID")]
    job: Option<String>,
}

pub fn main(options: &Options) -> Result<u8> {
    let mut job = folder::read_job(&options.folder, options.job.as_deref())?;
    clocks::align(&mut job);
    let waits = matching::Waits::in_job(&job);

    let output = options.output.clone().unwrap_or_else(|| options.folder.join("timeline.json"));
    let written = timeline::write(&job, &waits, &output);
    let text = [
        summary::heading(&job),
        summary::operations(&job, &waits),
        summary::stragglers(&job, &waits),
        divergence::describe(&job),
    ];
    crate::console::unless_closed(io::stdout().write_all(text.join("\n").as_bytes()))
        .context("cannot write the summary")?;
    written.with_context(|| {
        format!("cannot write {}; --output chooses another file", output.display())
    })?;
    report(&format!("the timeline is in {}; open it at ui.perfetto.dev", output.display()));
    Ok(0)
}
