//! The Linux `nbd` driver: netlink where the kernel offers it, ioctls elsewhere, and what sysfs says of a device.

mod driver;
mod ioctl;
mod netlink;
pub mod process;

use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use serde::{Deserialize, Serialize};
use tracing::warn;

pub use driver::{load_module, require_driver, require_privilege};

use self::netlink::Netlink;
use crate::error::{Context, Error, Kind, Result, bail};

/// Existing partition tables and file systems depend on it.
pub const BLOCK_BYTES: u64 = 512;
/// The kernel sends a request again, after the death of the server that had it, only when the request's timer fires.
/// With no timeout that timer does nothing else but log. These are its usual period and ours, in milliseconds.
const USUAL_TIMER: &str = "30000";
const SHORT_TIMER: &str = "2000";
/// How much of the memory that can be dirty, in percent, may wait for one device.
const DIRTY_PERCENT_MAX: u32 = 40;
const APPEARANCE_TIME_MAX: Duration = Duration::from_secs(10);
const UDEV_TIME_MAX: Duration = Duration::from_secs(1);

/// `/dev/nbdN`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Device(u32);

/// How a device was set up, which is also how it must be changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Interface {
    /// The device outlives its server.
    Netlink,
    /// The device lasts while one thread stays in the driver.
    Ioctl,
}

/// How long the kernel waits.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Timeouts {
    /// For an answer, before it drops the socket. With zero it waits for a slow cluster and never repeats a write.
    pub io: Duration,
    /// For a new server once the socket has closed, before requests fail.
    pub reattach: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self { io: Duration::ZERO, reattach: Duration::from_secs(30) }
    }
}

/// What to connect.
pub struct Setup<'a> {
    /// The device to use, or else any free one.
    pub device: Option<Device>,
    /// The kernel's end of the socket.
    pub socket: OwnedFd,
    /// In bytes.
    pub size: u64,
    /// NBD's transmission flags.
    pub flags: u16,
    /// Names this mapping to the kernel.
    pub cookie: &'a str,
    /// How long the kernel waits for us.
    pub timeouts: Timeouts,
}

/// A device that we have set up.
pub struct Connection {
    /// Which one.
    pub device: Device,
    ioctl: Option<ioctl::Session>,
}

impl Connection {
    /// Sets up a device. The kernel records the calling thread as its `pid`, so call this from the main one.
    pub fn open(setup: Setup) -> Result<Self> {
        let (wanted, timeouts) = (setup.device, setup.timeouts);
        let opened = match Netlink::open()? {
            Some(netlink) => {
                let mut connected = netlink.connect(&setup);
                // udev has a free device open for a moment after each change, and the kernel counts that as a use.
                wait_until(UDEV_TIME_MAX, || {
                    let is_busy = connected.as_ref().is_err_and(|error| error.kind() == Kind::Busy);
                    let is_passing = is_busy && wanted.is_some_and(|device| device.pid().is_none());
                    if is_passing {
                        connected = netlink.connect(&setup);
                    }
                    !is_passing
                });
                connected.inspect(|device| device.hasten(timeouts.io)).map(|device| Self { device, ioctl: None })
            }
            None => ioctl::Session::open(setup).map(|(device, session)| Self { device, ioctl: Some(session) }),
        };
        match (opened, wanted) {
            (Err(error), Some(device)) if error.kind() == Kind::Busy => {
                bail!(Busy, "{device} is in use; see `nbd list-mapped`, or leave out --device")
            }
            (opened, _) => {
                opened.inspect(|opened| opened.device.cap_dirty_pages()).context(|| "cannot set up an nbd device")
            }
        }
    }

    /// Which way it was set up.
    pub fn interface(&self) -> Interface {
        if self.ioctl.is_some() { Interface::Ioctl } else { Interface::Netlink }
    }

    /// Starts a device that was set up by ioctl and returns when it ends, on the same thread as `open`.
    /// With netlink there is nothing to do.
    pub fn run(self) -> Result<()> {
        self.ioctl.map_or(Ok(()), ioctl::Session::run)
    }
}

impl Device {
    /// Its node.
    pub fn path(self) -> PathBuf {
        self.to_string().into()
    }

    /// All that exist, connected or not.
    pub fn all() -> Result<Vec<Self>> {
        let entries = fs::read_dir("/sys/block").context(|| "/sys/block").unless(Kind::NotFound)?;
        let index = |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix("nbd")?.parse().ok();
        Ok(entries.into_iter().flatten().filter_map(|entry| index(entry.ok()?)).map(Self).collect())
    }

    fn sysfs(self, name: &str) -> String {
        format!("/sys/block/nbd{}/{name}", self.0)
    }

    fn attribute(self, name: &str) -> Option<String> {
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
        let io = Some(timeouts.io).filter(|io| !io.is_zero() || !self.is_hastened());
        if netlink
            .resume(self, &socket, io, timeouts.reattach)
            .unless(Kind::Invalid)
            .context(|| format!("cannot attach {self}"))?
            .is_none()
        {
            bail!(Unsupported, "{self} was set up by ioctl or has been disconnected, so it takes no server");
        }
        self.hasten(timeouts.io);
        self.cap_dirty_pages();
        Ok(())
    }

    /// Shortens the timer of a device that has no timeout. With several sockets, or on a kernel too old for cookies,
    /// the timer may drop a socket all the same, and is left alone.
    fn hasten(self, timeout: Duration) {
        if timeout.is_zero() && self.cookie().is_some() && self.attribute("mq/1/nr_tags").is_none() {
            // A container's sysfs may be read-only. A change of server then merely takes longer.
            let _ = fs::write(self.sysfs("queue/io_timeout"), SHORT_TIMER);
        }
    }

    /// Where `vm.dirty_ratio` lets dirty pages take most of the memory, none may be left for the server and the network
    /// to clean them with. This needs Linux 6.2, and leaves machines with the usual ratio alone.
    fn cap_dirty_pages(self) {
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

    fn is_hastened(self) -> bool {
        self.attribute("queue/io_timeout").is_some_and(|period| period == SHORT_TIMER)
    }

    /// The kernel would leave the short timer and the cap to the device's next user.
    fn relax(self) {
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

    /// Makes sure that requests which its server leaves unread soon reach the next. False if it can have no next.
    pub fn prepare_for_new_server(self) -> Result<bool> {
        let Some(netlink) = Netlink::open()? else { return Ok(self.cookie().is_some()) };
        let cleared = netlink.clear_timeout(self).unless(Kind::Invalid).context(|| self)?;
        Ok(cleared.inspect(|()| self.hasten(Duration::ZERO)).is_some())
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

    /// Changes its size. This waits for requests in flight, so it must not run on a thread that serves them.
    pub fn resize(self, interface: Interface, size: u64) -> Result<()> {
        match (interface, Netlink::open()?) {
            (Interface::Netlink, Some(netlink)) => netlink.resize(self, size),
            _ => ioctl::resize(self, size),
        }
        .context(|| format!("cannot resize {self}"))
    }

    /// Closes its sockets and fails its requests, at once. It neither flushes nor looks for mounts.
    pub fn disconnect(self) -> Result<()> {
        self.relax();
        match Netlink::open()? {
            Some(netlink) => netlink.disconnect(self),
            None => ioctl::disconnect(self),
        }
        .context(|| format!("cannot disconnect {self}"))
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

/// Whether `done` came true within `time`. The kernel announces little of what we wait for.
pub fn wait_until(time: Duration, mut done: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !done() {
        if start.elapsed() >= time {
            return false;
        }
        thread::sleep(Duration::from_millis(5));
    }
    true
}

/// Runs `act` with a short path for a file in `folder`, as a socket needs.
pub fn by_short_path<T>(folder: &Path, name: &str, act: impl FnOnce(&str) -> io::Result<T>) -> io::Result<T> {
    let folder = File::open(folder)?;
    act(&format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()))
}
