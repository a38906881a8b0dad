//! A rank for the tests under real launchers. It checks that all its peers were given the same
//! number as an argument, which tells jobs apart, and prints who it is.

use leancomm::{CommContextManager, ReduceOp};

fn main() -> leancomm::Result<()> {
    let job: i64 = std::env::args().nth(1).map_or(0, |job| job.parse().expect("a number"));
    // Twice, because one rendezvous must not use the launcher's channel up.
    drop(CommContextManager::from_env()?);
    let manager = CommContextManager::from_env()?;
    let comm = leancomm_tests::world(&manager);

    let mut extremes = [job, -job];
    comm.allreduce(&mut extremes, ReduceOp::Max)?;
    assert_eq!(extremes, [job, -job], "two jobs have met");
    leancomm_tests::assert_sums(&comm, 100_000);

    let (rank, size) = (manager.rank(), manager.world_size());
    // Open MPI 5 may number them in another order.
    let mut local_ranks = vec![0; manager.local_size()];
    comm.allgather(&[manager.local_rank() as u64], &mut local_ranks)?;
    local_ranks.sort_unstable();
    assert!(local_ranks.into_iter().eq(0..size as u64));
    // In one write, since not every launcher keeps lines whole.
    let line = format!("job {job}: rank {rank} of {size}\n");
    print!("{line}");
    Ok(())
}
