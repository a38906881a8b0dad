//! Running the command.

use std::process::{Command, Stdio};

pub const LEANCOMM: &str = env!("CARGO_BIN_EXE_leancomm");

/// The command with these space-separated arguments.
pub fn leancomm(arguments: &str) -> Command {
    let mut command = Command::new(LEANCOMM);
    command.args(arguments.split_whitespace()).stdin(Stdio::null());
    command
}

/// The exit code, stdout and stderr.
pub fn outcome(command: &mut Command) -> (i32, String, String) {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().expect("an exit code"), text(output.stdout), text(output.stderr))
}
