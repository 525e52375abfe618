//! Setting a device up, by whichever interface the kernel offers.

use std::os::fd::OwnedFd;

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use super::driver::nbds_max;
use super::netlink::Netlink;
use super::{Device, Interface, Timeouts, UDEV_TIME_MAX, ioctl};
use crate::support::error::{Context, Kind, Result, bail};
use crate::support::system::wait_until;

/// Which device to use.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Choice {
    /// Any that is free, or else a new one.
    Any,
    /// A free one of those that the driver has started with. The kubelet looks no further.
    BelowNbdsMax,
    /// Only this one.
    Exactly(Device),
}

/// What to connect.
pub struct Setup<'a> {
    /// The device to use.
    pub device: Choice,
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

/// Connects the first of these devices that is free.
fn connect_first(netlink: &Netlink, setup: &Setup, candidates: &[Device]) -> Result<Device> {
    let mut connected = Err(Errno::EBUSY.into());
    // udev has a free device open for a moment after each change, and the kernel counts that as a use.
    wait_until(UDEV_TIME_MAX, || {
        let mut free = candidates.iter().filter(|device| device.pid().is_none()).peekable();
        free.peek().is_none()
            || free.any(|device| {
                connected = netlink.connect(setup, Some(*device));
                // One that is being made anew is invalid for a moment.
                !connected.as_ref().is_err_and(|error| matches!(error.kind(), Kind::Busy | Kind::Invalid))
            })
    });
    connected
}

/// A device that we have set up.
pub struct ConnectedDevice {
    /// Which one.
    pub device: Device,
    ioctl: Option<ioctl::IoctlDevice>,
}

impl ConnectedDevice {
    /// Sets up a device. The kernel records the calling thread as its `pid`, so call this from the main one.
    pub fn open(setup: Setup) -> Result<Self> {
        let wanted = setup.device;
        let candidates: Option<Vec<_>> = match wanted {
            Choice::Any => None,
            Choice::BelowNbdsMax => Some((0..nbds_max()?).map(Device).collect()),
            Choice::Exactly(device) => Some(vec![device]),
        };
        let opened = match Netlink::open()? {
            Some(netlink) => {
                let connected = match candidates {
                    Some(candidates) => connect_first(&netlink, &setup, &candidates),
                    None => netlink.connect(&setup, None),
                };
                connected.map(|device| Self { device, ioctl: None })
            }
            None => {
                ioctl::IoctlDevice::open(setup, candidates).map(|(device, node)| Self { device, ioctl: Some(node) })
            }
        };
        match (opened, wanted) {
            (Err(error), Choice::Exactly(device)) if error.kind() == Kind::Busy => match device.pid() {
                Some(_) => bail!(Busy, "{device} is in use; see `nbd list-mapped`, or leave out --device"),
                None => bail!(Busy, "{device} is in use: {}; leave out --device", device.describe_users(None)),
            },
            (Err(error), Choice::BelowNbdsMax) if error.kind() == Kind::Busy => bail!(
                Busy,
                "failed to find unused device: the kubelet sees only the first {}, and all are in use; put \
                 `options nbd nbds_max=128` in /etc/modprobe.d/nbd.conf, and load the module again",
                nbds_max()?
            ),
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
        self.ioctl.map_or(Ok(()), ioctl::IoctlDevice::run)
    }
}
