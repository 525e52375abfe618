//! A mapping's line of workers: who has had the image open, and whether the file of dirty pages is theirs.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::folder::Folder;
use crate::cache::Leftovers;
use crate::error::{Context, Error, Kind, Result, bail};
use crate::image::{Client, Estate, Register};

const LINEAGE_FILE: &str = "lineage.json";
const DIRTY_FILE: &str = "dirty";
/// The name of a worker's file begins with this until it serves.
const NEXT_DIRTY_PREFIX: &str = "dirty.";

#[derive(Default, Serialize, Deserialize)]
struct Lineage {
    /// Empty after a worker has stored everything and closed the image.
    clients: Vec<Client>,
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

    fn leftovers(&self, lineage: &Lineage, check: fn(&Leftovers) -> Result<()>) -> Result<Option<Leftovers>> {
        let path = self.0.join(DIRTY_FILE);
        let read = || Leftovers::open(File::open(&path)?).and_then(|leftovers| check(&leftovers).map(|()| leftovers));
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
    pub fn estate(&self, force: bool) -> Result<Estate> {
        let lineage = self.lineage();
        let leftovers = match (self.obstacle(), &lineage) {
            (Some(obstacle), _) => Err(Error::new(Kind::Invalid, obstacle)),
            (_, Ok(lineage)) => self.leftovers(lineage, Leftovers::verify),
            (_, Err(error)) => Err(error.clone()),
        };
        let leftovers = match leftovers {
            Err(error) if !force => bail!(
                Invalid,
                "{error}; unmount and unmap the device, or attach with --force and lose its unstored writes"
            ),
            leftovers => leftovers.inspect_err(|error| tracing::warn!("{error}; going on as forced")).ok().flatten(),
        };
        Ok(Estate {
            predecessors: lineage.unwrap_or_default().clients,
            writes: leftovers.map(|leftovers| Box::new(leftovers.into_writes()) as _),
            may_forfeit: force,
            register: Box::new(self.clone()),
        })
    }

    /// Makes the file for a worker's dirty pages. It counts only after `enthrone`.
    pub fn create_dirty_file(&self) -> Result<(PathBuf, File)> {
        // A relief whose holder has died may still be starting beside us.
        let path = self.0.join(format!("{NEXT_DIRTY_PREFIX}{}", Uuid::new_v4()));
        Ok((path.clone(), File::options().read(true).write(true).create_new(true).mode(0o600).open(path)?))
    }

    /// Records the worker that is about to serve, with its file if it writes back. The last one has left nothing.
    pub fn enthrone(&self, client: &Client, dirty_file: Option<&Path>) -> Result<()> {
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
        self.forget(Vec::new())
    }

    fn forget(&self, clients: Vec<Client>) -> Result<()> {
        self.write_json(LINEAGE_FILE, &Lineage { clients, writes_back: false })?;
        fs::remove_file(self.0.join(DIRTY_FILE)).unless(Kind::NotFound).map(drop)
    }
}

impl Register for Folder {
    fn add(&self, heir: &Client) -> Result<()> {
        // Only a forced heir gets here without a lineage, and then nobody may trust the pages after it.
        let Ok(mut lineage) = self.lineage() else { return Ok(()) };
        lineage.clients.push(heir.clone());
        self.write_json(LINEAGE_FILE, &lineage)
    }

    fn settle(&self, heir: &Client) -> Result<()> {
        self.forget(vec![heir.clone()]).and_then(|()| self.clear_obstacles())
    }
}
