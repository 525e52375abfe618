//! `map`, and the holder that it leaves behind.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::thread;

use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::Pid;
use tracing::{error, info};
use uuid::Uuid;

use super::channel::Channel;
use super::folder::{Folder, Record, StateDir};
use super::hook::Program;
use super::worker::{Ending, Order, Ready};
use crate::error::{Context, Result, bail};
use crate::kernel::{self, BLOCK_BYTES, Connection, Device, Setup, process};
use crate::log;
use crate::protocol::Export;
use crate::server::widen_socket;
use crate::spec::human_size;
use crate::stack::Config;
use crate::store::rados;

/// What `map` is asked for.
pub struct Request {
    /// The image and its cache.
    pub config: Config,
    /// The device to use, or else any free one.
    pub device: Option<Device>,
    /// What to run around snapshots.
    pub hook: Option<Program>,
    /// Where to keep the mapping's state.
    pub state: StateDir,
    /// Where both processes log.
    pub log: log::Target,
}

/// Maps an image, and returns once its device can be used. The process must not have started any thread.
pub fn map(request: Request) -> Result<Device> {
    kernel::require_privilege()?;
    kernel::require_driver()?;
    let (ours, holders) = UnixStream::pair()?;
    if process::daemonize()? {
        drop(ours);
        let caller = Channel::new(holders);
        let result = hold(request, &caller).inspect_err(|error| drop(caller.send(&Err::<Device, _>(error))));
        rados::exit(result.is_err().into());
    }
    drop(holders);
    match Channel::new(ours).receive::<Result<Device>>()? {
        Some(result) => result,
        None => bail!(Io, "the mapping's process died while starting"),
    }
}

fn hold(mut request: Request, caller: &Channel) -> Result<()> {
    // A signal that reached the thread inside the driver would tear the device down.
    SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]).thread_block()?;
    request.config.spec = request.config.spec.in_pool(|| request.config.store.default_pool())?;
    let _log = log::start(&request.log, &request.config.spec)?;
    let cookie = Uuid::new_v4().to_string();
    let (folder, _lock) = request.state.create(&cookie)?;

    let (kernels, workers) = UnixStream::pair()?;
    [&kernels, &workers].into_iter().for_each(widen_socket);
    let (control, workers_control) = UnixStream::pair()?;
    let mut worker = super::helper("worker")
        .arg(&folder.0)
        .stdin(OwnedFd::from(workers_control))
        .stdout(OwnedFd::from(workers))
        .spawn()
        .context(|| "cannot start the worker")?;
    forward_signals(&worker);

    // However this ends, the kernel's socket closes or is in use, and so the worker ends or serves.
    let started = start(&request, &folder, &cookie, kernels, Channel::new(control), worker.id(), caller);
    let status = worker.wait()?;
    if let (Some(hook), Ok(Some(record))) = (&request.hook, folder.record()) {
        hook.thaw(&folder, record.device);
    }
    match Ending::of(status) {
        _ if started.is_err() => folder.remove()?,
        Some(Ending::Disconnected) => folder.remove()?,
        Some(Ending::Stopped) => info!("stopped with everything stored; `nbd unmap` frees the device"),
        None => {
            let lost = human_size(folder.dirty_bytes()?);
            error!("the worker ended ({status}) with {lost} of writes not stored; the device fails until `nbd unmap`");
        }
    }
    started
}

fn forward_signals(worker: &Child) {
    let worker = Pid::from_raw(worker.id() as i32);
    thread::spawn(move || {
        while SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]).wait().is_ok() {
            let _ = kill(worker, Signal::SIGTERM);
        }
    });
}

/// Has the worker open the image, connects the device, and tells the caller. It returns only when a device that was
/// set up by ioctl has ended.
fn start(
    request: &Request,
    folder: &Folder,
    cookie: &str,
    socket: UnixStream,
    mut worker: Channel,
    worker_pid: u32,
    caller: &Channel,
) -> Result<()> {
    worker.send(&Order { config: request.config.clone(), log: request.log.clone(), hook: request.hook.clone() })?;
    let Some(ready) = worker.receive::<Result<Ready>>()? else { bail!(Io, "the worker died while opening the image") };
    let Ready { size, read_only } = ready?;
    if size < BLOCK_BYTES {
        bail!(Invalid, "the image is smaller than one {BLOCK_BYTES}-byte block");
    }
    std::env::set_current_dir("/")?;
    let flags = Export { size, read_only }.kernel_flags();
    let connection = Connection::open(Setup { device: request.device, socket: socket.into(), size, flags, cookie })?;
    let (device, interface) = (connection.device, connection.interface());
    let announce = move || -> Result<()> {
        let store = request.config.store.directory().map(Into::into);
        let (spec, pid) = (request.config.spec.clone(), device.wait_until_ready(size)?);
        let record = Record { spec, store, device, interface, cookie: cookie.into(), pid, worker_pid };
        folder.write_record(&record)?;
        worker.send(&record)?;
        caller.send(&Result::<Device>::Ok(device))
    };
    thread::scope(|scope| {
        let announced = scope.spawn(move || announce().inspect_err(|_| drop(device.disconnect())));
        // This ends with an error whenever the socket closes first, and the worker's end says all about that.
        let _ = connection.run();
        announced.join().expect("a panic aborts")
    })
}
