//! The settings that we give a device, and taking them back for its next user.

use std::fs;
use std::time::Duration;

use tracing::warn;

use super::netlink::Netlink;
use super::{APPEARANCE_TIME_MAX, Device, UDEV_TIME_MAX};
use crate::system::wait_until;

/// The kernel sends a request again, after the death of the server that had it, only when the request's timer fires.
/// With no timeout that timer does nothing else but log. These are its usual period and ours, in milliseconds.
const USUAL_TIMER: &str = "30000";
const SHORT_TIMER: &str = "2000";
/// How much of the memory that can be dirty, in percent, may wait for one device.
const DIRTY_PERCENT_MAX: u32 = 40;

impl Device {
    /// Shortens the timer of a device that has no timeout. With several sockets, or on a kernel too old for cookies,
    /// the timer may drop a socket all the same, and is left alone.
    pub(super) fn hasten(self, timeout: Duration) {
        if timeout.is_zero() && self.cookie().is_some() && self.attribute("mq/1/nr_tags").is_none() {
            // A container's sysfs may be read-only. A change of server then merely takes longer.
            let _ = fs::write(self.sysfs("queue/io_timeout"), SHORT_TIMER);
        }
    }

    /// Where `vm.dirty_ratio` lets dirty pages take most of the memory, none may be left for the server and the network
    /// to clean them with. This needs Linux 6.2, and leaves machines with the usual ratio alone.
    pub(super) fn cap_dirty_pages(self) {
        let ratio =
            fs::read_to_string("/proc/sys/vm/dirty_ratio").ok().and_then(|text| text.trim().parse::<u32>().ok());
        if let Some(ratio) = ratio.filter(|ratio| *ratio > DIRTY_PERCENT_MAX)
            && !self.is_capped()
        {
            let share = (100 * DIRTY_PERCENT_MAX / ratio).to_string();
            let capped = fs::write(self.sysfs("bdi/strict_limit"), "1")
                .and_then(|()| fs::write(self.sysfs("bdi/max_ratio"), share));
            capped.unwrap_or_else(|error| warn!("vm.dirty_ratio is {ratio}, so {self} may stall when memory is short: cannot limit its share: {error}"));
        }
    }

    fn is_capped(self) -> bool {
        self.attribute("bdi/strict_limit").is_some_and(|flag| flag == "1")
    }

    pub(super) fn is_hastened(self) -> bool {
        self.attribute("queue/io_timeout").is_some_and(|period| period == SHORT_TIMER)
    }

    /// The kernel would leave the short timer and the cap to the device's next user.
    pub(super) fn relax(self) {
        if self.is_capped() {
            let _ = fs::write(self.sysfs("bdi/max_ratio"), "100")
                .and_then(|()| fs::write(self.sysfs("bdi/strict_limit"), "0"));
        }
        if self.is_hastened() {
            let _ = fs::write(self.sysfs("queue/io_timeout"), USUAL_TIMER);
        }
    }

    /// Leaves a device that has been disconnected as its next server expects it, unless somebody has it open.
    ///
    /// Linux 6.12 goes on sending WRITE_ZEROES once any server has offered it, and rbd-nbd quits when it gets one.
    /// Only a new device forgets. The number must not stay vacant, since rbd-nbd lists nothing past a gap.
    pub fn tidy(self) {
        if self.pid().is_some() {
            return;
        }
        self.relax();
        let remembers = || self.attribute("queue/write_zeroes_max_bytes").map(|bytes| bytes != "0");
        let Some(Ok(Some(netlink))) = (remembers() == Some(true)).then(Netlink::open) else { return };
        // udev opens a device for a moment after each change.
        if wait_until(UDEV_TIME_MAX, || self.pid().is_some() || netlink.make_or_remove(self, true).is_ok()) {
            wait_until(APPEARANCE_TIME_MAX, || match remembers() {
                None => netlink.make_or_remove(self, false).is_ok() && remembers().is_some(),
                Some(remembers) => !remembers || self.pid().is_some(),
            });
        }
    }
}
