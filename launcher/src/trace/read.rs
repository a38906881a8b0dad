//! Reading one rank's file, which may end anywhere.

use std::collections::{HashMap, HashSet, VecDeque};
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::rc::Rc;
use std::time::SystemTime;

use anyhow::{Context as _, Result, bail, ensure};
use serde::Deserialize;

use super::model::{Context, Failure, Kind, Messages, Operation, Outcome, Rank};
use crate::console::report;
use crate::limits::MAX_WORLD_SIZE;

const NEWEST_VERSION: u64 = 1;
const MAX_LINE_BYTES: u64 = 1 << 20;

/// A file's first line.
#[derive(Deserialize)]
pub struct Header {
    pub job: String,
    pub rank: usize,
    pub world_size: usize,
    pub unix_ns: i64,
    t: i64,
    host: String,
    pid: u32,
    clock: String,
}

#[derive(Deserialize)]
#[serde(tag = "event", rename_all = "lowercase")]
enum Event {
    Create {
        context: u64,
        key: String,
        place: String,
        ranks: Vec<usize>,
    },
    Meet {
        context: u64,
        id: String,
    },
    Begin {
        context: u64,
        op: String,
        call: String,
        label: Option<String>,
        bytes: u64,
        number: Option<u64>,
        #[serde(default)]
        to: Vec<usize>,
        #[serde(default)]
        from: Vec<usize>,
    },
    End {
        context: u64,
    },
    Post {
        context: u64,
        post: u64,
        op: String,
        call: String,
        bytes: u64,
        #[serde(default)]
        tag: u32,
        #[serde(default)]
        to: Vec<usize>,
        #[serde(default)]
        from: Vec<usize>,
    },
    Complete {
        context: u64,
        post: u64,
    },
    Close {
        context: u64,
    },
    Fail {
        context: u64,
        kind: String,
        ranks: Vec<usize>,
        message: String,
    },
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
struct Line {
    t: i64,
    #[serde(flatten)]
    event: Event,
}

pub struct TraceFile {
    reader: BufReader<File>,
    line: Vec<u8>,
    line_number: usize,
}

impl TraceFile {
    /// `None` if the file is not a trace.
    pub fn open(path: &Path) -> Result<Option<(Header, Self)>> {
        let mut file =
            Self { reader: BufReader::new(File::open(path)?), line: Vec::new(), line_number: 0 };
        let first = file
            .next_line()?
            .and_then(|line| serde_json::from_slice::<serde_json::Value>(line).ok());
        let Some(first) = first.filter(|first| first["format"] == "leancomm-trace") else {
            return Ok(None);
        };
        ensure!(
            first["version"].as_u64().is_some_and(|version| version <= NEWEST_VERSION),
            "it has version {} of the format, and this command reads up to {NEWEST_VERSION}; install a newer one",
            first["version"]
        );
        let header = Header::deserialize(first).context("its first line is damaged")?;
        ensure!(
            header.rank < header.world_size
                && header.world_size <= MAX_WORLD_SIZE
                && header.unix_ns >= 0,
            "its first line is damaged"
        );
        Ok(Some((header, file)))
    }

    /// The next that is not blank. One that is too long comes cut short.
    fn next_line(&mut self) -> Result<Option<&[u8]>> {
        loop {
            self.line.clear();
            self.line_number += 1;
            if (&mut self.reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut self.line)? == 0 {
                return Ok(None);
            }
            if !self.line.trim_ascii().is_empty() {
                return Ok(Some(
                    self.line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.line),
                ));
            }
        }
    }

    /// A damaged line, as a crash leaves one, ends the trace.
    pub fn read(mut self, path: &Path, header: Header, texts: &mut Texts) -> Result<Rank> {
        let Header { unix_ns, t: first, host, pid, clock, world_size, .. } = header;
        let now = SystemTime::UNIX_EPOCH.elapsed()?.as_nanos() as i64;
        let read_at = has_open(pid, path).then_some(now);
        let rank =
            Rank { host, pid, clock, start: unix_ns, end: unix_ns, read_at, contexts: Vec::new() };
        let mut story = Story { rank, world_size, open: HashMap::new(), texts };
        while let Some(line) = self.next_line()? {
            let told =
                serde_json::from_slice(line).map_err(Into::into).and_then(|Line { t, event }| {
                    story.add(unix_ns.saturating_add(t.saturating_sub(first)).max(unix_ns), event)
                });
            if let Err(error) = told {
                report(&format!(
                    "{} is read only up to line {}, which is cut short or damaged: {error}",
                    path.display(),
                    self.line_number
                ));
                break;
            }
        }
        let Story { mut rank, .. } = story;
        for context in &mut rank.contexts {
            context.operations.shrink_to_fit();
            let mut earliest = 0;
            for operation in &mut context.operations {
                let end =
                    if operation.outcome == Outcome::Unfinished { rank.end } else { operation.end };
                if !operation.is_posted {
                    operation.begin = operation.begin.max(earliest);
                    earliest = end.max(operation.begin);
                }
                operation.end = end.max(operation.begin);
            }
        }
        Ok(rank)
    }
}

/// Whether the process has a file of this name open.
fn has_open(pid: u32, path: &Path) -> bool {
    let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let mut files = descriptors.filter_map(|entry| std::fs::read_link(entry.path()).ok());
    pid != std::process::id() && files.any(|file| file.file_name() == path.file_name())
}

/// The names and calls so far. Most repeat.
#[derive(Default)]
pub struct Texts(HashSet<Rc<str>>);

impl Texts {
    fn share(&mut self, text: &str) -> Rc<str> {
        self.0.get(text).cloned().unwrap_or_else(|| {
            let text: Rc<str> = text.into();
            self.0.insert(text.clone());
            text
        })
    }
}

struct Story<'a> {
    rank: Rank,
    world_size: usize,
    /// By the context's number in the file.
    open: HashMap<u64, OpenContext>,
    texts: &'a mut Texts,
}

/// A context's index, and those of its open operations.
struct OpenContext {
    place: usize,
    /// Oldest first.
    begun: VecDeque<usize>,
    /// By the number of the post.
    posted: HashMap<u64, usize>,
}

impl Story<'_> {
    fn add(&mut self, time: i64, event: Event) -> Result<()> {
        self.rank.end = self.rank.end.max(time);
        let number = match &event {
            Event::Other => return Ok(()),
            Event::Create { context, .. }
            | Event::Meet { context, .. }
            | Event::Begin { context, .. }
            | Event::End { context }
            | Event::Post { context, .. }
            | Event::Complete { context, .. }
            | Event::Close { context }
            | Event::Fail { context, .. } => *context,
        };
        let mut begin = |name: &str, call: &str, kind, bytes| Operation {
            name: self.texts.share(name),
            call: self.texts.share(call),
            kind,
            bytes,
            begin: time,
            end: time,
            outcome: Outcome::Unfinished,
            is_posted: false,
        };
        let are_ranks = |ranks: &[usize]| ranks.iter().all(|&rank| rank < self.world_size);
        if let Event::Create { key, place, ranks: members, .. } = event {
            ensure!(are_ranks(&members), "it lists a rank that the job does not have");
            let place_in_rank = self.rank.contexts.len();
            self.open.insert(
                number,
                OpenContext { place: place_in_rank, begun: [0].into(), posted: HashMap::new() },
            );
            let operations = vec![begin("create", "create", Kind::Creation, 0)];
            let signature = format!("{key:?} {members:?} ");
            let id = format!(
                "{signature}{}",
                self.rank
                    .contexts
                    .iter()
                    .rev()
                    .take(64)
                    .filter(|earlier| earlier.id.starts_with(&signature))
                    .count()
            );
            self.rank.contexts.push(Context { key, place, members, id, operations, failure: None });
            return Ok(());
        }
        let Some(OpenContext { place, begun, posted }) = self.open.get_mut(&number) else {
            bail!("its context was never created")
        };
        let context = &mut self.rank.contexts[*place];
        let end = |operation: &mut Operation, outcome| {
            (operation.end, operation.outcome) = (time, outcome)
        };
        match event {
            // What was queued behind a failure never runs.
            _ if context.failure.is_some() => {}
            Event::Meet { id, .. } => context.id = id,
            Event::Begin { op, call, label, bytes, number, to, from, .. } => {
                ensure!(
                    are_ranks(&to) && are_ranks(&from),
                    "it lists a rank that the job does not have"
                );
                let kind = number
                    .map_or_else(|| Kind::Messages(Messages::new(&to, &from, 0)), Kind::Collective);
                begun.push_back(context.operations.len());
                context.operations.push(match label {
                    Some(label) => begin(&label, &format!("{label}, in {call}"), kind, bytes),
                    None => begin(&op, &call, kind, bytes),
                });
            }
            Event::End { .. } => {
                let index = begun.pop_front().context("no operation has begun")?;
                end(&mut context.operations[index], Outcome::Done);
            }
            Event::Post { post, op, call, bytes, tag, to, from, .. } => {
                ensure!(
                    are_ranks(&to) && are_ranks(&from),
                    "it lists a rank that the job does not have"
                );
                posted.insert(post, context.operations.len());
                let kind = Kind::Messages(Messages::new(&to, &from, tag));
                context
                    .operations
                    .push(Operation { is_posted: true, ..begin(&op, &call, kind, bytes) });
            }
            Event::Complete { post, .. } => {
                let index = posted.remove(&post).context("nothing was posted under its number")?;
                end(&mut context.operations[index], Outcome::Done);
            }
            Event::Close { .. } => {
                posted
                    .drain()
                    .for_each(|(_, index)| end(&mut context.operations[index], Outcome::Cancelled));
            }
            Event::Fail { kind, ranks, message, .. } => {
                ensure!(are_ranks(&ranks), "it lists a rank that the job does not have");
                let open = begun.drain(..).chain(posted.drain().map(|(_, index)| index));
                open.for_each(|index| end(&mut context.operations[index], Outcome::Failed));
                context.failure = Some(Failure { time, kind, ranks, message });
            }
            Event::Create { .. } | Event::Other => {}
        }
        Ok(())
    }
}
