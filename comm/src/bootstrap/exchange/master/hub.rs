//! Rank 0's side.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;

use super::Occasion;
use super::line::{Closed, Line, Message};
use crate::bootstrap::setbacks::{check_deadline, claimed_twice, lost, other_size};
use crate::os::{Patience, await_events};
use crate::transport::tcp::Door;
use crate::types::{Error, Report, Result};

const TIME_BETWEEN_ROLLS: Duration = Duration::from_millis(250);

pub(super) struct Hub {
    occasion: Occasion,
    guests: BTreeMap<usize, Line>,
    /// Those whose claim has ended the job's start. They deserve the reason too.
    claimants: Vec<Line>,
}

impl Hub {
    pub fn new(occasion: Occasion) -> Self {
        Self { occasion, guests: BTreeMap::new(), claimants: Vec::new() }
    }

    pub fn round(&mut self, own: &[u8]) -> Result<Vec<u8>> {
        let mut patience = Patience::new(self.occasion.timeout);
        let all = self.gather(own, &mut patience).and_then(|all| self.hand_out(all, &mut patience));
        all.inspect_err(|error| {
            let failed = Message::Failed(Report::of(error, 0, 0)).encode();
            self.guests.values_mut().chain(&mut self.claimants).for_each(|line| line.send(&failed));
        })
    }

    /// On all interfaces, since the name may mean another address to the others than it does here.
    fn open_door(&self) -> Result<Door> {
        let master = &self.occasion.master;
        let everywhere =
            || Ok(vec![IpAddr::from(Ipv4Addr::UNSPECIFIED), Ipv6Addr::UNSPECIFIED.into()]);
        let ips = if master.is_loopback() { master.resolve() } else { everywhere() }?;
        let mut refusal = io::Error::from(io::ErrorKind::AddrNotAvailable);
        for port in master.ports.clone() {
            let mut door = Door::default();
            let mut refusals: Vec<_> =
                ips.iter().filter_map(|&ip| door.listen(SocketAddr::new(ip, port)).err()).collect();
            refusals.sort_by_key(|cause| cause.kind() == io::ErrorKind::AddrInUse);
            // A host may lack one of the two kinds of address.
            let is_open = refusals.len() < ips.len();
            match refusals.pop() {
                Some(cause) if !is_open || cause.kind() == io::ErrorKind::AddrInUse => {
                    refusal = cause
                }
                _ => return Ok(door),
            }
        }
        let (first, last) = (master.ports.start(), master.ports.end());
        let ports = if first == last {
            format!("port {first}")
        } else {
            format!("any port from {first} to {last}")
        };
        Err(Error::io(&format!("listen for the other ranks on {ports}"), refusal)
            .with_remark("; choose another MASTER_PORT"))
    }

    fn gather(&mut self, own: &[u8], patience: &mut Patience) -> Result<Vec<u8>> {
        let size = self.occasion.size;
        let mut door = if self.guests.is_empty() { self.open_door()? } else { Door::default() };
        let (mut cards, mut roll) = (BTreeMap::from([(0, own.to_vec())]), (0, Instant::now()));
        while cards.len() < size {
            let absent = || (0..size).filter(|rank| !cards.contains_key(rank)).collect::<Vec<_>>();
            let stranger = || {
                door.turned_away
                    .as_ref()
                    .map_or(String::new(), |stranger| format!(" ({stranger} was turned away)"))
            };
            check_deadline(patience, (0, size), || (absent(), stranger()))?;
            if roll.0 != cards.len() && roll.1.elapsed() >= TIME_BETWEEN_ROLLS {
                let message = Message::Absent(absent()).encode();
                self.guests.values_mut().for_each(|line| line.send(&message));
                roll = (cards.len(), Instant::now());
            }
            let lines = self.guests.values().filter_map(|line| line.event(PollFlags::IN));
            await_events(&mut lines.chain(door.events()).collect::<Vec<_>>(), Patience::TICK);

            for (rank, stream) in door.admit(&self.occasion.pass, 0, |_| true) {
                if let Some(earlier) = self.guests.insert(rank, Line::new(stream)) {
                    self.claimants.push(earlier);
                    return Err(claimed_twice(rank));
                }
            }
            door.jam.take().map_or(Ok(()), |cause| Err(Error::io("let another rank in", cause)))?;
            for (&rank, line) in &mut self.guests {
                match line.receive() {
                    Ok(None) => {}
                    Ok(Some(Message::Card { world_size, card }))
                        if world_size == size && (1..size).contains(&rank) =>
                    {
                        _ = cards.insert(rank, card)
                    }
                    Ok(Some(Message::Card { world_size, .. })) => {
                        return Err(other_size((rank, world_size), (0, size)));
                    }
                    Ok(Some(Message::Failed(report))) => return Err(report.to_error()),
                    Ok(Some(_)) | Err(Closed) => return Err(lost(rank)),
                }
            }
        }
        Ok(cards.into_values().flatten().collect())
    }

    /// One guest at a time, so that only one copy waits in memory.
    fn hand_out(&mut self, all: Vec<u8>, patience: &mut Patience) -> Result<Vec<u8>> {
        let message = Message::All(all.clone()).encode();
        for (&rank, line) in &mut self.guests {
            line.send(&message);
            while !line.flush() {
                line.receive().map_err(|Closed| lost(rank))?;
                check_deadline(patience, (0, self.occasion.size), || (vec![rank], String::new()))?;
                await_events(line.event(PollFlags::OUT).as_mut_slice(), Patience::TICK);
            }
        }
        Ok(all)
    }
}
