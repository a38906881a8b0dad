//! Writing each operation to a file, where `LEANCOMM_TRACE` asks for that.

mod file;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use file::Quoted;

pub(crate) use file::TraceFile;

use crate::op::{Call, Request, Signature};
use crate::types::{Error, Place};

/// One context's events. Its operations end in the order in which they begin.
#[derive(Clone)]
pub(crate) struct Trace(Option<Arc<ContextWriter>>);

pub(super) struct ContextWriter {
    file: Arc<TraceFile>,
    /// The context's number in the file.
    context: u64,
    ranks: Arc<[usize]>,
}

impl ContextWriter {
    #[cold]
    fn write(&self, event: &str, fields: std::fmt::Arguments<'_>) {
        self.file.write(event, format_args!("\"context\":{}{fields}", self.context));
    }

    #[cold]
    fn begin<'r>(&self, call: Call, requests: &mut dyn Iterator<Item = &'r Request<'r>>) {
        let (mut bytes, mut count, mut peers) = (0, 0, [Vec::new(), Vec::new()]);
        for request in requests.filter(|request| request.op.is_message() == call.is_message()) {
            (bytes, count) = (bytes + request.bytes(self.ranks.len()), count + 1);
            if let Some(message) = request.op.message() {
                peers[message.direction as usize].push(self.ranks[message.peer]);
            }
        }
        let (op, text) = match Signature::decode(call.signature) {
            Some(only) if count == 1 => (only.name(), call.what()),
            _ if call.is_message() => ("messages", format!("{count} messages")),
            _ => ("group", call.what()),
        };
        let place = match peers {
            [to, from] if call.is_message() => format!(r#""to":{to:?},"from":{from:?}"#),
            _ => format!(r#""number":{}"#, call.sequence),
        };
        self.write(
            "begin",
            format_args!(r#","op":"{op}",{place},"bytes":{bytes},"call":{}"#, Quoted(&text)),
        );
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
            };
            writer.write(
                "create",
                format_args!(r#","key":{},"place":"{place}","ranks":{ranks:?}"#, Quoted(key)),
            );
            Arc::new(writer)
        }))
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
            writer.write("end", format_args!(""));
        }
    }

    /// The context has failed, and so have its open operations.
    pub fn fail(&self, error: &Error) {
        if let Some(writer) = &self.0 {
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

    pub fn close(&self) {
        self.0.iter().for_each(|writer| writer.write("close", format_args!("")));
    }
}
