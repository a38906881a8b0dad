//! The operations of `trial`, on the memory of `alloc_host` and `alloc_device`.

use fastrand::Rng;
use leancomm::half::bf16;
use leancomm::{DeviceSliceMut, HostSliceMut, Place, Result};

use super::Reference;
use super::trial::{Contents, GROUP_KINDS, Prepared, Setting, Trial, work_out};

impl<T: Reference> Contents<T> for HostSliceMut<'_, T> {
    fn contents(self) -> Result<Vec<T>> {
        self.read().map(Vec::from)
    }
}

impl<T: Reference> Contents<T> for DeviceSliceMut<'_, T> {
    fn contents(self) -> Result<Vec<T>> {
        self.to_vec()
    }
}

pub(super) fn run(setting: &Setting<'_>) -> Result<()> {
    let mut rng = Rng::with_seed(!setting.seed);
    // The first is the allreduce, which has the most ways to run.
    let kind = if rng.u8(..3) == 0 { 0 } else { rng.usize(..GROUP_KINDS) };
    let setting = &Setting { kind, ..*setting };
    match setting.comm.place() {
        Place::Cpu if rng.bool() => on_host::<bf16>(setting, rng),
        Place::Cpu => on_host::<f32>(setting, rng),
        _ => on_device(setting, rng),
    }
}

/// The elements of one allocation: a margin, room for `dst`, and room for `src`.
struct Layout {
    margin: usize,
    room: usize,
    len: usize,
}

impl Layout {
    /// It is the same on all ranks. An allreduce mostly has the whole buffer.
    fn of<T: Reference>(setting: &Setting<'_>, rng: &mut Rng) -> Self {
        let block = setting.bytes / size_of::<T>();
        if setting.kind == 0 && rng.u8(..3) > 0 {
            return Self { margin: 0, room: block, len: block };
        }
        let (margin, room) = (rng.usize(..70), block * setting.comm.size() + 1);
        Self { margin, room, len: margin + 2 * room }
    }
}

fn on_host<T: Reference>(setting: &Setting<'_>, mut rng: Rng) -> Result<()> {
    let (comm, trial) = (setting.comm, work_out::<T>(setting));
    let Layout { margin, room, len } = Layout::of::<T>(setting, &mut rng);
    let mut buffer = comm.alloc_host::<T>(len)?;
    assert!(buffer.read()?.iter().all(|element| element.same(T::zeroed())));
    if rng.usize(..4 * comm.size()) == comm.rank() {
        buffer = buffer.into_vec()?.into();
    }
    let (dst, src) = buffer.slice_mut(margin..)?.into_split_at(room)?;
    let trial = trial.moved_to([src, dst], |room, elements| {
        let mut slice = room.into_split_at(elements.len())?.0;
        slice.write()?.copy_from_slice(&elements);
        Ok(slice)
    });
    call_and_verify(setting, trial?)
}

fn on_device(setting: &Setting<'_>, mut rng: Rng) -> Result<()> {
    let Layout { margin, room, len } = Layout::of::<f32>(setting, &mut rng);
    let mut buffer = setting.comm.alloc_device::<f32>(len)?;
    assert!(buffer.to_vec()?.iter().all(|&element| element == 0.0));
    let (dst, src) = buffer.slice_mut(margin..)?.into_split_at(room)?;
    let trial = work_out::<f32>(setting).moved_to([src, dst], |room, elements| {
        let mut slice = room.into_split_at(elements.len())?.0;
        slice.copy_from_slice(&elements).map(|()| slice)
    });
    call_and_verify(setting, trial?)
}

fn call_and_verify<T: Reference, B: Contents<T>>(
    setting: &Setting<'_>,
    mut trial: Prepared<T, B>,
) -> Result<()> {
    trial.call(setting.comm)?;
    Box::new(trial).verify()
}
