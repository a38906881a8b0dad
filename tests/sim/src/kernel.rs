//! What NCCL's kernels do. A send ends only once it has been received, so that a program which
//! relies on buffering hangs. Messages match in order, whatever they were meant for.

use std::collections::{BTreeMap, BTreeSet};

use crate::comm::Comm;
use crate::memory::{Access, POISON, Span};
use crate::require;
use crate::windows::{self, Placement};

type Combine = Box<dyn Fn(Vec<Vec<u8>>) -> Vec<u8> + Send + Sync>;

/// Each is connected when a collective first selects it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Algorithm {
    Ring,
    Tree,
    Pat,
}

/// Larger collectives all take the ring.
const MOST_SMALL_BYTES: usize = 16 << 10;

pub enum Task {
    /// This rank's input and output, where it has them, and how all inputs make the output.
    Collective(Algorithm, Option<Span>, Option<Span>, Combine, Placement),
    Send(usize, Span),
    Recv(usize, Span),
}

impl Task {
    pub fn collective(
        if_small: Algorithm,
        from: Option<Span>,
        to: Option<Span>,
        combine: impl Fn(Vec<Vec<u8>>) -> Vec<u8> + Send + Sync + 'static,
    ) -> Self {
        let is_large =
            |span: &Span| span.addresses.end - span.addresses.start > MOST_SMALL_BYTES as u64;
        let algorithm =
            if from.iter().chain(&to).any(is_large) { Algorithm::Ring } else { if_small };
        Self::Collective(algorithm, from, to, Box::new(combine), Placement::default())
    }

    /// A collective that has a kernel for windows.
    pub fn symmetric(
        comm: &Comm,
        if_small: Algorithm,
        from: Span,
        to: Span,
        combine: impl Fn(Vec<Vec<u8>>) -> Vec<u8> + Send + Sync + 'static,
    ) -> Self {
        let in_windows = windows::placement(comm, &from, &to);
        let mut task = Self::collective(if_small, Some(from), Some(to), combine);
        if let Self::Collective(.., placement) = &mut task {
            *placement = in_windows;
        }
        task
    }

    pub fn accesses(&self) -> Vec<Access> {
        match self {
            Self::Collective(_, from, to, ..) => {
                from.iter().map(Span::read).chain(to.iter().map(Span::write)).collect()
            }
            Self::Send(_, from) => vec![from.read()],
            Self::Recv(_, to) => vec![to.write()],
        }
    }
}

/// Before a launch. The first use of an algorithm waits for all ranks, and the first message in a
/// direction for its peer, which must be connecting the same directions. Returns whether it was.
pub fn connect(comm: &Comm, tasks: &[Task]) -> bool {
    let mut directions = BTreeMap::<usize, [u8; 2]>::new();
    let mut algorithms = BTreeSet::new();
    for task in tasks {
        let (peer, way) = match task {
            Task::Collective(algorithm, ..) => {
                algorithms.insert(*algorithm);
                continue;
            }
            Task::Send(peer, _) => (*peer, 0),
            Task::Recv(peer, _) => (*peer, 1),
        };
        if comm.next_number(format!("connect {peer} {way}")) == 0 {
            directions.entry(peer).or_default()[way] = 1;
        }
    }
    for round in algorithms.into_iter().map(|algorithm| format!("connect{algorithm:?}")) {
        if comm.next_number(round.clone()) == 0 {
            comm.swap(&round, &[]);
        }
    }
    let announce = |(peer, ways): (usize, [u8; 2])| {
        let number = comm.next_number(format!("link {peer}"));
        comm.publish(&format!("link{peer}-{number}"), &ways);
        (comm.file(&format!("link{}-{number}", comm.rank), peer), ways)
    };
    let answers: Vec<_> = directions.into_iter().map(announce).collect();
    answers.into_iter().all(|(file, [sends, receives])| {
        !comm.wait_until(|| file.exists()) || std::fs::read(file).unwrap() == [receives, sends]
    })
}

/// After an abort, it is rubbish.
fn contents(comm: &Comm, span: &Span) -> Vec<u8> {
    span.with(|bytes| if comm.is_aborted() { vec![POISON; bytes.len()] } else { bytes.to_vec() })
}

/// Without the right number of bytes, it hangs until an abort.
fn deliver(comm: &Comm, span: Option<&Span>, result: Option<Vec<u8>>) {
    let len = span.map(|span| span.with(|bytes| bytes.len()));
    let result =
        result.filter(|result| len.is_none_or(|len| len == result.len())).unwrap_or_else(|| {
            comm.stall();
            vec![POISON; len.unwrap_or(0)]
        });
    span.inspect(|span| span.with(|bytes| bytes.copy_from_slice(&result)));
}

/// All ranks' inputs, if they have one size.
fn swap_inputs(
    comm: &Comm,
    number: usize,
    mut own: Vec<u8>,
    placement: &Placement,
) -> Option<Vec<Vec<u8>>> {
    let len = own.len();
    own.extend(placement.iter().flat_map(|place| place.unwrap_or(u64::MAX).to_le_bytes()));
    let all = comm.swap(&number.to_string(), &own)?;
    let input = |mut input: Vec<u8>| {
        let placement = input.split_off(input.len() - (own.len() - len));
        require(placement == own[len..], "the ranks' buffers lie at different places in windows");
        (input.len() == len).then_some(input)
    };
    all.into_iter().map(input).collect()
}

pub fn run(comm: &Comm, tasks: &[Task]) {
    let mut unreceived = Vec::new();
    for task in tasks {
        if let Task::Send(peer, from) = task {
            let round = format!("to{peer}-{}", comm.next_number(format!("to {peer}")));
            comm.publish(&round, &contents(comm, from));
            unreceived.push(comm.file(&round, comm.rank));
        }
    }
    for task in tasks {
        match task {
            Task::Send(..) => {}
            Task::Recv(peer, to) => {
                let file = comm.file(
                    &format!("to{}-{}", comm.rank, comm.next_number(format!("from {peer}"))),
                    *peer,
                );
                deliver(
                    comm,
                    Some(to),
                    comm.wait_until(|| file.exists()).then(|| std::fs::read(&file).unwrap()),
                );
                let _ = std::fs::remove_file(file);
            }
            Task::Collective(_, from, to, combine, placement) => {
                let number = comm.next_number("collective".into());
                let own = from.as_ref().map_or_else(
                    || to.as_ref().unwrap().with(|bytes| vec![POISON; bytes.len()]),
                    |from| contents(comm, from),
                );
                let inputs = swap_inputs(comm, number, own, placement);
                if inputs.is_some() {
                    // All have sent this round's data, so they have read the last round's.
                    let _ = std::fs::remove_file(
                        comm.file(&number.wrapping_sub(1).to_string(), comm.rank),
                    );
                }
                deliver(comm, to.as_ref(), inputs.map(combine));
            }
        }
    }
    comm.wait_until(|| unreceived.iter().all(|file| !file.exists()));
}
