//! The socket of `nbd serve`, and the loop that accepts clients on it.

use std::cell::Cell;
use std::fmt;
use std::fs;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use bytes::BytesMut;
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr, setsockopt, sockopt};
use nix::sys::stat::{Mode, fchmod};
use tokio::net::{TcpListener, UnixListener};
use tokio::task::JoinSet;
use tracing::warn;

use super::admission::{Admission, ClientSlot};
use super::budget::Budget;
use super::negotiate::negotiate;
use super::socket::{Socket, widen_socket};
use super::stop::{Stop, StopMode};
use super::transmit::transmit_or_abandon;
use crate::disk::Disk;
use crate::support::error::{Context, Kind, Result, bail};
use crate::support::limits::HANDSHAKE_TIME_MAX;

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

/// A listening socket. Dropping it removes a Unix socket's file.
pub enum Listener {
    /// A Unix socket, with its path.
    Unix(UnixListener, PathBuf),
    /// A TCP port.
    Tcp(TcpListener),
}

impl Listener {
    /// Starts to listen.
    pub async fn bind(address: &Address) -> Result<Self> {
        match address {
            Address::Unix(path) => bind_unix(path).map(|listener| Self::Unix(listener, path.clone())),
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

    /// Where it listens, with the port that the system chose if 0 was asked for.
    pub fn address(&self) -> Result<Address> {
        Ok(match self {
            Self::Unix(_, path) => Address::Unix(path.clone()),
            Self::Tcp(listener) => Address::Tcp(listener.local_addr()?),
        })
    }

    /// Serves `disk` under `name` until `stop` fires and all that was started on the disk has ended.
    pub async fn serve(self, name: String, disk: Rc<dyn Disk>, budget: Budget, stop: Stop) {
        let (mut clients, admission) = (JoinSet::new(), Admission::new(budget.limits.private));
        let server = Rc::new(ServerState { name, disk, budget, admission, served: 0.into() });
        loop {
            let accepted = tokio::select! {
                biased;
                () = stop.clone().wait() => break,
                Some(_) = clients.join_next() => continue,
                accepted = self.accept() => accepted,
            };
            match accepted {
                Ok(socket) => match server.admission.admit(&socket) {
                    Ok(slot) => drop(clients.spawn_local(client(socket, slot, server.clone(), stop.clone()))),
                    Err(error) => warn!("refusing a client: {error}"),
                },
                Err(error) => {
                    warn!("cannot accept a client: {error}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        }
        drop(self);
        clients.join_all().await;
    }

    async fn accept(&self) -> Result<Socket> {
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
        if let Self::Unix(_, path) = self {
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

/// What all clients share.
struct ServerState {
    name: String,
    disk: Rc<dyn Disk>,
    budget: Budget,
    admission: Admission,
    /// Counts the connections that have got past their handshake.
    served: Cell<u64>,
}

async fn client(mut socket: Socket, slot: Rc<ClientSlot>, server: Rc<ServerState>, stop: Stop) {
    let ServerState { name, disk, budget, admission, served } = &*server;
    let mut stopped = pin!(async {
        tokio::select! {
            () = stop.wait() => StopMode::Now,
            () = slot.evicted() => StopMode::Abandon,
        }
    });
    let mut input = BytesMut::new();
    let handshake = tokio::time::timeout(HANDSHAKE_TIME_MAX, negotiate(&mut socket, &mut input, name, &**disk));
    let outcome = tokio::select! {
        outcome = handshake => outcome,
        _ = &mut stopped => return,
    };
    let session = match outcome {
        Ok(Ok(Some(session))) => session,
        Ok(Ok(None)) => return,
        Ok(Err(error)) => return warn!("dropping a client: {error}"),
        Err(_) => return warn!("dropping a client: no handshake within {HANDSHAKE_TIME_MAX:?}"),
    };
    served.update(|count| count + 1);
    let number = served.get();
    let is_superseded = || served.get() > number && slot.has_disconnected();
    let mut memory = tokio::select! {
        memory = admission.private_memory() => memory,
        _ = &mut stopped => return,
    };
    // What the client sent while this connection waited must not overwrite what it has since sent on another.
    if is_superseded() {
        return;
    }
    let ending = transmit_or_abandon(socket, input, session, &**disk, budget, stopped, &is_superseded).await;
    if let Err((bytes, requests)) = ending {
        drop(memory.split(memory.num_permits().saturating_sub(bytes as usize)));
        requests.await;
    }
}
