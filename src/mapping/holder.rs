//! `map` and `attach`, and the holder that they leave behind.

use std::ffi::OsString;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::sync::{Mutex, MutexGuard};
use std::{io, thread};

use nix::sys::signal::{SigSet, Signal};
use nix::unistd::dup2_stdin;
use serde::{Deserialize, Serialize};
use tracing::warn;
use uuid::Uuid;

use super::attach::Vacancy;
use super::channel::Channel;
use super::crew::{Crew, Worker};
use super::folder::{Folder, Record, StateDir, Subject};
use super::hook::Program;
use super::orders::{Command, Ready, Role};
use super::supervisor::Supervisor;
use super::{HOLDER_VARIABLE, THIS_BINARY, link, socket, systemd, untied};
use crate::crypt::Encryption;
use crate::error::{Context, Result, bail};
use crate::image::Lookup;
use crate::kernel::{self, BLOCK_BYTES, Connection, Device, Interface, Setup, Timeouts, process};
use crate::log;
use crate::protocol::Export;
use crate::stack::Config;

/// What a holder is asked for. It may hold a key, so it has no `Debug`.
#[derive(Serialize, Deserialize)]
pub struct Request {
    /// The image and its cache.
    pub config: Config,
    /// If the image is to be decrypted. The key replaces the passphrase as soon as a worker has found it.
    pub encryption: Mutex<Option<Encryption>>,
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

impl Request {
    pub(super) fn encryption(&self) -> MutexGuard<'_, Option<Encryption>> {
        self.encryption.lock().expect("a panic aborts")
    }

    /// For any free device, with the defaults of `map`.
    pub fn plain(config: Config, state: StateDir, log: log::Target) -> Self {
        let (place, timeouts) = (Place::New(None), Timeouts::default());
        Self {
            config,
            encryption: None.into(),
            place,
            cookie: None,
            timeouts,
            trim: true,
            hook: None,
            state,
            state_is_fleeting: false,
            log,
        }
    }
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
    let mut holder = untied(THIS_BINARY);
    holder.arg0(name).args(arguments).env(HOLDER_VARIABLE, "1").stdin(OwnedFd::from(holders));
    let mut child = holder.spawn().context(|| "cannot start the mapping's process")?;
    drop(holder);
    let mut channel = Channel::new(ours);
    channel.send(request)?;
    let Some(result) = channel.receive::<Result<Device>>()? else {
        bail!(Io, "the mapping's process died while starting ({})", child.wait()?)
    };
    // A caller that tries again must find the lock and the watch gone.
    result.inspect_err(|_| drop(child.wait())).inspect(|device| device.scan())
}

/// The same for a command other than `map`. The holder shows the command line that `map` would have had.
pub fn map_on_behalf(request: &Request) -> Result<Device> {
    kernel::require_driver(None, None)?;
    map(request, &["nbd".into(), "map".into(), request.config.spec.to_string().into()])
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
    let protection = process::shield_from_memory_pressure();
    let _log = log::start(&request.log, &request.config.spec)?;
    protection.unwrap_or_else(|error| warn!("{error}; the device may stall when memory is short"));
    let mut vacancy = match request.place {
        Place::Attach { device, force } => Some(Vacancy::claim(&request.state, &request.config, device, force)?),
        Place::New(_) => None,
    };
    let inherited = vacancy.as_mut().and_then(|vacancy| vacancy.folder.take());
    let is_new = inherited.is_none();
    let (folder, _lock) = inherited.map_or_else(|| request.state.create(), Ok)?;
    match &vacancy {
        Some(vacancy) if is_new => folder.restart_line(vacancy.clients.clone())?,
        _ => folder.mark_ending(false)?,
    }
    if std::env::var_os(HOLDER_VARIABLE).is_some() {
        let left = systemd::leave_service(&folder, &request.config.spec);
        left.unwrap_or_else(|error| warn!("the mapping will end with the service that started it: {error}"));
    }
    let held = Crew::new(request, &folder).and_then(|crew| match &vacancy {
        Some(vacancy) => take_over(request, &folder, crew, vacancy, announce),
        None => connect(request, &folder, crew, announce),
    });
    if is_new && matches!(folder.record(), Ok(None)) {
        folder.remove()?;
    }
    held
}

/// Starts a worker, and waits until it has opened the image.
fn open(crew: &mut Crew, socket: &UnixStream, role: Role, lookup: Lookup) -> Result<(Worker, Ready)> {
    let mut worker = crew.spawn(&crew.program, socket, role, lookup)?;
    let ready = crew.opened(&mut worker)?.expect("only a relief answers before it has the image");
    let _ = std::env::set_current_dir("/");
    Ok((worker, ready))
}

/// Has the worker serve, and waits until it does.
fn start(crew: &mut Crew, folder: &Folder, worker: &mut Worker, record: &Record) -> Result<()> {
    folder.write_record(record)?;
    worker.tell(&Command::Serve(record.clone().into()));
    crew.answer(worker)?.or_else(|status| bail!(Io, "the worker ended at once ({status}); see the log"))?;
    link::publish(record.device).unwrap_or_else(|error| warn!("{error}"));
    Ok(())
}

fn describe(
    request: &Request,
    ready: Ready,
    device: Device,
    interface: Interface,
    pid: u32,
    worker: &Worker,
) -> Record {
    let Config { spec, store, .. } = &request.config;
    let subject = Subject {
        spec: spec.clone(),
        store: store.directory().map(Into::into),
        identity: Some(ready.identity),
        key_fingerprint: ready.key.map(|key| key.fingerprint),
    };
    let (cookie, holder_pid) = (device.cookie().unwrap_or_default(), std::process::id());
    Record { subject, device, interface, cookie, pid, holder_pid, worker_pid: worker.pid() }
}

/// `map`.
fn connect(
    request: &Request,
    folder: &Folder,
    mut crew: Crew,
    announce: &(dyn Fn(Device) -> Result<()> + Sync),
) -> Result<()> {
    let (kernels, socket) = socket::pair()?;
    let (mut worker, ready) = open(&mut crew, &socket, Role::First, Lookup::ByName)?;
    let Ready { size, read_only, .. } = ready;
    let set_up = || {
        if size < BLOCK_BYTES {
            bail!(Invalid, "the image is smaller than one {BLOCK_BYTES}-byte block");
        }
        let device = if let Place::New(device) = request.place { device } else { None };
        let (flags, timeouts) = (Export { size, read_only }.kernel_flags(request.trim), request.timeouts);
        let cookie = &request.cookie.clone().unwrap_or_else(|| Uuid::new_v4().to_string());
        link::sweep_all().unwrap_or_else(|error| warn!("{error}"));
        Connection::open(Setup { device, socket: kernels.into(), size, flags, cookie, timeouts })
    };
    let connection = match set_up() {
        Ok(connection) => connection,
        Err(error) => {
            worker.dismiss();
            return Err(error);
        }
    };
    let (device, interface) = (connection.device, connection.interface());
    let supervise = move || {
        let started = device.wait_until_ready(Some(size)).and_then(|pid| {
            let record = describe(request, ready, device, interface, pid, &worker);
            start(&mut crew, folder, &mut worker, &record).and_then(|()| announce(device)).map(|()| record)
        });
        match started {
            Ok(record) => Supervisor { request, folder, crew, record, socket, deaths: 0 }.run(worker),
            Err(error) => {
                let _ = device.disconnect();
                worker.dismiss();
                folder.remove().and(Err(error))
            }
        }
    };
    let span = tracing::Span::current();
    thread::scope(|scope| {
        let supervised = scope.spawn(|| span.in_scope(supervise));
        // This ends with an error whenever the socket closes first, and the worker's end says all about that.
        let _ = connection.run();
        supervised.join().expect("a panic aborts")
    })
}

/// `attach`.
fn take_over(
    request: &Request,
    folder: &Folder,
    mut crew: Crew,
    vacancy: &Vacancy,
    announce: &dyn Fn(Device) -> Result<()>,
) -> Result<()> {
    let Vacancy { device, force, .. } = *vacancy;
    crew.device = Some(device);
    // This shows that there is no other server before we touch the image, and stops the kernel's countdown.
    let socket = socket::reconnect(device, request.timeouts)?;
    let started =
        open(&mut crew, &socket, Role::Heir { force }, vacancy.lookup.clone()).and_then(|(mut worker, ready)| {
            let size = ready.size;
            let started =
                vacancy.check(&request.config.spec, &ready).and(device.wait_until_ready(None)).and_then(|pid| {
                    let record = describe(request, ready, device, Interface::Netlink, pid, &worker);
                    start(&mut crew, folder, &mut worker, &record).map(|()| record)
                });
            match started {
                Ok(record) => Ok((worker, record, size)),
                Err(error) => {
                    worker.dismiss();
                    Err(error)
                }
            }
        });
    match started {
        Ok((worker, record, size)) => {
            // The worker is resizing the device if need be. A caller that has gone will look for it if it comes back.
            let _ = (device.wait_until_ready(Some(size)), announce(device));
            Supervisor { request, folder, crew, record, socket, deaths: 0 }.run(worker)
        }
        Err(error) => {
            let _ = socket.shutdown(Shutdown::Both);
            socket::abandon(device, request.timeouts);
            Err(error)
        }
    }
}
