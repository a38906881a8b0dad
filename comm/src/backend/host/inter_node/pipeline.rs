//! The pipelined direct exchange between leaders, for large messages at any number of nodes.
//!
//! A message goes in *chunks*. For each, the nodes *prepare* their data, every leader *scatters* a
//! slice to each other leader and *folds* those that it gets, all *gather* the results, and the nodes
//! *deliver* them to their members. Several chunks are under way at once, and each connection goes
//! at its own pace. So the links stay busy during the work within a node, and during a round trip.
//!
//! A connection carries the slices in one fixed order, so that each is read straight into its place:
//! the scatter stays `depth` chunks ahead of the gather.

use super::hierarchy::{Agreement, Hierarchy};
use crate::backend::host::select::risks_incast;
use crate::team::{Streams, Team};
use crate::types::{NodeIndex, Result};

/// With many nodes a chunk grows, so that its slices have up to this size.
const SLICE_BYTES: usize = 64 << 10;

/// How much scratch memory a pipeline takes. It is the same on all ranks.
#[derive(Clone, Copy)]
pub(super) struct Window {
    pub chunk_bytes: usize,
    /// How many chunks may be scattered and not yet folded.
    pub depth: usize,
}

impl Window {
    /// The chunks take half of the staging cap, or a quarter among many nodes. The slices that have
    /// arrived take one chunk more.
    pub fn of(team: &Team) -> Self {
        let nodes = team.nodes.len();
        let room = team.staging_cap() / if risks_incast(nodes) { 4 } else { 2 };
        let chunk_bytes = (nodes * SLICE_BYTES).min(room / 2).max(team.piece_bytes());
        Self { chunk_bytes, depth: (room / chunk_bytes).max(2) }
    }
}

/// One collective's part in the pipeline. Any of its slices may be empty.
pub(super) trait Stages {
    /// On all members. The chunk `depth` earlier has been scattered and folded.
    fn prepare(&mut self, hierarchy: &mut Hierarchy<'_, '_>, chunk: usize) -> Result<()>;

    /// What goes to `node` in the scatter.
    fn slice_for(&mut self, _chunk: usize, _node: NodeIndex) -> &[u8] {
        &[]
    }

    /// Where the slice from `node` goes. All chunks may use the same memory.
    fn slot_for(&mut self, _chunk: usize, _node: NodeIndex) -> &mut [u8] {
        &mut []
    }

    fn fold(&mut self, _chunk: usize) {}

    /// One of the parts that `node` has for all in the gather. `None` after the last.
    fn result_of(&mut self, _chunk: usize, _node: NodeIndex, _part: usize) -> Option<&mut [u8]> {
        None
    }

    /// On all members.
    fn deliver(&mut self, hierarchy: &mut Hierarchy<'_, '_>, chunk: usize) -> Result<()>;
}

/// How far one direction of a connection has come.
#[derive(Clone, Copy, Default)]
struct Position {
    scattered: usize,
    gathered: usize,
    part: usize,
    bytes: usize,
}

#[derive(Clone, Copy)]
enum Next {
    Scatter(usize),
    Gather(usize),
    Nothing,
}

struct Pipeline<'a> {
    team: &'a Team,
    stages: &'a mut dyn Stages,
    chunks: usize,
    depth: usize,
    /// Whether there is a gather to wait for, which comes behind `depth` later chunks.
    gathers: bool,
    prepared: usize,
    folded: usize,
    /// For each other node, the positions of sending and receiving.
    peers: Vec<(NodeIndex, [Position; 2])>,
}

impl Hierarchy<'_, '_> {
    /// A chunk is delivered once `lag` later ones are prepared, which is at least `depth`.
    pub(super) fn run_pipeline(
        &mut self,
        stages: &mut dyn Stages,
        chunks: usize,
        [depth, lag]: [usize; 2],
    ) -> Result<()> {
        self.agree()?;
        let (team, call) = (self.team, self.call);
        let others = team.other_nodes().filter(|_| team.is_leader());
        let peers = others.map(|(node, _)| (node, Default::default())).collect();
        let gathers = stages.result_of(0, team.own_node, 0).is_some();
        let mut pipeline =
            Pipeline { team, stages, chunks, depth, gathers, prepared: 0, folded: 0, peers };
        let run_until =
            |pipeline: &mut Pipeline<'_>,
             is_done: &dyn Fn(&Pipeline<'_>, &mut Streams<'_>) -> bool| {
                if !team.is_leader() {
                    return Ok(());
                }
                team.stream_until(call, &mut |streams| {
                    pipeline.advance(streams).map(|()| is_done(pipeline, streams))
                })
            };
        team.stream_until(call, &mut |streams| Ok(pipeline.ask_ahead(streams)))?;

        let lag = lag.min(chunks);
        for step in 0..chunks + lag {
            if let Some(chunk) = step.checked_sub(lag) {
                run_until(&mut pipeline, &|it, _| it.has_gathered(chunk))?;
                pipeline.stages.deliver(self, chunk)?;
            }
            if step < chunks {
                run_until(&mut pipeline, &|it, _| step < depth || it.has_folded(step - depth))?;
                pipeline.stages.prepare(self, step)?;
                pipeline.prepared += 1;
            }
        }
        run_until(&mut pipeline, &|it, streams| it.has_sent_all(streams))?;
        self.agreement = Agreement::Reached;
        Ok(())
    }
}

impl Pipeline<'_> {
    fn next(&self, Position { scattered, gathered, .. }: Position) -> Next {
        if scattered < self.chunks.min(gathered + self.depth) {
            Next::Scatter(scattered)
        } else if gathered < self.chunks {
            Next::Gather(gathered)
        } else {
            Next::Nothing
        }
    }

    /// Without a gather nothing but credit holds a sender back, and all would be buffered behind one
    /// late peer. So only `depth` chunks are then asked for at a time.
    fn ask_ahead(&mut self, streams: &mut Streams<'_>) -> bool {
        let end =
            if self.gathers { self.chunks } else { self.chunks.min(self.folded + self.depth) };
        for &(node, _) in &self.peers {
            let mut bytes = 0;
            for chunk in self.folded..end {
                bytes += self.stages.slot_for(chunk, node).len();
                let parts =
                    (0..).map_while(|part| Some(self.stages.result_of(chunk, node, part)?.len()));
                bytes += parts.sum::<usize>();
            }
            streams.expect(self.team.nodes[node].leader, bytes);
        }
        true
    }

    /// Moves and folds all that it can without waiting.
    fn advance(&mut self, streams: &mut Streams<'_>) -> Result<()> {
        loop {
            for peer in 0..self.peers.len() {
                self.send(peer, streams)?;
            }
            // Backwards, which is the order in which the peers send to this node.
            for peer in (0..self.peers.len()).rev() {
                self.receive(peer, streams)?;
            }
            let chunk = self.folded;
            if chunk == self.prepared
                || self.peers.iter().any(|(_, [_, from])| from.scattered == chunk)
            {
                return Ok(());
            }
            self.stages.fold(chunk);
            self.folded += 1;
            if !self.gathers {
                self.ask_ahead(streams);
            }
        }
    }

    fn send(&mut self, peer: usize, streams: &mut Streams<'_>) -> Result<()> {
        let (node, [mut at, _]) = self.peers[peer];
        let leader = self.team.nodes[node].leader;
        loop {
            let (next, own) = (self.next(at), self.team.own_node);
            let bytes = match next {
                Next::Scatter(chunk) if chunk < self.prepared => {
                    Some(self.stages.slice_for(chunk, node))
                }
                Next::Gather(chunk) if chunk < self.folded => {
                    self.stages.result_of(chunk, own, at.part).map(|part| &*part)
                }
                _ => break,
            };
            let has_ended = bytes.is_none();
            if !streams.send(leader, bytes.unwrap_or_default(), &mut at.bytes)? {
                break;
            }
            at.pass(next, has_ended);
        }
        self.peers[peer].1[0] = at;
        Ok(())
    }

    fn receive(&mut self, peer: usize, streams: &mut Streams<'_>) -> Result<()> {
        let (node, [_, mut at]) = self.peers[peer];
        let leader = self.team.nodes[node].leader;
        loop {
            let next = self.next(at);
            let into = match next {
                Next::Scatter(chunk) => Some(self.stages.slot_for(chunk, node)),
                Next::Gather(chunk) => self.stages.result_of(chunk, node, at.part),
                Next::Nothing => break,
            };
            let (has_ended, into) = (into.is_none(), into.unwrap_or_default());
            let is_slot_taken = matches!(next, Next::Scatter(chunk) if chunk > self.folded);
            if is_slot_taken && !into.is_empty() || !streams.receive(leader, into, &mut at.bytes)? {
                break;
            }
            at.pass(next, has_ended);
        }
        self.peers[peer].1[1] = at;
        Ok(())
    }

    fn has_folded(&self, chunk: usize) -> bool {
        self.folded > chunk && self.peers.iter().all(|(_, [to, _])| to.scattered > chunk)
    }

    fn has_gathered(&self, chunk: usize) -> bool {
        let has_arrived = || self.peers.iter().all(|(_, [_, from])| from.gathered > chunk);
        self.has_folded(chunk) && (!self.gathers || has_arrived())
    }

    fn has_sent_all(&self, streams: &mut Streams<'_>) -> bool {
        self.peers.iter().all(|(_, [to, _])| to.gathered == self.chunks)
            && self
                .peers
                .iter()
                .all(|&(node, _)| streams.has_delivered(self.team.nodes[node].leader))
    }
}

impl Position {
    /// Goes on after a slice, a part of a result, or the end of those parts.
    fn pass(&mut self, next: Next, has_ended: bool) {
        self.bytes = 0;
        match next {
            Next::Scatter(_) => self.scattered += 1,
            _ if has_ended => (self.gathered, self.part) = (self.gathered + 1, 0),
            _ => self.part += 1,
        }
    }
}
