//! Facts from `/proc`.

/// The name under which the second process of a `leancomm run` shows there.
pub const SUPERVISOR_NAME: &std::ffi::CStr = c"rank-supervisor";

/// The first word after `name:` in a file such as `/proc/meminfo`.
pub fn field(file: &str, name: &str) -> Option<String> {
    let text = std::fs::read_to_string(file).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    value.split_whitespace().next().map(str::to_owned)
}

/// The process and its descendants, itself first.
pub fn family(root: u32) -> Vec<u32> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok());
    let parent_of = |pid| field(&format!("/proc/{pid}/status"), "PPid")?.parse::<u32>().ok();
    let mut others: Vec<_> =
        pids.filter(|&pid| pid != root).map(|pid| (pid, parent_of(pid))).collect();
    let (mut family, mut index) = (vec![root], 0);
    while let Some(&parent) = family.get(index) {
        family.extend(others.extract_if(.., |(_, of)| *of == Some(parent)).map(|(pid, _)| pid));
        index += 1;
    }
    family
}
