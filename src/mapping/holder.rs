//! The holder's start: it connects a device or takes one over, and gives it its first worker.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal};
use tracing::warn;
use uuid::Uuid;

use super::attach::Vacancy;
use super::crew::{Crew, Worker};
use super::folder::{Folder, Record, Subject};
use super::orders::{Command, Ready, Role};
use super::request::{MapRequest, Place};
use super::supervisor::Supervisor;
use super::task::{Task, shorten_timer};
use super::{HOLDER_VARIABLE, link, socket, systemd};
use crate::nbd::kernel::{BLOCK_BYTES, Choice, Connection, DISCARD_LIMIT_MAX, Device, Interface, Setup, process};
use crate::nbd::protocol::Export;
use crate::stack::Config;
use crate::store::Lookup;
use crate::support::error::{Result, bail};
use crate::support::limits::MIB;
use crate::support::log;

const TASK_TIME_MAX: Duration = Duration::from_secs(30);

/// Makes this process the holder, on its main thread, until the mapping ends. `announce` is told the device once that
/// can be used.
pub fn supervise(request: &MapRequest, announce: &(dyn Fn(Device) -> Result<()> + Sync)) -> Result<()> {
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
        let name = folder.0.file_name().unwrap_or_default().to_string_lossy();
        let left = systemd::leave_service(&name, &format!("nbd mapping of {}", request.config.spec));
        left.unwrap_or_else(|error| warn!("the mapping will end with the service that started it: {error}"));
    }
    let held = Crew::new(request, &folder).and_then(|crew| match (&vacancy, request.place) {
        (Some(vacancy), _) => take_over(request, &folder, crew, vacancy, announce),
        (None, Place::New(device)) => connect(request, &folder, crew, device, announce),
        (None, Place::Attach { .. }) => unreachable!("its device has been claimed"),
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
    Ok(())
}

/// Changes what can be changed only once a new device is being served.
fn configure(request: &MapRequest, record: &Record) -> Result<()> {
    let (device, Subject { read_only, key_fingerprint, .. }) = (record.device, &record.subject);
    if request.timeouts.io.is_zero() {
        shorten_timer(device, TASK_TIME_MAX);
    }
    if *read_only == Some(true) {
        return Ok(());
    }
    if device.is_read_only() {
        Task::MakeWritable.run(device, TASK_TIME_MAX)?;
        if device.is_read_only() {
            bail!(ReadOnly, "{device} has been left read-only; `blockdev --setrw {device}` undoes that");
        }
    }
    if request.trim && !request.timeouts.io.is_zero() {
        // The kernel starts the timers of 128 requests at once. To discard an encrypted range is to write it.
        let bytes = if key_fingerprint.is_some() { MIB } else { DISCARD_LIMIT_MAX };
        if Task::LimitDiscards(bytes).run(device, TASK_TIME_MAX)? == Some(false) {
            warn!("cannot limit the size of discards in sysfs, so a large one may outlast --io-timeout");
        }
    }
    Ok(())
}

fn describe(
    request: &MapRequest,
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
        read_only: Some(ready.read_only),
    };
    let (cookie, holder_pid) = (device.cookie().unwrap_or_default(), std::process::id());
    Record { subject, device, interface, cookie, pid, holder_pid, worker_pid: worker.pid() }
}

/// `map`.
fn connect(
    request: &MapRequest,
    folder: &Folder,
    mut crew: Crew,
    device: Choice,
    announce: &(dyn Fn(Device) -> Result<()> + Sync),
) -> Result<()> {
    let (kernels, socket) = socket::pair()?;
    let (mut worker, ready) = open(&mut crew, &socket, Role::First, Lookup::ByName)?;
    let Ready { size, read_only, .. } = ready;
    let set_up = || {
        if size < BLOCK_BYTES {
            bail!(Invalid, "the image is smaller than one {BLOCK_BYTES}-byte block");
        }
        let MapRequest { trim, timeouts, .. } = *request;
        // One WRITE_ZEROES may free space, or write 4 GiB under a single timer. Without it the kernel sends plain writes.
        let zeroes = trim && timeouts.io.is_zero();
        if !zeroes {
            Device::all()?.into_iter().for_each(Device::tidy);
        }
        let flags = Export { size, read_only }.kernel_flags(trim, zeroes);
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
            start(&mut crew, folder, &mut worker, &record)?;
            configure(request, &record)?;
            link::publish(device, &socket);
            announce(device).map(|()| record)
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
    request: &MapRequest,
    folder: &Folder,
    mut crew: Crew,
    vacancy: &Vacancy,
    announce: &dyn Fn(Device) -> Result<()>,
) -> Result<()> {
    let Vacancy { device, force, read_only, .. } = *vacancy;
    (crew.device, crew.read_only) = (Some(device), read_only);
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
            link::publish(device, &socket);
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
