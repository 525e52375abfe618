//! `unmap` and `detach`: drain a device, end its server, and wait until the image is closed.
//!
//! These run in the caller's process, and work on our mappings, on rbd-nbd's and on those whose server has died.
//! `drain` flushes the device and refuses to give up writes, `disconnect` ends the connection, and `deferred` does both
//! later for a device that is still in use. They signal a mapping's processes and remove its folder, but never open an
//! image.

mod deferred;
mod detach;
mod disconnect;
mod drain;

pub use deferred::unmap_when_idle;
pub use detach::detach;

use std::time::Duration;

use nix::sys::signal::Signal;

use self::deferred::defer;
use self::disconnect::{DeviceGuard, disconnect};
use self::drain::Drain;
use crate::mapping::container::leave_container;
use crate::mapping::host::{Host, Mapping, ServedBy, Target};
use crate::mapping::link;
use crate::mapping::state::{MappingDir, MappingRecord};
use crate::nbd::kernel::{self, Device};
use crate::support::error::{Context, Kind, Result, bail};
use crate::support::system::wait_until;

/// How long a server gets to end after a drain that failed, and after being killed.
const EXIT_GRACE: Duration = Duration::from_secs(2);

/// How an unmapping went.
pub struct Unmapped {
    /// The device, which is disconnected now.
    pub device: Device,
    /// What the user should know about writes that were given up.
    pub loss: Option<String>,
}

impl Unmapped {
    /// The same as a sentence.
    pub fn warning(&self) -> Option<String> {
        self.loss.as_ref().map(|loss| format!("{} is unmapped, but {loss}", self.device))
    }
}

/// Ends a mapping. Unless `force` is given, a device that is in use or cannot be drained within `drain_timeout` stays.
pub fn unmap(host: &Host, target: &Target, force: bool, drain_timeout: Duration) -> Result<Unmapped> {
    kernel::require_privilege()?;
    end(&host.find(target)?, force, drain_timeout)
}

/// `unmap` for callers of rbd-nbd: a free device is no error, and a mapping that cannot end now does so by itself
/// later. It gives what the user should know.
pub fn unmap_or_defer(host: &Host, target: &Target, drain_timeout: Duration) -> Result<Option<String>> {
    kernel::require_privilege()?;
    let mapping = match (host.find(target), target) {
        (Err(error), Target::Device(device)) if error.kind() == Kind::NotFound && device.exists() => return Ok(None),
        (found, _) => found?,
    };
    let device = mapping.device;
    if mapping.is_connected() && device.is_claimed() {
        let users = device.describe_users(mapping.server());
        defer(host, &mapping)?;
        return Ok(Some(format!("{device} will be unmapped when its last user has left: {users}")));
    }
    match end(&mapping, false, drain_timeout) {
        Ok(unmapped) => Ok(unmapped.warning()),
        Err(error) if error.kind() == Kind::Busy && mapping.server().is_some() => {
            defer(host, &mapping).and(Err(error.advise("otherwise it is unmapped as soon as that is safe")))
        }
        Err(error) => Err(error),
    }
}

fn check_unclaimed(mapping: &Mapping) -> Result<()> {
    let device = mapping.device;
    if device.is_claimed() {
        let users = device.describe_users(mapping.server());
        bail!(Busy, "{device} is mounted or in use: {users}; unmount it first, or give --force");
    }
    Ok(())
}

fn end(mapping: &Mapping, force: bool, drain_timeout: Duration) -> Result<Unmapped> {
    end_and_then(mapping, force, drain_timeout, DeviceGuard::close)
}

/// Ends a mapping. If it is this call that disconnects the device, `release` decides when its number becomes free.
fn end_and_then(
    mapping: &Mapping,
    force: bool,
    drain_timeout: Duration,
    release: impl FnOnce(DeviceGuard),
) -> Result<Unmapped> {
    // Opening and closing the device may wait for it.
    leave_container();
    let device = mapping.device;
    let (mut drain, was_in_use) = (Drain::Done, force && mapping.is_connected() && device.is_claimed());
    if mapping.is_connected() {
        if !force {
            check_unclaimed(mapping)?;
        }
        drain = Drain::run(mapping, drain_timeout)?;
        if !force {
            drain.check(mapping, drain_timeout).context(|| format!("{device} stays mapped"))?;
        }
        // Another `unmap` may free the device for another image at any time, except while we have it open.
        let guard = mapping.is_connected().then(|| DeviceGuard::open(device));
        if let Some(guard) = guard.filter(|_| mapping.is_connected()) {
            if !force && matches!(drain, Drain::Done) {
                check_unclaimed(mapping)?;
            }
            let folder = if let ServedBy::Ours(folder, _) = &mapping.served_by { Some(folder) } else { None };
            folder.map(|folder| folder.mark_ending(true)).transpose()?;
            disconnect(mapping, &guard).inspect_err(|_| drop(folder.map(|folder| folder.mark_ending(false))))?;
            // A /dev that we cannot change is no reason to fail.
            let _ = link::remove(device);
            release(guard);
        }
    }
    let mut loss = matches!(drain, Drain::Failed | Drain::TimedOut).then(|| "its last flush failed".to_owned());
    if was_in_use {
        loss.get_or_insert("it was mounted or in use, so whatever its user had not synced is lost".into());
    }
    let has_ended = |time| wait_until(time, || !mapping.has_process());
    if !has_ended(if force && matches!(drain, Drain::Failed | Drain::TimedOut) {
        EXIT_GRACE
    } else {
        drain_timeout.max(EXIT_GRACE)
    }) {
        // Another's server keeps its dirty data in memory, and may yet store it.
        let may_kill = force && matches!(mapping.served_by, ServedBy::Ours(..));
        if !(may_kill && mapping.signal(Signal::SIGKILL).is_ok() && has_ended(EXIT_GRACE)) {
            match mapping.served_by {
                ServedBy::Process(_) if force => return Ok(Unmapped { device, loss }),
                ServedBy::Process(pid) => {
                    bail!(TimedOut, "{device} is disconnected, but its server, {pid}, is still there")
                }
                _ => bail!(
                    TimedOut,
                    "{device} is disconnected, but its worker is still waiting for the store; run this again, or give --force"
                ),
            }
        }
    }
    device.reset_if_free();
    link::refresh(device);
    if let ServedBy::Ours(folder, record) = &mapping.served_by {
        let failure = loss_in(folder, record);
        folder.remove()?;
        if let Some(failure) = failure.as_ref().filter(|_| !force) {
            bail!(Io, "{device} is unmapped, but {failure}");
        }
        loss = failure.or(loss);
    }
    Ok(Unmapped { device, loss })
}

fn loss_in(folder: &MappingDir, record: &MappingRecord) -> Option<String> {
    match folder.dirty_bytes() {
        Ok(0) => folder.failure(),
        Ok(bytes) if record.commit.is_some() => Some(format!(
            "{bytes} bytes of writes were not stored; the next `map` on this node replays those that were flushed"
        )),
        Ok(bytes) => Some(format!("{bytes} bytes of writes were lost")),
        Err(error) => Some(format!("writes may have been lost: {error}")),
    }
}
