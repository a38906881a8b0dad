//! A communicator's windows, and what the ranks must agree on in a collective on them.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, Mutex};

use super::hazards::buffers_of;
use crate::backend::Operation;
use crate::device::accel::{DeviceOperand, HazardTracking, Window};
use crate::op::Collective;
use crate::os::lock;

/// A communicator's windows, oldest first. It is the same list on all ranks.
#[derive(Default)]
pub(crate) struct WindowList {
    pub(super) windows: Mutex<Vec<Arc<Window>>>,
    pub(super) has_any: AtomicBool,
}

fn is_registered(window: &Window) -> bool {
    !window.handle.load(Acquire).is_null()
}

impl WindowList {
    /// Once the communicator is gone.
    pub fn clear(&self) {
        drop(std::mem::take(&mut *lock(&self.windows)));
    }

    /// Whether NCCL has registered `window` with this communicator.
    pub fn has(&self, window: &Window) -> bool {
        is_registered(window) && lock(&self.windows).iter().any(|own| std::ptr::eq(&**own, window))
    }

    /// A digest of where the buffers of some collectives lie in the windows. It is 0 if none does.
    #[inline(never)]
    pub fn placement(&self, operations: &[Operation<'_>]) -> u32 {
        let (windows, mut hasher, mut is_in_window) =
            (lock(&self.windows), DefaultHasher::new(), false);
        let locate = |buffer: &DeviceOperand<'_>| {
            // An empty slice may lie at the very end of its memory, where other memory starts.
            let inside = match &buffer.tracking {
                HazardTracking::Owned(view) => view.memory.pointer,
                _ => buffer.pointer,
            };
            let holds = |window: &Window| {
                (window.pointer..window.pointer + window.bytes as u64).contains(&inside)
            };
            let index = windows.iter().position(|window| holds(window) && is_registered(window))?;
            Some((index, buffer.pointer - windows[index].pointer))
        };
        for operation in operations {
            let [from, to] = buffers_of(operation);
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
            for place in common.map(|buffer| buffer.and_then(locate)) {
                is_in_window |= place.is_some();
                place
                    .map(|(index, offset)| (index, has_offsets.then_some(offset)))
                    .hash(&mut hasher);
            }
        }
        if is_in_window { (hasher.finish() as u32).max(1) } else { 0 }
    }
}
