//! A mapping's stable name, `/dev/nbd-rbd/SPEC`.
//!
//! We make the links ourselves, so that they need no udev. A link is valid while the device's label says so, and each
//! change here first removes those that are not.
//!
//! Another program can give the device to another image when no process of ours is left to remove the link. So a link
//! leads through the `/proc` folder of a thread that ends when the device's socket closes or its process dies, as in
//! `/proc/70/task/75/../../../../dev/nbd0`. From then on it leads nowhere.

use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::mpsc::channel;
use std::thread;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tracing::warn;

use super::state::{Label, MappingRecord};
use crate::nbd::kernel::Device;
use crate::support::error::{Context, Kind, Result, bail};
use crate::support::system::wait_until;

/// The folder of all links.
pub const LINKS: &str = "/dev/nbd-rbd";
/// No pool has this name. The folder itself would not do, since any user could lock that.
const LOCK_FILE: &str = ".@lock";
const DRAFT_FILE: &str = ".@new";
const LOCK_TIME_MAX: Duration = Duration::from_secs(5);

/// The link that a device should have.
fn path_for(device: Device) -> Result<PathBuf> {
    let Some(label) = Label::read(device) else { bail!(NotFound, "it has no label") };
    let spec = label.subject.spec.to_string();
    if spec.split('/').any(|name| name == "." || name == "..") {
        bail!(Invalid, "\".\" and \"..\" cannot be the name of a file");
    }
    Ok(Path::new(LINKS).join(spec))
}

fn target(link: &Path) -> Option<Device> {
    Path::new("/dev").join(fs::read_link(link).ok()?.file_name()?).to_str()?.parse().ok()
}

fn wait_for_close(socket: BorrowedFd) {
    // A hang-up is reported without being asked for.
    while poll(&mut [PollFd::new(socket, PollFlags::empty())], PollTimeout::NONE) == Err(Errno::EINTR) {}
}

/// A path to the device's node that can be followed only until this socket closes or this process ends.
fn path_while_open(device: Device, socket: &UnixStream) -> Result<PathBuf> {
    let (socket, (sender, receiver)) = (socket.try_clone()?, channel());
    thread::spawn(move || {
        let _ = sender.send(fs::read_link("/proc/thread-self"));
        wait_for_close(socket.as_fd());
    });
    let folder = receiver.recv().expect("a panic aborts").context(|| "/proc/thread-self")?;
    Ok(format!("/proc/{}/../../../..{device}", folder.display()).into())
}

fn remove_stale(folder: &Path, leaving: Option<Device>) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let (is_folder, path) = entry.and_then(|entry| Ok((entry.file_type()?.is_dir(), entry.path())))?;
        if is_folder {
            // It goes only if it is empty.
            remove_stale(&path, leaving).map(|()| drop(fs::remove_dir(&path)))?;
        } else if target(&path)
            .is_some_and(|device| Some(device) == leaving || !path_for(device).is_ok_and(|valid| valid == path))
        {
            fs::remove_file(&path)?;
        }
    }
    Ok(())
}

/// Locks the folder, and leaves only valid links in it, and none to a device that is `leaving`.
fn lock_and_prune(leaving: Option<Device>) -> Result<File> {
    let path = Path::new(LINKS).join(LOCK_FILE);
    let lock = File::options().append(true).create(true).mode(0o600).open(&path)?;
    if !wait_until(LOCK_TIME_MAX, || lock.try_lock().is_ok()) {
        bail!(Busy, "another process keeps {} locked", path.display());
    }
    remove_stale(Path::new(LINKS), leaving).map(|()| lock)
}

/// Gives a labelled device its link, for as long as `socket` is open. Of two mappings with the same SPEC, the first
/// keeps it.
pub(super) fn publish(device: Device, socket: &UnixStream) {
    let published = || {
        fs::create_dir_all(LINKS)?;
        let (_lock, path, draft) = (lock_and_prune(None)?, path_for(device)?, Path::new(LINKS).join(DRAFT_FILE));
        let previous = target(&path);
        if let Some(other) = previous.filter(|other| *other != device) {
            bail!(Exists, "{other} has {} already", path.display());
        }
        symlink(path_while_open(device, socket)?, &draft)?;
        let made = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::rename(&draft, &path));
        made.context(|| path.display())?;
        if previous.is_none() {
            device.announce_change();
        }
        Ok(())
    };
    published().unwrap_or_else(|error| warn!("{device} gets no link: {error}"));
}

/// For a worker, which goes on serving if its supervisor dies. Its standard input is the channel to the supervisor.
pub(super) fn publish_after_supervisor(record: MappingRecord, socket: UnixStream) {
    let span = tracing::Span::current();
    thread::spawn(move || {
        wait_for_close(std::io::stdin().as_fd());
        if record.is_connected() {
            span.in_scope(|| publish(record.device, &socket));
        }
    });
}

/// Removes the link of a device that has been disconnected. It looks connected until its last close.
pub(super) fn remove(device: Device) -> Result<()> {
    lock_and_prune(Some(device))
        .unless(Kind::NotFound)
        .map(drop)
        .context(|| format!("cannot remove the link to {device}"))
}

/// For the moment before a device is connected: a link that was left behind must not lead to its new image.
pub(super) fn remove_all_stale() -> Result<()> {
    lock_and_prune(None).unless(Kind::NotFound).map(drop).context(|| format!("cannot tidy {LINKS}"))
}

/// For a device whose mapping has ended, and that may be another's by now.
pub(super) fn refresh(device: Device) {
    // A link that stays goes with the next change.
    if lock_and_prune(None).is_ok() && device.pid().is_none() {
        device.announce_change();
    }
}

/// The device's link, if it has one. udev asks after each change.
pub fn link_of(device: Device) -> Result<Option<PathBuf>> {
    let _lock = lock_and_prune(None).unless(Kind::NotFound)?;
    Ok(path_for(device).ok().filter(|path| target(path) == Some(device)))
}

/// The device that has this link, even if that has no server and the link cannot be followed.
pub fn device_of(link: &Path) -> Result<Option<Device>> {
    let _lock = lock_and_prune(None).unless(Kind::NotFound)?;
    Ok(target(link))
}

/// What the user must know if the link of the device's SPEC leads to other data.
pub fn misleading_link(device: Device) -> Option<String> {
    let path = path_for(device).ok()?;
    let other = target(&path)?;
    let [ours, theirs] =
        [device, other].map(|device| Label::read(device).map(|it| (it.subject.identity, it.subject.key_fingerprint)));
    (ours != theirs).then(|| format!("{} stays with {other}, which shows other data under that name", path.display()))
}
