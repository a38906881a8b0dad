//! One rank of a soak: very many checked operations without a fault.

use fastrand::Rng;
use leancomm::{CommContext, CommContextManager, Place, ReduceOp, Result};
use leancomm_tests::suite::{KINDS, Program};
use leancomm_tests::{usage, world};

use crate::case::Choices;

/// The operations for which one of the two contexts lasts. The other lasts throughout.
const EPOCH: u64 = 100_000;

/// An operation of a few words, each of which depends on its `number`.
fn small_step(comm: &CommContext, number: u64, kind: u8, root: usize) -> Result<()> {
    let (own, size) = (comm.rank(), comm.size());
    let word = |rank: usize| number.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(rank as u64);
    let (mut one, mut all, next) = ([word(own)], [0; 8], (root + 1) % size);
    let all = &mut all[..size];
    let is_right = match kind {
        0 | 1 => comm
            .allreduce(&mut one, ReduceOp::Sum)
            .map(|()| one == [(0..size).map(word).fold(0, u64::wrapping_add)]),
        2 => comm.broadcast(&mut one, root).map(|()| one == [word(root)]),
        3 => comm.allgather(&one, all).map(|()| all.iter().copied().eq((0..size).map(word))),
        4 => comm
            .alltoall(&[word(own); 8][..size], all)
            .map(|()| all.iter().copied().eq((0..size).map(word))),
        _ if own == root => comm.send(&one, next).map(|()| true),
        _ if own == next => comm.recv(&mut one, root).map(|()| one == [word(root)]),
        _ => Ok(true),
    };
    assert!(is_right?, "operation {number}, of kind {kind}, is wrong");
    Ok(())
}

pub fn run(operations: u64, seed: u64, choices: &Choices) -> Result<()> {
    let is_on_gpus = choices.on_devices() == Some(true);
    let manager = CommContextManager::from_env()?;
    let (host, place, mut rng) =
        (world(&manager), choices.place(is_on_gpus, manager.rank()), Rng::with_seed(seed));
    let (lasting, largest) =
        (manager.create("lasting", place)?, if is_on_gpus { 64 } else { 300_000 });
    let mut held = Vec::with_capacity(operations.div_ceil(EPOCH) as usize);
    for start in (0..operations).step_by(EPOCH as usize) {
        let contexts = [lasting.clone(), manager.create("passing", place)?];
        let mut programs = [
            Program::new(&contexts[0], rng.u64(..), largest)?,
            Program::new(&contexts[1], rng.u64(..), largest)?,
        ];
        for number in start..operations.min(start + EPOCH) {
            let index = rng.usize(..2);
            if place != Place::Cpu || number % 4096 == 0 {
                programs[index].step(rng.usize(..=KINDS))?;
            } else {
                small_step(&contexts[index], number, rng.u8(..6), rng.usize(..host.size()))?;
            }
        }
        manager.remove("passing")?;
        host.barrier()?;
        held.push(manager.footprint().host_bytes() + usage::heap_bytes());
    }
    // Rings and staging come on first use, and queues grow to their longest.
    let (halfway, last) = (held[held.len() / 2], held[held.len() - 1]);
    println!("rank {} holds {halfway} bytes half way, and {last} at the end", manager.rank());
    assert!(last <= halfway + (1 << 20), "memory grows");
    Ok(())
}
