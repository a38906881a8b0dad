//! A rank for the tests of networks. Its argument says what it does.

use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use leancomm::{CommContextManager, ContextOptions, Place, Result};
use leancomm_tests::{assert_sums, sabotage};

/// Returns once this host's link is down, which it then stays for `seconds`.
fn take_link_down(seconds: u64) -> std::thread::JoinHandle<()> {
    let set = |state| {
        assert!(Command::new("ip").args(["link", "set", "eth0", state]).status().unwrap().success())
    };
    set("down");
    std::thread::spawn(move || {
        std::thread::sleep(Duration::from_secs(seconds));
        set("up");
    })
}

fn main() -> Result<()> {
    let manager = CommContextManager::from_env()?;
    let create = |seconds| {
        manager.create_with(
            "dp",
            ContextOptions::new(Place::Cpu).timeout(Duration::from_secs(seconds)),
        )
    };
    let (rank, pause) = (manager.rank(), || std::thread::sleep(Duration::from_millis(500)));
    match std::env::args().nth(1).unwrap_or_default().as_str() {
        "first-connection" => {
            pause();
            let outage = (rank == 1).then(|| take_link_down(2));
            pause();
            assert_sums(&create(30)?, 3);
            outage.map(std::thread::JoinHandle::join);
        }
        "last-message" if rank == 0 => {
            let comm = create(30)?;
            pause();
            comm.send(&[7u8], 1)?;
        }
        "last-message" => {
            let (comm, mut message) = (create(30)?, [0u8]);
            take_link_down(3).join().unwrap();
            comm.recv(&mut message, 0)?;
            assert_eq!(message, [7]);
        }
        "allgather" => {
            let (comm, mut all) = (create(4)?, vec![9; 40_000_000]);
            comm.allgather(&vec![rank as u8; 10_000_000], &mut all)?;
            assert!(
                all.iter()
                    .enumerate()
                    .all(|(index, &byte)| usize::from(byte) == index / 10_000_000)
            );
        }
        "peers" => {
            let comm = create(30)?;
            comm.alltoall(&[0u8; 4], &mut [0; 4])?;
            for connection in sabotage::connections() {
                println!("{}", TcpStream::from(connection).peer_addr().unwrap());
            }
            return comm.barrier();
        }
        "status" => {
            let comm = create(30)?;
            let status = || {
                pause();
                let mut status = Command::new(std::env::var("STATUS").unwrap());
                let output =
                    status.args(["status", &std::process::id().to_string()]).output().unwrap();
                String::from_utf8_lossy(&output.stdout).into_owned()
            };
            if rank == 0 {
                print!(
                    "{}",
                    std::iter::repeat_with(status).find(|text| text.contains("wait for")).unwrap()
                );
            }
            return comm.barrier();
        }
        other => panic!("there is no part {other:?}"),
    }
    println!("ok");
    Ok(())
}
