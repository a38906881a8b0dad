//! A communicator's windows, and what the ranks must agree on in a collective on them.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Mutex};

use super::hazards::buffers_of;
use crate::backend::Operation;
use crate::device::accel::Window;
use crate::op::Collective;
use crate::os::lock;

/// A communicator's windows, oldest first. It is the same list on all ranks.
#[derive(Default)]
pub(crate) struct WindowList {
    pub(super) windows: Mutex<Vec<Arc<Window>>>,
    pub(super) has_any: AtomicBool,
}

impl WindowList {
    /// Once the communicator is gone.
    pub fn clear(&self) {
        drop(std::mem::take(&mut *lock(&self.windows)));
    }

    /// A digest of where the buffers of some collectives lie in the windows. It is 0 if none does.
    #[inline]
    pub fn placement(&self, operations: &[Operation<'_>]) -> u32 {
        if self.has_any.load(Relaxed) { self.digest(operations) } else { 0 }
    }

    #[inline(never)]
    fn digest(&self, operations: &[Operation<'_>]) -> u32 {
        let (windows, mut hasher, mut is_in_window) =
            (lock(&self.windows), DefaultHasher::new(), false);
        let locate = |pointer: u64| {
            let offset = |window: &Window| {
                pointer.checked_sub(window.pointer).filter(|&offset| offset <= window.bytes as u64)
            };
            let mut registered = windows
                .iter()
                .enumerate()
                .filter(|(_, window)| !window.handle.load(Acquire).is_null());
            // An empty slice may lie at the very end of one window, where the next starts.
            let inside = registered.clone().find(|(_, window)| window.pointer == pointer);
            let (index, window) =
                inside.or_else(|| registered.find(|(_, window)| offset(window).is_some()))?;
            Some((index, offset(window)?))
        };
        for operation in operations {
            let [from, to] =
                buffers_of(operation).map(|buffer| buffer.map(|buffer| buffer.pointer));
            let (from, to) = (from.or(to), to.or(from));
            // The buffers that all ranks have. Only the symmetric kernels need equal offsets.
            let (common, has_offsets) = match operation.request.op.collective() {
                Some(
                    Collective::Allreduce { .. }
                    | Collective::Allgather { .. }
                    | Collective::ReduceScatter { .. },
                ) => ([from, to], true),
                Some(Collective::Gather { .. }) => ([from, None], false),
                Some(Collective::Scatter { .. }) => ([None, to], false),
                Some(_) => ([from, to], false),
                None => return 0,
            };
            for place in common.map(|pointer| pointer.and_then(locate)) {
                is_in_window |= place.is_some();
                place
                    .map(|(index, offset)| (index, has_offsets.then_some(offset)))
                    .hash(&mut hasher);
            }
        }
        if is_in_window { (hasher.finish() as u32).max(1) } else { 0 }
    }
}
