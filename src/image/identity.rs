//! Which image a name stands for, and who has it open.

use serde::{Deserialize, Serialize};

use super::open::find;
use crate::error::{Context, Result};
use crate::spec::Spec;
use crate::store::Store;
use crate::store::directory::Folder;
use crate::store::rbd::{Features, HEAD, Header, Message};

/// An image or a snapshot, whatever it is called. No other has the same, not even a later one of the same name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// The cluster's fsid. Empty for a directory store.
    pub cluster: String,
    /// The pool's id.
    pub pool: i64,
    /// The namespace in it.
    pub namespace: String,
    /// The image's id, or for format 1 its objects' prefix.
    pub image: String,
    /// The snapshot's id, or Ceph's number for the head.
    pub snapshot: u64,
}

impl Identity {
    pub(super) fn in_directory(id: &str) -> Self {
        Self { cluster: String::new(), pool: 0, namespace: String::new(), image: id.into(), snapshot: HEAD }
    }

    pub(super) async fn of(header: &Header, snapshot: u64) -> Result<Self> {
        let image = if header.is_format_1() { header.shape(Features(0)).await?.prefix } else { header.id.clone() };
        let (cluster, pool, namespace) = (header.cluster().fsid()?, header.pool_id, header.namespace.clone());
        Ok(Self { cluster, pool, namespace, image, snapshot })
    }
}

/// An image that has been found, and is not open.
pub struct Sighting {
    /// Which it is.
    pub identity: Identity,
    header: Option<Header>,
}

impl Sighting {
    /// Looks up `spec`, whose pool is filled in.
    pub async fn of(store: &Store, spec: &Spec) -> Result<Self> {
        let found = async {
            Result::<Self>::Ok(match store {
                Store::Directory(root) => {
                    Self { identity: Identity::in_directory(&Folder::locate(root, spec)?.header()?.id), header: None }
                }
                Store::Ceph(options) => {
                    let (_, header) = find(options, spec).await?;
                    let identity = Identity::of(&header, header.snapshot_id(spec).await?).await?;
                    Self { identity, header: Some(header) }
                }
            })
        };
        found.await.context(|| format!("cannot open {spec}"))
    }

    /// The global ids of the clients that watch it. One that has crashed counts for 30 s.
    pub async fn watchers(&self) -> Result<Vec<u64>> {
        match &self.header {
            Some(header) => Ok(header.notify(Message::Progress).await?.watchers().collect()),
            None => Ok(Vec::new()),
        }
    }
}
