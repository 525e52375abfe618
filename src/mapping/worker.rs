//! The process that serves a device. Its standard input is the channel to the holder, and its standard output the
//! socket to the kernel.

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::pin::pin;
use std::process::ExitStatus;
use std::rc::Rc;

use bytes::BytesMut;
use futures_util::FutureExt;
use futures_util::future::{FusedFuture, OptionFuture};
use nix::sys::signal::{SigSet, Signal};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::{spawn_blocking, spawn_local};
use tracing::{error, info, warn};

use super::channel::Channel;
use super::folder::{Folder, Record};
use super::hook::{Program, Runner};
use super::label::Label;
use crate::cache::{Mode, Resize, Slots, Tuning};
use crate::disk::{Disk, Geometry};
use crate::error::{Error, Result, bail};
use crate::image::{Hook, Identity};
use crate::kernel::BLOCK_BYTES;
use crate::log;
use crate::protocol::Session;
use crate::server::{Stop, transmit};
use crate::spec::human_size;
use crate::stack::{Config, Stack, event_loop};

/// The holder's first message. Its second is the mapping's [`Record`], and only that lets the worker serve.
#[derive(Serialize, Deserialize)]
pub(super) struct Order {
    pub config: Config,
    pub log: log::Target,
    pub hook: Option<Program>,
    pub state_is_fleeting: bool,
}

/// The worker's answer, once the image is open.
#[derive(Serialize, Deserialize)]
pub(super) struct Ready {
    pub size: u64,
    pub read_only: bool,
    pub identity: Identity,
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
    let Some(order) = holder.receive::<Order>()? else { bail!(Invalid, "only `nbd map` runs this command") };
    let _log = log::start(&order.log, &order.config.spec)?;
    event_loop(live(Folder(folder), order, socket, holder)).map(|ending| ending as i32)
}

async fn live(folder: Folder, order: Order, socket: UnixStream, mut holder: Channel) -> Result<Ending> {
    let stop = Stop::on_signal()?;
    SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]).thread_unblock()?;
    socket.set_nonblocking(true)?;
    let socket = tokio::net::UnixStream::from_std(socket)?;
    let hook = order.hook.map(|program| Runner::new(program, folder.clone()));
    let writes_back = Cell::new(false);
    let opened = Stack::open(&order.config, hook.clone().map(|hook| hook as Rc<dyn Hook>), |tuning| {
        let slots = slots(&folder, tuning, &order.config, order.state_is_fleeting);
        writes_back.set(may_write_back(tuning, &order.config));
        slots
    });
    let stack = opened.await.inspect_err(|error| {
        error!("{error}");
        let _ = holder.send(&Err::<Ready, _>(error));
    })?;
    let (resizes, Geometry { size, read_only, .. }) = (stack.cache.resizes(), stack.cache.geometry());
    let _ = holder.send(&Result::<Ready>::Ok(Ready { size, read_only, identity: stack.identity.clone() }));
    let _ = std::env::set_current_dir("/");
    let Some(record) = spawn_blocking(move || holder.receive::<Record>()).await.map_err(io::Error::from)?? else {
        return stack.close().await.map(|()| Ending::Stopped);
    };

    folder.settle_inheritance()?;
    let worker = Rc::new(Worker { folder, record, hook });
    worker.label(writes_back.get());
    info!("mapped on {}", worker.record.device);
    spawn_local(worker.clone().follow_resizes(size, resizes));
    worker.serve(stack, socket, stop).await.inspect_err(|failure| {
        error!("{failure}");
        let _ = worker.folder.mark_failed(failure);
    })
}

fn may_write_back(tuning: &Tuning, config: &Config) -> bool {
    matches!(tuning.mode, Mode::Auto | Mode::Writeback) && !config.read_only && !config.spec.is_snapshot()
}

/// The place for dirty pages. Only those of answered writes need to outlive us.
fn slots(folder: &Folder, tuning: &mut Tuning, config: &Config, state_is_fleeting: bool) -> Result<Slots> {
    // Its lock says that we are alive, up to the very end.
    let file: &File = Box::leak(folder.create_dirty_file()?.into());
    if state_is_fleeting && tuning.mode == Mode::Auto && may_write_back(tuning, config) {
        info!("writing through; for write-back, set NBD_STATE_DIR to a tmpfs folder that outlives this container");
        tuning.mode = Mode::Writethrough;
    }
    if !may_write_back(tuning, config) {
        return Slots::anonymous(tuning.bytes);
    }
    Slots::in_file(file.try_clone()?, tuning.bytes).or_else(|error| {
        warn!("no room for dirty pages in {}, so every write waits for the store: {error}", folder.0.display());
        file.set_len(0)?;
        tuning.mode = Mode::Writethrough;
        Slots::anonymous(tuning.bytes)
    })
}

/// A worker that has its device.
struct Worker {
    folder: Folder,
    record: Record,
    hook: Option<Rc<Runner>>,
}

impl Worker {
    async fn serve(&self, stack: Stack, socket: tokio::net::UnixStream, stop: Stop) -> Result<Ending> {
        let cache = stack.cache.clone();
        self.hook.iter().for_each(|hook| hook.attach(self.record.device));
        let served = async {
            // Thawing a file system writes to it, so that comes before we stop serving.
            let thaw = async || OptionFuture::from(self.hook.as_ref().map(|hook| hook.retire())).await;
            let stopped = stop.clone().wait().then(|()| thaw()).map(drop);
            transmit(socket, BytesMut::new(), Session::default(), &*cache, stopped, &|| false).await;
            thaw().await;
            let ending = if stop.wait().now_or_never().is_some() { Ending::Stopped } else { Ending::Disconnected };
            stack.close().await.map(|()| ending)
        };
        let mut served = pin!(served);
        let mut fenced = pin!(cache.fenced().map(|fence| self.mark_fenced(&fence)).fuse());
        let ending = loop {
            tokio::select! {
                biased;
                () = &mut fenced => {}
                ending = &mut served => break ending,
            }
        };
        if !fenced.is_terminated() && fenced.now_or_never().is_none() && ending.is_ok() {
            self.label(false);
        }
        ending
    }

    fn mark_fenced(&self, fence: &Error) {
        self.folder.mark_fenced(fence).unwrap_or_else(|error| warn!("cannot record the fence: {error}"));
        self.label(true);
    }

    fn label(&self, needs_folder: bool) {
        let Record { device, subject, .. } = &self.record;
        if self.record.is_connected() {
            let written = Label::write(*device, subject.clone(), needs_folder.then(|| self.folder.0.clone()));
            written.unwrap_or_else(|error| warn!("{error}; `attach` will need the state folder"));
        }
    }

    /// Keeps the device as large as the image.
    async fn follow_resizes(self: Rc<Self>, size: u64, mut resizes: UnboundedReceiver<Resize>) {
        if self.record.device.blocks() != Some(size / BLOCK_BYTES) {
            self.resize(size).await;
        }
        while let Some((size, _followed)) = resizes.recv().await {
            self.resize(size).await;
        }
    }

    async fn resize(&self, size: u64) {
        let record = self.record.clone();
        match spawn_blocking(move || record.is_connected().then(|| record.device.resize(record.interface, size))).await
        {
            Ok(Some(Ok(()))) => info!("resized to {}", human_size(size)),
            Ok(Some(Err(error))) => warn!("{error}"),
            Ok(None) | Err(_) => {}
        }
    }
}
