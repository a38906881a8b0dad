//! `send` and `recv`, through the pipe between the two ranks.

use crate::backend::Entry;
use crate::device::host::Memory;
use crate::kernel::copy_slice;
use crate::link::{Head, Purpose, Team, Transfer};
use crate::vocabulary::{Call, Data, Request, Result, Signature};

#[inline]
fn transfer<'a>(signature: &Signature, (source, target): Memory<'a>) -> Transfer<'a> {
    match *signature {
        Signature::Send { data, peer } => {
            Transfer::to(peer, Head::of([data.encode()]), source.unwrap_or_default())
        }
        Signature::Recv { data, peer } => Transfer::from(peer, Head::of([data.encode()]), target),
        _ => unreachable!("only messages come here"),
    }
}

/// Moves a short message between neighbours, if that can be done right away. Returns whether it has.
#[inline(always)]
fn shortcut(team: &Team, signature: &Signature, (source, target): &mut Memory<'_>) -> bool {
    match *signature {
        Signature::Send { data, peer } => {
            team.send_at_once(peer, data.encode(), source.unwrap_or_default())
        }
        Signature::Recv { data, peer } => team.receive_at_once(peer, data.encode(), target),
        _ => false,
    }
}

#[inline]
pub(super) fn run_one(
    team: &Team,
    call: Call,
    signature: &Signature,
    mut memory: Memory<'_>,
) -> Result<()> {
    if shortcut(team, signature, &mut memory) {
        Ok(())
    } else {
        run(team, call, &mut [transfer(signature, memory)])
    }
}

/// Runs a group's messages, all at once. Those to this rank itself are paired, in order.
pub(super) fn run_all(team: &Team, call: Call, entries: &mut [Entry<'_>]) -> Result<()> {
    let (mut transfers, mut sources, mut targets) = (Vec::new(), Vec::new(), Vec::new());
    for sends in [true, false] {
        for (Request { signature, .. }, memory) in entries.iter_mut() {
            let is_its_turn = if sends {
                matches!(signature, Signature::Send { .. })
            } else {
                matches!(signature, Signature::Recv { .. })
            };
            match *signature {
                _ if !is_its_turn => {}
                Signature::Send { peer, .. } if peer == team.own => sources.extend(memory.0),
                Signature::Recv { peer, .. } if peer == team.own => {
                    targets.push(std::mem::take(&mut memory.1))
                }
                // None may overtake another that has to wait.
                _ if transfers.is_empty() && shortcut(team, signature, memory) => {}
                _ => transfers.push(transfer(signature, std::mem::take(memory))),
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
    // A small message needs nothing from its receiver, and would be lost without a word.
    team.refresh_deaths_now_and_then();
    team.check_standing(
        transfers.iter().filter(|transfer| !transfer.is_incoming()).map(|transfer| transfer.member),
    )?;
    team.transfer(call, Purpose::Messages, transfers, false)?;
    match transfers.iter().find(|transfer| transfer.differs()) {
        None => Ok(()),
        Some(transfer) => {
            let [sent, expected] = [transfer.heard, transfer.head].map(|head| head.words[0]);
            Err(Data::mismatch(
                (team.ranks[transfer.member], sent),
                (team.ranks[team.own], expected),
            ))
        }
    }
}
