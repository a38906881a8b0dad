//! The exchange of a channel with many members.
//!
//! If each member read all the others' inline messages, cache line traffic would grow with the
//! square of their number. So each reads the *summaries* of its children in a tree, and publishes
//! one call that stands for its whole subtree. The root's summary tells everyone that all messages
//! are posted.

use std::iter::once;

use super::channel::MOST_READ;
use super::session::Session;
use crate::op::Call;
use crate::types::{LocalRank, Result, Tree};

const ROOT: LocalRank = LocalRank(0);

impl Session<'_> {
    /// The call that stands for the subtree of `member`, in the last exchange.
    pub(super) fn summary_of(&self, member: LocalRank) -> Call {
        self.channel.slot(member).progress.summary.load()
    }

    fn await_summaries(&self, members: impl Iterator<Item = LocalRank> + Clone) -> Result<()> {
        let channel = self.channel;
        let has_summed =
            |member| channel.slot(member).progress.summed.has_reached(self.cursor.step);
        // No short circuit, so that all the lines are fetched at once.
        if channel.shm().spin(|| members.clone().fold(true, |all, member| all & has_summed(member)))
        {
            return Ok(());
        }
        self.wait(members, has_summed, channel.peers())
    }

    /// Continues the exchange after this rank has posted its message. One summary per member is
    /// enough: its parent reads it before the root publishes, and all read the root's before the
    /// next exchange.
    #[inline(never)]
    pub(super) fn exchange_through_tree(&mut self) -> Result<()> {
        let (channel, own) = (self.channel, self.channel.own());
        let children =
            Tree { nodes: channel.size(), fan_out: MOST_READ }.children(own.0).map(LocalRank);
        self.await_summaries(children.clone())?;
        let joined = Call::joined(
            once(self.call).chain(children.clone().map(|child| self.summary_of(child))),
        );

        // Other latecomers read only the root's summary, and may do so before the root has failed.
        let is_open = |member: LocalRank| channel.handles[member].is_open(channel.shm());
        let is_late =
            children.clone().any(|child| !is_open(child) && self.has_given_up(child).is_some());

        let slot = channel.slot(own);
        slot.progress.summary.store(joined.filter(|_| !is_late).unwrap_or(Call::MISMATCHED));
        slot.progress.summed.publish(self.cursor.step);
        slot.doorbell.ring();
        self.await_summaries(once(ROOT))?;

        let are_open = children.chain([ROOT]).all(is_open);
        if are_open && self.summary_of(ROOT).split_balance() == (self.call.split_balance().0, 0) {
            Ok(())
        } else {
            self.examine_messages()
        }
    }
}
