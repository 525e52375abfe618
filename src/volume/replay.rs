//! Mounts a read-only device whose journal needs replay, through a device-mapper snapshot that keeps changes in memory.
//!
//! The file system then shows all that was synced to it, which `norecovery` would not. The kernel removes the snapshot
//! and its loop device with the last unmount.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use nix::errno::Errno;
use nix::mount::MsFlags;
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::nbd::kernel;
use crate::support::error::{Context, Result, bail};
use crate::support::limits::REPLAY_BYTES_MAX;
use crate::support::system::{tool, wait_until};

const NAME_PREFIX: &str = "nbd-replay-";
const CHUNK_SECTORS: u64 = 8;
/// The kernel removes a snapshot a moment after its last user has left.
const REMOVAL_TIME_MAX: Duration = Duration::from_secs(5);

/// Whether the kernel refuses the file system because it would have to write. mount(8) does not tell that from other
/// faults.
pub fn is_needed(device: &Path, kind: &str, place: &Path) -> Result<bool> {
    // Another mount namespace still has a snapshot mounted, and that keeps the device itself busy.
    if find(device).is_some() {
        return Ok(true);
    }
    let options = (kind == "xfs").then_some("nouuid");
    match nix::mount::mount(Some(device), place, Some(kind), MsFlags::MS_RDONLY, options) {
        Ok(()) => Ok(nix::mount::umount(place).map(|()| false)?),
        Err(errno) => Ok(errno == Errno::EROFS),
    }
}

fn kernel_name(device: &Path) -> String {
    device.file_name().unwrap_or_default().display().to_string()
}

/// The device below `/dev/dm-N` or `/dev/mapper/NAME`, if that is such a snapshot.
pub fn origin(device: &Path) -> Option<PathBuf> {
    let name = kernel_name(device);
    let name = fs::read_to_string(format!("/sys/block/{name}/dm/name")).unwrap_or(name);
    Some(Path::new("/dev").join(name.trim_end().strip_prefix(NAME_PREFIX)?))
}

/// The snapshot that `device` has.
fn find(device: &Path) -> Option<PathBuf> {
    let holders = fs::read_dir(format!("/sys/block/{}/holders", kernel_name(device))).ok()?.flatten();
    holders.map(|holder| Path::new("/dev").join(holder.file_name())).find(|holder| origin(holder).is_some())
}

fn dmsetup(verb: &[&str], device: &Path, table: &str) -> Result<()> {
    let mut dmsetup = Command::new("dmsetup");
    // Otherwise it may wait for ever in a container, and udev would link the file system's UUID to the snapshot.
    dmsetup.env("DM_DISABLE_UDEV", "1").args(verb).arg(format!("{NAME_PREFIX}{}", kernel_name(device)));
    tool::run(&mut dmsetup, table, &[0]).map(drop)
}

fn create(device: &Path) -> Result<PathBuf> {
    kernel::load_module("dm_snapshot", &[])?;
    kernel::load_module("loop", &[])?;
    let changes = File::from(memfd_create("replay", MFdFlags::MFD_CLOEXEC)?);
    changes.set_len(REPLAY_BYTES_MAX)?;
    let file = format!("/proc/{}/fd/{}", std::process::id(), changes.as_raw_fd());
    let attached = tool::run(Command::new("losetup").args(["--find", "--show", &file]), "", &[0])?;
    let store = attached.output.trim();
    // A loop device that is detached while it is open lasts until its last user has closed it.
    let held = File::open(store).context(|| store);
    tool::run(Command::new("losetup").args(["--detach", store]), "", &[0])?;
    let _held = held?;
    let sectors = fs::read_to_string(format!("/sys/block/{}/size", kernel_name(device)))?;
    let table = format!("0 {} snapshot {} {store} N {CHUNK_SECTORS}\n", sectors.trim_end(), device.display());
    dmsetup(&["create"], device, &table)?;
    let Some(snapshot) = find(device) else { bail!(Io, "dmsetup has made no snapshot of {}", device.display()) };
    Ok(snapshot)
}

/// Runs `mount` on a writable snapshot of `device`, which stays for as long as it is mounted.
pub fn with_snapshot(device: &Path, mount: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let snapshot = find(device).map_or_else(|| create(device), Ok)?;
    mount(&snapshot).and(dmsetup(&["remove", "--deferred"], device, ""))
}

/// Waits until `device` is free of a snapshot that is no longer mounted, also one that a killed command has left.
pub fn release(device: &Path) {
    if find(device).is_some() {
        // It fails if the kernel was quicker. A snapshot that stays shows as a user of the device.
        let _ = dmsetup(&["remove", "--deferred"], device, "");
        wait_until(REMOVAL_TIME_MAX, || find(device).is_none());
    }
}
