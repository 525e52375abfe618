//! Finishes an `unmap` later, for callers of rbd-nbd, which may ask only once.
//!
//! The driver could disconnect the device at its last close. But the kubelet reuses a mapping that it finds, and opens
//! and closes it several times before it mounts it, by when the device could show another image. So a process waits
//! until the device has been idle for a while. The kubelet may still find the mapping just as it ends, so the process
//! then keeps the device's number from being reused, and such a late caller gets I/O errors.

use std::ffi::OsString;
use std::thread::sleep;
use std::time::{Duration, Instant};

use tracing::{error, info, warn};

use super::disconnect::DeviceGuard;
use super::end_and_then;
use crate::mapping::host::{Host, Mapping, Target};
use crate::mapping::spawn::{THIS_BINARY, hidden_command};
use crate::mapping::state::Label;
use crate::mapping::task::Task;
use crate::mapping::{link, systemd};
use crate::nbd::kernel::{Device, process};
use crate::support::error::{Context, Result};
use crate::support::log::{self, RateLimitedLog};

const COMMAND: &str = "unmap-when-idle";
const IDLE_TIME: Duration = Duration::from_secs(10);
/// How long the device's number stays out of use after the unmap.
const RESERVE_TIME: Duration = Duration::from_secs(120);
const POLL_PERIOD: Duration = Duration::from_secs(1);

/// Leaves a process behind that ends the mapping, unless there is one already.
pub(super) fn defer(host: &Host, mapping: &Mapping) -> Result<()> {
    let Mapping { device, pid, .. } = mapping;
    let arguments: [OsString; 4] =
        [device.path().into(), pid.to_string().into(), "--state-dir".into(), host.state.0.clone().into()];
    let is_waiting = |other| process::command_line(other).get(2..) == Some(&arguments);
    if !process::all()?.into_iter().any(is_waiting) {
        let mut helper = hidden_command(THIS_BINARY, COMMAND);
        helper.args(&arguments).current_dir("/").spawn().context(|| "cannot start a process")?;
    }
    Ok(())
}

/// The work of that process. `pid` is what sysfs says of the mapping.
pub fn unmap_when_idle(host: &Host, device: Device, pid: u32, drain_timeout: Duration) -> Result<()> {
    // This closes every descriptor, so it comes before the log.
    let found = process::become_daemon().and_then(|()| host.find(&Target::Device(device)));
    let spec = found.as_ref().ok().and_then(|mapping| Some(mapping.subject.as_ref()?.spec.clone()));
    let _log = log::start(&log::Destination::System, &spec.map_or_else(|| "unknown".parse(), Ok)?)?;
    found.inspect_err(|error| error!("cannot wait for the last user of {device}: {error}"))?;
    systemd::leave_service("unmap", &format!("nbd unmap of {device}")).unwrap_or_else(|error| warn!("{error}"));
    if let Some(guard) = wait_and_unmap(host, device, pid, drain_timeout) {
        Label::remove(device);
        sleep(RESERVE_TIME);
        guard.close();
        device.reset_if_free();
        link::refresh(device);
    }
    Ok(())
}

/// Returns when the mapping has ended. If it was this process that ended it, the device is still open.
fn wait_and_unmap(host: &Host, device: Device, pid: u32, drain_timeout: Duration) -> Option<DeviceGuard> {
    let (target, cookie, failures) = (Target::Device(device), device.cookie(), RateLimitedLog::default());
    let is_mapped = || device.pid() == Some(pid) && device.cookie() == cookie;
    let (mut idle_since, mut guard) = (None, None);
    while guard.is_none() && is_mapped() {
        let server = || host.find(&target).ok()?.server();
        if device.is_claimed() || !device.users(server()).is_empty() {
            idle_since = None;
        } else if idle_since.is_none() {
            // The idle time must not pass while the store is stalled, and a new user with it. After a failure the
            // unmap decides whether any write is at risk.
            Task::Sync.finish(device).unwrap_or_else(|error| failures.warn(format!("cannot flush {device}: {error}")));
            idle_since = Some(Instant::now());
        } else if idle_since.take_if(|since| since.elapsed() >= IDLE_TIME).is_some() {
            let unmapped = match host.find(&target) {
                _ if !is_mapped() => break,
                found => found.and_then(|found| end_and_then(&found, false, drain_timeout, |open| guard = Some(open))),
            };
            match unmapped.map(|unmapped| unmapped.warning()) {
                Ok(None) => info!("unmapped {device}, which its last user has left"),
                Ok(Some(warning)) => warn!("{warning}"),
                Err(error) => failures.warn(error),
            }
            continue;
        }
        sleep(POLL_PERIOD);
    }
    guard
}
