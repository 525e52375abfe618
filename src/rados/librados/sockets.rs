//! Empties the kernel's queues of what librados has sent into a dead link.
//!
//! TCP sends that again for a quarter of an hour, even after the socket was shut down. librados does not say which
//! sockets are its own, but nothing else in this process opens a TCP connection. Its other clients connect again.

use std::fs;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{SockType, SockaddrStorage, getsockname, getsockopt, sockopt};

use crate::support::error::Result;

/// A TCP connection that this process has opened. It stays within reach even if librados closes it.
pub struct Outgoing(OwnedFd);

fn duplicate(entry: fs::DirEntry) -> Option<OwnedFd> {
    let is_socket = fs::read_link(entry.path()).ok()?.to_str()?.starts_with("socket:");
    let number: RawFd = entry.file_name().to_str()?.parse().ok().filter(|_| is_socket)?;
    // SAFETY: it is only duplicated. If it has been closed that fails, and if it has been reused the copy is examined.
    unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned().ok()
}

fn with_tcp_port(socket: OwnedFd) -> Option<(OwnedFd, u16)> {
    let address: SockaddrStorage = getsockname(socket.as_raw_fd()).ok()?;
    let port =
        address.as_sockaddr_in().map(|v4| v4.port()).or_else(|| address.as_sockaddr_in6().map(|v6| v6.port()))?;
    (getsockopt(&socket, sockopt::SockType) == Ok(SockType::Stream)).then_some((socket, port))
}

impl Outgoing {
    pub fn all() -> Result<Vec<Self>> {
        // The listing is read first, so that it has none of our copies.
        let entries: Vec<fs::DirEntry> = fs::read_dir("/proc/self/fd")?.flatten().collect();
        let sockets = entries.into_iter().filter_map(duplicate).filter_map(with_tcp_port);
        let (listeners, connections): (Vec<_>, Vec<_>) =
            sockets.partition(|(socket, _)| getsockopt(socket, sockopt::AcceptConn) == Ok(true));
        let is_accepted = |port: u16| listeners.iter().any(|(_, served)| *served == port);
        Ok(connections.into_iter().filter(|(_, port)| !is_accepted(*port)).map(|(socket, _)| Self(socket)).collect())
    }

    /// Drops its queue. librados finds the connection reset.
    pub fn abort(self) -> Result<()> {
        let nowhere = libc::sockaddr { sa_family: libc::AF_UNSPEC as _, sa_data: [0; 14] };
        // SAFETY: the address is as long as it is said to be.
        let code = unsafe { libc::connect(self.0.as_raw_fd(), &nowhere, size_of_val(&nowhere) as libc::socklen_t) };
        Ok(Errno::result(code).map(drop)?)
    }
}
