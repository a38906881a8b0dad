//! A rank for the test of a partition. Host-c, which has the ranks from 3 on, takes its link down.
//! The other ranks print whom they have lost, and go on.

use std::time::Duration;

use leancomm::{CommContextManager, ContextOptions, Place};
use leancomm_tests::suite::Program;

fn main() -> leancomm::Result<()> {
    let manager = CommContextManager::from_env()?;
    let comm = manager
        .create_with("dp", ContextOptions::new(Place::Cpu).timeout(Duration::from_secs(8)))?;
    let mut program = Program::new(&comm, 1, 300_000)?;
    program.run(1)?;
    let is_cut_off = std::fs::read_to_string("/proc/sys/kernel/hostname")
        .is_ok_and(|name| name.trim() == "host-c");
    if is_cut_off && manager.local_rank() == 0 {
        assert!(
            std::process::Command::new("ip")
                .args(["link", "set", "eth0", "down"])
                .status()
                .is_ok_and(|status| status.success())
        );
    }
    let error = program.run(usize::MAX).expect_err("it runs until it fails");
    eprintln!("{error}");
    if is_cut_off {
        println!(
            "{:?}, of its own host: {}",
            error.kind(),
            error.ranks().iter().any(|&rank| rank >= 3)
        );
    } else {
        let rest = comm.shrink("rest", error.ranks())?;
        Program::new(&rest, 2, 300_000)?.run(1)?;
        println!("{:?} {:?}, then {:?}", error.kind(), error.ranks(), rest.world_ranks());
    }
    Ok(())
}
