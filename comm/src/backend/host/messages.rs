//! Point-to-point `send` and `recv`, over the byte stream between the two ranks.

use leancomm_kernels::copy_slice;

use crate::backend::Entry;
use crate::device::host::Memory;
use crate::op::{Call, Data, Direction, Message};
use crate::team::{Team, Transfer, TransferHeader};
use crate::transport::mux::StreamKind;
use crate::types::{ContextRank, Result};

#[inline]
fn transfer<'a>(
    &Message { direction, data, peer }: &Message,
    (source, target): Memory<'a>,
) -> Transfer<'a> {
    let header = TransferHeader::of([data.encode()]);
    match direction {
        Direction::Send => Transfer::to(ContextRank(peer), header, source.unwrap_or_default()),
        Direction::Recv => Transfer::from(ContextRank(peer), header, target),
    }
}

/// Moves a short message between local peers, if that needs no waiting. Returns whether it did.
#[inline(always)]
fn shortcut(
    team: &Team,
    &Message { direction, data, peer }: &Message,
    (source, target): &mut Memory<'_>,
) -> bool {
    match direction {
        Direction::Send => {
            team.send_at_once(ContextRank(peer), data.encode(), source.unwrap_or_default())
        }
        Direction::Recv => team.receive_at_once(ContextRank(peer), data.encode(), target),
    }
}

#[inline]
pub(super) fn run_one(
    team: &Team,
    call: Call,
    message: &Message,
    mut memory: Memory<'_>,
) -> Result<()> {
    if shortcut(team, message, &mut memory) {
        Ok(())
    } else {
        run(team, call, &mut [transfer(message, memory)])
    }
}

/// Runs a group's messages concurrently. Sends to self are paired with their receives in order.
pub(super) fn run_all(team: &Team, call: Call, entries: &mut [Entry<'_>]) -> Result<()> {
    let (mut transfers, mut sources, mut targets) = (Vec::new(), Vec::new(), Vec::new());
    for direction in [Direction::Send, Direction::Recv] {
        for (request, memory) in entries.iter_mut() {
            let Some(message) =
                request.op.message().filter(|message| message.direction == direction)
            else {
                continue;
            };
            match direction {
                Direction::Send if message.peer == team.own.0 => sources.extend(memory.0),
                Direction::Recv if message.peer == team.own.0 => {
                    targets.push(std::mem::take(&mut memory.1))
                }
                // A message must not overtake an earlier one that has to wait.
                _ if transfers.is_empty() && shortcut(team, message, memory) => {}
                _ => transfers.push(transfer(message, std::mem::take(memory))),
            }
        }
    }
    transfers.sort_by_key(|transfer| (transfer.is_incoming(), transfer.member));
    if !transfers.is_empty() {
        run(team, call, &mut transfers)?;
    }
    for (source, target) in sources.into_iter().zip(targets) {
        copy_slice(source, target, source.len() >= team.channel.chunks().huge_bytes);
    }
    Ok(())
}

fn run(team: &Team, call: Call, transfers: &mut [Transfer<'_>]) -> Result<()> {
    // A small send needs nothing from its receiver, so it would be lost silently if that has gone.
    team.refresh_deaths_now_and_then();
    team.check_status(
        transfers.iter().filter(|transfer| !transfer.is_incoming()).map(|transfer| transfer.member),
    )?;
    team.transfer(call, StreamKind::Messages, transfers, false)?;
    match transfers.iter().find(|transfer| transfer.differs()) {
        None => Ok(()),
        Some(transfer) => {
            let [sent, expected] = [transfer.heard, transfer.header].map(|header| header.words[0]);
            Err(Data::mismatch(
                (team.ranks[transfer.member], sent),
                (team.ranks[team.own], expected),
            ))
        }
    }
}
