//! Which image a name stands for, and who has it open.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::open::find;
use crate::directory::Folder;
use crate::rbd::format::{Features, HEAD, Header, Message};
use crate::store::Store;
use crate::support::error::{Context, Result, bail};
use crate::support::spec::Spec;

/// An image or a snapshot, whatever it is called. No other has the same, not even a later one of the same name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// The cluster's fsid. For a directory store, its real path.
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

/// How an image is found.
#[derive(Clone, Default, Serialize, Deserialize)]
pub enum Lookup {
    /// By its name.
    #[default]
    ByName,
    /// By its name, and it must be this one, which was last known by that spec.
    Expecting(Identity, Box<Spec>),
    /// Whatever it is called by now.
    ByIdentity(Identity),
}

impl Lookup {
    pub(super) fn check(&self, found: &Identity, spec: &Spec) -> Result<()> {
        match self {
            Self::Expecting(wanted, known) if wanted != found && **known != *spec => {
                bail!(Invalid, "the device belongs to {known}")
            }
            Self::Expecting(wanted, _) | Self::ByIdentity(wanted) if wanted != found => {
                bail!(Invalid, "the device belongs to another image of that name")
            }
            _ => Ok(()),
        }
    }
}

impl Identity {
    pub(super) fn in_directory(root: &Path, spec: &Spec, id: &str) -> Result<Self> {
        // A copy of an image's folder has the same id.
        let cluster = root.canonicalize()?.display().to_string();
        Ok(Self { cluster, pool: 0, namespace: String::new(), image: format!("{spec}/{id}"), snapshot: HEAD })
    }

    pub(super) async fn of(header: &Header, snapshot: u64) -> Result<Self> {
        let image = if header.is_format_1() { header.shape(Features(0)).await?.prefix } else { header.id.clone() };
        let (cluster, pool, namespace) = (header.cluster().fsid()?, header.pool_id, header.namespace.clone());
        Ok(Self { cluster, pool, namespace, image, snapshot })
    }
}

/// An image that has been found, and is not open.
pub struct FoundImage {
    /// Which it is.
    pub identity: Identity,
    /// In bytes.
    pub size: u64,
    header: Option<Header>,
}

impl FoundImage {
    /// Looks up `spec`, whose pool is filled in.
    pub async fn of(store: &Store, spec: &Spec) -> Result<Self> {
        let found = async {
            Result::<Self>::Ok(match store {
                Store::Directory(root) => {
                    let header = Folder::locate(root, spec)?.header()?;
                    Self { identity: Identity::in_directory(root, spec, &header.id)?, size: header.size, header: None }
                }
                Store::Ceph(options) => {
                    let (_, header) = find(options, spec).await?;
                    let identity = Identity::of(&header, header.snapshot_id(spec).await?).await?;
                    Self { size: header.revision(identity.snapshot).await?.size, identity, header: Some(header) }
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
