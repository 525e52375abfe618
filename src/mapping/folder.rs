//! The state folder, with one folder inside for each mapping. `docs/formats.md` describes the files.
//!
//! The holder keeps a `flock` on the mapping's folder, and the worker one on the dirty pages. That shows who is alive,
//! from any pid namespace and with no pid to go stale.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::cache::Slots;
use crate::error::{Context, Error, Kind, Result, bail};
use crate::image::Identity;
use crate::kernel::{Device, Interface, process, wait_until};
use crate::spec::{Spec, human_size};

const FORMAT: u32 = 1;
const FOLDER_PREFIX: &str = "mapping-";
const RECORD_FILE: &str = "mapping.json";
const DIRTY_FILE: &str = "dirty";
const INHERITED_FILE: &str = "inherited";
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

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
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
            Ok((folder, lock))
        };
        create().context(|| format!("cannot use the state folder {} (NBD_STATE_DIR)", self.0.display()))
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
        process::command_line(pid).iter().any(|word| Path::new(word).file_name() == self.0.file_name())
    }

    fn has_worker(&self) -> bool {
        is_locked(&self.0.join(DIRTY_FILE))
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

    /// `None` until the device is ready.
    pub fn record(&self) -> Result<Option<Record>> {
        #[derive(Deserialize)]
        struct Anything {}
        let path = self.0.join(RECORD_FILE);
        let read = || -> Result<Record> {
            let text = fs::read(&path)?;
            match serde_json::from_slice::<Versioned<Anything>>(&text)?.format {
                FORMAT => Ok(serde_json::from_slice::<Versioned<Record>>(&text)?.content),
                format => bail!(Unsupported, "a newer nbd wrote it, in format {format}"),
            }
        };
        read().unless(Kind::NotFound).context(|| format!("cannot read {}", path.display()))
    }

    pub fn write_record(&self, record: &Record) -> Result<()> {
        let (path, draft) = (self.0.join(RECORD_FILE), self.0.join("mapping.new"));
        let text = serde_json::to_string_pretty(&Versioned { format: FORMAT, content: record })?;
        fs::write(&draft, text + "\n")
            .and_then(|()| fs::rename(draft, &path))
            .context(|| format!("cannot write {}", path.display()))
    }

    /// Makes the file for dirty pages. It is locked while it or a clone of it is open. The last worker's is set aside.
    pub fn create_dirty_file(&self) -> Result<File> {
        let (dirty, inherited) = (self.0.join(DIRTY_FILE), self.0.join(INHERITED_FILE));
        // A worker that has not settled its inheritance has served nothing.
        if inherited.exists() { fs::remove_file(dirty) } else { fs::rename(dirty, inherited) }
            .unless(Kind::NotFound)?;
        let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(self.0.join(DIRTY_FILE))?;
        file.lock()?;
        Ok(file)
    }

    /// Drops what earlier workers have left. That comes before the first request is served.
    pub fn settle_inheritance(&self) -> Result<()> {
        let remove = |name| fs::remove_file(self.0.join(name)).unless(Kind::NotFound).map(drop);
        [INHERITED_FILE, FAILED_FILE, FENCED_FILE].into_iter().try_for_each(remove)
    }

    /// Why no new worker may go on where the last one ended, if there is a reason.
    pub fn obstacle(&self) -> Option<String> {
        self.mark(FENCED_FILE).or_else(|| self.failure()).or_else(|| match self.dirty_bytes() {
            Ok(0) => None,
            Ok(bytes) => Some(format!("its worker died with {} of writes not stored", human_size(bytes))),
            Err(error) => Some(error.to_string()),
        })
    }

    /// How many bytes of answered writes the store may not have.
    pub fn dirty_bytes(&self) -> Result<u64> {
        let path = Some(self.0.join(INHERITED_FILE)).filter(|path| path.exists()).unwrap_or(self.0.join(DIRTY_FILE));
        let count = || -> Result<u64> {
            let file = File::open(&path)?;
            // A worker that writes through leaves the file empty.
            if file.metadata()?.len() == 0 { Ok(0) } else { Slots::dirty_bytes(&file) }
        };
        Ok(count().unless(Kind::NotFound).context(|| format!("cannot read {}", path.display()))?.unwrap_or(0))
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
        fs::read_to_string(self.0.join(name)).ok().map(|text| text.trim_end().into())
    }

    pub fn remove(&self) -> Result<()> {
        fs::remove_dir_all(&self.0)
            .unless(Kind::NotFound)
            .map(drop)
            .context(|| format!("cannot remove {}", self.0.display()))
    }
}
