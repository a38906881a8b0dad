//! The number of ranks under PALS, which sets no variable for it.

use std::collections::HashSet;
use std::os::unix::fs::FileExt;

use crate::os::Environment;
use crate::types::Result;

/// Where the header of the file `PALS_APINFO` has the number of tasks, as an `int`, in the versions 1 to 5.
const TASKS_OFFSET: u64 = 80;

fn tasks_in(path: &str) -> Option<usize> {
    let file = std::fs::File::open(path).ok()?;
    let int_at = |offset| {
        let mut bytes = [0; 4];
        file.read_exact_at(&mut bytes, offset).ok().map(|()| u32::from_ne_bytes(bytes) as usize)
    };
    int_at(0).filter(|version| (1..=5).contains(version)).and(int_at(TASKS_OFFSET))
}

/// The number, and where it is from.
pub(super) fn world_size(env: &Environment) -> Result<Option<(usize, &'static str)>> {
    let apinfo = env.get("PALS_APINFO");
    if let Some(tasks) = apinfo.and_then(tasks_in) {
        return Ok(Some((tasks, "the tasks in PALS_APINFO")));
    }
    for name in ["PMI_SIZE", "WORLD_SIZE"] {
        if let Some(size) = env.number(name)? {
            return Ok(Some((size, name)));
        }
    }
    // With nothing else to go by, the job is taken for one host's, unless PBS has given it several.
    let hosts = env.get("PBS_NODEFILE").and_then(|path| std::fs::read_to_string(path).ok());
    let hosts: HashSet<_> = hosts.iter().flat_map(|hosts| hosts.split_whitespace()).collect();
    let local_size = env
        .number("PALS_LOCAL_SIZE")
        .ok()
        .flatten()
        .filter(|_| apinfo.is_none() && hosts.len() < 2);
    let is_on_first_host = env.number("PALS_RANKID")? == env.number("PALS_LOCAL_RANKID")?;
    Ok(local_size.filter(|_| is_on_first_host).map(|size| (size, "PALS_LOCAL_SIZE")))
}
