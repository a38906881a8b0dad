//! Giving each rank its own share of the cores.

use std::collections::BTreeMap;

use rustix::thread::{CpuSet, sched_getaffinity};

/// A share of the allowed cores for each rank, or `None` if there are too few.
pub fn shares(ranks: usize) -> Option<Vec<CpuSet>> {
    let allowed = sched_getaffinity(None).ok()?;
    let mut cores = BTreeMap::<_, Vec<usize>>::new();
    for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)) {
        // The first number in the file: a socket, or the lowest of the core's hardware threads.
        let topology = |file: &str| {
            let text = std::fs::read_to_string(format!(
                "/sys/devices/system/cpu/cpu{cpu}/topology/{file}"
            ))
            .ok()?;
            text.split([',', '-', '\n']).next()?.parse::<usize>().ok()
        };
        let core =
            (topology("physical_package_id"), topology("thread_siblings_list").unwrap_or(cpu));
        cores.entry(core).or_default().push(cpu);
    }
    let as_set = |cpus: Vec<usize>| {
        let mut set = CpuSet::new();
        cpus.into_iter().for_each(|cpu| set.set(cpu));
        set
    };
    Some(divide(cores.into_values().collect(), ranks)?.into_iter().map(as_set).collect())
}

/// Cuts `cores`, each a list of hardware threads, into runs that differ by one at most. A core is
/// split between ranks only if there are more ranks than cores.
fn divide(mut cores: Vec<Vec<usize>>, ranks: usize) -> Option<Vec<Vec<usize>>> {
    if ranks > cores.len() {
        cores = cores.concat().into_iter().map(|cpu| vec![cpu]).collect();
    }
    let start = |rank: usize| rank * cores.len() / ranks;
    (ranks <= cores.len())
        .then(|| (0..ranks).map(|rank| cores[start(rank)..start(rank + 1)].concat()).collect())
}

#[test]
fn shares_keep_cores_whole_while_they_can() {
    let cores = || vec![vec![0, 3], vec![1, 4], vec![2, 5]];
    assert_eq!(divide(cores(), 1).unwrap(), [vec![0, 3, 1, 4, 2, 5]]);
    assert_eq!(divide(cores(), 2).unwrap(), [vec![0, 3], vec![1, 4, 2, 5]]);
    assert_eq!(divide(cores(), 4).unwrap(), [vec![0], vec![3, 1], vec![4], vec![2, 5]]);
    assert_eq!(divide(cores(), 7), None);
}
