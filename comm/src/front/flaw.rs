//! What can be wrong with a call's arguments.

use super::CommContext;
use crate::backend::Operation;
use crate::vocabulary::{Error, Place, ReduceOp, Signature};

pub(super) enum Flaw {
    AverageOfIntegers,
    Lengths {
        src: usize,
        dst: usize,
    },
    Root,
    /// A buffer or the stream is not where the context is.
    Elsewhere(&'static str, Place),
}

impl Flaw {
    #[inline]
    pub fn find(
        Operation { signature, operands }: &Operation<'_>,
        comm: &CommContext,
    ) -> Option<Self> {
        let elsewhere =
            |what, place| (place != comm.place()).then_some(Self::Elsewhere(what, place));
        let stream = || elsewhere("the stream", comm.stream().place());
        match *signature {
            Signature::Barrier => return stream(),
            Signature::Broadcast { root, .. } if root >= comm.size() => return Some(Self::Root),
            Signature::Allreduce { data, op } => {
                if op == ReduceOp::Avg && !data.element.is_float() {
                    return Some(Self::AverageOfIntegers);
                }
                let bytes = operands.target.bytes();
                if operands.source.as_ref().is_some_and(|source| source.bytes() != bytes) {
                    return Some(Self::Lengths {
                        src: data.count,
                        dst: bytes / data.element.bytes(),
                    });
                }
            }
            _ => {}
        }
        (operands.source.as_ref())
            .and_then(|source| elsewhere("a buffer", source.place()))
            .or_else(|| elsewhere("a buffer", operands.target.place()))
            .or_else(stream)
    }

    #[cold]
    pub fn into_error(self, operation: &Operation<'_>, comm: &CommContext) -> Error {
        let reason = match self {
            Self::AverageOfIntegers => {
                "avg is for floating point only; use sum and divide".to_owned()
            }
            Self::Lengths { src, dst } => format!("src has {src} elements, but dst has {dst}"),
            Self::Root => format!("the root must be below the size, {}", comm.size()),
            Self::Elsewhere(what, place) => {
                format!("{what} is on {place}, but the context is on {}", comm.place())
            }
        };
        Error::invalid(format!("context {:?}, {}: {reason}", comm.key(), operation.signature))
    }
}
