//! A mapping's client history: which Ceph clients have had the image open, and whether they have left dirty pages.

use std::fs::{self, File};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::mapping_dir::{FORMAT, SEVERAL_KEYS_FORMAT};
use super::{Label, MappingDir};
use crate::disk::{ClientId, RecoveryLog, RecoveryState, TakeoverCause};
use crate::layers::cache::DirtyFileReader;
use crate::nbd::kernel::Device;
use crate::support::error::{Context, Kind, Result, bail};

const HISTORY_FILE: &str = "lineage.json";
const DIRTY_FILE: &str = "dirty";
/// A symbolic link to the global id of the worker that holds the image's lock. Unlike a file it needs no room.
const LOCKED_FILE: &str = "locked";
/// The name of a worker's file begins with this until it serves.
const NEXT_DIRTY_PREFIX: &str = "dirty.";

#[derive(Default, Serialize, Deserialize)]
struct ClientHistory {
    /// Empty after a worker has stored everything and closed the image.
    clients: Vec<ClientId>,
    /// Whether the dirty pages count.
    writes_back: bool,
    /// Whether storing them may copy up from an ancestor that has another key, or none.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    several_keys: bool,
}

impl MappingDir {
    fn history(&self) -> Result<ClientHistory> {
        match self.read_json(HISTORY_FILE)? {
            Some(history) => Ok(history),
            None => bail!(Invalid, "{} is missing", self.0.join(HISTORY_FILE).display()),
        }
    }

    /// Release b501713 replays the dirty pages before it looks at any key, so its format must stop it.
    fn write_history(&self, history: &ClientHistory) -> Result<()> {
        self.write_json_as(if history.several_keys { SEVERAL_KEYS_FORMAT } else { FORMAT }, HISTORY_FILE, history)
    }

    fn open_dirty_file(
        &self,
        history: &ClientHistory,
        check: fn(&DirtyFileReader) -> Result<()>,
    ) -> Result<Option<DirtyFileReader>> {
        let path = self.0.join(DIRTY_FILE);
        let read = || DirtyFileReader::open(File::open(&path)?).and_then(|reader| check(&reader).map(|()| reader));
        let reader = history.writes_back.then(read).transpose().context(|| format!("cannot use {}", path.display()))?;
        Ok(reader.filter(|reader| reader.bytes() > 0))
    }

    /// How many bytes of answered writes the store may not have.
    pub fn dirty_bytes(&self) -> Result<u64> {
        match self.history() {
            // Its supervisor has just removed it.
            Err(_) if !self.0.exists() => Ok(0),
            history => Ok(self.open_dirty_file(&history?, |_| Ok(()))?.map_or(0, |reader| reader.bytes())),
        }
    }

    /// What the last workers have left. With `force`, what cannot be used is given up.
    pub fn recovery(&self, device: Option<Device>, cause: TakeoverCause, force: bool) -> Result<RecoveryState> {
        let read = || match self.fatal_error() {
            Some(fatal_error) => bail!(Invalid, "{fatal_error}"),
            None => self.open_dirty_file(&self.history()?, DirtyFileReader::verify),
        };
        let reader = match read() {
            Ok(reader) => reader,
            Err(error) if force => {
                tracing::warn!("{error}; going on as forced");
                self.reset_history(self.clients())?;
                None
            }
            Err(error) => bail!(
                Invalid,
                "{error}; unmount and unmap the device, or attach with --force and lose its unstored writes"
            ),
        };
        Ok(RecoveryState {
            predecessors: self.clients(),
            writes: reader.map(|reader| Box::new(reader.into_writes()) as _),
            lock_owner: fs::read_link(self.0.join(LOCKED_FILE)).ok().and_then(|id| id.to_str()?.parse().ok()),
            watch_evidence: self.last_seen().watch,
            cause,
            is_sole_user: false,
            may_discard_writes: force,
            log: Box::new(HistoryLog { folder: self.clone(), device }),
        })
    }

    /// Records that a worker has taken the lock, or is about to give it up.
    pub fn record_lock(&self, owner: Option<u64>) -> Result<()> {
        let path = self.0.join(LOCKED_FILE);
        let removed = fs::remove_file(&path).unless(Kind::NotFound);
        // A device goes on without its folder.
        let recorded =
            removed.and_then(|_| owner.map_or(Ok(()), |id| symlink(id.to_string(), &path)).unless(Kind::NotFound));
        recorded.map(drop).context(|| format!("cannot change {}", path.display()))
    }

    /// Makes the file for a worker's dirty pages. It counts only after `record_worker`.
    pub fn create_dirty_file(&self) -> Result<(PathBuf, File)> {
        // The new worker of a `restart` whose supervisor has died may still be starting beside us.
        let path = self.0.join(format!("{NEXT_DIRTY_PREFIX}{}", Uuid::new_v4()));
        Ok((path.clone(), File::options().read(true).write(true).create_new(true).mode(0o600).open(path)?))
    }

    /// Records the worker that is about to serve, with its file if it writes back. The last one has left nothing.
    pub fn record_worker(&self, client: &ClientId, dirty_file: Option<&Path>, several_keys: bool) -> Result<()> {
        let writes_back = dirty_file.map(|path| fs::rename(path, self.0.join(DIRTY_FILE))).transpose()?.is_some();
        for entry in fs::read_dir(&self.0)?.flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(NEXT_DIRTY_PREFIX.as_bytes()) {
                let _ = fs::remove_file(entry.path());
            }
        }
        self.write_history(&ClientHistory { clients: vec![client.clone()], writes_back, several_keys })
    }

    /// Records that there is nothing to recover.
    pub fn clear_history(&self) -> Result<()> {
        self.reset_history(Vec::new())
    }

    /// The clients that may still have a lock, a watch or writes on their way.
    pub fn clients(&self) -> Vec<ClientId> {
        self.history().unwrap_or_default().clients
    }

    /// Replaces the history with these clients, which have left no dirty pages.
    pub fn reset_history(&self, clients: Vec<ClientId>) -> Result<()> {
        self.write_history(&ClientHistory { clients, ..ClientHistory::default() })?;
        fs::remove_file(self.0.join(DIRTY_FILE)).unless(Kind::NotFound).map(drop)
    }
}

/// Records the steps of a takeover in the folder, and in the device's label in case the folder is lost.
struct HistoryLog {
    folder: MappingDir,
    device: Option<Device>,
}

impl HistoryLog {
    fn copy_to_label(&self) -> Result<()> {
        match self.device.and_then(|device| Some((device, Label::read(device)?))) {
            Some((device, label)) => Label::write(device, label.subject, label.needs, self.folder.clients()),
            None => Ok(()),
        }
    }
}

impl RecoveryLog for HistoryLog {
    fn add(&self, client: &ClientId) -> Result<()> {
        let mut history = self.folder.history()?;
        history.clients.push(client.clone());
        self.folder.write_history(&history).and_then(|()| self.copy_to_label())
    }

    fn discard_unreplayed(&self) -> Result<()> {
        self.folder.reset_history(self.folder.clients()).and_then(|()| self.folder.record_lock(None))
    }

    fn complete(&self, client: &ClientId) -> Result<()> {
        self.folder.reset_history(vec![client.clone()])?;
        self.folder.clear_fatal_errors().and_then(|()| self.copy_to_label())
    }
}
