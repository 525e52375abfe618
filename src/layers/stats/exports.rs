//! Where the servers of `nbd serve` can be found: each has a stats socket in one folder.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;

use uuid::Uuid;

use super::{Sample, StatsSocket, fetch};
use crate::support::error::{Context, Kind, Result, bail};

const PREFIX: &str = "export-";

/// The folder that holds the exports' stats sockets.
pub struct Exports(pub PathBuf);

impl Exports {
    /// Creates a server's stats socket.
    pub fn register(&self, sample: impl Fn() -> Sample + 'static) -> Result<StatsSocket> {
        let register = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
            // In a shared place, somebody else may have made it first.
            if fs::symlink_metadata(&self.0)?.uid() != nix::unistd::geteuid().as_raw() {
                bail!(Denied, "it belongs to another user");
            }
            self.remove_dead_sockets()?;
            let id = Uuid::new_v4().simple().to_string();
            StatsSocket::start(&self.0, &format!("{PREFIX}{}-{}", std::process::id(), &id[..8]), sample)
        };
        register().context(|| format!("cannot use {} (NBD_STATE_DIR)", self.0.display()))
    }

    /// Removes the sockets of servers that were killed.
    fn remove_dead_sockets(&self) -> Result<()> {
        for name in self.names()?.iter().filter(|name| super::socket::is_dead(&self.0, name)) {
            let _ = fs::remove_file(self.0.join(name));
        }
        Ok(())
    }

    /// The sockets' names. Each has its server's pid in it.
    pub fn names(&self) -> Result<Vec<String>> {
        let entries =
            fs::read_dir(&self.0).unless(Kind::NotFound).context(|| format!("cannot read {}", self.0.display()));
        let names = entries?.into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        Ok(names.filter(|name| name.starts_with(PREFIX)).collect())
    }

    /// Fetches a sample, or returns `None` if that server is gone.
    pub fn sample(&self, name: &str) -> Result<Option<Sample>> {
        fetch(&self.0, name).context(|| self.0.join(name).display().to_string())
    }
}
