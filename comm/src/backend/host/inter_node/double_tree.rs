//! Broadcast along a double binary tree, among nodes of one member each.
//!
//! Each half of the message has its own tree, and a leader has children in one of them at most. So
//! it sends the message once, as in a chain, but the last leader is only log k hops away.

use smallvec::SmallVec;

use super::hierarchy::Hierarchy;
use crate::team::Streams;
use crate::types::{ContextRank, NodeIndex, Result};

/// One leader's part in one of the trees.
struct Half<'a> {
    bytes: &'a mut [u8],
    parent: Option<ContextRank>,
    received: usize,
    /// Each with the bytes that it has been sent.
    children: SmallVec<[(ContextRank, usize); 2]>,
}

impl Half<'_> {
    /// Passes bytes on as soon as they arrive. Returns whether it is done.
    fn advance(&mut self, streams: &mut Streams<'_>) -> Result<bool> {
        let is_whole = match self.parent {
            Some(parent) => streams.receive(parent, self.bytes, &mut self.received)?,
            None => true,
        };
        let (ready, mut is_done) =
            (if is_whole { self.bytes.len() } else { self.received }, is_whole);
        for (child, sent) in &mut self.children {
            let has_sent = streams.send(*child, &self.bytes[..ready], sent)?;
            is_done &= has_sent && is_whole && streams.has_delivered(*child);
        }
        Ok(is_done)
    }
}

impl Hierarchy<'_, '_> {
    /// It needs three nodes or more, so that no connection carries both halves one way.
    pub(super) fn broadcast_along_double_tree(
        &self,
        root: NodeIndex,
        data: &mut [u8],
    ) -> Result<()> {
        let (team, nodes) = (self.team, self.team.nodes.len());
        let (front, back) = data.split_at_mut(data.len() / 2);
        // A tree is a heap below the root, in which the second counts the nodes backwards.
        let mut halves = [(front, false), (back, true)].map(|(bytes, is_mirrored)| {
            let mirror = |place: usize| if is_mirrored { (nodes - place) % nodes } else { place };
            let leader = |place| team.nodes[NodeIndex((root.0 + mirror(place)) % nodes)].leader;
            let own = mirror((team.own_node.0 + nodes - root.0) % nodes);
            let children =
                ((2 * own).max(1)..nodes.min(2 * own + 2)).map(|place| (leader(place), 0));
            Half {
                bytes,
                parent: (own > 0).then(|| leader(own / 2)),
                received: 0,
                children: children.collect(),
            }
        });
        let [front, back] = &mut halves;
        team.stream_until(self.call, &mut |streams| {
            Ok(front.advance(streams)? & back.advance(streams)?)
        })
    }
}
