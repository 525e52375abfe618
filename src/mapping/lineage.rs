//! A mapping's line of workers: who has had the image open, and whether the file of dirty pages is theirs.

use std::fs::{self, File};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::folder::Folder;
use super::label::Label;
use crate::disk::{ClientId, RecoveryLog, RecoveryState, TakeoverCause};
use crate::layers::cache::DirtyFileReader;
use crate::nbd::kernel::Device;
use crate::support::error::{Context, Kind, Result, bail};

const LINEAGE_FILE: &str = "lineage.json";
const DIRTY_FILE: &str = "dirty";
/// A symbolic link to the global id of the worker that holds the image's lock. Unlike a file it needs no room.
const LOCKED_FILE: &str = "locked";
/// The name of a worker's file begins with this until it serves.
const NEXT_DIRTY_PREFIX: &str = "dirty.";

#[derive(Default, Serialize, Deserialize)]
struct Lineage {
    /// Empty after a worker has stored everything and closed the image.
    clients: Vec<ClientId>,
    /// Whether the dirty pages count.
    writes_back: bool,
}

impl Folder {
    fn lineage(&self) -> Result<Lineage> {
        match self.read_json(LINEAGE_FILE)? {
            Some(lineage) => Ok(lineage),
            None => bail!(Invalid, "{} is missing", self.0.join(LINEAGE_FILE).display()),
        }
    }

    fn leftovers(
        &self,
        lineage: &Lineage,
        check: fn(&DirtyFileReader) -> Result<()>,
    ) -> Result<Option<DirtyFileReader>> {
        let path = self.0.join(DIRTY_FILE);
        let read =
            || DirtyFileReader::open(File::open(&path)?).and_then(|leftovers| check(&leftovers).map(|()| leftovers));
        let leftovers =
            lineage.writes_back.then(read).transpose().context(|| format!("cannot use {}", path.display()))?;
        Ok(leftovers.filter(|leftovers| leftovers.bytes() > 0))
    }

    /// How many bytes of answered writes the store may not have.
    pub fn dirty_bytes(&self) -> Result<u64> {
        match self.lineage() {
            // Its holder has just removed it.
            Err(_) if !self.0.exists() => Ok(0),
            lineage => Ok(self.leftovers(&lineage?, |_| Ok(()))?.map_or(0, |leftovers| leftovers.bytes())),
        }
    }

    /// What the last workers have left. With `force`, what cannot be used is given up.
    pub fn recovery(&self, device: Option<Device>, cause: TakeoverCause, force: bool) -> Result<RecoveryState> {
        let read = || match self.obstacle() {
            Some(obstacle) => bail!(Invalid, "{obstacle}"),
            None => self.leftovers(&self.lineage()?, DirtyFileReader::verify),
        };
        let leftovers = match read() {
            Ok(leftovers) => leftovers,
            Err(error) if force => {
                tracing::warn!("{error}; going on as forced");
                self.restart_line(self.clients())?;
                None
            }
            Err(error) => bail!(
                Invalid,
                "{error}; unmount and unmap the device, or attach with --force and lose its unstored writes"
            ),
        };
        Ok(RecoveryState {
            predecessors: self.clients(),
            writes: leftovers.map(|leftovers| Box::new(leftovers.into_writes()) as _),
            lock_owner: fs::read_link(self.0.join(LOCKED_FILE)).ok().and_then(|id| id.to_str()?.parse().ok()),
            cause,
            is_sole_user: false,
            may_discard_writes: force,
            log: Box::new(Registry { folder: self.clone(), device }),
        })
    }

    /// Records that a worker has taken the lock, or is about to give it up.
    pub fn record_lock(&self, holder: Option<u64>) -> Result<()> {
        let path = self.0.join(LOCKED_FILE);
        let removed = fs::remove_file(&path).unless(Kind::NotFound);
        // A device goes on without its folder.
        let recorded =
            removed.and_then(|_| holder.map_or(Ok(()), |id| symlink(id.to_string(), &path)).unless(Kind::NotFound));
        recorded.map(drop).context(|| format!("cannot change {}", path.display()))
    }

    /// Makes the file for a worker's dirty pages. It counts only after `enthrone`.
    pub fn create_dirty_file(&self) -> Result<(PathBuf, File)> {
        // A relief whose holder has died may still be starting beside us.
        let path = self.0.join(format!("{NEXT_DIRTY_PREFIX}{}", Uuid::new_v4()));
        Ok((path.clone(), File::options().read(true).write(true).create_new(true).mode(0o600).open(path)?))
    }

    /// Records the worker that is about to serve, with its file if it writes back. The last one has left nothing.
    pub fn enthrone(&self, client: &ClientId, dirty_file: Option<&Path>) -> Result<()> {
        let writes_back = dirty_file.map(|path| fs::rename(path, self.0.join(DIRTY_FILE))).transpose()?.is_some();
        for entry in fs::read_dir(&self.0)?.flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(NEXT_DIRTY_PREFIX.as_bytes()) {
                let _ = fs::remove_file(entry.path());
            }
        }
        self.write_json(LINEAGE_FILE, &Lineage { clients: vec![client.clone()], writes_back })
    }

    /// Records that there is nothing to inherit.
    pub fn end_line(&self) -> Result<()> {
        self.restart_line(Vec::new())
    }

    /// Those who may still have a lock, a watch or writes on their way.
    pub fn clients(&self) -> Vec<ClientId> {
        self.lineage().unwrap_or_default().clients
    }

    /// Starts the line again with these, who have left no dirty pages.
    pub fn restart_line(&self, clients: Vec<ClientId>) -> Result<()> {
        self.write_json(LINEAGE_FILE, &Lineage { clients, writes_back: false })?;
        fs::remove_file(self.0.join(DIRTY_FILE)).unless(Kind::NotFound).map(drop)
    }
}

/// The folder, and the device's label in case the folder is lost.
struct Registry {
    folder: Folder,
    device: Option<Device>,
}

impl Registry {
    fn copy_to_label(&self) -> Result<()> {
        match self.device.and_then(|device| Some((device, Label::read(device)?))) {
            Some((device, label)) => Label::write(device, label.subject, label.needs, self.folder.clients()),
            None => Ok(()),
        }
    }
}

impl RecoveryLog for Registry {
    fn add(&self, heir: &ClientId) -> Result<()> {
        let mut lineage = self.folder.lineage()?;
        lineage.clients.push(heir.clone());
        self.folder.write_json(LINEAGE_FILE, &lineage).and_then(|()| self.copy_to_label())
    }

    fn discard_unreplayed(&self) -> Result<()> {
        self.folder.restart_line(self.folder.clients()).and_then(|()| self.folder.record_lock(None))
    }

    fn complete(&self, heir: &ClientId) -> Result<()> {
        self.folder.restart_line(vec![heir.clone()])?;
        self.folder.clear_obstacles().and_then(|()| self.copy_to_label())
    }
}
