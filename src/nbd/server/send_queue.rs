//! Replies on their way to a socket, sent many per system call.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::AsyncWrite;

use crate::nbd::protocol::{Reply, Session};

const SLICES_PER_CALL: usize = 128;

#[derive(Default)]
pub(super) struct SendQueue {
    queue: VecDeque<Bytes>,
    /// Headers that follow the queue. They are kept together so that they cost one slice.
    tail: BytesMut,
    bytes: u64,
    /// What has been sent of the queue's first piece, which is freed only as a whole.
    sent_of_first: u64,
}

impl SendQueue {
    pub fn push(&mut self, cookie: u64, reply: Reply, session: Session) {
        let before = self.tail.len();
        self.tail.reserve(64);
        let data = reply.encode(cookie, session, &mut self.tail);
        self.bytes += (self.tail.len() - before) as u64;
        if let Some(data) = data {
            self.bytes += data.len() as u64;
            self.queue.extend([self.tail.split().freeze(), data]);
        }
    }

    /// Bytes not yet sent.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The memory that the unsent replies keep allocated.
    pub fn held_bytes(&self) -> u64 {
        self.bytes + self.sent_of_first
    }

    /// Read replies not yet sent, each of which may pin a buffer larger than itself.
    pub fn payloads(&self) -> usize {
        self.queue.len() / 2
    }

    /// Sends until the queue is empty or the socket is full.
    pub fn poll_send(&mut self, socket: &mut (impl AsyncWrite + Unpin), cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.bytes > 0 {
            let mut slices = [IoSlice::new(&[]); SLICES_PER_CALL];
            let pieces = self.queue.iter().map(|piece| &piece[..]).chain([&self.tail[..]]);
            let count = slices.iter_mut().zip(pieces).map(|(slice, piece)| *slice = IoSlice::new(piece)).count();
            match ready!(Pin::new(&mut *socket).poll_write_vectored(cx, &slices[..count]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                sent => self.advance(sent),
            }
        }
        Poll::Ready(Ok(()))
    }

    fn advance(&mut self, mut sent: usize) {
        self.bytes -= sent as u64;
        while let Some(piece) = self.queue.front_mut() {
            if sent < piece.len() {
                self.sent_of_first += sent as u64;
                return piece.advance(sent);
            }
            self.sent_of_first = 0;
            sent -= piece.len();
            self.queue.pop_front();
        }
        self.tail.advance(sent);
    }
}
