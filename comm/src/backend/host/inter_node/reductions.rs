//! Hierarchical allreduce, reduce and reduce-scatter.
//!
//! Each node reduces its members' data on its leader, into a partial
//! result. Each leader then *collects* one *slice* of all partial results and reduces them: first
//! within each host, then across hosts, both in the order of their first ranks, or for many hosts
//! in the order of the `tree`. So the bits depend only on which ranks share a host.
//!
//! Between k leaders, an allreduce of n bytes is a direct reduce-scatter and allgather: each sends
//! about 2n(k-1)/k bytes, in two rounds or in a `pipeline`. A small one is one-shot: (k-1)n bytes,
//! one round.

use std::ops::Range;

use leancomm_kernels::{Kernel, Partial};
use smallvec::SmallVec;

use super::hierarchy::{Hierarchy, cut};
use crate::backend::host::intra_node::reductions;
use crate::backend::host::select::reduction_tree;
use crate::team::Team;
use crate::transport::Scratch;
use crate::types::{ElementType, NodeIndex, ReduceOp, Result, Tree};

/// How a leader reduces the slices that it has collected.
pub(super) struct LeaderReduction<'t> {
    team: &'t Team,
    pub partial: Partial,
    /// The nodes of each host. Empty if one pass over all nodes gives the same bits.
    stages: Vec<SmallVec<[usize; 2]>>,
    /// Scratch memory with room for each node's slice. Only leaders have it.
    slots: Option<Scratch<'t>>,
}

impl<'t> LeaderReduction<'t> {
    pub fn new(team: &'t Team, element: ElementType, op: ReduceOp) -> Self {
        let hosts = team.hosts();
        let has_stages = hosts > 1 && (hosts < team.size() || reduction_tree(hosts).is_some());
        let mut stages = vec![SmallVec::new(); if has_stages { hosts } else { 0 }];
        for (index, node) in team.nodes.iter().enumerate().filter(|_| has_stages) {
            stages[node.host].push(index);
        }
        Self {
            team,
            partial: Partial::new(element, op.kind(), team.size(), !stages.is_empty()),
            stages,
            slots: None,
        }
    }

    /// The input bytes in each of `shares` equal shares of `room`, as a multiple of `unit`.
    pub fn share_bytes(&self, room: usize, shares: usize, unit: usize) -> usize {
        (room / self.partial.growth() / shares / unit).max(1) * unit
    }

    /// Makes room for each node's slice of a partial result, where this node's slice of the
    /// message has `bytes`.
    pub fn reserve(&mut self, bytes: usize) -> Result<()> {
        let all = self.team.nodes.len() * bytes * self.partial.growth();
        self.slots = Some(self.team.scratch(all)?);
        Ok(())
    }

    /// Where the slice from `node` goes, after `reserve`.
    pub fn slot(&mut self, node: NodeIndex, bytes: usize) -> &mut [u8] {
        let (len, slots) = (bytes * self.partial.growth(), self.slots.as_mut());
        slots.map_or(&mut [], |slots| &mut slots.first((node.0 + 1) * len)[node.0 * len..])
    }

    /// Sends each node its `slice` of this node's partial result, and collects this node's slices.
    pub fn collect(
        &mut self,
        hierarchy: &mut Hierarchy<'_, '_>,
        partial: &[u8],
        slice: impl Fn(NodeIndex) -> Range<usize>,
    ) -> Result<()> {
        let (growth, nodes) = (self.partial.growth(), self.team.nodes.len());
        let len = slice(self.team.own_node).len() * growth;
        let slots = self.slots.insert(self.team.scratch(nodes * len)?).first(nodes * len);
        let slots = cut(slots, (0..nodes).map(|index| index * len..(index + 1) * len));
        hierarchy
            .swap(|index| &partial[slice(index).start * growth..slice(index).end * growth], slots)
    }

    /// Reduces the collected slices with this node's `own`, which is in `result` if `None`.
    pub fn fold(&mut self, own: Option<&[u8]>, result: &mut [u8]) {
        let (len, nodes, own_node) =
            (result.len() * self.partial.growth(), self.team.nodes.len(), self.team.own_node.0);
        let Some(slots) =
            self.slots.as_mut().filter(|_| len > 0).map(|slots| slots.first(nodes * len))
        else {
            return;
        };
        if self.stages.is_empty() {
            let inputs = slots
                .chunks(len)
                .enumerate()
                .map(|(index, slot)| if index == own_node { own } else { Some(slot) });
            return self.partial.kernel.fold(inputs, result);
        }
        slots[own_node * len..][..len].copy_from_slice(own.unwrap_or(result));
        let mut reduce_into = |first: usize, others: &mut dyn Iterator<Item = usize>| {
            let (output, rest) = slots[first * len..].split_at_mut(len);
            let others = others.map(|index| Some(&rest[(index - first - 1) * len..][..len]));
            self.partial.kernel.fold(std::iter::once(None).chain(others), output);
        };
        for host in self.stages.iter().filter(|host| host.len() > 1) {
            reduce_into(host[0], &mut host[1..].iter().copied());
        }
        let hosts = self.stages.len();
        let tree = reduction_tree(hosts).unwrap_or(Tree { nodes: hosts, fan_out: hosts });
        for host in (0..hosts).rev().filter(|&host| !tree.children(host).is_empty()) {
            reduce_into(
                self.stages[host][0],
                &mut tree.children(host).map(|child| self.stages[child][0]),
            );
        }
        self.partial.finish(&mut slots[..len], result);
    }
}

impl Hierarchy<'_, '_> {
    /// Leaves the node's partial result in the leader's `partial`.
    pub(super) fn reduce_on_leader(&mut self, kernel: Kernel, partial: &mut [u8]) -> Result<()> {
        let memory =
            if self.team.is_leader() { (None, partial) } else { (Some(&*partial), &mut [][..]) };
        reductions::reduce(self.session, self.reducer, kernel, self.team.local_leader(), memory)
    }
}
