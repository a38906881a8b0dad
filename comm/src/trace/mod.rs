//! Writing each operation to a file, where `LEANCOMM_TRACE` asks for that.

mod file;

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use file::Quoted;

pub(crate) use file::TraceFile;

use crate::op::{Call, Direction, Op, Request, Signature};
use crate::os::lock;
use crate::types::{Error, Place};

/// One context's events. Its operations end in the order in which they *begin*, and what is *posted*
/// completes at any time.
#[derive(Clone, Default)]
pub(crate) struct Trace(Option<Arc<ContextWriter>>);

pub(super) struct ContextWriter {
    file: Arc<TraceFile>,
    /// The context's number in the file.
    context: u64,
    ranks: Arc<[usize]>,
    posts: Arc<AtomicU64>,
    /// In the trace of a part of the context: for each open operation, the numbers of its posts.
    open_posts: Option<Mutex<VecDeque<Vec<u64>>>>,
}

impl ContextWriter {
    #[cold]
    fn write(&self, event: &str, fields: std::fmt::Arguments<'_>) {
        self.file.write(event, format_args!("\"context\":{}{fields}", self.context));
    }

    #[cold]
    fn begin<'r>(&self, call: Call, requests: &mut dyn Iterator<Item = &'r Request<'r>>) {
        if let Some(open) = &self.open_posts {
            let posts = requests.map(|request| self.post(Signature::Op(request.op)));
            return lock(open).push_back(posts.collect());
        }
        let (mut bytes, mut count, mut peers) = (0, 0, [Vec::new(), Vec::new()]);
        for request in requests.filter(|request| request.op.is_message() == call.is_message()) {
            (bytes, count) = (bytes + request.bytes(self.ranks.len()), count + 1);
            if let Some(message) = request.op.message() {
                peers[message.direction as usize].push(self.ranks[message.peer]);
            }
        }
        let (op, text) = match Signature::decode(call.signature) {
            Some(only) if count == 1 => (only.name(), call.operation()),
            _ if call.is_message() => ("messages", format!("{count} messages")),
            _ => ("group", call.operation()),
        };
        let place = match peers {
            [to, from] if call.is_message() => format!(r#""to":{to:?},"from":{from:?}"#),
            _ => format!(r#""number":{}"#, call.sequence),
        };
        let label = call.label().map(|label| format!(r#","label":{}"#, Quoted(&label.to_string())));
        let label = label.unwrap_or_default();
        self.write(
            "begin",
            format_args!(r#","op":"{op}",{place},"bytes":{bytes},"call":{}{label}"#, Quoted(&text)),
        );
    }

    #[cold]
    fn post(&self, signature: Signature) -> u64 {
        let (post, op) = (self.posts.fetch_add(1, Relaxed), signature.name());
        let (bytes, place) = match signature {
            Signature::Op(Op::Message(message)) => {
                let way = if message.direction == Direction::Send { "to" } else { "from" };
                let (peer, tag) = (self.ranks[message.peer], message.tag);
                (message.data.bytes(), format!(r#","{way}":[{peer}],"tag":{tag}"#))
            }
            _ => (0, String::new()),
        };
        let call = Quoted(&signature.to_string()).to_string();
        self.write(
            "post",
            format_args!(r#","post":{post},"op":"{op}"{place},"bytes":{bytes},"call":{call}"#),
        );
        post
    }

    #[cold]
    fn end_post(&self, event: &str, post: u64) {
        self.write(event, format_args!(r#","post":{post}"#));
    }

    #[cold]
    fn end(&self) {
        let Some(open) = &self.open_posts else { return self.write("end", format_args!("")) };
        lock(open)
            .pop_front()
            .into_iter()
            .flatten()
            .for_each(|post| self.end_post("complete", post));
    }
}

impl Trace {
    /// The context's creation begins.
    pub fn create(
        file: Option<&Arc<TraceFile>>,
        key: &str,
        place: Place,
        ranks: &Arc<[usize]>,
    ) -> Self {
        Self(file.map(|file| {
            let writer = ContextWriter {
                file: file.clone(),
                context: file.contexts.fetch_add(1, Relaxed),
                ranks: ranks.clone(),
                posts: Arc::default(),
                open_posts: None,
            };
            writer.write(
                "create",
                format_args!(r#","key":{},"place":"{place}","ranks":{ranks:?}"#, Quoted(key)),
            );
            Arc::new(writer)
        }))
    }

    /// For a part of the context whose messages end in order among themselves only. They are written
    /// as posts, and the part's own failure and end are left out.
    pub fn for_part(&self) -> Self {
        Self(self.0.as_deref().map(|ContextWriter { file, context, ranks, posts, .. }| {
            let (file, ranks, posts) = (file.clone(), ranks.clone(), posts.clone());
            let open_posts = Some(Mutex::default());
            Arc::new(ContextWriter { file, context: *context, ranks, posts, open_posts })
        }))
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.0.is_some()
    }

    fn of_whole(&self) -> Option<&ContextWriter> {
        self.0.as_deref().filter(|writer| writer.open_posts.is_none())
    }

    /// Returns the post's number.
    #[inline]
    pub fn post(&self, signature: Signature) -> u64 {
        self.0.as_ref().map_or(0, |writer| writer.post(signature))
    }

    /// The post has succeeded.
    #[inline]
    pub fn complete(&self, post: u64) {
        self.0.iter().for_each(|writer| writer.end_post("complete", post));
    }

    /// The members have all joined. They all have this `id`.
    pub fn met(&self, id: u64) {
        self.0.iter().for_each(|writer| writer.write("meet", format_args!(r#","id":"{id:x}""#)));
    }

    /// `call` stands for the collectives among `requests`, or else for the messages.
    #[inline]
    pub fn begin<'r>(&self, call: Call, mut requests: impl Iterator<Item = &'r Request<'r>>) {
        if let Some(writer) = &self.0 {
            writer.begin(call, &mut requests);
        }
    }

    /// The oldest open operation, or the creation, has succeeded.
    #[inline]
    pub fn end(&self) {
        if let Some(writer) = &self.0 {
            writer.end();
        }
    }

    /// The context has failed, and so have its open operations.
    pub fn fail(&self, error: &Error) {
        if let Some(writer) = self.of_whole() {
            let (kind, ranks, message) = (error.kind(), error.ranks(), error.to_string());
            writer.write(
                "fail",
                format_args!(
                    r#","kind":"{kind:?}","ranks":{ranks:?},"message":{}"#,
                    Quoted(&message)
                ),
            );
        }
    }

    /// It cancels the open posts.
    pub fn close(&self) {
        self.of_whole().iter().for_each(|writer| writer.write("close", format_args!("")));
    }
}
