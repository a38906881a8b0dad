//! Counting the GPUs in another process, since the driver starts threads and `leancomm run` forks.

use std::process::Command;

use anyhow::{Context, Result, bail};
use leancomm::{Place, Stream};

pub const COMMAND: &str = "count-gpus";

pub fn count() -> Result<usize> {
    let output = Command::new(std::env::current_exe()?)
        .arg(COMMAND)
        .output()
        .context("cannot count the GPUs")?;
    match String::from_utf8_lossy(&output.stdout).trim().parse() {
        Ok(count) => Ok(count),
        Err(_) => bail!(
            "{}",
            String::from_utf8_lossy(&output.stderr).trim().trim_start_matches("leancomm: ")
        ),
    }
}

pub fn print_count() -> Result<u8> {
    // First, because cudarc panics where leancomm would explain.
    Stream::new(Place::Cuda(0))?;
    println!("{}", cudarc::driver::CudaContext::device_count()?);
    Ok(0)
}
