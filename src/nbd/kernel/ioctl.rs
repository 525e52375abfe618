//! The driver's older interface, and the block layer's requests.

#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;

use nix::errno::Errno;
use nix::{libc, request_code_none};

use super::{BLOCK_BYTES, Device, Setup};
use crate::support::error::{Context, Kind, Result, bail};

/// Each takes a number, or ignores its argument.
#[derive(Clone, Copy)]
enum NbdIoctl {
    SetSocket = 0,
    SetBlockSize = 1,
    DoIt = 3,
    ClearSocket = 4,
    SetSizeBlocks = 7,
    Disconnect = 8,
    SetTimeout = 9,
    SetFlags = 10,
}

fn ioctl(node: &File, request: NbdIoctl, argument: u64) -> Result<()> {
    // SAFETY: there is no safe wrapper for these requests, and none of them takes a pointer.
    let code =
        unsafe { libc::ioctl(node.as_raw_fd(), request_code_none!(0xab, request as u8), argument as libc::c_ulong) };
    Ok(Errno::result(code).map(drop)?)
}

fn open(device: Device) -> Result<File> {
    File::open(device.path()).context(|| device)
}

/// A device that has its socket and waits to be started.
pub(super) struct IoctlDevice(File);

impl IoctlDevice {
    pub fn open(setup: Setup, candidates: Option<Vec<Device>>) -> Result<(Device, Self)> {
        let existing = (0..).map(Device).take_while(|device| device.attribute("size").is_some());
        let candidates = candidates.unwrap_or_else(|| existing.collect());
        for device in candidates.into_iter().filter(|device| device.pid().is_none()) {
            let node = open(device)?;
            // Another process may be setting it up right now.
            if ioctl(&node, NbdIoctl::SetSocket, setup.socket.as_raw_fd() as u64).unless(Kind::Busy)?.is_some() {
                ioctl(&node, NbdIoctl::SetBlockSize, BLOCK_BYTES)?;
                ioctl(&node, NbdIoctl::SetSizeBlocks, setup.size / BLOCK_BYTES)?;
                ioctl(&node, NbdIoctl::SetFlags, setup.flags.into())?;
                ioctl(&node, NbdIoctl::SetTimeout, setup.timeouts.io.as_secs())?;
                return Ok((device, Self(node)));
            }
        }
        bail!(Busy, "every device is in use; load the nbd module with a larger nbds_max")
    }

    pub fn run(self) -> Result<()> {
        let ended = ioctl(&self.0, NbdIoctl::DoIt, 0);
        ended.and(ioctl(&self.0, NbdIoctl::ClearSocket, 0))
    }
}

pub(super) fn resize(device: Device, size: u64) -> Result<()> {
    ioctl(&open(device)?, NbdIoctl::SetSizeBlocks, size / BLOCK_BYTES)
}

pub(super) fn disconnect(device: Device) -> Result<()> {
    ioctl(&open(device)?, NbdIoctl::Disconnect, 0)
}

pub(super) fn flush_buffers(node: &Path) -> Result<()> {
    let node = File::open(node)?;
    // SAFETY: there is no safe wrapper for BLKFLSBUF, which takes no argument.
    let code = unsafe { libc::ioctl(node.as_raw_fd(), request_code_none!(0x12, 97), 0) };
    Ok(Errno::result(code).map(drop)?)
}

pub(super) fn clear_read_only(device: Device) -> Result<()> {
    let (node, is_read_only): (_, libc::c_int) = (open(device)?, 0);
    // SAFETY: there is no safe wrapper for BLKROSET, which reads one int during the call.
    let code = unsafe { libc::ioctl(node.as_raw_fd(), request_code_none!(0x12, 93), &raw const is_read_only) };
    Ok(Errno::result(code).map(drop)?)
}
