//! `unmap`: drain, disconnect, and wait until the image is let go.

use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::folder::{Folder, Record, StateDir};
use super::wait_until;
use crate::error::{Result, bail};
use crate::kernel::{self, Device};
use crate::spec::{Spec, human_size};

/// How long a worker gets to end after a drain that failed, and after being killed.
const LAST_CHANCE: Duration = Duration::from_secs(2);

/// Which mapping to end.
pub enum Target {
    /// The one on this device, even if another program made it.
    Device(Device),
    /// The one of this image.
    Image {
        /// With its pool filled in.
        spec: Spec,
        /// Picks the image's mappings from this directory store, if one was named.
        store: Option<PathBuf>,
        /// Picks among several mappings.
        device: Option<Device>,
    },
}

/// How an unmapping went.
pub struct Unmapped {
    /// The device, which is free now.
    pub device: Device,
    /// What the user should know about writes that were given up.
    pub loss: Option<String>,
}

/// Ends a mapping. Unless `force` is given, a device that is in use or cannot be drained within `patience` stays.
pub fn unmap(state: &StateDir, target: &Target, force: bool, patience: Duration) -> Result<Unmapped> {
    kernel::require_privilege()?;
    let (device, mapping) = find(state, target)?;
    let folder = mapping.as_ref().map(|(folder, _)| folder);

    let mut drain = Drain::Done;
    if mapping.as_ref().is_none_or(|(_, record)| record.is_connected()) {
        if !force && device.is_claimed() {
            bail!(Busy, "{device} is mounted or in use; unmount it first, or give --force");
        }
        drain = if folder.is_none_or(Folder::has_worker) { Drain::run(device, patience)? } else { Drain::NoServer };
        if !force {
            drain.check(device, folder.map(Folder::dirty_bytes).transpose()?, patience)?;
        }
        device.disconnect()?;
    }
    let mut loss = matches!(drain, Drain::Failed | Drain::TimedOut).then(|| "its last flush failed".to_owned());
    if let Some((folder, record)) = &mapping {
        if !wait_until(if force && loss.is_some() { LAST_CHANCE } else { patience.max(LAST_CHANCE) }, || {
            !folder.has_process()
        }) {
            if force {
                kill_worker(folder, record);
            }
            if !(force && wait_until(LAST_CHANCE, || !folder.has_process())) {
                bail!(
                    TimedOut,
                    "{device} is disconnected, but its worker is still waiting for the store; run this again, or give --force"
                );
            }
        }
        let failure = match folder.dirty_bytes()? {
            0 => folder.failure(),
            bytes => Some(format!("{bytes} bytes of writes were lost")),
        };
        folder.remove()?;
        if let Some(failure) = failure.as_ref().filter(|_| !force) {
            bail!(Io, "{device} is unmapped, but {failure}");
        }
        loss = failure.or(loss);
    }
    Ok(Unmapped { device, loss })
}

fn find(state: &StateDir, target: &Target) -> Result<(Device, Option<(Folder, Record)>)> {
    let mut found = state.mappings()?;
    match target {
        Target::Device(device) => {
            // A mapping that has lost the device and is still draining must not hide the device's present one.
            let connected = device.pid().is_some();
            found.retain(|(_, record)| record.device == *device && record.is_connected() == connected);
            if found.is_empty() && !connected {
                bail!(NotFound, "{device} is not mapped");
            }
            Ok((*device, found.pop()))
        }
        Target::Image { spec, store, device } => {
            found.retain(|(_, record)| {
                record.spec == *spec
                    && (store.is_none() || record.store == *store)
                    && device.is_none_or(|device| device == record.device)
            });
            if found.iter().any(|(_, record)| record.is_connected()) {
                found.retain(|(_, record)| record.is_connected());
            } else {
                found.truncate(1);
            }
            if found.len() > 1 {
                let devices: Vec<String> = found.iter().map(|(_, record)| record.device.to_string()).collect();
                bail!(Invalid, "{spec} is mapped on {}; name one of them", devices.join(" and "));
            }
            let Some(mapping) = found.pop() else { bail!(NotFound, "{spec} is not mapped") };
            Ok((mapping.1.device, Some(mapping)))
        }
    }
}

#[derive(Clone, Copy)]
enum Drain {
    Done,
    Failed,
    TimedOut,
    NoServer,
}

impl Drain {
    /// Syncs the device, which empties the kernel's cache and then ours. Another process does it, because one that is
    /// waiting for a device can neither be interrupted nor exit.
    fn run(device: Device, patience: Duration) -> Result<Self> {
        let mut helper = super::helper("sync-device").arg(device.path()).spawn()?;
        wait_until(patience, || !matches!(helper.try_wait(), Ok(None)));
        Ok(match helper.try_wait()? {
            Some(status) if status.success() => Self::Done,
            Some(_) => Self::Failed,
            None => Self::TimedOut,
        })
    }

    /// Refuses to go on if that may give up writes. A device that is broken may go only if it is known to hold none.
    fn check(self, device: Device, dirty_bytes: Option<u64>, patience: Duration) -> Result<()> {
        let why = match self {
            Self::TimedOut => format!("the store did not take them within {patience:?}"),
            Self::Failed if dirty_bytes != Some(0) => "they cannot be stored (see the log)".into(),
            Self::NoServer if dirty_bytes != Some(0) => "its worker has died".into(),
            _ => return Ok(()),
        };
        let holds = dirty_bytes.map_or("may hold".into(), |bytes| format!("holds {} of", human_size(bytes)));
        bail!(Busy, "{device} stays mapped: it {holds} writes, and {why}; --force gives them up")
    }
}

/// The work of the hidden command that `Drain::run` starts.
pub fn sync_device(device: Device) -> Result<()> {
    Ok(File::open(device.path())?.sync_all()?)
}

fn kill_worker(folder: &Folder, record: &Record) {
    // In another pid namespace the number is somebody else's.
    let command_line = fs::read(format!("/proc/{}/cmdline", record.worker_pid)).unwrap_or_default();
    let name = folder.0.file_name().unwrap_or_default().as_bytes();
    if command_line.split(|byte| *byte == 0).any(|argument| argument.ends_with(name)) {
        let _ = kill(Pid::from_raw(record.worker_pid as i32), Signal::SIGKILL);
    }
}
