//! The state folder, which has one folder for each mapping.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{MappingDir, MappingRecord};
use crate::support::error::{Context, Error, Kind, Result};

const FOLDER_PREFIX: &str = "mapping-";

/// Where mappings keep their state.
#[derive(Clone, Serialize, Deserialize)]
pub struct StateDir(pub PathBuf);

impl StateDir {
    /// The file on which the daemon holds its lock.
    pub(in crate::mapping) fn daemon_lock(&self) -> PathBuf {
        self.0.join("daemon.lock")
    }

    fn folders(&self) -> Result<Vec<MappingDir>> {
        let entries = fs::read_dir(&self.0).context(|| format!("cannot read {}", self.0.display()));
        let mut folders = Vec::new();
        // Users other than root find the mappings through their processes.
        for entry in entries.unless(Kind::NotFound).unless(Kind::Denied)?.flatten().into_iter().flatten() {
            let entry = entry?;
            if entry.file_name().as_encoded_bytes().starts_with(FOLDER_PREFIX.as_bytes()) {
                folders.push(MappingDir(std::path::absolute(entry.path())?));
            }
        }
        Ok(folders)
    }

    /// The mappings that still have their device, a process, or a loss to report, by device.
    pub(in crate::mapping) fn mappings(&self) -> Result<Vec<(MappingDir, MappingRecord)>> {
        let mut mappings = Vec::new();
        for folder in self.folders()? {
            if let Some(record) = folder.record()?.filter(|record| !folder.is_over(record)) {
                mappings.push((folder, record));
            }
        }
        mappings.sort_by_key(|(_, record)| record.device);
        Ok(mappings)
    }

    /// All that have a record. For the daemon, one that cannot be read must not keep the others from being served.
    pub(in crate::mapping) fn readable_mappings(&self, report: impl Fn(Error)) -> Vec<(MappingDir, MappingRecord)> {
        let read = |folder: MappingDir| folder.record().map_err(&report).ok()?.map(|record| (folder, record));
        self.folders().map_err(&report).unwrap_or_default().into_iter().filter_map(read).collect()
    }

    /// Makes a mapping's folder, and gives the supervisor's lock on it. Folders of mappings that are over are removed.
    pub(in crate::mapping) fn create(&self) -> Result<(MappingDir, File)> {
        self.change(|| {
            // Without this lock, another `map` could take a folder that is not locked yet for one that is over.
            let root = File::open(&self.0)?;
            root.lock()?;
            for folder in self.folders()?.into_iter().filter(|folder| !folder.has_process()) {
                if folder.record().is_ok_and(|record| record.is_none_or(|record| folder.is_over(&record))) {
                    folder.remove()?;
                }
            }
            let folder = MappingDir(std::path::absolute(self.0.join(format!("{FOLDER_PREFIX}{}", Uuid::new_v4())))?);
            DirBuilder::new().mode(0o700).create(&folder.0)?;
            let lock = File::open(&folder.0)?;
            lock.lock()?;
            folder.clear_history()?;
            Ok((folder, lock))
        })
    }

    /// Makes the folder if need be, and runs `change`, whose error then names it.
    pub(in crate::mapping) fn change<T>(&self, change: impl FnOnce() -> Result<T>) -> Result<T> {
        let created = DirBuilder::new().recursive(true).mode(0o700).create(&self.0);
        let changed = created.map_err(Error::from).and_then(|()| change());
        changed.context(|| format!("cannot use the state folder {} (NBD_STATE_DIR)", self.0.display())).map_err(advise)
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
