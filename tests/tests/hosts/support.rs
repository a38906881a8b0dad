//! Running commands on the hosts.

use std::process::{Child, Command, Stdio};

pub const PROBE: &str = env!("CARGO_BIN_EXE_host-probe");
pub const BY_HAND: &str = "LEANCOMM_SECRET=sesame MASTER_ADDR=host-a MASTER_PORT=29500";

/// Starts a shell command on a host.
pub fn start(host: &str, command: &str) -> Child {
    let mut at_host = Command::new("timeout");
    at_host
        .args(["--kill-after", "5", "40", "at-host", host, command])
        .env("LEANCOMM_TIMEOUT", "30")
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    at_host.spawn().expect("the tests run within ci/on-hosts")
}

/// The sorted lines that commands have printed, which must have succeeded.
pub fn lines_of(children: impl IntoIterator<Item = Child>) -> Vec<String> {
    let mut lines = Vec::new();
    for child in children {
        let output = child.wait_with_output().unwrap();
        assert!(
            output.status.success(),
            "{}: {}",
            output.status,
            String::from_utf8_lossy(&output.stderr)
        );
        lines.extend(String::from_utf8_lossy(&output.stdout).lines().map(str::to_owned));
    }
    lines.sort();
    lines
}

pub fn error_of(child: Child) -> String {
    let output = child.wait_with_output().unwrap();
    assert!(!output.status.success());
    String::from_utf8_lossy(&output.stderr).into_owned()
}

/// Expects the probe's lines for ranks on the hosts that the letters of `layout` name.
#[track_caller]
pub fn assert_layout(children: impl IntoIterator<Item = Child>, layout: &str) {
    let line = |(rank, host): (usize, char)| {
        format!(
            "{rank}/{} local {}/{}",
            layout.len(),
            layout[..rank].matches(host).count(),
            layout.matches(host).count()
        )
    };
    assert_eq!(lines_of(children), layout.chars().enumerate().map(line).collect::<Vec<_>>());
}

/// Starts a rank by hand on each of the hosts that the letters name.
pub fn by_hand(layout: &str, variables: &str) -> Vec<Child> {
    let rank = |(rank, host)| {
        start(
            &format!("host-{host}"),
            &format!("RANK={rank} WORLD_SIZE={} {BY_HAND} {variables} {PROBE}", layout.len()),
        )
    };
    layout.chars().enumerate().map(rank).collect()
}
