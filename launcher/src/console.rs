//! The command's own messages and exit code.

use std::io::{self, Write};

/// Reports an error, if there is one.
pub fn exit_code(outcome: anyhow::Result<u8>) -> u8 {
    outcome.unwrap_or_else(|error| {
        report(&format!("{error:#}"));
        1
    })
}

/// A reader that has had enough, as `head` does, is no failure.
pub fn unless_closed(written: io::Result<()>) -> io::Result<()> {
    written.or_else(
        |error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) },
    )
}

/// Writes one whole line to stderr, and does not panic if that is closed.
pub fn report(message: &str) {
    let _ = io::stderr().write_all(format!("leancomm: {message}\n").as_bytes());
}
