//! A tree over numbered nodes, in the order of a heap. Node 0 is its root.

use std::ops::Range;

#[derive(Clone, Copy)]
pub(crate) struct Tree {
    pub nodes: usize,
    pub fan_out: usize,
}

impl Tree {
    pub fn binary(nodes: usize) -> Self {
        Self { nodes, fan_out: 2 }
    }

    #[inline]
    pub fn parent(self, node: usize) -> Option<usize> {
        node.checked_sub(1).map(|before| before / self.fan_out)
    }

    #[inline]
    pub fn children(self, node: usize) -> Range<usize> {
        let first = node * self.fan_out + 1;
        first.min(self.nodes)..(first + self.fan_out).min(self.nodes)
    }

    /// For a broadcast from `source`: the neighbour from which `node` receives, and those to which
    /// it forwards.
    pub fn broadcast_from(
        self,
        source: usize,
        node: usize,
    ) -> (Option<usize>, impl Iterator<Item = usize> + Clone) {
        let mut ancestors = std::iter::successors(Some(source), |&below| self.parent(below));
        let from = ancestors
            .find(|&below| self.parent(below) == Some(node))
            .or(self.parent(node))
            .filter(|_| node != source);
        (
            from,
            self.parent(node)
                .into_iter()
                .chain(self.children(node))
                .filter(move |&next| Some(next) != from),
        )
    }
}

#[test]
fn data_from_any_source_reaches_each_node_once() {
    let tree = Tree { nodes: 12, fan_out: 2 };
    for source in 0..tree.nodes {
        let (mut reached, mut next) = (vec![source], 0);
        while let Some(&node) = reached.get(next) {
            let onward = tree.broadcast_from(source, node).1;
            reached.extend(
                onward.inspect(|&to| assert_eq!(tree.broadcast_from(source, to).0, Some(node))),
            );
            next += 1;
        }
        reached.sort_unstable();
        assert!(reached.into_iter().eq(0..tree.nodes));
    }
}
