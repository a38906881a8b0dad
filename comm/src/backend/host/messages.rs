//! Point-to-point `send` and `recv`, over the byte stream between the two ranks.

use leancomm_kernels::copy_slice;

use crate::backend::Entry;
use crate::device::host::Memory;
use crate::op::{Call, Data, Direction, Message};
use crate::team::{EarlierMessages, Team, Transfer, TransferHeader, Turn, Turns};
use crate::transport::mux::StreamKind;
use crate::types::{ContextRank, Result};

/// What a context's messages go through.
#[derive(Clone, Copy)]
pub(super) struct Route<'a> {
    pub team: &'a Team,
    pub turns: &'a Turns,
    pub earlier: &'a dyn EarlierMessages,
}

#[inline]
fn transfer<'a>(
    &Message { direction, data, peer, .. }: &Message,
    turn: Turn<'a>,
    (source, target): Memory<'a>,
) -> Transfer<'a> {
    let header = TransferHeader::of([data.encode()]);
    let transfer = match direction {
        Direction::Send => Transfer::to(ContextRank(peer), header, source.unwrap_or_default()),
        Direction::Recv => Transfer::from(ContextRank(peer), header, target),
    };
    transfer.in_turn(turn)
}

/// Moves a short message between local peers, if that needs no waiting. Returns whether it did.
#[inline(always)]
fn shortcut(
    team: &Team,
    &Message { direction, data, peer, .. }: &Message,
    turn: Turn<'_>,
    (source, target): &mut Memory<'_>,
) -> bool {
    let has_moved = turn.has_come()
        && match direction {
            Direction::Send => team.send_at_once(
                ContextRank(peer),
                StreamKind::Messages,
                [data.encode()],
                source.unwrap_or_default(),
            ),
            Direction::Recv => team.receive_at_once(ContextRank(peer), data.encode(), target),
        };
    if has_moved && turn.pass() {
        team.channel.endpoint.shm.doorbell().ring();
    }
    has_moved
}

#[inline(always)]
pub(super) fn run_one(
    route: Route<'_>,
    call: Call,
    message: &Message,
    turn: Turn<'_>,
    mut memory: Memory<'_>,
) -> Result<()> {
    if shortcut(route.team, message, turn, &mut memory) {
        Ok(())
    } else {
        run(route, call, &mut [transfer(message, turn, memory)])
    }
}

/// Runs a group's messages concurrently. Sends to self are paired with their receives in order.
/// `numbers` has the turn of each other message.
pub(super) fn run_all(
    route: Route<'_>,
    call: Call,
    entries: &mut [Entry<'_>],
    numbers: &[u32],
) -> Result<()> {
    let (mut transfers, mut sources, mut targets) = (Vec::new(), Vec::new(), Vec::new());
    let team = route.team;
    for direction in [Direction::Send, Direction::Recv] {
        let mut numbers = numbers.iter();
        for (request, memory) in entries.iter_mut() {
            let Some(message) = request.op.message() else { continue };
            let number = (message.peer != team.own.0).then(|| numbers.next()).flatten();
            if message.direction != direction {
                continue;
            }
            match (number.map(|&number| route.turns.get(message, number)), direction) {
                (None, Direction::Send) => sources.extend(memory.0),
                (None, Direction::Recv) => targets.push(std::mem::take(&mut memory.1)),
                // A receive must not spin while a send is waiting to go on.
                (Some(turn), _)
                    if transfers.is_empty() && shortcut(team, message, turn, memory) => {}
                (Some(turn), _) => transfers.push(transfer(message, turn, std::mem::take(memory))),
            }
        }
    }
    transfers.sort_by_key(|transfer| (transfer.is_incoming(), transfer.member));
    if !transfers.is_empty() {
        run(route, call, &mut transfers)?;
    }
    for (source, target) in sources.into_iter().zip(targets) {
        copy_slice(source, target, source.len() >= team.channel.chunks().huge_bytes);
    }
    Ok(())
}

fn run(
    Route { team, earlier, .. }: Route<'_>,
    call: Call,
    transfers: &mut [Transfer<'_>],
) -> Result<()> {
    // A small send needs nothing from its receiver, so it would be lost silently if that has gone.
    team.refresh_deaths_now_and_then();
    team.check_status(
        transfers.iter().filter(|transfer| !transfer.is_incoming()).map(|transfer| transfer.member),
    )?;
    team.transfer_behind(Some(earlier), call, StreamKind::Messages, transfers, false)?;
    match transfers.iter().find(|transfer| transfer.differs()) {
        None => Ok(()),
        Some(transfer) => {
            let [sent, expected] = [transfer.heard, transfer.header].map(|header| header.words[0]);
            Err(Data::mismatch(
                (team.ranks[transfer.member], sent, 0),
                (team.ranks[team.own], expected, 0),
            ))
        }
    }
}
