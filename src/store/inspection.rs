//! What can be learnt of an image without opening it.

use super::Store;
use super::open::directory_identity;
use crate::directory::ImageFolder;
use crate::disk::{Identity, any_exists};
use crate::rados::Librados;
use crate::rbd::format::{HEAD, Header, Message};
use crate::rbd::{self, Layout, Usage};
use crate::support::error::{Context, Kind, Result};
use crate::support::spec::Spec;

/// Which image or snapshot a name stands for.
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
                    let header = ImageFolder::locate(root, spec)?.header()?;
                    Self { identity: directory_identity(root, spec, &header.id)?, size: header.size, header: None }
                }
                Store::Ceph(options) => {
                    let header = rbd::find(Librados::connect(options).await?, spec).await?;
                    let identity = header.identity(header.snapshot_id(spec).await?).await?;
                    Self {
                        size: header.mutable_metadata(identity.snapshot).await?.size,
                        identity,
                        header: Some(header),
                    }
                }
            })
        };
        found.await.context(|| format!("cannot open {spec}"))
    }

    /// The global ids of the clients that watch it. One that has crashed counts for 30 s.
    pub async fn watchers(&self) -> Result<Vec<u64>> {
        match &self.header {
            Some(header) => Ok(header.notify(Message::PING).await?.watchers().collect()),
            None => Ok(Vec::new()),
        }
    }
}

/// An image whose size, metadata and use can be looked up.
pub enum Inspection {
    /// In a directory store.
    Directory(ImageFolder),
    /// In a cluster.
    Ceph(Header),
}

impl Inspection {
    /// Looks up `spec`, whose pool is filled in.
    pub async fn of(store: &Store, spec: &Spec) -> Result<Self> {
        Ok(match store {
            Store::Directory(root) => Self::Directory(ImageFolder::locate(root, spec)?),
            Store::Ceph(options) => Self::Ceph(rbd::find(Librados::connect(options).await?, spec).await?),
        })
    }

    /// In bytes.
    pub async fn size(&self) -> Result<u64> {
        Ok(match self {
            Self::Directory(folder) => folder.header()?.size,
            Self::Ceph(header) => header.mutable_metadata(HEAD).await?.size,
        })
    }

    /// The value that the image has under this name.
    pub async fn metadata(&self, name: &str) -> Result<Option<String>> {
        match self {
            Self::Directory(folder) => folder.metadata(name),
            Self::Ceph(header) => header.metadata(name).await,
        }
    }

    /// Stores a value. In a directory store, its name must be new.
    pub async fn add_metadata(&self, name: &str, value: &str) -> Result<()> {
        match self {
            Self::Directory(folder) => folder.add_metadata(name, value),
            Self::Ceph(header) => header.set_metadata(name, value).await,
        }
    }

    /// Why the image may have somebody's data, such as "holds data". `None` means that it is as good as new.
    pub async fn sign_of_use(&self) -> Result<Option<&'static str>> {
        let usage = match self {
            Self::Directory(folder) => directory_usage(folder).await?,
            Self::Ceph(header) => rbd::usage(header).await?,
        };
        Ok(usage.map(|usage| match usage {
            Usage::Open => "is open",
            Usage::Snapshots => "has snapshots",
            Usage::Clone => "is a clone",
            Usage::Elsewhere => "may have data in a journal or in another place",
            Usage::Data => "holds data",
        }))
    }
}

async fn directory_usage(folder: &ImageFolder) -> Result<Option<Usage>> {
    let Some((header, files)) = folder.open(false).unless(Kind::Busy)? else { return Ok(Some(Usage::Open)) };
    let count = Layout::new(header.order, None)?.object_count(header.size);
    Ok(any_exists(&files, count).await?.then_some(Usage::Data))
}
