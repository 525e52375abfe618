//! The process that serves a device. Its standard input is the channel to the holder, and its standard output the
//! socket to the kernel.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::rc::Rc;

use bytes::BytesMut;
use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use nix::sys::signal::{SigSet, Signal};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::{spawn_blocking, spawn_local};
use tracing::{error, info, warn};

use super::channel::Channel;
use super::folder::{Folder, Record};
use super::hook::{Program, Runner};
use crate::cache::{Mode, Resize, Slots, Tuning};
use crate::disk::Disk;
use crate::error::{Result, bail};
use crate::image::Hook;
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
    pub hook: Option<Program>,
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
    let Some(Order { config, log, hook }) = holder.receive()? else {
        bail!(Invalid, "only `nbd map` runs this command")
    };
    let _log = log::start(&log, &config.spec)?;
    let folder = Folder(folder);
    let served =
        event_loop(serve(&folder, &config, hook.map(|program| Runner::new(program, folder.clone())), socket, holder));
    served.map(|ending| ending as i32).inspect_err(|failure| {
        error!("{failure}");
        let _ = folder.mark_failed(failure);
    })
}

async fn serve(
    folder: &Folder,
    config: &Config,
    hook: Option<Rc<Runner>>,
    socket: UnixStream,
    holder: Channel,
) -> Result<Ending> {
    let stop = Stop::on_signal()?;
    SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]).thread_unblock()?;
    socket.set_nonblocking(true)?;
    let socket = tokio::net::UnixStream::from_std(socket)?;
    let opened = Stack::open(config, hook.clone().map(|hook| hook as Rc<dyn Hook>), |tuning| slots(folder, tuning));
    let stack = opened.await.inspect_err(|error| drop(holder.send(&Err::<Ready, _>(error))))?;
    let (resizes, geometry) = (stack.cache.resizes(), stack.cache.geometry());
    // If the holder is gone then so is the socket's other end, and serving ends at once.
    let _ = holder.send(&Result::<Ready>::Ok(Ready { size: geometry.size, read_only: geometry.read_only }));
    let _ = std::env::set_current_dir("/");
    spawn_local(
        follow_device(holder, hook.clone(), resizes).map(|result| result.unwrap_or_else(|error| warn!("{error}"))),
    );

    // Thawing a file system writes to it, so that comes before we stop serving.
    let thaw = async || OptionFuture::from(hook.as_ref().map(|hook| hook.retire())).await;
    let stopped = stop.clone().wait().then(|()| thaw()).map(drop);
    transmit(socket, BytesMut::new(), Session::default(), &*stack.cache, stopped, &|| false).await;
    thaw().await;
    let ending = if stop.wait().now_or_never().is_some() { Ending::Stopped } else { Ending::Disconnected };
    stack.close().await.map(|()| ending)
}

fn slots(folder: &Folder, tuning: &mut Tuning) -> Result<Slots> {
    let file = folder.create_dirty_file()?;
    let slots = Slots::in_file(file.try_clone()?, tuning.bytes).or_else(|error| {
        warn!("no room for dirty pages in {}, so every write waits for the store: {error}", folder.0.display());
        file.set_len(0)?;
        if tuning.mode != Mode::None {
            tuning.mode = Mode::Writethrough;
        }
        Slots::anonymous(tuning.bytes)
    })?;
    // Its lock says that we are alive, up to the very end.
    std::mem::forget(file);
    Ok(slots)
}

/// Learns which device is ours, and keeps it as large as the image.
async fn follow_device(
    mut holder: Channel,
    hook: Option<Rc<Runner>>,
    mut resizes: UnboundedReceiver<Resize>,
) -> Result<()> {
    let record = spawn_blocking(move || holder.receive::<Record>()).await.map_err(io::Error::from)??;
    let Some(record) = record else { return Ok(()) };
    info!("mapped on {}", record.device);
    hook.inspect(|hook| hook.attach(record.device));
    while let Some((size, _followed)) = resizes.recv().await {
        let record = record.clone();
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
