//! Device memory, and the check that accesses to it are ordered.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use crate::streams::{Clock, world};
use crate::{require, violated};

pub const POISON: u8 = 0xcd;

/// No host has memory at these addresses.
const FIRST_ADDRESS: u64 = 0xdead << 48;

#[derive(Clone)]
pub enum Access {
    Read(Range<u64>),
    Write(Range<u64>),
    /// A turn in one order of NCCL's kernels: a device's, or a communicator's own.
    Nccl(usize),
}

struct Seen {
    range: Range<u64>,
    wrote: bool,
    name: &'static str,
    stream: usize,
    tick: u64,
}

struct Allocation {
    device: usize,
    bytes: Arc<Mutex<Vec<u8>>>,
    len: u64,
}

#[derive(Default)]
pub struct Memory {
    used: u64,
    live: BTreeMap<u64, Allocation>,
    /// By allocation. Lower numbers stand for the orders of NCCL's kernels.
    history: HashMap<u64, Vec<Seen>>,
}

/// Some bytes of an allocation.
#[derive(Clone)]
pub struct Span {
    bytes: Arc<Mutex<Vec<u8>>>,
    offset: usize,
    pub addresses: Range<u64>,
}

impl Span {
    pub fn at(pointer: u64, len: usize) -> Self {
        world().memory.span(pointer..pointer + len as u64)
    }

    pub fn with<R>(&self, access: impl FnOnce(&mut [u8]) -> R) -> R {
        access(
            &mut self.bytes.lock().unwrap()[self.offset..]
                [..(self.addresses.end - self.addresses.start) as usize],
        )
    }

    pub fn read(&self) -> Access {
        Access::Read(self.addresses.clone())
    }

    pub fn write(&self) -> Access {
        Access::Write(self.addresses.clone())
    }
}

impl Memory {
    pub fn allocate(&mut self, device: usize, len: usize) -> Span {
        self.allocate_with_gap(device, len, 1)
    }

    /// With a `gap`, an access beyond the end cannot pass for one to the next allocation.
    pub fn allocate_with_gap(&mut self, device: usize, len: usize, gap: u64) -> Span {
        let start = FIRST_ADDRESS + self.used;
        self.used += (len as u64 + gap).next_multiple_of(512);
        self.live.insert(
            start,
            Allocation { device, bytes: Arc::new(Mutex::new(vec![POISON; len])), len: len as u64 },
        );
        self.whole(start)
    }

    pub fn whole(&self, start: u64) -> Span {
        let allocation = self
            .live
            .get(&start)
            .unwrap_or_else(|| violated("memory is freed that is not allocated"));
        self.span(start..start + allocation.len)
    }

    /// After the host has waited for all accesses to an allocation.
    pub fn forget_accesses(&mut self, start: u64) {
        self.history.remove(&start);
    }

    pub fn forget(&mut self, start: u64) {
        self.live.remove(&start);
        self.history.remove(&start);
    }

    fn holding(&self, range: &Range<u64>) -> (u64, &Allocation) {
        match self.live.range(..=range.start).next_back() {
            Some((&start, allocation)) if range.end <= start + allocation.len => {
                (start, allocation)
            }
            _ => violated("device memory is used after its freeing, or out of bounds"),
        }
    }

    fn span(&self, addresses: Range<u64>) -> Span {
        let (start, allocation) = self.holding(&addresses);
        Span {
            bytes: allocation.bytes.clone(),
            offset: (addresses.start - start) as usize,
            addresses,
        }
    }

    /// Checks an access by work that `clock` describes, and remembers it.
    pub fn check(
        &mut self,
        access: &Access,
        name: &'static str,
        device: usize,
        stream: usize,
        clock: &Clock,
    ) {
        let (key, range) = match access {
            Access::Nccl(order) => (*order as u64, 0..1),
            Access::Read(range) | Access::Write(range) => {
                let (start, allocation) = self.holding(range);
                require(allocation.device == device, "memory is used from another device");
                (start, range.clone())
            }
        };
        let wrote = !matches!(access, Access::Read(_));
        let history = self.history.entry(key).or_default();
        for seen in history
            .iter()
            .filter(|seen| seen.range.start < range.end && range.start < seen.range.end)
        {
            if (wrote || seen.wrote)
                && clock.0.get(&seen.stream).is_none_or(|&known| known < seen.tick)
            {
                violated(&format!("{name} is not ordered after {}", seen.name));
            }
        }
        history.retain(|seen| {
            !(seen.range == range && (wrote || !seen.wrote && seen.stream == stream))
        });
        history.push(Seen {
            range,
            wrote,
            name,
            stream,
            tick: clock.0.get(&stream).copied().unwrap_or(0),
        });
    }
}
