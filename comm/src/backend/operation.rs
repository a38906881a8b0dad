//! A call with its buffers, and a group of them.

use crate::device::host::Memory;
use crate::device::{Operands, Source, Target};
use crate::op::{GroupSignature, Request};

/// One call, with its arguments checked.
pub(crate) struct Operation<'a> {
    pub request: Request<'a>,
    pub operands: Operands<'a>,
}

pub(crate) type Entry<'a> = (Request<'a>, Memory<'a>);

/// A group's operations, in a form that is cheap to build: a group may have hundreds of small ones.
#[derive(Default)]
pub(crate) struct GroupOperations<'a> {
    /// One entry for each operation, with its buffers if all are borrowed host memory.
    pub entries: Vec<Entry<'a>>,
    /// The other operations, and their indices in `entries`.
    pub(super) held: Vec<Operation<'a>>,
    pub(super) places: Vec<usize>,
    pub joint: GroupSignature,
    /// The API layer sets it, for refused messages too.
    pub has_message: bool,
}

impl<'a> GroupOperations<'a> {
    #[inline(always)]
    pub fn push(&mut self, Operation { request, operands }: Operation<'a>) {
        if self.entries.len() == self.entries.capacity() {
            self.grow();
        }
        self.joint.add(request.op);
        let memory = match operands {
            Operands { source: None, target: Some(Target::Borrowed(target)), .. } => (None, target),
            Operands { source: Some(Source::Borrowed(source)), target: None, .. } => {
                (Some(source), &mut [][..])
            }
            Operands {
                source: Some(Source::Borrowed(source)),
                target: Some(Target::Borrowed(target)),
                ..
            } => (Some(source), target),
            operands => {
                self.places.push(self.entries.len());
                self.held.push(Operation { request, operands });
                Memory::default()
            }
        };
        self.entries.push((request, memory));
    }

    pub fn has_borrowed(&self) -> bool {
        self.held.len() < self.entries.len()
            || self.held.iter().any(|operation| operation.operands.has_borrowed())
    }

    /// Grows faster than doubling would.
    #[inline(never)]
    fn grow(&mut self) {
        self.entries.reserve_exact(match self.entries.len() {
            0 => 4,
            len @ 1..256 => 7 * len,
            len => len,
        });
    }
}
