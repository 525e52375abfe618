//! Socket helpers, and a socket that waits to become writable only while it is full.
//!
//! tokio's own streams always ask for both directions. A Unix socket reports that it is writable each time its peer
//! takes a reply, which would add a wake-up to every request.

use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::task::{Context, Poll};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{UnixAddr, getsockname, setsockopt, sockopt};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::unix::pipe::{Receiver, Sender};

/// Enlarges the send buffer so that it holds a whole large reply, which spares both sides many wake-ups.
pub fn widen_socket(socket: &impl AsFd) {
    const BYTES: usize = 4 << 20;
    // Only root may exceed `net.core.wmem_max`. Any size works, so a failure is ignored.
    let _ = setsockopt(socket, sockopt::SndBufForce, &BYTES).or_else(|_| setsockopt(socket, sockopt::SndBuf, &BYTES));
}

/// Whether the peer has closed its end, even if some of what it sent is still unread.
pub fn has_hung_up(socket: &impl AsFd) -> bool {
    let mut polled = [PollFd::new(socket.as_fd(), PollFlags::from_bits_retain(nix::libc::POLLRDHUP))];
    poll(&mut polled, PollTimeout::ZERO) == Ok(1)
}

/// Whether the peer can no longer be waiting for replies. TCP cannot tell a closed peer from one that has only
/// finished sending, so there both count.
pub(super) fn has_disconnected(socket: &impl AsFd) -> bool {
    if getsockname::<UnixAddr>(socket.as_fd().as_raw_fd()).is_err() {
        return has_hung_up(socket);
    }
    poll(&mut [PollFd::new(socket.as_fd(), PollFlags::empty())], PollTimeout::ZERO) == Ok(1)
}

/// Any stream socket.
pub struct Socket {
    /// tokio's types for pipes take any descriptor, and ask for one direction each.
    input: Receiver,
    /// Set while `output` is full.
    writable: Option<Sender>,
    output: File,
}

impl Socket {
    /// `socket` must not block.
    pub fn new(socket: impl Into<OwnedFd>) -> io::Result<Self> {
        let socket = socket.into();
        Ok(Self {
            output: socket.try_clone()?.into(),
            writable: None,
            input: Receiver::from_owned_fd_unchecked(socket)?,
        })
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
        let Self { writable, output, .. } = self.get_mut();
        loop {
            match writable {
                Some(sender) => {
                    return Pin::new(sender).poll_write_vectored(cx, slices).map(|written| {
                        *writable = None;
                        written
                    });
                }
                None => match output.write_vectored(slices) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                        *writable = Some(Sender::from_owned_fd_unchecked(output.try_clone()?.into())?)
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
