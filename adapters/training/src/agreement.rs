//! Small facts that the ranks share, on a context of any place.

use leancomm::{CommContext, Element, Error, ErrorKind, ReduceOp, Result};

/// Each element becomes the greatest that any rank has there.
pub fn greatest<T: Element>(comm: &CommContext, elements: &mut [T]) -> Result<()> {
    #[cfg(feature = "cuda")]
    if comm.place() != leancomm::Place::Cpu {
        let mut buffer = leancomm::DeviceBuffer::from_slice(comm.place(), elements)?;
        return comm
            .allreduce(&mut buffer, ReduceOp::Max)
            .and_then(|()| buffer.copy_to_slice(elements));
    }
    comm.allreduce(elements, ReduceOp::Max)
}

/// The text of the rank `root`.
fn text_of(comm: &CommContext, root: usize, own: &str) -> Result<String> {
    let mut bytes = if comm.rank() == root { own.as_bytes().to_vec() } else { Vec::new() };
    let mut len = [bytes.len() as u64];
    greatest(comm, &mut len)?;
    bytes.resize(len[0] as usize, 0);
    greatest(comm, &mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Whose text is that of `root`, and the text.
fn side_of(comm: &CommContext, root: usize, own: &str) -> Result<(Vec<usize>, String)> {
    let (text, mut is_on_it) = (text_of(comm, root, own)?, vec![0u8; comm.size()]);
    is_on_it[comm.rank()] = (text == own).into();
    greatest(comm, &mut is_on_it)?;
    Ok(((0..comm.size()).filter(|&rank| is_on_it[rank] == 1).collect(), text))
}

/// Fails on all ranks unless all have the same `lines` about the `subject`. The error blames those
/// outside the largest agreeing set, and shows the first line in which the sets differ. It is a
/// collective, and the context stays usable.
pub fn agree(comm: &CommContext, subject: &str, lines: &str) -> Result<()> {
    const MOST_SIDES: usize = 8;
    let (mut sides, mut undecided) = (Vec::new(), Vec::from_iter(0..comm.size()));
    while let Some(&root) = undecided.first().filter(|_| sides.len() < MOST_SIDES) {
        let side = side_of(comm, root, lines)?;
        undecided.retain(|rank| side.0.binary_search(rank).is_err());
        sides.push(side);
    }
    if sides.len() == 1 {
        return Ok(());
    }

    sides.sort_by_key(|(ranks, _)| std::cmp::Reverse(ranks.len()));
    let alike = |text: &str| {
        text.lines().zip(sides[0].1.lines()).take_while(|(one, other)| one == other).count()
    };
    let line = sides[1..].iter().map(|(_, text)| alike(text)).min().unwrap_or(0);
    let world_rank = |&rank: &usize| comm.world_ranks()[rank];
    let mut message = format!("context {:?}: ranks disagree on {subject}", comm.key());
    for (ranks, text) in &sides {
        let others =
            if ranks.len() > 1 { format!(" and {} more", ranks.len() - 1) } else { String::new() };
        message += &format!(
            "\n  rank {}{others}: {}",
            world_rank(&ranks[0]),
            text.lines().nth(line).unwrap_or("nothing further")
        );
    }
    let outsiders = sides[1..].iter().flat_map(|(ranks, _)| ranks).chain(&undecided);
    Err(Error::new(ErrorKind::Mismatch, message).with_ranks(outsiders.map(world_rank)))
}
