//! A socket that wakes us for room to write only while we are waiting for that.
//!
//! tokio's own streams always ask for both directions. A Unix socket reports room each time its peer takes a reply,
//! which would add a wake-up to every request.

use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::unix::pipe::{Receiver, Sender};

/// Any stream socket.
pub struct Socket {
    /// tokio's types for pipes take any descriptor, and ask for one direction each.
    input: Receiver,
    /// Set while `output` is full.
    room: Option<Sender>,
    output: File,
}

impl Socket {
    /// `socket` must not block.
    pub fn new(socket: impl Into<OwnedFd>) -> io::Result<Self> {
        let socket = socket.into();
        Ok(Self { output: socket.try_clone()?.into(), room: None, input: Receiver::from_owned_fd_unchecked(socket)? })
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.output.as_fd()
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.input).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let Self { room, output, .. } = self.get_mut();
        loop {
            match room {
                Some(sender) => {
                    return Pin::new(sender).poll_write_vectored(cx, slices).map(|written| {
                        *room = None;
                        written
                    });
                }
                None => match output.write_vectored(slices) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                        *room = Some(Sender::from_owned_fd_unchecked(output.try_clone()?.into())?)
                    }
                    written => return Poll::Ready(written),
                },
            }
        }
    }

    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
