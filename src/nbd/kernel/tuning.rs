//! The settings that we give a device, and taking them back for its next user.

use std::fs;
use std::time::Duration;

use tracing::warn;

use super::netlink::Netlink;
use super::{APPEARANCE_TIME_MAX, Device, UDEV_TIME_MAX};
use crate::support::error::Result;
use crate::support::limits::MIB;
use crate::support::system::wait_until;

/// The kernel sends a request again, after the death of the server that had it, only when the request's timer fires.
/// With no timeout that timer does nothing else but log. These are its usual period and ours.
const USUAL_TIMER: Duration = Duration::from_secs(30);
const SHORT_TIMER: Duration = Duration::from_secs(2);
const TIMER: &str = "queue/io_timeout";
/// How much of the memory that can be dirty, in percent, may wait for one device.
const DIRTY_PERCENT_MAX: u32 = 40;
/// The shortest timeout of requests while the driver changes a device's size.
pub(super) const RESIZE_TIMEOUT_MIN: Duration = Duration::from_secs(60);
/// No limit that we set for discards is larger.
pub const DISCARD_LIMIT_MAX: u64 = 32 * MIB;

impl Device {
    /// Whether a timer that fires is harmless if the device has no timeout. With several sockets, or on a kernel too
    /// old for cookies, it may drop a socket all the same.
    fn may_set_timer(self) -> bool {
        self.cookie().is_some() && self.attribute("mq/1/nr_tags").is_none()
    }

    /// Sets the timer for the next requests of a device that has no timeout. False if it cannot, as where sysfs is
    /// read-only. Linux 6.12 first waits for the requests in flight, and that wait cannot be killed.
    pub(super) fn set_timer(self, period: Duration) -> bool {
        self.may_set_timer() && fs::write(self.sysfs(TIMER), period.as_millis().to_string()).is_ok()
    }

    pub(super) fn has_timer(self, period: Duration) -> bool {
        self.attribute(TIMER) == Some(period.as_millis().to_string())
    }

    /// Whether `shorten_timer` has anything to do.
    pub fn can_shorten_timer(self) -> bool {
        self.may_set_timer() && !self.has_short_timer()
    }

    /// For a device that has no timeout. Where this fails, a change of server merely takes longer. It may wait for the
    /// requests in flight, so a process that has the device's socket must not call it.
    pub fn shorten_timer(self) {
        self.set_timer(SHORT_TIMER);
    }

    /// Has the kernel cut discards into requests of this size. It waits for the requests in flight.
    pub fn limit_discards(self, bytes: u64) -> Result<()> {
        Ok(fs::write(self.sysfs("queue/discard_max_bytes"), bytes.to_string())?)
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

    pub(super) fn has_short_timer(self) -> bool {
        self.has_timer(SHORT_TIMER)
    }

    /// The kernel would leave the short timer and the cap to the device's next user.
    pub(super) fn restore_defaults(self) {
        if self.is_capped() {
            let _ = fs::write(self.sysfs("bdi/max_ratio"), "100")
                .and_then(|()| fs::write(self.sysfs("bdi/strict_limit"), "0"));
        }
        if self.has_short_timer() || self.has_timer(RESIZE_TIMEOUT_MIN) {
            let _ = fs::write(self.sysfs(TIMER), USUAL_TIMER.as_millis().to_string());
        }
    }

    /// Leaves a device that has been disconnected as its next server expects it, unless somebody has it open.
    ///
    /// Linux 6.12 and later go on sending WRITE_ZEROES once any server has offered it, and rbd-nbd quits when it gets
    /// one. Only a new device forgets that, and with it a limit for discards. The number must not stay unused, since
    /// rbd-nbd lists nothing past a gap.
    pub fn reset_if_free(self) {
        if self.pid().is_some() {
            return;
        }
        self.restore_defaults();
        let limit = |name| self.attribute(name)?.parse::<u64>().ok();
        let has_old_limits = || {
            let limits_discards = matches!(limit("queue/discard_max_bytes")?, 1..=DISCARD_LIMIT_MAX);
            Some(limit("queue/write_zeroes_max_bytes")? > 0 || limits_discards)
        };
        let Some(Ok(Some(netlink))) = (has_old_limits() == Some(true)).then(Netlink::open) else { return };
        // udev opens a device for a moment after each change.
        if wait_until(UDEV_TIME_MAX, || self.pid().is_some() || netlink.make_or_remove(self, true).is_ok()) {
            wait_until(APPEARANCE_TIME_MAX, || match has_old_limits() {
                None => netlink.make_or_remove(self, false).is_ok() && has_old_limits().is_some(),
                Some(has_old_limits) => !has_old_limits || self.pid().is_some(),
            });
        }
    }
}
