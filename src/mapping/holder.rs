//! `map` and `attach`, and the holder that they leave behind.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;

use std::process::{Child, Stdio};
use std::thread;

use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::{Pid, dup2_stdin};
use serde::{Deserialize, Serialize};
use tracing::{error, info};
use uuid::Uuid;

use super::attach::Vacancy;
use super::channel::Channel;
use super::folder::{Folder, Record, StateDir, Subject};
use super::hook::Program;
use super::worker::{Ending, Order, Ready};
use super::{HOLDER_VARIABLE, this_program};
use crate::error::{Context, Result, bail};
use crate::kernel::{BLOCK_BYTES, Connection, Device, Setup, Timeouts, process};
use crate::log;
use crate::protocol::Export;
use crate::server::{has_hung_up, widen_socket};
use crate::spec::human_size;
use crate::stack::Config;

/// What a holder is asked for. It may hold a key, so it has no `Debug`.
#[derive(Serialize, Deserialize)]
pub struct Request {
    /// The image and its cache.
    pub config: Config,
    /// Which device.
    pub place: Place,
    /// The cookie for a new device, or else a random one.
    pub cookie: Option<String>,
    /// How long the kernel waits for us.
    pub timeouts: Timeouts,
    /// Whether a new device offers discard.
    pub trim: bool,
    /// What to run around snapshots.
    pub hook: Option<Program>,
    /// Where to keep the mapping's state.
    pub state: StateDir,
    /// Whether the state folder may be gone by the time of an `attach`.
    pub state_is_fleeting: bool,
    /// Where both processes log.
    pub log: log::Target,
}

/// The device that a holder is to serve.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Place {
    /// This free one, or else any.
    New(Option<Device>),
    /// One that has lost its server.
    Attach {
        /// Which.
        device: Device,
        /// Go on even if writes may have been lost.
        force: bool,
    },
}

/// Starts a holder, and returns once its device can be used. Callers of rbd-nbd find a mapping by its process, so
/// that shows `command_line`, which must have no key in it.
pub fn map(request: &Request, command_line: &[OsString]) -> Result<Device> {
    let Some((name, arguments)) = command_line.split_first() else { bail!(Invalid, "the command line is empty") };
    let (ours, holders) = UnixStream::pair()?;
    let mut holder = this_program();
    holder.arg0(name).args(arguments).env(HOLDER_VARIABLE, "1").stdin(OwnedFd::from(holders));
    let mut child = holder.spawn().context(|| "cannot start the mapping's process")?;
    drop(holder);
    let mut channel = Channel::new(ours);
    channel.send(request)?;
    let Some(result) = channel.receive::<Result<Device>>()? else {
        bail!(Io, "the mapping's process died while starting ({})", child.wait()?)
    };
    // A caller that tries again must find the lock and the watch gone.
    result.inspect_err(|_| drop(child.wait()))
}

/// If `map` has started this process as a holder, that is its whole life.
pub fn hold_if_asked() -> Option<Result<()>> {
    let run = || {
        process::become_daemon()?;
        let mut caller = Channel::new(io::stdin().as_fd().try_clone_to_owned()?.into());
        dup2_stdin(std::fs::File::open("/dev/null")?)?;
        let Some(request) = caller.receive()? else { bail!(Invalid, "{HOLDER_VARIABLE} is for `nbd map` to set") };
        let announce = |device| caller.send(&Result::<Device>::Ok(device));
        hold(&request, &announce).inspect_err(|error| drop(caller.send(&Err::<Device, _>(error))))
    };
    std::env::var_os(HOLDER_VARIABLE).map(|_| run())
}

/// Makes this process the holder, on its main thread, until the mapping ends. `announce` is told the device once that
/// can be used.
pub fn hold(request: &Request, announce: &(dyn Fn(Device) -> Result<()> + Sync)) -> Result<()> {
    // A signal that reached the thread inside the driver would tear the device down.
    SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]).thread_block()?;
    let _log = log::start(&request.log, &request.config.spec)?;
    let mut vacancy = match request.place {
        Place::Attach { device, force } => Some(Vacancy::claim(&request.state, device, force)?),
        Place::New(_) => None,
    };
    let inherited = vacancy.as_mut().and_then(|vacancy| vacancy.folder.take());
    let is_new = inherited.is_none();
    let (folder, _lock) = inherited.map_or_else(|| request.state.create(), Ok)?;

    let (kernels, workers) = UnixStream::pair()?;
    [&kernels, &workers].into_iter().for_each(widen_socket);
    let (control, workers_control) = UnixStream::pair()?;
    let mut worker = super::helper("worker")
        .arg(&folder.0)
        .stdin(OwnedFd::from(workers_control))
        .stdout(OwnedFd::from(workers.try_clone()?))
        .stderr(Stdio::inherit())
        .spawn()
        .context(|| "cannot start the worker")?;
    forward_signals(&worker);

    // However this ends, the worker's channel closes or it has its record, and so it ends or serves.
    let start = Start { request, folder: &folder, vacancy, worker: Channel::new(control), worker_pid: worker.id() };
    let started = start.run(kernels, workers, announce);
    let status = worker.wait()?;
    if let Err(error) = started {
        return if is_new { folder.remove().and(Err(error)) } else { Err(error) };
    }
    let Some(record) = folder.record()? else { return Ok(()) };
    request.hook.iter().for_each(|hook| hook.thaw(&folder, record.device));
    match Ending::of(status) {
        Some(_) if record.is_connected() => info!("stopped with everything stored; `attach` goes on, `unmap` ends it"),
        Some(_) => {
            record.device.tidy();
            folder.remove()?;
        }
        None => {
            let lost = human_size(folder.dirty_bytes()?);
            error!("the worker ended ({status}) with {lost} of writes not stored; the device fails until `nbd unmap`");
            bail!(Io, "the worker of {} failed; see the log", record.device);
        }
    }
    Ok(())
}

fn forward_signals(worker: &Child) {
    let worker = Pid::from_raw(worker.id() as i32);
    thread::spawn(move || {
        while SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]).wait().is_ok() {
            let _ = kill(worker, Signal::SIGTERM);
        }
    });
}

struct Start<'a> {
    request: &'a Request,
    folder: &'a Folder,
    vacancy: Option<Vacancy>,
    worker: Channel,
    worker_pid: u32,
}

impl Start<'_> {
    /// Has the worker open the image, connects the device, and tells the caller. For a device that was set up by ioctl
    /// it returns only when that has ended.
    fn run(
        mut self,
        kernels: UnixStream,
        workers: UnixStream,
        announce: &(dyn Fn(Device) -> Result<()> + Sync),
    ) -> Result<()> {
        let Request { config, timeouts, .. } = self.request;
        let ready = self.open_image()?;
        std::env::set_current_dir("/")?;
        let size = ready.size;
        let connection = match (&self.vacancy, self.request.place) {
            (Some(vacancy), _) => {
                vacancy.check(config, &ready)?;
                let connection = Connection::resume(vacancy.device, kernels.into(), *timeouts)?;
                // The kernel drops a socket that it has no place for, and reports success.
                if has_hung_up(&workers) {
                    bail!(Busy, "{} still has a server", vacancy.device);
                }
                connection
            }
            (None, Place::New(device)) => {
                let flags = Export { size, read_only: ready.read_only }.kernel_flags(self.request.trim);
                let cookie = &self.request.cookie.clone().unwrap_or_else(|| Uuid::new_v4().to_string());
                Connection::open(Setup { device, socket: kernels.into(), size, flags, cookie, timeouts: *timeouts })?
            }
            (None, Place::Attach { .. }) => unreachable!("an attach has its vacancy"),
        };
        drop(workers);
        let (device, interface, is_new) = (connection.device, connection.interface(), self.vacancy.is_none());
        let finish = move || -> Result<()> {
            let store = config.store.directory().map(Into::into);
            let record = Record {
                subject: Subject { spec: config.spec.clone(), store, identity: Some(ready.identity) },
                device,
                interface,
                pid: device.wait_until_ready(is_new.then_some(size))?,
                cookie: device.cookie().unwrap_or_default(),
                holder_pid: std::process::id(),
                worker_pid: self.worker_pid,
            };
            self.folder.write_record(&record)?;
            self.worker.send(&record)?;
            if !is_new {
                // The image may have been resized while the device had no server. The worker sees to that.
                let _ = device.wait_until_ready(Some(size));
            }
            // A caller that has gone will look for the device if it comes back.
            announce(device).or_else(|error| if is_new { Err(error) } else { Ok(()) })
        };
        thread::scope(|scope| {
            let finished = scope.spawn(move || finish().inspect_err(|_| drop(is_new.then(|| device.disconnect()))));
            // This ends with an error whenever the socket closes first, and the worker's end says all about that.
            let _ = connection.run();
            finished.join().expect("a panic aborts")
        })
    }

    fn open_image(&mut self) -> Result<Ready> {
        let Request { config, log, hook, state_is_fleeting, .. } = self.request;
        let (config, log, hook) = (config.clone(), log.clone(), hook.clone());
        self.worker.send(&Order { config, log, hook, state_is_fleeting: *state_is_fleeting })?;
        match self.worker.receive::<Result<Ready>>()? {
            None => bail!(Io, "the worker died while opening the image"),
            Some(Ok(ready)) if ready.size < BLOCK_BYTES => {
                bail!(Invalid, "the image is smaller than one {BLOCK_BYTES}-byte block")
            }
            Some(ready) => ready,
        }
    }
}
