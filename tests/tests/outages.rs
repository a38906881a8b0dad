//! A network that is slow, or silent for a while, on loopback. `hosts` has the same on real links.

use std::time::Duration;

use leancomm::ErrorKind::Timeout;
use leancomm::{CommContext, CommContextManager, ContextOptions, HostBuffer, Place};
use leancomm_tests::{Job, await_end_of, fails, mentions, pid_of, sabotage, world};
use rustix::net::sockopt;

fn with_deadline(manager: &CommContextManager, patient: &CommContext, seconds: u64) -> CommContext {
    patient.barrier().unwrap();
    let options = ContextOptions::new(Place::Cpu).timeout(Duration::from_secs(seconds));
    manager.create_with("dp", options).unwrap()
}

#[test]
fn no_deadline_runs_out_while_a_collectives_bytes_are_moving() {
    let outputs = Job::of(4).on("aabb").run(|manager| {
        let comm = with_deadline(&manager, &world(&manager), 2);
        sabotage::limit_rate(500_000);
        let (own, mut all) = (vec![comm.rank() as u8; 1_500_000], vec![9; 6_000_000]);
        comm.allgather(&own, &mut all).unwrap();
        assert!(
            all.chunks(own.len())
                .enumerate()
                .all(|(rank, block)| block.iter().all(|&byte| byte == rank as u8))
        );
    });
    assert!(outputs.iter().all(|output| !output.contains("warning")), "{outputs:?}");
}

#[test]
fn nor_while_a_rank_waits_behind_a_slow_message_of_others() {
    for is_posted in [false, true] {
        Job::of(3).on("abc").run(|manager| {
            let comm = with_deadline(&manager, &world(&manager), 2);
            sabotage::limit_rate(500_000);
            let mut data = HostBuffer::from(vec![comm.rank() as u8; 3_000_000]);
            match (comm.rank(), is_posted) {
                (1, false) => comm.send(&data, 2).unwrap(),
                (2, false) => comm.recv(&mut data, 1).unwrap(),
                (1, true) => comm.isend(&data, 2, 7).unwrap().synchronize().unwrap(),
                (2, true) => comm.irecv(&mut data, 1, 7).unwrap().synchronize().unwrap(),
                _ => {}
            }
            comm.barrier().unwrap();
            assert_eq!(data.read().unwrap().last(), Some(&(comm.rank().min(1) as u8)));
        });
    }
}

#[test]
fn a_rank_behind_bulk_data_is_not_blamed_for_the_rank_that_it_waits_for() {
    Job::of(3).on("abc").run(|manager| {
        let patient = world(&manager);
        let (first, comm) = (pid_of(&patient, 0), with_deadline(&manager, &patient, 3));
        sabotage::limit_rate(1_250_000);
        let mut bulk = HostBuffer::from(vec![0u8; 60_000_000]);
        match comm.rank() {
            0 => {
                patient.isend(&bulk, 1, 1).unwrap();
                fails(comm.recv(&mut [0u8], 1), Timeout, &[2]);
            }
            1 => {
                patient.irecv(&mut bulk, 0, 1).unwrap();
                fails(comm.recv(&mut [0u8], 2), Timeout, &[2]);
                await_end_of(first);
            }
            _ => await_end_of(first),
        }
        patient.abort();
    });
}

/// Rank 0 sends a message that rank 1's host drops, and ends. Returns rank 0's output.
fn send_into_an_outage(deadline: u64, outage: Option<Duration>) -> String {
    let mut outputs = Job::of(3).on("abb").run(|manager| {
        let patient = world(&manager);
        let (sender, comm) = (pid_of(&patient, 0), with_deadline(&manager, &patient, deadline));
        comm.barrier().unwrap();
        // Rank 2 passes the word on, over a connection of its own.
        match comm.rank() {
            0 => {
                patient.recv(&mut [0u8], 2).unwrap();
                comm.send(&[7u32], 1).unwrap();
            }
            2 => {
                patient.recv(&mut [0u8], 1).unwrap();
                patient.send(&[0u8], 0).unwrap();
            }
            _ => {
                sabotage::cut_network();
                patient.send(&[0u8], 2).unwrap();
                let Some(outage) = outage else { return await_end_of(sender) };
                std::thread::sleep(outage);
                sabotage::mend_network();
                // This resets a connection that the sender has closed.
                let _ = comm.send(&[0u8], 0);
                let mut message = [0u32];
                comm.recv(&mut message, 0).unwrap();
                assert_eq!(message, [7]);
            }
        }
    });
    outputs.drain(..).next().unwrap_or_default()
}

#[test]
fn a_last_message_outlasts_an_outage() {
    assert!(!send_into_an_outage(60, Some(Duration::from_secs(2))).contains("may be lost"));
}

#[test]
fn a_last_message_that_is_never_acknowledged_gets_a_warning() {
    mentions(send_into_an_outage(3, None), "its last data to rank 1 was never acknowledged");
}

#[test]
fn idle_connections_are_kept_alive() {
    Job::of(2).on("ab").run(|manager| {
        let comm = world(&manager);
        let idle: Vec<_> = sabotage::connections().iter().map(sockopt::tcp_keepidle).collect();
        assert_eq!(idle, [Ok(Duration::from_secs(20))]);
        comm.barrier().unwrap();
    });
}
