//! Counts what a rank touches in one operation: the peers into whose slots or staging it reaches, as
//! the page tables show, and the packets that it sends. `benches/reach` runs it with many ranks.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::Result;
use leancomm::{CommContext, CommContextManager, Place, ReduceOp};

/// Past a segment's header, which every rank may read but which seldom changes. The measured
/// context's slot lies beyond it, and so does all staging.
const START: usize = 128 << 10;
const CONTEXTS_BEFORE: usize = 32;

fn segments() -> Result<Vec<Range<usize>>> {
    let range = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        Some(usize::from_str_radix(start, 16).ok()? + START..usize::from_str_radix(end, 16).ok()?)
    };
    Ok(fs::read_to_string("/proc/self/maps")?
        .lines()
        .filter(|line| line.contains("memfd:leancomm"))
        .filter_map(range)
        .collect())
}

fn is_touched(pagemap: &File, segment: &Range<usize>) -> bool {
    let page = rustix::param::page_size();
    let mut entries = vec![0; segment.len() / page * 8];
    pagemap.read_exact_at(&mut entries, (segment.start / page * 8) as u64).is_ok()
        && entries.chunks(8).any(|entry| entry[7] >> 7 == 1)
}

/// The packets with data that each connection has sent so far.
fn packets() -> Result<Vec<u32>> {
    /// In `struct tcp_info`, in words.
    const DATA_SEGS_OUT: usize = 39;
    let sent = |socket| {
        let (mut info, mut len) = ([0u32; DATA_SEGS_OUT + 1], 4 * (DATA_SEGS_OUT as u32 + 1));
        // SAFETY: the kernel writes at most `len` bytes. On any other descriptor the call fails.
        let status = unsafe {
            libc::getsockopt(
                socket,
                libc::IPPROTO_TCP,
                libc::TCP_INFO,
                info.as_mut_ptr().cast(),
                &mut len,
            )
        };
        (status == 0).then_some(info[DATA_SEGS_OUT])
    };
    Ok(fs::read_dir("/proc/self/fd")?
        .filter_map(|entry| sent(entry.ok()?.file_name().to_str()?.parse().ok()?))
        .collect())
}

fn count(
    comm: &CommContext,
    name: &str,
    mut call: impl FnMut() -> leancomm::Result<()>,
) -> Result<()> {
    call()?;
    let (segments, pagemap) = (segments()?, File::open("/proc/self/pagemap")?);
    for segment in &segments {
        // SAFETY: on shared memory this only empties the page tables, and the contents stay.
        unsafe {
            rustix::mm::madvise(
                segment.start as *mut _,
                segment.len(),
                rustix::mm::Advice::LinuxDontNeed,
            )?
        };
    }
    let before: u32 = packets()?.iter().sum();
    call()?;
    let peers =
        segments.iter().filter(|segment| is_touched(&pagemap, segment)).count().saturating_sub(1);
    let own = [
        peers,
        (packets()?.iter().sum::<u32>() - before) as usize,
        leancomm_tests::usage::descriptors().len(),
    ]
    .map(|count| count as f64);
    let [mut mean, mut most] = [own; 2];
    comm.allreduce(&mut mean, ReduceOp::Avg).and(comm.allreduce(&mut most, ReduceOp::Max))?;
    if comm.rank() == 0 {
        let [peers, packets, descriptors] =
            [0, 1, 2].map(|column| format!("{:>6.1} / {:<4}", mean[column], most[column]));
        println!("  {name:<20} peers {peers} packets {packets} descriptors {descriptors}");
    }
    Ok(())
}

fn main() -> Result<()> {
    let manager = CommContextManager::from_env()?;
    (0..CONTEXTS_BEFORE).try_for_each(|key| {
        manager
            .create_with(
                &key.to_string(),
                leancomm::ContextOptions::new(Place::Cpu).ranks([manager.rank()]),
            )
            .map(drop)
    })?;
    let (comm, mut data) = (&manager.create("reach", Place::Cpu)?, vec![0u8; 1 << 20]);
    count(comm, "barrier", || comm.barrier())?;
    for bytes in [8, 1 << 10, 1 << 20] {
        count(comm, &format!("allreduce {bytes} B"), || {
            comm.allreduce(&mut data[..bytes], ReduceOp::Sum)
        })?;
        count(comm, &format!("broadcast {bytes} B"), || comm.broadcast(&mut data[..bytes], 0))?;
    }
    count(comm, "allgather 8 B each", || comm.allgather(&[0u8; 8], &mut data[..8 * comm.size()]))
}
