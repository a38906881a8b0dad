//! The point-to-point messages of a context.

use super::check::ArgumentError;
use super::{CommContext, calls};
use crate::backend::{Backend, Operation};
use crate::device::{Buf, BufMut, Event};
use crate::op::{Data, Op, Signature};
use crate::types::{DataType, Error, Result};

/// What [`CommContext::probe`] has found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MessageInfo {
    peer: usize,
    len: usize,
    data_type: DataType,
}

impl MessageInfo {
    fn new((peer, data): (usize, Data)) -> Self {
        Self { peer, len: data.count, data_type: DataType::from_element(data.element) }
    }

    /// The sender's rank in the context.
    pub fn peer(&self) -> usize {
        self.peer
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The type of the elements.
    pub fn data_type(&self) -> DataType {
        self.data_type
    }
}

/// Between two ranks, the messages with one tag match in the order of the calls. Peers are ranks in
/// the context.
impl CommContext {
    /// Sends `src` to `peer`, where it matches the next [`recv`](Self::recv) from this rank. Its
    /// tag is 0.
    ///
    /// A send may wait for the matching `recv`, so two ranks that send to each other must use a
    /// [`group`](Self::group) or [`isend`](Self::isend). So must a rank that sends to itself.
    ///
    /// ```
    /// # use leancomm::{CommContextManager, Place};
    /// # let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
    /// // A token goes down the line of ranks.
    /// let mut token = [0u32];
    /// if comm.rank() > 0 {
    ///     comm.recv(&mut token, comm.rank() - 1)?;
    /// }
    /// if comm.rank() + 1 < comm.size() {
    ///     comm.send(&[token[0] + 1], comm.rank() + 1)?;
    /// }
    /// assert_eq!(token[0] as usize, comm.rank());
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    pub fn send<S: Buf + ?Sized>(&self, src: &S, peer: usize) -> Result<()> {
        self.message(&mut calls::send(src, peer))
    }

    /// Fills `buf` with the next message with tag 0 from `peer`, which must have the same element type and
    /// length as `buf`.
    pub fn recv<B: BufMut + ?Sized>(&self, buf: &mut B, peer: usize) -> Result<()> {
        self.message(&mut calls::recv(buf, peer))
    }

    /// Queues a message to `peer`, where it matches the next receive from this rank with `tag`.
    ///
    /// It starts after the earlier work on the handle's stream and on `src`, and then holds up
    /// neither the stream, nor the context, nor other messages. So only the event and `src` cover
    /// it, and no sync of the stream does. Its deadline runs only while something waits for it.
    ///
    /// ```
    /// # use leancomm::{CommContextManager, HostBuffer, Place};
    /// # let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
    /// let (next, previous) = ((comm.rank() + 1) % comm.size(), (comm.rank() + comm.size() - 1) % comm.size());
    /// let (sent, mut received) = (HostBuffer::from(vec![7u32; 1 << 20]), HostBuffer::from(vec![0u32; 1 << 20]));
    /// let departure = comm.isend(&sent, next, 5)?;
    /// comm.irecv(&mut received, previous, 5)?;
    /// assert_eq!(received.read()?[0], 7); // waits for the message
    /// departure.synchronize()?;
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` for borrowed host memory. On a GPU also unless the context is
    /// [`concurrent`](crate::ContextOptions::concurrent), for a message to this rank itself, for
    /// cudarc's slices, and during a capture. There the messages from one rank to another match in
    /// order, and a tag that differs is a `Mismatch`.
    pub fn isend<S: Buf + ?Sized>(&self, src: &S, peer: usize, tag: u32) -> Result<Event> {
        self.post(&mut calls::send(src, peer)?, tag)
    }

    /// Queues a receive of the next message with `tag` from `peer`, which must have the same element
    /// type and length as `buf`.
    ///
    /// The rules are those of [`isend`](Self::isend), so it can be posted long ahead. If no message
    /// has come for it, [`remove`](crate::CommContextManager::remove) cancels it with `Aborted`.
    pub fn irecv<B: BufMut + ?Sized>(&self, buf: &mut B, peer: usize, tag: u32) -> Result<Event> {
        self.post(&mut calls::recv(buf, peer)?, tag)
    }

    /// Waits for a message with `tag` for which no receive has been issued yet, from `peer` or from
    /// any rank, and describes it. The next such receive gets it.
    ///
    /// ```
    /// # use leancomm::{CommContextManager, HostBuffer, Place};
    /// # let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
    /// comm.isend(&HostBuffer::from(b"a prompt".to_vec()), comm.rank(), 1)?;
    /// let request = comm.probe(None, 1)?;
    /// let mut prompt = HostBuffer::from(vec![0u8; request.len()]);
    /// comm.irecv(&mut prompt, request.peer(), 1)?;
    /// assert_eq!(prompt.read()?, b"a prompt");
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Those of a receive, and `InvalidArgument` on a GPU. Without a `peer` it fails once any rank
    /// has died or failed, or all others have removed the context.
    pub fn probe(&self, peer: Option<usize>, tag: u32) -> Result<MessageInfo> {
        self.backend_to_probe(peer, tag)?.probe(peer, tag).map(MessageInfo::new)
    }

    /// As [`probe`](Self::probe), but it never waits, and returns `None` if no such message has come.
    ///
    /// ```
    /// # use leancomm::{CommContextManager, Place};
    /// # let comm = CommContextManager::from_env()?.create("world", Place::Cpu)?;
    /// const STOP: u32 = 9;
    /// assert!(comm.try_probe(None, STOP)?.is_none());
    /// # Ok::<(), leancomm::Error>(())
    /// ```
    pub fn try_probe(&self, peer: Option<usize>, tag: u32) -> Result<Option<MessageInfo>> {
        Ok(self.backend_to_probe(peer, tag)?.try_probe(peer, tag)?.map(MessageInfo::new))
    }

    fn backend_to_probe(&self, peer: Option<usize>, tag: u32) -> Result<&dyn Backend> {
        let backend = self.backend()?;
        if peer.is_some_and(|peer| peer >= self.size()) {
            let (key, call, size) = (self.key(), Signature::Probe { peer, tag }, self.size());
            return Err(Error::invalid(format!(
                "context {key:?}, {call}: the peer must be below the size, {size}"
            )));
        }
        Ok(backend)
    }

    fn post(&self, operation: &mut Operation<'_>, tag: u32) -> Result<Event> {
        let backend = self.backend()?;
        if let Op::Message(message) = &mut operation.request.op {
            (message.tag, message.is_nonblocking) = (tag, true);
        }
        let checked = match ArgumentError::find(operation, self) {
            Ok(()) if operation.operands.has_borrowed() => Err(ArgumentError::Borrowed),
            checked => checked,
        };
        checked.map_err(|argument_error| argument_error.into_error(&operation.request, self))?;
        backend.post(operation, self.stream())
    }

    #[inline(always)]
    fn message(&self, operation: &mut Result<Operation<'_>>) -> Result<()> {
        let (backend, operation) =
            (self.backend()?, operation.as_mut().map_err(|error| error.clone())?);
        let checked = match operation.request.op.message() {
            Some(message) if message.peer == self.rank() => Err(ArgumentError::Unpaired),
            _ => ArgumentError::find(operation, self),
        };
        checked.map_err(|argument_error| argument_error.into_error(&operation.request, self))?;
        backend.issue(operation, self.stream())
    }
}
