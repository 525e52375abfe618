//! Finishes an `unmap` later, for callers of rbd-nbd, which may ask only once.
//!
//! The driver could disconnect the device at its last close. But the kubelet reuses a mapping that it finds, and opens
//! and closes it several times before it mounts it, by when the device could show another image. So a process waits
//! until the device has been idle for a while.

use std::ffi::OsString;
use std::thread::sleep;
use std::time::{Duration, Instant};

use tracing::{info, warn};

use super::host::{Host, Target};
use super::task::Task;
use super::{systemd, unmap};
use crate::nbd::kernel::{Device, process};
use crate::support::error::{Context, Result};
use crate::support::log;

const COMMAND: &str = "unmap-when-idle";
const IDLE_TIME: Duration = Duration::from_secs(10);
const POLL_PERIOD: Duration = Duration::from_secs(1);

/// Leaves a process behind that ends the device's present mapping, unless there is one already.
pub(super) fn defer(host: &Host, device: Device) -> Result<()> {
    let Some(pid) = device.pid() else { return Ok(()) };
    let arguments: [OsString; 4] =
        [device.path().into(), pid.to_string().into(), "--state-dir".into(), host.state.0.clone().into()];
    let is_waiting = |other| process::command_line(other).get(2..) == Some(&arguments);
    if !process::all()?.into_iter().any(is_waiting) {
        let mut helper = super::helper(super::THIS_BINARY, COMMAND);
        helper.args(&arguments).current_dir("/").spawn().context(|| "cannot start a process")?;
    }
    Ok(())
}

/// The work of that process. `pid` is what sysfs says of the mapping.
pub fn unmap_when_idle(host: &Host, device: Device, pid: u32, patience: Duration) -> Result<()> {
    process::become_daemon()?;
    let (target, cookie) = (Target::Device(device), device.cookie());
    let is_mapped = || device.pid() == Some(pid) && device.cookie() == cookie;
    let subject = host.find(&target)?.subject;
    let _log = subject.map(|subject| log::start(&log::Destination::System, &subject.spec)).transpose()?;
    systemd::leave_service("unmap", &format!("nbd unmap of {device}")).unwrap_or_else(|error| warn!("{error}"));
    let mut idle_since = None;
    while is_mapped() {
        let server = || host.find(&target).ok()?.server();
        if device.is_claimed() || !device.users(server()).is_empty() {
            idle_since = None;
        } else if idle_since.is_none() {
            // The idle time must not pass while the store is stalled, and a new user with it.
            let _ = Task::Sync.finish(device);
            idle_since = Some(Instant::now());
        } else if idle_since.take_if(|since| since.elapsed() >= IDLE_TIME).is_some() && is_mapped() {
            match unmap(host, &target, false, patience).map(|unmapped| unmapped.warning()) {
                Ok(None) => info!("unmapped {device}, which its last user has left"),
                Ok(Some(warning)) => warn!("{warning}"),
                Err(error) => warn!("{error}"),
            }
        }
        sleep(POLL_PERIOD);
    }
    Ok(())
}
