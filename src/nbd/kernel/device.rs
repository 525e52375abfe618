//! One device: what sysfs says of it, and the changes that its server makes.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;
use std::{fmt, io};

use serde::{Deserialize, Serialize};

use super::netlink::Netlink;
use super::{APPEARANCE_TIME_MAX, BLOCK_BYTES, Timeouts, ioctl};
use crate::support::error::{Context, Error, Kind, Result, bail};
use crate::support::system::wait_until;

/// `/dev/nbdN`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Device(pub(super) u32);

impl Device {
    /// Its node.
    pub fn path(self) -> PathBuf {
        self.to_string().into()
    }

    /// The N of its name.
    pub fn index(self) -> u32 {
        self.0
    }

    /// All that exist, connected or not.
    pub fn all() -> Result<Vec<Self>> {
        let entries = fs::read_dir("/sys/block").context(|| "/sys/block").unless(Kind::NotFound)?;
        let index = |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix("nbd")?.parse().ok();
        Ok(entries.into_iter().flatten().filter_map(|entry| index(entry.ok()?)).map(Self).collect())
    }

    pub(super) fn sysfs(self, name: &str) -> String {
        format!("/sys/block/nbd{}/{name}", self.0)
    }

    pub(super) fn attribute(self, name: &str) -> Option<String> {
        let text = fs::read_to_string(self.sysfs(name)).ok()?;
        Some(text.strip_suffix('\n').unwrap_or(&text).into())
    }

    /// The process that connected it, as the host numbers it. It need not be alive. `None` means not connected.
    pub fn pid(self) -> Option<u32> {
        self.attribute("pid")?.parse().ok()
    }

    /// Its cookie, which only netlink on Linux 5.14 and later stores.
    pub fn cookie(self) -> Option<String> {
        self.attribute("backend")
    }

    /// Where sysfs has its cookie.
    pub fn cookie_path(self) -> String {
        self.sysfs("backend")
    }

    /// Its size, in blocks.
    pub fn blocks(self) -> Option<u64> {
        self.attribute("size")?.parse().ok()
    }

    /// Whether the kernel refuses writes to it.
    pub fn is_read_only(self) -> bool {
        self.attribute("ro").is_some_and(|flag| flag == "1")
    }

    /// Undoes `blockdev --setro`, which outlasts a connection. It waits for the device.
    pub fn make_writable(self) -> Result<()> {
        ioctl::clear_read_only(self)
    }

    /// Whether the driver has it, connected or not.
    pub fn exists(self) -> bool {
        self.blocks().is_some()
    }

    /// Whether its first server offered FUA.
    pub fn has_fua(self) -> bool {
        self.attribute("queue/fua").is_some_and(|flag| flag == "1")
    }

    /// Offers it a new socket. The kernel takes that only in place of one that has closed.
    pub fn resume(self, socket: OwnedFd, timeouts: Timeouts) -> Result<()> {
        let Some(netlink) = Netlink::open()? else {
            bail!(Unsupported, "before Linux 6.4, {self} can be attached only from the host's network namespace")
        };
        // Any timeout resets the timer, and the requests that are waiting would start with the long one.
        let io = Some(timeouts.io).filter(|io| !io.is_zero() || !self.has_short_timer());
        if netlink
            .resume(self, &socket, io, timeouts.reattach)
            .unless(Kind::Invalid)
            .context(|| format!("cannot attach {self}"))?
            .is_none()
        {
            bail!(Unsupported, "{self} was set up by ioctl or has been disconnected, so it takes no server");
        }
        self.cap_dirty_pages();
        Ok(())
    }

    /// Removes its timeout, so that requests which its server leaves unread reach the next. False if it can have no
    /// next.
    pub fn prepare_for_new_server(self) -> Result<bool> {
        let Some(netlink) = Netlink::open()? else { return Ok(self.cookie().is_some()) };
        let cleared = netlink.set_timeouts(self, Duration::ZERO, None).unless(Kind::Invalid).context(|| self)?;
        Ok(cleared.is_some())
    }

    /// Waits until it can be opened, at this size if one is given, and gives its `pid`.
    pub fn wait_until_ready(self, size: Option<u64>) -> Result<u32> {
        let sized = || size.is_none_or(|size| self.blocks() == Some(size / BLOCK_BYTES));
        match wait_until(APPEARANCE_TIME_MAX, || self.pid().is_some() && sized() && self.path().exists())
            .then(|| self.pid())
        {
            Some(Some(pid)) => Ok(pid),
            _ => bail!(TimedOut, "{self} did not appear; in a container, mount the host's /dev and /sys"),
        }
    }

    /// Makes its partitions appear, which the kernel puts off until it is first opened.
    pub fn scan(self) {
        let _ = File::open(self.path());
    }

    /// Has udev look at it again, if there is one and sysfs can be written.
    pub fn announce_change(self) {
        let _ = fs::write(self.sysfs("uevent"), "change");
    }

    /// Whether it, or a partition of it, is mounted or otherwise claimed.
    pub fn is_claimed(self) -> bool {
        is_claimed(&self.path())
    }

    /// Closes its sockets and fails its requests. It neither flushes nor looks for mounts, but waits while a socket is
    /// full.
    pub fn disconnect(self) -> Result<()> {
        let pid = self.pid();
        match Netlink::open()? {
            Some(netlink) => netlink.disconnect(self),
            None => ioctl::disconnect(self),
        }
        .context(|| format!("cannot disconnect {self}"))?;
        // It looks connected until its last close, and may be another's afterwards.
        if self.pid().is_none_or(|now| Some(now) == pid) {
            self.restore_defaults();
        }
        Ok(())
    }
}

impl fmt::Display for Device {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "/dev/nbd{}", self.0)
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.strip_prefix("/dev/nbd").and_then(|number| number.parse().ok()) {
            Some(index @ ..=0xf_ffff) => Ok(Self(index)),
            _ => bail!(Invalid, "{text:?} is not a device such as /dev/nbd0"),
        }
    }
}

/// Whether a block device of any kind, or a partition of it, is mounted or otherwise claimed.
pub fn is_claimed(node: &Path) -> bool {
    let opened = File::options().read(true).custom_flags(nix::libc::O_EXCL).open(node);
    opened.is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy)
}
