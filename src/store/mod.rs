//! Images by name, in whichever store the user has chosen: a Ceph cluster or a directory.
//!
//! Each function here looks at the [`Store`], and calls `rbd` or `directory`. The front ends and `stack` go through this
//! folder, so that they need not tell the two apart. It may use those two, `rados`, `disk` and `support`, and `layers`
//! to recognise and unlock encryption.

mod catalog;
mod client;
mod client_pool;
mod decryption;
mod info;
mod inspection;
mod open;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use catalog::{create, create_like, list, remove, remove_own};
pub use client::StoreClient;
pub use client_pool::ClientPool;
pub use decryption::Decryption;
pub use info::{Info, info};
pub use inspection::{FoundImage, Inspection};
pub use open::{open, open_with};

pub use crate::disk::{Identity, Lookup};
use crate::rados;
pub use crate::rbd::format::Features;
pub use crate::rbd::{Access, CreateOptions, Image, Layout, Opened};
use crate::support::error::Result;

/// The pool of a directory store's images when none is named.
const DIRECTORY_DEFAULT_POOL: &str = "rbd";

/// Which store to use, and how to reach it. It may hold a key, so it has no `Debug`.
#[derive(Clone, Serialize, Deserialize)]
pub enum Store {
    /// The directory store at this absolute path.
    Directory(PathBuf),
    /// A Ceph cluster.
    Ceph(rados::Options),
}

impl Store {
    /// The directory, unless this is Ceph.
    pub fn directory(&self) -> Option<&Path> {
        match self {
            Self::Directory(root) => Some(root),
            Self::Ceph(_) => None,
        }
    }

    /// This store, with monitors and a login from elsewhere where the command line gives none. A login is a user
    /// without `client.`, and the Ceph option that proves it.
    pub fn completed(
        &self,
        monitors: &[&str],
        login: impl FnOnce() -> Result<(String, (&'static str, String))>,
    ) -> Result<Self> {
        let Self::Ceph(mut options) = self.clone() else { return Ok(self.clone()) };
        if !monitors.is_empty() && !options.sets(&["mon_host"]) {
            options.settings.push(("mon_host".into(), monitors.join(",")));
        }
        if options.name.is_none() && !options.sets(&["key", "keyring"]) {
            let (user, (option, proof)) = login()?;
            options.name = Some(format!("client.{user}"));
            options.settings.push((option.into(), proof));
        }
        Ok(Self::Ceph(options))
    }

    /// This store, for a process that cannot read the caller's files.
    pub fn captured(&self) -> Result<Self> {
        match self {
            Self::Directory(_) => Ok(self.clone()),
            Self::Ceph(options) => rados::Librados::capture(options).map(Self::Ceph),
        }
    }

    /// The pool to use when none is named. The monitors are not asked.
    pub fn default_pool(&self) -> Result<String> {
        match self {
            Self::Directory(_) => Ok(DIRECTORY_DEFAULT_POOL.into()),
            Self::Ceph(options) => rados::Librados::configure(options)?.setting(c"rbd_default_pool"),
        }
    }
}
