//! The process that serves a device. Its standard input is the channel to the holder, and its standard output the
//! socket to the kernel.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::ExitStatus;

use bytes::BytesMut;
use futures_util::FutureExt;
use nix::sys::signal::{SigSet, Signal};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::{spawn_blocking, spawn_local};
use tracing::{error, info, warn};

use super::channel::Channel;
use super::folder::{Folder, Record};
use crate::cache::{Mode, Slots};
use crate::disk::Disk;
use crate::error::{Result, bail};
use crate::log;
use crate::protocol::Session;
use crate::server::{Stop, transmit};
use crate::spec::human_size;
use crate::stack::{Config, Stack, event_loop};

/// The holder's first message. Its second is the mapping's [`Record`].
#[derive(Serialize, Deserialize)]
pub(super) struct Order {
    pub config: Config,
    pub log: log::Target,
}

/// The worker's answer, once the image is open.
#[derive(Serialize, Deserialize)]
pub(super) struct Ready {
    pub size: u64,
    pub read_only: bool,
}

/// The exit statuses of a worker that has stored everything.
#[derive(Clone, Copy)]
pub(super) enum Ending {
    /// The kernel has let go of the socket.
    Disconnected = 0,
    /// A signal told it to stop.
    Stopped = 3,
}

impl Ending {
    pub fn of(status: ExitStatus) -> Option<Self> {
        [Self::Disconnected, Self::Stopped].into_iter().find(|ending| status.code() == Some(*ending as i32))
    }
}

/// Runs the worker of the mapping in `folder`, and gives its exit status.
pub fn work(folder: PathBuf) -> Result<i32> {
    nix::sys::prctl::set_name(c"nbd-worker")?;
    let mut holder = Channel::new(io::stdin().as_fd().try_clone_to_owned()?.into());
    let socket = UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?);
    // A library that prints must not reach the kernel.
    nix::unistd::dup2_stdout(File::options().write(true).open("/dev/null")?)?;
    let Some(Order { config, log }) = holder.receive()? else { bail!(Invalid, "only `nbd map` runs this command") };
    let _log = log::start(&log, &config.spec)?;
    let folder = Folder(folder);
    let served = event_loop(serve(&folder, config, socket, holder));
    served.map(|ending| ending as i32).inspect_err(|failure| {
        error!("{failure}");
        let _ = folder.mark_failed(failure);
    })
}

async fn serve(folder: &Folder, config: Config, socket: UnixStream, holder: Channel) -> Result<Ending> {
    let stop = Stop::on_signal()?;
    SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]).thread_unblock()?;
    socket.set_nonblocking(true)?;
    let socket = tokio::net::UnixStream::from_std(socket)?;
    let stack = open(folder, config).await.inspect_err(|error| drop(holder.send(&Err::<Ready, _>(error))))?;
    let (sizes, geometry) = (stack.cache.sizes(), stack.cache.geometry());
    // If the holder is gone then so is the socket's other end, and serving ends at once.
    let _ = holder.send(&Result::<Ready>::Ok(Ready { size: geometry.size, read_only: geometry.read_only }));
    let _ = std::env::set_current_dir("/");
    spawn_local(follow_size(holder, sizes).map(|result| result.unwrap_or_else(|error| warn!("{error}"))));

    transmit(socket, BytesMut::new(), Session::default(), &*stack.cache, stop.clone().wait()).await;
    let ending = if stop.wait().now_or_never().is_some() { Ending::Stopped } else { Ending::Disconnected };
    stack.close().await.map(|()| ending)
}

async fn open(folder: &Folder, mut config: Config) -> Result<Stack> {
    let file = folder.create_dirty_file()?;
    let slots = Slots::in_file(file.try_clone()?, config.cache_bytes).or_else(|error| {
        warn!("no room for dirty pages in {}, so every write waits for the store: {error}", folder.0.display());
        file.set_len(0)?;
        if config.cache_mode != Mode::None {
            config.cache_mode = Mode::Writethrough;
        }
        Slots::anonymous(config.cache_bytes)
    })?;
    // Its lock says that we are alive, up to the very end.
    std::mem::forget(file);
    Stack::open(&config, slots).await
}

/// Keeps the device as large as the image.
async fn follow_size(mut holder: Channel, mut sizes: watch::Receiver<u64>) -> Result<()> {
    let record = spawn_blocking(move || holder.receive::<Record>()).await.map_err(io::Error::from)??;
    let Some(record) = record else { return Ok(()) };
    info!("mapped on {}", record.device);
    while sizes.changed().await.is_ok() {
        let (size, record) = (*sizes.borrow_and_update(), record.clone());
        let resize =
            move || record.is_connected().then(|| record.device.resize(record.interface, &record.cookie, size));
        match spawn_blocking(resize).await.map_err(io::Error::from)? {
            Some(Ok(())) => info!("resized to {}", human_size(size)),
            Some(Err(error)) => warn!("{error}"),
            None => break,
        }
    }
    Ok(())
}
