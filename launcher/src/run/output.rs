//! Passing the ranks' output on in whole lines.

use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};

/// A longer line is passed on in pieces.
const LONGEST_LINE: usize = 4 << 20;

static IS_WRITING: AtomicBool = AtomicBool::new(false);
static WAS_HELD_UP: AtomicBool = AtomicBool::new(false);

/// Whether a slow reader is holding the output up, or has done so since the last call.
pub fn is_held_up() -> bool {
    IS_WRITING.load(Relaxed) | WAS_HELD_UP.swap(false, Relaxed)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sink {
    Stdout,
    Stderr,
}

impl Sink {
    fn write(self, bytes: &[u8]) -> io::Result<()> {
        let start = Instant::now();
        IS_WRITING.store(true, Relaxed);
        let written = match self {
            Self::Stdout => write_all(io::stdout().as_fd(), bytes),
            Self::Stderr => write_all(io::stderr().as_fd(), bytes),
        };
        WAS_HELD_UP.fetch_or(start.elapsed() > Duration::from_millis(10), Relaxed);
        IS_WRITING.store(false, Relaxed);
        written
    }
}

fn write_all(file: BorrowedFd<'_>, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match retry_on_intr(|| rustix::io::write(file, bytes)) {
            // Whoever shares the terminal or pipe with us may have made it non-blocking.
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&file, PollFlags::OUT)], None),
            written => bytes = &bytes[written?..],
        }
    }
    Ok(())
}

/// One of a rank's two pipes.
pub struct Source {
    pipe: PipeReader,
    sink: Sink,
    lines: Lines,
    /// A file that gets the output too.
    log: Option<File>,
}

impl Source {
    pub fn new(pipe: PipeReader, sink: Sink, tag: &str, log: Option<File>) -> Self {
        Self { pipe, sink, log, lines: Lines { tag: tag.to_owned(), ..Lines::default() } }
    }
}

/// Runs until all sources have closed. Returns the error that made it lose output, if any.
///
/// When a sink fails, its sources are closed, so that the ranks notice as they would in a pipeline.
pub fn pump(mut sources: Vec<Source>) -> io::Result<()> {
    let mut outcome = Ok(());
    let mut chunk = vec![0; 64 << 10];
    while !sources.is_empty() {
        let mut polled: Vec<_> =
            sources.iter().map(|source| PollFd::new(&source.pipe, PollFlags::IN)).collect();
        retry_on_intr(|| poll(&mut polled, None))?;
        let mut ready =
            polled.iter().map(|pipe| !pipe.revents().is_empty()).collect::<Vec<_>>().into_iter();

        let mut broken = Vec::new();
        sources.retain_mut(|Source { pipe, sink, lines, log }| {
            if ready.next() != Some(true) {
                return true;
            }
            let read = pipe.read(&mut chunk).unwrap_or(0);
            if let Some(Err(error)) = log.as_mut().map(|log| log.write_all(&chunk[..read])) {
                (*log, outcome) = (None, Err(error));
            }
            let whole = if read == 0 { lines.finish() } else { lines.push(&chunk[..read]) };
            if let Err(error) = sink.write(&whole) {
                broken.push(*sink);
                if error.kind() != io::ErrorKind::BrokenPipe {
                    outcome = Err(error);
                }
            }
            read != 0
        });
        sources.retain(|source| !broken.contains(&source.sink));
    }
    outcome
}

/// Holds output back until its line has ended. A lone carriage return ends one too, so that
/// progress bars move.
#[derive(Default)]
struct Lines {
    tag: String,
    unfinished: Vec<u8>,
    /// The start of the current line has gone out already, because it was too long.
    continues: bool,
}

impl Lines {
    /// Takes more output, and returns what can be shown now.
    fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut whole = Vec::new();
        for &byte in bytes {
            if self.unfinished.last() == Some(&b'\r') && byte != b'\n' {
                self.emit(&mut whole, false);
            }
            self.unfinished.push(byte);
            if byte == b'\n' || self.unfinished.len() == LONGEST_LINE {
                self.emit(&mut whole, byte != b'\n');
            }
        }
        whole
    }

    /// Ends an unfinished last line, so that another rank's does not run into it.
    fn finish(&mut self) -> Vec<u8> {
        if self.unfinished.is_empty() && !self.continues { Vec::new() } else { self.push(b"\n") }
    }

    fn emit(&mut self, whole: &mut Vec<u8>, continues: bool) {
        if !std::mem::replace(&mut self.continues, continues) {
            whole.extend(self.tag.bytes());
        }
        whole.append(&mut self.unfinished);
    }
}

#[test]
fn lines_are_the_same_however_the_output_is_cut() {
    let output = b"one\r\n\n10%\r20%\r\xff\xfelast";
    for size in 1..output.len() {
        let mut lines = Lines { tag: "[1] ".to_owned(), ..Lines::default() };
        let mut shown: Vec<u8> = output.chunks(size).flat_map(|chunk| lines.push(chunk)).collect();
        shown.extend(lines.finish());
        assert_eq!(shown, b"[1] one\r\n[1] \n[1] 10%\r[1] 20%\r[1] \xff\xfelast\n");
    }
}

#[test]
fn an_endless_line_is_passed_on_unchanged_in_pieces() {
    let mut lines = Lines { tag: "[1] ".to_owned(), ..Lines::default() };
    assert_eq!(lines.push(&vec![b'x'; LONGEST_LINE + 2]).len(), 4 + LONGEST_LINE);
    assert_eq!(lines.finish(), b"xx\n");
}
