//! Finding and ending all of this process's descendants.

use anyhow::{Context, Result};
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, WaitOptions, getpid, kill_process, set_child_subreaper,
    waitid, waitpid,
};

/// Makes every descendant whose parent dies a child of this process, even a daemon.
pub fn adopt_orphans() -> Result<()> {
    set_child_subreaper(Some(getpid())).context("cannot adopt orphaned processes")
}

/// This process's children. Their ids cannot be reused until it has waited for them.
pub fn list() -> Vec<Pid> {
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
    pids.filter(|&pid| waitid(WaitId::Pid(pid), peek).is_ok()).collect()
}

/// Kills the children, then the orphans that this leaves, and so on.
pub fn kill_all_but(spared: &[Pid]) {
    loop {
        let killed = |&pid: &Pid| !spared.contains(&pid) && kill_process(pid, Signal::KILL).is_ok();
        let doomed: Vec<_> = list().into_iter().filter(killed).collect();
        if doomed.is_empty() {
            return;
        }
        for pid in doomed {
            let _ = waitpid(Some(pid), WaitOptions::empty());
        }
    }
}
