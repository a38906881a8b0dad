//! The driver's lock. With `SIM_DRIVER_LOCK`, a free, a module load and a copy to pageable memory
//! hold it until the device is idle, and every other call of the driver waits for it meanwhile.

use std::sync::{LazyLock, Mutex};

use crate::streams::{current, world};
use crate::{count, setting};

static LOCK: LazyLock<Option<Mutex<()>>> =
    LazyLock::new(|| setting("SIM_DRIVER_LOCK").map(|_| Mutex::new(())));

/// At the start of any call.
pub fn pass() {
    drop(LOCK.as_ref().map(Mutex::lock));
}

pub fn hold_until_idle() {
    let Some(_held) = LOCK.as_ref().map(Mutex::lock) else { return };
    count("driver locked", 1);
    let points = world().record_all(current());
    points.iter().for_each(|point| point.synchronize());
}
