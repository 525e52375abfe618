//! Changing a device's size.
//!
//! Since Linux 6.9 the driver waits for the requests in flight, uninterruptibly and with the lock that all generic
//! netlink commands of the machine need. If their server dies meanwhile, no command can give them another or fail them.
//! So the waiting is done beforehand by `drain_queue`, which holds no such lock. For the moment that remains, requests
//! get a timeout.

use std::fs;
use std::os::unix::process::parent_id;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::netlink::Netlink;
use super::tuning::RESIZE_TIMEOUT_MIN;
use super::{Device, Interface, ioctl};
use crate::support::error::{Context, Result, bail};

/// Long enough for a supervisor to replace a worker that dies just before the resize. During it, none can be replaced.
const REATTACH_TIME_MAX: Duration = Duration::from_secs(5);

/// During a resize, requests may take this many times as long as those before it.
const TIMEOUT_MARGIN: u32 = 4;

/// A change of size.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ResizeParams {
    /// The new size, in bytes.
    pub size: u64,
    /// How the device was set up.
    pub interface: Interface,
    /// Its `pid`. With another, the device is not ours any more.
    pub pid: u32,
    /// Whether its requests have a timeout of the user's.
    pub has_timeout: bool,
    /// How long it waits for a new server, if that is known.
    pub reattach: Option<Duration>,
}

impl Device {
    /// Returns when all requests that are in flight have ended. It can be neither interrupted nor killed.
    pub fn drain_queue(self) -> Result<()> {
        // Storing a limit freezes the queue on every kernel whose resize does.
        const LIMIT: &str = "queue/max_sectors_kb";
        let Some(value) = self.attribute(LIMIT) else { bail!(NotFound, "{self} is gone") };
        Ok(fs::write(self.sysfs(LIMIT), value)?)
    }

    /// Lets the requests in flight end. For a device without a timeout, it gives one that the next requests can meet
    /// with ease, and has set their timers to it. Where sysfs is read-only it can do neither, and the resize waits.
    fn drain_for_resize(self, has_timeout: bool) -> Option<Duration> {
        let mut timeout = RESIZE_TIMEOUT_MIN;
        loop {
            let (has_timer, start) = (!has_timeout && self.set_timer(timeout), Instant::now());
            self.drain_queue().ok().filter(|()| has_timer)?;
            // Under a QoS limit, a full queue can take minutes each time.
            let needed = start.elapsed() * TIMEOUT_MARGIN;
            if needed > timeout {
                timeout = Duration::from_secs(2 * needed.as_secs());
            } else if self.has_timer(timeout) {
                return Some(timeout);
            }
        }
    }

    /// This waits for requests in flight, so it is for a child of the process that serves them.
    pub fn resize(self, ResizeParams { size, interface, pid, has_timeout, reattach }: ResizeParams) -> Result<()> {
        let server = parent_id();
        // Nothing slow may come between the drain and the resize, since a request that stalls there has a timeout.
        let resize = || match (interface, Netlink::open()?, self.drain_for_resize(has_timeout)) {
            _ if parent_id() != server => bail!(NotFound, "its server has ended, and the next may know a newer size"),
            _ if self.pid() != Some(pid) => bail!(NotFound, "it has been disconnected"),
            (Interface::Netlink, Some(netlink), Some(timeout)) => {
                netlink.set_timeouts(self, timeout, reattach.map(|time| time.min(REATTACH_TIME_MAX)))?;
                // One command does both, so that the timeouts are restored even if we are killed.
                let resized = netlink.resize(self, size, Some(Duration::ZERO), reattach);
                resized.inspect_err(|_| drop(netlink.set_timeouts(self, Duration::ZERO, reattach)))
            }
            (Interface::Netlink, Some(netlink), None) => netlink.resize(self, size, None, None),
            _ => ioctl::resize(self, size),
        };
        resize().context(|| format!("cannot resize {self}"))
    }

    /// Writes back and drops the page cache of the device and of each partition. It waits for the device.
    pub fn drop_page_cache(self) -> Result<()> {
        // Opening the device makes the kernel read its partition table again.
        ioctl::flush_buffers(&self.path())?;
        self.nodes().iter().skip(1).map(|node| ioctl::flush_buffers(node)).fold(Ok(()), Result::and)
    }
}
