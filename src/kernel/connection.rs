//! Setting a device up, by whichever interface the kernel offers.

use std::os::fd::OwnedFd;

use super::netlink::Netlink;
use super::{Device, Interface, Timeouts, UDEV_TIME_MAX, ioctl};
use crate::error::{Context, Kind, Result, bail};
use crate::system::wait_until;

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
