//! The stats socket, on which a server sends its sample as JSON to whoever connects. It reads nothing.

use std::fs::{self, File};
use std::io::ErrorKind::{ConnectionRefused, ConnectionReset, NotFound, WouldBlock};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr, setsockopt, sockopt};
use nix::sys::time::{TimeVal, TimeValLike};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixListener;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{sleep, timeout};

use super::Sample;
use crate::support::error::{Context, Result, bail};
use crate::support::limits::MIB;
use crate::support::system::by_short_path;

/// How long each side waits for the other.
const TIMEOUT: Duration = Duration::from_secs(2);
const SAMPLE_BYTES_MAX: u64 = 4 * MIB;

/// A listening stats socket. Dropping it removes the file.
pub struct StatsSocket {
    path: PathBuf,
    task: JoinHandle<()>,
}

impl StatsSocket {
    /// Starts to listen, and replaces any socket of that name. Only the folder's mode keeps other users away.
    pub fn start(folder: &Path, name: &str, sample: impl Fn() -> Sample + 'static) -> Result<Self> {
        let (path, temporary) = (folder.join(name), format!(".{name}"));
        let _ = fs::remove_file(folder.join(&temporary));
        // It is renamed once it listens, since before that it would be taken for a dead server's.
        let listener = by_short_path(folder, &temporary, |path| UnixListener::bind(path))
            .and_then(|listener| fs::rename(folder.join(&temporary), &path).map(|()| listener))
            .context(|| path.display())?;
        let task = spawn_local(async move {
            loop {
                match (listener.accept().await, serde_json::to_vec(&sample())) {
                    (Ok((mut client, _)), Ok(text)) => drop(timeout(TIMEOUT, client.write_all(&text)).await),
                    _ => sleep(TIMEOUT).await,
                }
            }
        });
        Ok(Self { path, task })
    }
}

impl Drop for StatsSocket {
    fn drop(&mut self) {
        self.task.abort();
        let _ = fs::remove_file(&self.path);
    }
}

/// The standard library's `connect` would wait for ever on a stopped server whose backlog is full.
fn connect(path: &str) -> io::Result<File> {
    let client = socket::socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    let limit = TimeVal::seconds(TIMEOUT.as_secs() as i64);
    setsockopt(&client, sockopt::SendTimeout, &limit)?;
    setsockopt(&client, sockopt::ReceiveTimeout, &limit)?;
    socket::connect(client.as_raw_fd(), &UnixAddr::new(path)?)?;
    Ok(client.into())
}

pub(super) fn is_dead(folder: &Path, name: &str) -> bool {
    by_short_path(folder, name, connect).is_err_and(|error| error.kind() == ConnectionRefused)
}

/// Fetches a sample, or returns `None` if no server listens there.
pub fn fetch(folder: &Path, name: &str) -> Result<Option<Sample>> {
    let text =
        by_short_path(folder, name, connect).and_then(|server| io::read_to_string(server.take(SAMPLE_BYTES_MAX)));

    match text {
        Err(error) if [NotFound, ConnectionRefused, ConnectionReset].contains(&error.kind()) => Ok(None),
        Err(error) if error.kind() == WouldBlock => bail!(TimedOut, "its server does not answer within {TIMEOUT:?}"),
        text => Ok(Some(serde_json::from_str(&text?).context(|| "its server's answer cannot be read")?)),
    }
}
