//! The state folder, with one folder inside for each mapping. `docs/formats.md` describes the files.
//!
//! The holder keeps a `flock` on the mapping's folder, and the worker one on a file in it. That shows who is alive,
//! from any pid namespace and with no pid to go stale.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::nbd::kernel::{Device, Interface, process};
use crate::store::Identity;
use crate::support::error::{Context, Error, Kind, Result, bail};
use crate::support::spec::Spec;
use crate::support::system::versioned::{self, Versioned};
use crate::support::system::wait_until;

const FORMAT: u32 = 1;
const FOLDER_PREFIX: &str = "mapping-";
const RECORD_FILE: &str = "mapping.json";
const WORKER_FILE: &str = "worker";
const ENDING_FILE: &str = "ending";
const FENCED_FILE: &str = "fenced";
const FAILED_FILE: &str = "failed";
const FROZEN_FILE: &str = "frozen";

/// What a device shows.
#[derive(Clone, Serialize, Deserialize)]
pub struct Subject {
    /// With its pool filled in.
    #[serde(flatten)]
    pub spec: Spec,
    /// The directory store that has the image, or `None` for Ceph.
    pub store: Option<PathBuf>,
    /// Unknown for rbd-nbd's mappings.
    pub identity: Option<Identity>,
    /// Set if the device shows the plain text of an encrypted image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key_fingerprint: Option<String>,
    /// Whether it was mapped read-only. Unknown for the mappings of rbd-nbd and of the first release.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub read_only: Option<bool>,
}

/// What a mapping is. It is written whenever the device has got a worker.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Record {
    #[serde(flatten)]
    pub subject: Subject,
    /// The device.
    pub device: Device,
    /// How it was set up.
    pub interface: Interface,
    /// What the kernel was given as its backend identifier.
    pub cookie: String,
    /// The device's `pid` in sysfs: its first server, as the host numbers it.
    pub pid: u32,
    /// The holder, as it numbers itself.
    #[serde(default)]
    pub holder_pid: u32,
    /// The worker, as its holder numbers it.
    pub worker_pid: u32,
}

impl Record {
    /// Whether the device is still this mapping's.
    pub fn is_connected(&self) -> bool {
        self.device.pid() == Some(self.pid) && self.device.cookie().is_none_or(|cookie| cookie == self.cookie)
    }
}

/// Where mappings keep their state.
#[derive(Clone, Serialize, Deserialize)]
pub struct StateDir(pub PathBuf);

impl StateDir {
    fn folders(&self) -> Result<Vec<Folder>> {
        let entries = fs::read_dir(&self.0).context(|| format!("cannot read {}", self.0.display()));
        let mut folders = Vec::new();
        // Users other than root find the mappings through their processes.
        for entry in entries.unless(Kind::NotFound).unless(Kind::Denied)?.flatten().into_iter().flatten() {
            let entry = entry?;
            if entry.file_name().as_encoded_bytes().starts_with(FOLDER_PREFIX.as_bytes()) {
                folders.push(Folder(std::path::absolute(entry.path())?));
            }
        }
        Ok(folders)
    }

    /// The mappings that still have their device, a process, or a loss to report, by device.
    pub(super) fn mappings(&self) -> Result<Vec<(Folder, Record)>> {
        let mut mappings = Vec::new();
        for folder in self.folders()? {
            if let Some(record) = folder.record()?.filter(|record| !folder.is_over(record)) {
                mappings.push((folder, record));
            }
        }
        mappings.sort_by_key(|(_, record)| record.device);
        Ok(mappings)
    }

    /// Makes a mapping's folder, and gives the holder's lock on it. Folders of mappings that are over are removed.
    pub(super) fn create(&self) -> Result<(Folder, File)> {
        let create = || -> Result<(Folder, File)> {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
            // Without this lock, another `map` could take a folder that is not locked yet for one that is over.
            let root = File::open(&self.0)?;
            root.lock()?;
            for folder in self.folders()?.into_iter().filter(|folder| !folder.has_process()) {
                if folder.record().is_ok_and(|record| record.is_none_or(|record| folder.is_over(&record))) {
                    folder.remove()?;
                }
            }
            let folder = Folder(std::path::absolute(self.0.join(format!("{FOLDER_PREFIX}{}", Uuid::new_v4())))?);
            DirBuilder::new().mode(0o700).create(&folder.0)?;
            let lock = File::open(&folder.0)?;
            lock.lock()?;
            folder.end_line()?;
            Ok((folder, lock))
        };
        create().context(|| format!("cannot use the state folder {} (NBD_STATE_DIR)", self.0.display())).map_err(advise)
    }
}

/// Adds the way out to a failure to write in the state folder.
pub fn advise(error: Error) -> Error {
    match error.kind() {
        Kind::NoSpace => error.advise("make room there, or name another folder in NBD_STATE_DIR"),
        Kind::ReadOnly => error.advise("name a writable folder in NBD_STATE_DIR"),
        _ => error,
    }
}

/// One mapping's folder.
#[derive(Clone)]
pub(super) struct Folder(pub PathBuf);

fn is_locked(path: &Path) -> bool {
    File::open(path).is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

impl Folder {
    /// Takes the holder's lock on a folder that has no process left.
    pub fn claim(&self) -> Result<File> {
        let lock = File::open(&self.0)?;
        // Whoever only looks at the lock holds it for a moment.
        if !wait_until(Duration::from_secs(1), || lock.try_lock().is_ok()) || self.has_worker() {
            bail!(Busy, "another process is serving {}", self.0.display());
        }
        Ok(lock)
    }

    /// Whether `pid` is this mapping's worker. In another pid namespace its number is somebody else's.
    pub fn is_worker(&self, pid: u32) -> bool {
        matches!(&process::command_line(pid)[..], [_, command, folder, ..]
            if command == "worker" && Path::new(folder).file_name() == self.0.file_name())
    }

    /// Whether a process has this folder open, as the holder has for its lock.
    pub fn is_open_in(&self, pid: u32) -> bool {
        process::open_files(pid).any(|(_, file)| file.file_name() == self.0.file_name())
    }

    pub fn has_worker(&self) -> bool {
        is_locked(&self.0.join(WORKER_FILE))
    }

    pub fn has_process(&self) -> bool {
        is_locked(&self.0) || self.has_worker()
    }

    fn is_over(&self, record: &Record) -> bool {
        !record.is_connected() && !self.has_process() && self.failure().is_none() && matches!(self.dirty_bytes(), Ok(0))
    }

    /// Exists while the quiesce hook may have something frozen.
    pub fn frozen_mark(&self) -> PathBuf {
        self.0.join(FROZEN_FILE)
    }

    /// Makes this process the folder's worker, once the last one is gone. The lock lasts until our very end.
    pub fn enlist_worker(&self) -> Result<()> {
        let file = File::create(self.0.join(WORKER_FILE)).context(|| self.0.display()).map_err(advise)?;
        file.lock()?;
        std::mem::forget(file);
        Ok(())
    }

    /// `None` until the device is ready.
    pub fn record(&self) -> Result<Option<Record>> {
        self.read_json(RECORD_FILE)
    }

    pub fn write_record(&self, record: &Record) -> Result<()> {
        self.write_json(RECORD_FILE, record)
    }

    pub fn read_json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let path = self.0.join(name);
        let read = || versioned::parse(serde_json::from_slice(&fs::read(&path)?)?, FORMAT);
        read().unless(Kind::NotFound).context(|| format!("cannot read {}", path.display()))
    }

    /// Replaces a file in one step. The old one becomes the next draft, so that this works in a folder that dirty pages
    /// have filled.
    pub fn write_json(&self, name: &str, content: &impl Serialize) -> Result<()> {
        let (path, draft) = (self.0.join(name), self.0.join(name).with_extension("new"));
        let text = serde_json::to_string_pretty(&Versioned { format: FORMAT, content })? + "\n";
        let write = || -> Result<()> {
            let is_first = !path.exists();
            for _ in 0..if is_first { 2 } else { 1 } {
                let file = File::options().write(true).create(true).truncate(false).open(&draft)?;
                file.write_all_at(text.as_bytes(), 0).and_then(|()| file.set_len(text.len() as u64))?;
                let exchanged = renameat_with(CWD, &draft, CWD, &path, RenameFlags::EXCHANGE);
                exchanged.or_else(|_| fs::rename(&draft, &path))?;
            }
            Ok(())
        };
        write().context(|| format!("cannot write {}", path.display())).map_err(advise)
    }

    /// Why no new worker may go on where the last one ended, if there is a reason.
    pub fn obstacle(&self) -> Option<String> {
        self.mark(FENCED_FILE).or_else(|| self.failure())
    }

    pub fn clear_obstacles(&self) -> Result<()> {
        [FAILED_FILE, FENCED_FILE]
            .iter()
            .try_for_each(|name| fs::remove_file(self.0.join(name)).unless(Kind::NotFound).map(drop))
    }

    /// Leaves word for the holder whether the device is being unmapped, and needs no new worker.
    pub fn mark_ending(&self, is_ending: bool) -> Result<()> {
        let path = self.0.join(ENDING_FILE);
        if is_ending { File::create(path).map(drop) } else { fs::remove_file(path) }.unless(Kind::NotFound).map(drop)
    }

    pub fn is_ending(&self) -> bool {
        self.0.join(ENDING_FILE).exists()
    }

    /// Whether the device would take a new socket, and is not being unmapped.
    pub fn may_have_server(&self, record: &Record) -> bool {
        record.interface == Interface::Netlink && record.is_connected() && !self.is_ending()
    }

    /// Leaves word for `unmap` that the worker could not store everything.
    pub fn mark_failed(&self, error: &Error) -> Result<()> {
        Ok(fs::write(self.0.join(FAILED_FILE), format!("{error}\n"))?)
    }

    /// Leaves word for `attach` that the image is no longer this device's.
    pub fn mark_fenced(&self, error: &Error) -> Result<()> {
        Ok(fs::write(self.0.join(FENCED_FILE), format!("{error}\n"))?)
    }

    pub fn failure(&self) -> Option<String> {
        self.mark(FAILED_FILE)
    }

    fn mark(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.0.join(name))
            .ok()
            .map(|text| if text.is_empty() { name.into() } else { text.trim_end().into() })
    }

    pub fn remove(&self) -> Result<()> {
        fs::remove_dir_all(&self.0)
            .unless(Kind::NotFound)
            .map(drop)
            .context(|| format!("cannot remove {}", self.0.display()))
    }
}
