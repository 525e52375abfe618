//! One mapping's folder: the locks that show which of its processes are alive, and its JSON files.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{MappingRecord, advise};
use crate::nbd::kernel::process;
use crate::support::error::{Context, Kind, Result, bail};
use crate::support::system::versioned::{self, Versioned};
use crate::support::system::wait_until;

pub(super) const FORMAT: u32 = 1;
/// The same shape, for a file that a release which knows only one key for a chain of clones must not act on.
pub(super) const SEVERAL_KEYS_FORMAT: u32 = 2;
const RECORD_FILE: &str = "mapping.json";
const WORKER_FILE: &str = "worker";

/// One mapping's folder.
#[derive(Clone)]
pub struct MappingDir(pub PathBuf);

fn is_locked(path: &Path) -> bool {
    File::open(path).is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

impl MappingDir {
    /// Takes the supervisor's lock on a folder that has no process left.
    pub fn lock_as_supervisor(&self) -> Result<File> {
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

    /// Whether a process has this folder open, as the supervisor has for its lock.
    pub fn is_open_in(&self, pid: u32) -> bool {
        process::open_files(pid).any(|(_, file)| file.file_name() == self.0.file_name())
    }

    pub fn has_worker(&self) -> bool {
        is_locked(&self.0.join(WORKER_FILE))
    }

    pub fn has_supervisor(&self) -> bool {
        is_locked(&self.0)
    }

    pub fn has_process(&self) -> bool {
        self.has_supervisor() || self.has_worker()
    }

    /// Whether nothing of the mapping is left: no device, no process, and no loss to report.
    pub fn is_over(&self, record: &MappingRecord) -> bool {
        !record.is_connected() && !self.has_process() && self.failure().is_none() && matches!(self.dirty_bytes(), Ok(0))
    }

    /// Makes this process the folder's worker, once the last one is gone. The lock lasts until the process ends.
    pub fn lock_as_worker(&self) -> Result<()> {
        let file = File::create(self.0.join(WORKER_FILE)).context(|| self.0.display()).map_err(advise)?;
        file.lock()?;
        std::mem::forget(file);
        Ok(())
    }

    /// `None` until the device is ready.
    pub fn record(&self) -> Result<Option<MappingRecord>> {
        self.read_json(RECORD_FILE)
    }

    pub fn write_record(&self, record: &MappingRecord) -> Result<()> {
        self.write_json(RECORD_FILE, record)
    }

    pub fn read_json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let path = self.0.join(name);
        let read = || {
            let value: serde_json::Value = serde_json::from_slice(&fs::read(&path)?)?;
            let known = if value["format"] == SEVERAL_KEYS_FORMAT { SEVERAL_KEYS_FORMAT } else { FORMAT };
            versioned::parse(value, known)
        };
        read().unless(Kind::NotFound).context(|| format!("cannot read {}", path.display()))
    }

    pub fn write_json(&self, name: &str, content: &impl Serialize) -> Result<()> {
        self.write_json_as(FORMAT, name, content)
    }

    /// Replaces a file in one step. The old one becomes the next draft, so that this works in a folder that dirty pages
    /// have filled.
    pub(super) fn write_json_as(&self, format: u32, name: &str, content: &impl Serialize) -> Result<()> {
        let (path, draft) = (self.0.join(name), self.0.join(name).with_extension("new"));
        let text = serde_json::to_string_pretty(&Versioned { format, content })? + "\n";
        let write = || -> Result<()> {
            let is_first = !path.exists();
            for _ in 0..if is_first { 2 } else { 1 } {
                let file = File::options().write(true).create(true).truncate(false).open(&draft)?;
                file.write_all_at(text.as_bytes(), 0).and_then(|()| file.set_len(text.len() as u64))?;
                let exchanged = renameat2(AT_FDCWD, &draft, AT_FDCWD, &path, RenameFlags::RENAME_EXCHANGE);
                exchanged.or_else(|_| fs::rename(&draft, &path))?;
            }
            Ok(())
        };
        write().context(|| format!("cannot write {}", path.display())).map_err(advise)
    }

    pub fn remove(&self) -> Result<()> {
        self.forget_request();
        fs::remove_dir_all(&self.0)
            .unless(Kind::NotFound)
            .map(drop)
            .context(|| format!("cannot remove {}", self.0.display()))
    }
}
