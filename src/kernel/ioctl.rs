//! The driver's older interface.

#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::{libc, request_code_none};

use super::{BLOCK_BYTES, Device, Setup};
use crate::error::{Context, Kind, Result, bail};

/// Each takes a number, or ignores its argument.
#[derive(Clone, Copy)]
enum Request {
    SetSocket = 0,
    SetBlockSize = 1,
    DoIt = 3,
    ClearSocket = 4,
    SetSizeBlocks = 7,
    Disconnect = 8,
    SetTimeout = 9,
    SetFlags = 10,
}

fn ioctl(node: &File, request: Request, argument: u64) -> Result<()> {
    // SAFETY: there is no safe wrapper for these requests, and none of them takes a pointer.
    let code =
        unsafe { libc::ioctl(node.as_raw_fd(), request_code_none!(0xab, request as u8), argument as libc::c_ulong) };
    Ok(Errno::result(code).map(drop)?)
}

fn open(device: Device) -> Result<File> {
    File::open(device.path()).context(|| device)
}

/// A device that has its socket and waits to be started.
pub(super) struct Session(File);

impl Session {
    pub fn open(setup: Setup) -> Result<(Device, Self)> {
        let existing = (0..).map(Device).take_while(|device| device.attribute("size").is_some());
        let candidates: Vec<Device> = setup.device.map_or_else(|| existing.collect(), |device| vec![device]);
        for device in candidates.into_iter().filter(|device| device.pid().is_none()) {
            let node = open(device)?;
            // Another process may be setting it up right now.
            if ioctl(&node, Request::SetSocket, setup.socket.as_raw_fd() as u64).unless(Kind::Busy)?.is_some() {
                ioctl(&node, Request::SetBlockSize, BLOCK_BYTES)?;
                ioctl(&node, Request::SetSizeBlocks, setup.size / BLOCK_BYTES)?;
                ioctl(&node, Request::SetFlags, setup.flags.into())?;
                ioctl(&node, Request::SetTimeout, setup.timeouts.io.as_secs())?;
                return Ok((device, Self(node)));
            }
        }
        bail!(Busy, "every device is in use; load the nbd module with a larger nbds_max")
    }

    pub fn run(self) -> Result<()> {
        let ended = ioctl(&self.0, Request::DoIt, 0);
        ended.and(ioctl(&self.0, Request::ClearSocket, 0))
    }
}

pub(super) fn resize(device: Device, size: u64) -> Result<()> {
    ioctl(&open(device)?, Request::SetSizeBlocks, size / BLOCK_BYTES)
}

pub(super) fn disconnect(device: Device) -> Result<()> {
    ioctl(&open(device)?, Request::Disconnect, 0)
}
