//! A rank for the tests across hosts. It runs the suite, on its GPU too if it has the argument
//! `cuda`, and prints where it is.

use leancomm::{CommContextManager, Place};
use leancomm_tests::suite;

fn main() -> leancomm::Result<()> {
    // Twice, because one rendezvous must not use the launcher's channel up.
    drop(CommContextManager::from_env()?);
    let manager = CommContextManager::from_env()?;
    suite::run(&manager, Place::Cpu, 2, 600_000);
    if std::env::args().any(|argument| argument == "cuda") {
        suite::run(&manager, manager.local_cuda_place()?, 1, 5000);
    }
    // In one write, since not every launcher keeps lines whole.
    let line = format!(
        "{}/{} local {}/{}\n",
        manager.rank(),
        manager.world_size(),
        manager.local_rank(),
        manager.local_size()
    );
    print!("{line}");
    Ok(())
}
