//! NCCL's rules for symmetric windows. The real library checks none of them, and reads or writes
//! the wrong place in a peer's memory.
//!
//! Each rank puts a new window into the first gap of one address space, and a kernel finds its peers'
//! buffers at its own buffers' place there.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use leancomm_sys::ncclResult_t;

use crate::comm::{Comm, SUCCESS};
use crate::driver::HOST;
use crate::memory::Span;
use crate::streams::{current, world};
use crate::{count, driver_lock, has_fault, require, setting, violated};

/// The memory from `ncclMemAlloc`, by its start.
static ALLOCATED: Mutex<BTreeMap<u64, Allocation>> = Mutex::new(BTreeMap::new());

struct Allocation {
    len: u64,
    registrations: usize,
}

pub struct Window {
    handle: usize,
    addresses: Range<u64>,
    /// Its start in the address space of all windows.
    place: u64,
}

/// Where a collective's input and output lie in the address space of all windows.
pub type Placement = [Option<u64>; 2];

pub fn allocate(len: usize) -> Option<u64> {
    let start = (len <= 1 << 32 && !has_fault("no-room"))
        .then(|| world().memory.allocate_with_gap(current(), len, 0).addresses.start)?;
    ALLOCATED.lock().unwrap().insert(start, Allocation { len: len as u64, registrations: 0 });
    Some(start)
}

pub fn free(start: u64) {
    let allocation = ALLOCATED.lock().unwrap().remove(&start);
    let allocation =
        allocation.unwrap_or_else(|| violated("NCCL frees memory that is not its own"));
    require(allocation.registrations == 0, "memory is freed that is still registered");
    driver_lock::hold_until_idle();
    write_on_host(start, "a free");
    world().memory.forget(start);
}

fn write_on_host(start: u64, name: &'static str) {
    let world = &mut *world();
    let access = world.memory.whole(start).write();
    world.memory.check(&access, name, current(), HOST, &world.host);
    world.memory.forget_accesses(start);
}

/// Waits for all ranks, and returns the window's handle. That is 0 if there are no windows here.
pub fn register(comm: &Comm, start: u64, len: u64) -> Result<usize, ncclResult_t> {
    let is_whole = ALLOCATED.lock().unwrap().get(&start).is_some_and(|it| it.len == len);
    require(is_whole, "a window is not one allocation of ncclMemAlloc");
    if has_fault("register") {
        return Err(ncclResult_t::ncclSystemError);
    } else if has_fault("register-hangs") {
        comm.stall();
    } else if setting("SIM_NO_WINDOWS").is_some() {
        return Ok(0);
    }
    let (mut place, mut index) = (0, 0);
    for window in comm.windows.lock().unwrap().iter() {
        if window.place >= place + len {
            break;
        }
        (place, index) = (window.place + window.addresses.end - window.addresses.start, index + 1);
    }
    let (round, own) = (comm.next_number("window".into()), format!("{len} at {place}"));
    let all = comm.swap(&format!("window{round}"), own.as_bytes());
    let all = all.ok_or(ncclResult_t::ncclInternalError)?;
    require(all.iter().all(|it| it == own.as_bytes()), "a window's size or place differs by rank");

    let handle = world().new_handle();
    comm.windows
        .lock()
        .unwrap()
        .insert(index, Window { handle, addresses: start..start + len, place });
    ALLOCATED.lock().unwrap().get_mut(&start).unwrap().registrations += 1;
    count("windows", 1);
    Ok(handle)
}

pub fn deregister(comm: &Comm, handle: usize) -> ncclResult_t {
    if handle != 0 {
        let mut windows = comm.windows.lock().unwrap();
        let index = windows.iter().position(|window| window.handle == handle);
        let window = windows.remove(index.unwrap_or_else(|| violated("a window does not exist")));
        write_on_host(window.addresses.start, "a deregistration");
    }
    SUCCESS
}

impl Drop for Window {
    fn drop(&mut self) {
        ALLOCATED.lock().unwrap().get_mut(&self.addresses.start).unwrap().registrations -= 1;
    }
}

/// In place, the smaller buffer is this rank's block of the larger one, which then stands for both.
pub fn placement(comm: &Comm, from: &Span, to: &Span) -> Placement {
    let (mut from, mut to) = (&from.addresses, &to.addresses);
    let is_block = |block: &Range<u64>, of: &Range<u64>| {
        block.start == of.start + comm.rank as u64 * (block.end - block.start)
            && block.end <= of.end
    };
    if is_block(from, to) {
        from = to;
    } else if is_block(to, from) {
        to = from;
    }
    let windows = comm.windows.lock().unwrap();
    let placement = [from, to].map(|buffer| {
        let window = windows.iter().find(|window| window.addresses.contains(&buffer.start))?;
        Some(window.place + buffer.start - window.addresses.start)
    });
    count("symmetric kernels", placement.iter().all(Option::is_some).into());
    placement
}
