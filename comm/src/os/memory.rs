//! How much more memory this process can get. Linux does not refuse what is beyond that: it kills.

use std::fs::read_to_string;
use std::path::Path;

/// The number after `name` in a file of such lines.
fn field(text: &str, name: &str) -> Option<usize> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

/// What the host has free or can reclaim without swapping.
pub(crate) fn available_on_host() -> usize {
    let info = read_to_string("/proc/meminfo").unwrap_or_default();
    field(&info, "MemAvailable:").map_or(usize::MAX, |kibibytes| kibibytes << 10)
}

/// The same, within the limits of this process's control groups.
pub(crate) fn available_memory() -> usize {
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    available_in_groups(&groups, |path| read_to_string(path).ok()).min(available_on_host())
}

fn available_in_groups(groups: &str, read: impl Fn(&Path) -> Option<String>) -> usize {
    let in_hierarchy = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        // The versions 2 and 1. The page cache is left out, as it gives way.
        let (root, limit, used) = match controllers {
            "" => ("/sys/fs/cgroup", "memory.max", ["anon ", "shmem "]),
            "memory" => {
                ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", ["total_rss ", "total_shmem "])
            }
            _ => return None,
        };
        let in_group = |group: &Path| {
            let file = |name| read(&Path::new(root).join(group).join(name));
            let (limit, stat): (usize, _) =
                (file(limit)?.trim().parse().ok()?, file("memory.stat")?);
            Some(limit.saturating_sub(used.iter().filter_map(|name| field(&stat, name)).sum()))
        };
        Path::new(group).ancestors().filter_map(in_group).min()
    };
    groups.lines().filter_map(in_hierarchy).min().unwrap_or(usize::MAX)
}

#[test]
fn the_tightest_group_counts_in_both_versions() {
    let read = |path: &Path| {
        Some(
            match path.to_str()?.strip_prefix("/sys/fs/cgroup/")? {
                "job/step/memory.max" => "max\n",
                "job/memory.max" | "memory/memory.limit_in_bytes" => "1000\n",
                "job/memory.stat" => "anon 100\nfile 700\nshmem 20\nanon_thp 5\n",
                "memory/memory.stat" => "rss 1\ntotal_rss 300\ntotal_rss_huge 9\ntotal_shmem 0\n",
                _ => return None,
            }
            .to_owned(),
        )
    };
    assert_eq!(available_in_groups("0::/job/step\n", read), 880);
    assert_eq!(available_in_groups("5:cpu:/job\n4:memory:/docker/1f\n0::/\n", read), 700);
    assert_eq!(available_in_groups("", read), usize::MAX);
}
