//! The socket of `nbd serve`: one that we make, or one that has started us.

use std::fmt;
use std::fs;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use listenfd::ListenFd;
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr, getsockopt, setsockopt, sockopt};
use nix::sys::stat::{Mode, fchmod};
use tokio::net::{TcpListener, UnixListener};

use super::socket::{Socket, widen_socket};
use crate::support::error::{Context, Kind, Result, bail};

/// Where to listen.
#[derive(Clone, Debug)]
pub enum Address {
    /// A Unix socket, which only its owner may use.
    Unix(PathBuf),
    /// A TCP port, which anyone who can reach it may use.
    Tcp(SocketAddr),
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => path.display().fmt(out),
            Self::Tcp(address) => address.fmt(out),
        }
    }
}

/// A socket that systemd or libnbd has passed to this process.
pub enum PassedSocket {
    /// A Unix socket.
    Unix(std::os::unix::net::UnixListener),
    /// A TCP port.
    Tcp(std::net::TcpListener),
}

impl PassedSocket {
    /// The one that `LISTEN_FDS` names, if any. It changes the environment, so no other thread may be running.
    pub fn take() -> Result<Option<Self>> {
        let mut passed = ListenFd::from_env();
        if passed.len() > 1 {
            bail!(Invalid, "LISTEN_FDS names {} sockets, and one server takes one", passed.len());
        }
        let socket = match passed.take_unix_listener(0) {
            Ok(socket) => socket.map(Self::Unix),
            Err(_) => passed.take_tcp_listener(0).context(|| "cannot use the socket of LISTEN_FDS")?.map(Self::Tcp),
        };
        let listens = match &socket {
            Some(Self::Unix(socket)) => getsockopt(socket, sockopt::AcceptConn)?,
            Some(Self::Tcp(socket)) => getsockopt(socket, sockopt::AcceptConn)?,
            None => return Ok(None),
        };
        if !listens {
            bail!(Invalid, "the socket of LISTEN_FDS is one connection; set Accept=no in its unit");
        }
        Ok(socket)
    }
}

/// A listening socket. Dropping it removes the file of a Unix socket that we have made.
pub enum Listener {
    /// A Unix socket, with that file.
    Unix(UnixListener, Option<PathBuf>),
    /// A TCP port.
    Tcp(TcpListener),
}

impl Listener {
    /// Starts to listen.
    pub async fn bind(address: &Address) -> Result<Self> {
        match address {
            Address::Unix(path) => bind_unix(path).map(|listener| Self::Unix(listener, Some(path.clone()))),
            Address::Tcp(address) => TcpListener::bind(address).await.map(Self::Tcp).map_err(Into::into),
        }
        .context(|| format!("cannot listen on {address}"))
        .map_err(|error| match error.kind() {
            Kind::NotFound => error.advise("make its folder first"),
            Kind::Denied | Kind::ReadOnly => error.advise("choose a place that you may use"),
            Kind::Busy | Kind::Exists => error.advise("choose another; `nbd stats` shows our exports"),
            _ => error,
        })
    }

    /// Takes over a socket that listens already.
    pub fn adopt(socket: PassedSocket) -> Result<Self> {
        Ok(match socket {
            PassedSocket::Unix(it) => {
                Self::Unix(it.set_nonblocking(true).and_then(|()| UnixListener::from_std(it))?, None)
            }
            PassedSocket::Tcp(it) => Self::Tcp(it.set_nonblocking(true).and_then(|()| TcpListener::from_std(it))?),
        })
    }

    /// Where it listens, with the port that the system chose if 0 was asked for.
    pub fn address(&self) -> Result<Address> {
        Ok(match self {
            Self::Unix(_, Some(path)) => Address::Unix(path.clone()),
            Self::Unix(listener, None) => {
                Address::Unix(listener.local_addr()?.as_pathname().unwrap_or("an abstract socket".as_ref()).into())
            }
            Self::Tcp(listener) => Address::Tcp(listener.local_addr()?),
        })
    }

    pub(super) async fn accept(&self) -> Result<Socket> {
        Ok(match self {
            Self::Unix(listener, _) => {
                let (socket, _) = listener.accept().await?;
                widen_socket(&socket);
                Socket::new(socket.into_std()?)?
            }
            Self::Tcp(listener) => {
                let (socket, _) = listener.accept().await?;
                socket.set_nodelay(true)?;
                setsockopt(&socket, sockopt::KeepAlive, &true)?;
                Socket::new(socket.into_std()?)?
            }
        })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Self::Unix(_, Some(path)) = self {
            let _ = fs::remove_file(path);
        }
    }
}

fn bind_unix(path: &Path) -> Result<UnixListener> {
    if let Some(found) = fs::symlink_metadata(path).unless(Kind::NotFound)? {
        if !found.file_type().is_socket() {
            bail!(Exists, "it exists and is not a socket");
        }
        match std::os::unix::net::UnixStream::connect(path) {
            // Left behind by a server that was killed.
            Err(error) if error.kind() == std::io::ErrorKind::ConnectionRefused => fs::remove_file(path)?,
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => return Err(error.into()),
            _ => bail!(Busy, "another server is using it"),
        }
    }
    // It gets its real name only once it is listening, so a client that sees it can connect.
    let temporary = path.with_file_name(format!(".{}", std::process::id()));
    let (Ok(_), Ok(address)) = (UnixAddr::new(path), UnixAddr::new(&temporary)) else {
        bail!(Invalid, "the path is too long for a socket; 99 bytes always fit");
    };
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let listener = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
    // Linux gives the file the unbound socket's mode, so it is never open to others.
    fchmod(&listener, Mode::S_IRUSR | Mode::S_IWUSR)?;
    socket::bind(listener.as_raw_fd(), &address)?;
    socket::listen(&listener, Backlog::MAXCONN)?;
    fs::hard_link(&temporary, path).and(fs::remove_file(&temporary))?;
    Ok(UnixListener::from_std(listener.into())?)
}
