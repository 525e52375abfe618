//! `map`: connects a free device to a new worker.

use std::thread;
use std::time::Duration;

use tracing::warn;
use uuid::Uuid;

use super::monitor::Supervisor;
use super::socket;
use super::startup::{describe, open, start};
use super::workers::Workers;
use crate::mapping::link;
use crate::mapping::messages::{OpenedImage, Role};
use crate::mapping::request::MapRequest;
use crate::mapping::state::{MappingDir, MappingRecord, Subject};
use crate::mapping::task::{Task, shorten_timer};
use crate::nbd::kernel::{BLOCK_BYTES, Choice, ConnectedDevice, DISCARD_LIMIT_MAX, Device, Setup};
use crate::nbd::protocol::Export;
use crate::store::Lookup;
use crate::support::error::{Result, bail};

const TASK_TIME_MAX: Duration = Duration::from_secs(30);

/// Returns when the mapping has ended.
pub fn connect(
    request: &MapRequest,
    folder: &MappingDir,
    mut workers: Workers,
    device: Choice,
    announce: &(dyn Fn(Device) -> Result<()> + Sync),
) -> Result<()> {
    let (kernels, socket) = socket::pair()?;
    let (mut worker, ready) = open(&mut workers, &socket, Role::First, Lookup::ByName)?;
    let OpenedImage { size, read_only, .. } = ready;
    let set_up = || {
        if size < BLOCK_BYTES {
            bail!(Invalid, "the image is smaller than one {BLOCK_BYTES}-byte block");
        }
        let MapRequest { trim, timeouts, .. } = *request;
        // One WRITE_ZEROES may free space, or write 4 GiB under a single timer. Without it the kernel sends plain
        // writes.
        let zeroes = trim && timeouts.io.is_zero();
        if !zeroes {
            Device::all()?.into_iter().for_each(Device::reset_if_free);
        }
        let flags = Export { size, read_only }.kernel_flags(trim, zeroes);
        let cookie = &request.cookie.clone().unwrap_or_else(|| Uuid::new_v4().to_string());
        link::remove_all_stale().unwrap_or_else(|error| warn!("{error}"));
        ConnectedDevice::open(Setup { device, socket: kernels.into(), size, flags, cookie, timeouts })
    };
    let connection = match set_up() {
        Ok(connection) => connection,
        Err(error) => {
            worker.close();
            return Err(error);
        }
    };
    let (device, interface) = (connection.device, connection.interface());
    let supervise = move || {
        let started = device.wait_until_ready(Some(size)).and_then(|pid| {
            let record = describe(request, ready, device, interface, pid, &worker);
            start(&mut workers, folder, &mut worker, &record)?;
            configure(request, &record)?;
            link::publish(device, &socket);
            announce(device).map(|()| record)
        });
        match started {
            Ok(record) => Supervisor { request, folder, workers, record, socket, deaths: 0 }.run(Some(worker)),
            Err(error) => {
                let _ = device.disconnect();
                worker.close();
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

/// Changes what can be changed only once a new device is being served.
fn configure(request: &MapRequest, record: &MappingRecord) -> Result<()> {
    let (device, Subject { read_only, .. }) = (record.device, &record.subject);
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
        // The kernel starts the timers of 128 requests at once.
        if Task::LimitDiscards(DISCARD_LIMIT_MAX).run(device, TASK_TIME_MAX)? == Some(false) {
            warn!("cannot limit the size of discards in sysfs, so a large one may outlast --io-timeout");
        }
    }
    Ok(())
}
