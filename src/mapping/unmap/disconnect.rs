//! Disconnects a device whose server may have stopped reading.
//!
//! The driver first sends a last message, with the lock that all generic netlink commands of the machine need. If the
//! socket is full it waits until the server reads again, or the socket is shut down.

use std::fs::File;
use std::io;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::mapping::host::Mapping;
use crate::nbd::kernel::{Device, process};
use crate::support::error::{Context, Result, bail};
use crate::support::system::wait_until;

const OPEN_TIME_MAX: Duration = Duration::from_secs(1);
const SEND_TIME_MAX: Duration = Duration::from_millis(500);
const WARN_AFTER: Duration = Duration::from_secs(5);

/// Keeps a device open. The driver gives the number of an open device to no other mapping, even after a disconnect.
pub(super) struct DeviceGuard(JoinHandle<io::Result<File>>);

impl DeviceGuard {
    /// An open can wait behind stalled I/O until the disconnect, so it has a thread. Whoever started that I/O keeps the
    /// device open meanwhile.
    pub fn open(device: Device) -> Self {
        let opening = thread::spawn(move || File::open(device.path()));
        wait_until(OPEN_TIME_MAX, || opening.is_finished());
        Self(opening)
    }

    /// Unlike a drop, this returns only once a disconnected device is closed.
    pub fn close(self) {
        drop(self.0.join());
    }
}

/// The caller must have seen that the device is this mapping's since it took the guard.
pub(super) fn disconnect(mapping: &Mapping, _guard: &DeviceGuard) -> Result<()> {
    let (device, mut since) = (mapping.device, Some(Instant::now()));
    let disconnecting = thread::spawn(move || device.disconnect());
    while !wait_until(SEND_TIME_MAX, || disconnecting.is_finished()) {
        // The next round makes up for a process that is just being replaced.
        let shut_down = shut_down_sockets(mapping);
        if since.take_if(|since| since.elapsed() >= WARN_AFTER).is_some() {
            let cause = shut_down.map_or_else(|error| error.to_string(), |()| "the driver is busy".into());
            tracing::warn!("still waiting for {device} to disconnect: {cause}");
        }
    }
    disconnecting.join().expect("a panic aborts")
}

fn shut_down_sockets(mapping: &Mapping) -> Result<()> {
    let processes = mapping.processes();
    if processes.is_empty() {
        bail!(NotFound, "its server cannot be seen from here; if there is one and it has stopped reading, kill it");
    }
    let shut_down = |pid| {
        process::shut_down_unread_sockets(pid)
            .context(|| format!("cannot shut down the socket of process {pid}"))
            .map_err(|error| error.advise("if that has stopped reading, kill it"))
    };
    processes.into_iter().map(shut_down).fold(Ok(()), Result::and)
}
