//! Where objects and headers are kept.
//!
//! `rados` wraps librados, `rbd` speaks the RBD format over it, and `directory` is the embedded store. Both stores
//! give an image its data through [`Objects`].

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::rados;
pub use crate::rbd::format::Features;
pub use crate::rbd::{
    Access, CreateOptions, FoundImage, Identity, Image, Info, Inspection, Layout, Lookup, Opened, create, create_like,
    info, list, open, remove, remove_own,
};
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

    /// The pool to use when none is named. The monitors are not asked.
    pub fn default_pool(&self) -> Result<String> {
        match self {
            Self::Directory(_) => Ok(DIRECTORY_DEFAULT_POOL.into()),
            Self::Ceph(options) => rados::Librados::configure(options)?.setting(c"rbd_default_pool"),
        }
    }
}
