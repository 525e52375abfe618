//! Where objects and headers are kept.
//!
//! `rados` wraps librados, `rbd` speaks the RBD format over it, and `directory` is the embedded store. Both stores
//! give an image its data through [`Objects`].

pub mod directory;
pub mod rados;
pub mod rbd;

use std::ops::Range;
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::disk::Extent;
use crate::error::Result;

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

/// A change to one object, in offsets within it.
#[derive(Clone, Debug)]
pub enum Change {
    /// Writes extents.
    Write(Vec<Extent>),
    /// Writes zeros that take up space.
    Provision(Range<u64>),
    /// Gives an object its parent's data, in the head and in every snapshot, unless it exists.
    CopyUp(Vec<Extent>),
    /// Makes a range read as zeros.
    Zero(Range<u64>),
    /// Makes everything from this offset on read as zeros.
    Truncate(u64),
    /// Removes the object.
    Remove,
}

/// What a change does if its object is absent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IfAbsent {
    /// It creates it.
    Create,
    /// Nothing, as the change only drops data.
    Skip,
    /// Nothing, and the caller must be told.
    Refuse,
}

/// The data objects of one image, by number.
#[async_trait(?Send)]
pub trait Objects {
    /// Exactly the bytes of `range`, with zeros past what is stored, or `None` if the object is absent.
    async fn read(&self, object: u64, range: Range<u64>) -> Result<Option<Bytes>>;

    /// Applies a change. False means that the object was absent and still is, which only `Refuse` always reports.
    async fn change(&self, object: u64, change: Change, if_absent: IfAbsent) -> Result<bool>;

    /// Whether a large write is faster in several operations at once.
    fn prefers_parts(&self) -> bool {
        false
    }

    /// Whether changes preserve any snapshot.
    fn has_snapshots(&self) -> bool {
        false
    }

    /// Why operations have been waiting for seconds, if they have.
    fn stall(&self) -> Option<String> {
        None
    }

    /// Whether the object is there.
    async fn exists(&self, object: u64) -> Result<bool>;

    /// Makes every change that has returned stable.
    async fn sync(&self) -> Result<()>;
}
