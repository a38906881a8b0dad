//! Choosing the instruction set at run time.

use std::sync::LazyLock;

use crate::element::{ElementType, ReduceKind};
use crate::kernel::{Kernel, Portable, Selector, select};

impl Kernel {
    /// The fastest kernel that this processor can run.
    #[inline]
    pub fn best(element: ElementType, op: ReduceKind) -> Self {
        static BEST: LazyLock<Selector> =
            LazyLock::new(|| supported().last().map_or(select::<Portable>, |set| set.1));
        BEST(element, op)
    }
}

/// The instruction sets that this processor has, by name, slowest first.
pub(crate) fn supported() -> impl Iterator<Item = (&'static str, Selector)> {
    let portable = std::iter::once(("portable", select::<Portable> as Selector));
    #[cfg(target_arch = "x86_64")]
    return portable.chain(crate::x86::supported());
    #[cfg(not(target_arch = "x86_64"))]
    portable
}
