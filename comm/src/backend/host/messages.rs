//! `send` and `recv`, through the pipe between the two ranks.

use crate::device::cpu::Memory;
use crate::kernel::{HUGE_BYTES, copy_slice};
use crate::link::{Head, Purpose, Team, Transfer};
use crate::vocabulary::{Call, Data, Result, Signature};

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

#[inline]
pub(super) fn run_one(
    team: &Team,
    call: Call,
    signature: &Signature,
    memory: Memory<'_>,
) -> Result<()> {
    run(team, call, &mut [transfer(signature, memory)])
}

/// Runs a group's messages, all at once. Those to this rank itself are paired, in order.
pub(super) fn run_all<'a>(
    team: &Team,
    call: Call,
    messages: impl Iterator<Item = (Signature, Memory<'a>)>,
) -> Result<()> {
    let (mut transfers, mut sources, mut targets) = (Vec::new(), Vec::new(), Vec::new());
    for (signature, memory) in messages {
        match signature {
            Signature::Send { peer, .. } if peer == team.own => sources.extend(memory.0),
            Signature::Recv { peer, .. } if peer == team.own => targets.push(memory.1),
            _ => transfers.push(transfer(&signature, memory)),
        }
    }
    transfers.sort_by_key(|transfer| (transfer.is_incoming(), transfer.member));
    run(team, call, &mut transfers)?;
    for (source, target) in sources.into_iter().zip(targets) {
        copy_slice(source, target, source.len() >= HUGE_BYTES);
    }
    Ok(())
}

#[inline]
fn run(team: &Team, call: Call, transfers: &mut [Transfer<'_>]) -> Result<()> {
    // A small message needs nothing from its receiver, and would be lost without a word.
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
