//! A store that has been logged in to, for a process that uses it more than once.

use std::path::PathBuf;

use super::Store;
use super::open::directory_identity;
use crate::directory::{self, ImageFolder};
use crate::disk::Identity;
use crate::rados::{Cluster, Librados};
use crate::rbd;
use crate::rbd::format::Catalog;
use crate::support::error::Result;
use crate::support::spec::Spec;

/// One client of a store. A client of Ceph never ends, and is fenced as a whole, so each open image needs its own.
#[derive(Clone)]
pub enum StoreClient {
    /// The directory store at this path.
    Directory(PathBuf),
    /// A Ceph cluster.
    Ceph(&'static dyn Cluster),
}

impl Store {
    /// Logs in.
    pub async fn connect(&self) -> Result<StoreClient> {
        Ok(match self {
            Self::Directory(root) => StoreClient::Directory(root.clone()),
            Self::Ceph(options) => StoreClient::Ceph(Librados::connect(options).await?),
        })
    }
}

impl StoreClient {
    /// Whether it is fenced or suspended.
    pub(super) fn is_cut_off(&self) -> bool {
        matches!(self, Self::Ceph(cluster) if cluster.fsid().is_err() || cluster.is_suspended())
    }

    /// The names of the images in a pool's namespace, sorted.
    pub async fn list(&self, pool: &str, namespace: &str) -> Result<Vec<String>> {
        match self {
            Self::Directory(root) => directory::list(root, pool, namespace),
            Self::Ceph(cluster) => Catalog::open(*cluster, pool, namespace).await?.list().await,
        }
    }

    /// Which image or snapshot `spec` stands for now.
    pub async fn identify(&self, spec: &Spec) -> Result<Identity> {
        match self {
            Self::Directory(root) => directory_identity(root, spec, &ImageFolder::locate(root, spec)?.header()?.id),
            Self::Ceph(cluster) => {
                let header = rbd::find(*cluster, spec).await?;
                header.identity(header.snapshot_id(spec).await?).await
            }
        }
    }
}
