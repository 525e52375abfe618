//! Replies on their way to a socket, sent many per system call.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::AsyncWrite;

use crate::nbd::protocol::{Reply, ReplyTo, Session};

const SLICES_PER_CALL: usize = 128;

#[derive(Default)]
pub(super) struct SendQueue {
    /// Each with the memory that is freed once it is sent. A read's buffer goes only with the last of its chunks.
    queue: VecDeque<(Bytes, u64)>,
    /// Headers that follow the queue. They are kept together so that they cost one slice.
    tail: BytesMut,
    /// What is unsent of the queue, and what that keeps allocated.
    queued_bytes: u64,
    pinned_bytes: u64,
}

impl SendQueue {
    pub fn push(&mut self, to: ReplyTo, reply: Reply, session: Session) {
        let (before, data_bytes) = (self.queue.len(), reply.data_bytes() as u64);
        self.tail.reserve(64);
        reply.encode(to, session, &mut self.tail, |tail, data| {
            let header_bytes = tail.len() as u64;
            self.queued_bytes += header_bytes + data.len() as u64;
            self.pinned_bytes += header_bytes;
            self.queue.extend([(tail.split().freeze(), header_bytes), (data, 0)]);
        });
        if let Some((_, pinned)) = self.queue.range_mut(before..).next_back() {
            *pinned = data_bytes;
            self.pinned_bytes += data_bytes;
        }
    }

    /// Bytes not yet sent.
    pub fn bytes(&self) -> u64 {
        self.queued_bytes + self.tail.len() as u64
    }

    /// The memory that the unsent replies keep allocated.
    pub fn held_bytes(&self) -> u64 {
        self.pinned_bytes + self.tail.len() as u64
    }

    /// Chunks of read data not yet sent, each of which may pin a buffer larger than itself.
    pub fn payloads(&self) -> usize {
        self.queue.len() / 2
    }

    /// Sends until the queue is empty or the socket is full.
    pub fn poll_send(&mut self, socket: &mut (impl AsyncWrite + Unpin), cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.bytes() > 0 {
            let mut slices = [IoSlice::new(&[]); SLICES_PER_CALL];
            let pieces = self.queue.iter().map(|(piece, _)| &piece[..]).chain([&self.tail[..]]);
            let count = slices.iter_mut().zip(pieces).map(|(slice, piece)| *slice = IoSlice::new(piece)).count();
            match ready!(Pin::new(&mut *socket).poll_write_vectored(cx, &slices[..count]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                sent => self.advance(sent),
            }
        }
        Poll::Ready(Ok(()))
    }

    fn advance(&mut self, mut sent: usize) {
        while let Some((piece, pinned)) = self.queue.front_mut() {
            let taken = sent.min(piece.len());
            piece.advance(taken);
            (sent, self.queued_bytes) = (sent - taken, self.queued_bytes - taken as u64);
            if !piece.is_empty() {
                return;
            }
            self.pinned_bytes -= *pinned;
            self.queue.pop_front();
        }
        self.tail.advance(sent);
    }
}
