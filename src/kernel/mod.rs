//! The Linux `nbd` driver: netlink where the kernel offers it, ioctls elsewhere, and what sysfs says of a device.

mod ioctl;
mod netlink;
pub mod process;

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::str::FromStr;
use std::time::Duration;
use std::{fmt, thread};

use serde::{Deserialize, Serialize};

use self::netlink::Netlink;
use crate::error::{Context, Error, Kind, Result, bail};

/// Existing partition tables and file systems depend on it.
pub const BLOCK_BYTES: u64 = 512;
/// How long requests wait for a server whose socket has closed, before they fail.
const DEAD_SERVER_TIME_MAX: Duration = Duration::from_secs(30);
const CAP_SYS_ADMIN: u32 = 21;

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
        let wanted = setup.device;
        let opened = match Netlink::open()? {
            Some(netlink) => netlink.connect(setup).map(|device| Self { device, ioctl: None }),
            None => ioctl::Session::open(setup).map(|(device, session)| Self { device, ioctl: Some(session) }),
        };
        match (opened, wanted) {
            (Err(error), Some(device)) if error.kind() == Kind::Busy => bail!(Busy, "{device} is in use"),
            (opened, _) => opened.context(|| "cannot set up an nbd device"),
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

    fn attribute(self, name: &str) -> Option<String> {
        let text = fs::read_to_string(format!("/sys/block/nbd{}/{name}", self.0)).ok()?;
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

    /// Waits until it can be opened at its full size, and gives its `pid`.
    pub fn wait_until_ready(self, size: u64) -> Result<u32> {
        for _ in 0..2000 {
            let sized = self.attribute("size") == Some((size / BLOCK_BYTES).to_string());
            match self.pid() {
                Some(pid) if sized && self.path().exists() => return Ok(pid),
                _ => thread::sleep(Duration::from_millis(5)),
            }
        }
        bail!(TimedOut, "{self} did not appear; in a container, mount the host's /dev and /sys")
    }

    /// Whether it, or a partition of it, is mounted or otherwise claimed.
    pub fn is_claimed(self) -> bool {
        let opened = File::options().read(true).custom_flags(nix::libc::O_EXCL).open(self.path());
        opened.is_err_and(|error| error.kind() == std::io::ErrorKind::ResourceBusy)
    }

    /// Changes its size. This waits for requests in flight, so it must not run on a thread that serves them.
    pub fn resize(self, interface: Interface, cookie: &str, size: u64) -> Result<()> {
        match (interface, Netlink::open()?) {
            (Interface::Netlink, Some(netlink)) => netlink.resize(self, cookie, size),
            _ => ioctl::resize(self, size),
        }
        .context(|| format!("cannot resize {self}"))
    }

    /// Closes its sockets and fails its requests, at once. It neither flushes nor looks for mounts.
    pub fn disconnect(self) -> Result<()> {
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

/// Says so if this process may not manage devices.
pub fn require_privilege() -> Result<()> {
    let status = fs::read_to_string("/proc/self/status").context(|| "/proc/self/status")?;
    let capabilities =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    if capabilities.is_none_or(|set| set >> CAP_SYS_ADMIN & 1 == 0) {
        bail!(Denied, "managing nbd devices needs root (CAP_SYS_ADMIN); use sudo, or `nbd serve`, which needs none");
    }
    Ok(())
}

/// Loads the driver unless it is there.
pub fn require_driver() -> Result<()> {
    if Path::new("/sys/module/nbd").exists() {
        return Ok(());
    }
    let cause = match Command::new("modprobe").arg("nbd").stdin(Stdio::null()).output() {
        Ok(output) if output.status.success() => return Ok(()),
        Ok(output) => String::from_utf8_lossy(&output.stderr).trim().into(),
        Err(error) => format!("cannot run modprobe: {error}"),
    };
    bail!(
        Unsupported,
        "the kernel's nbd driver is not available ({cause}); install this kernel's modules and run `modprobe nbd` \
         on the host, or use `nbd serve`, which needs no driver"
    )
}
