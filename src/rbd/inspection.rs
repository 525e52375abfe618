//! What can be learnt of an image without opening it: its metadata, and whether it has been used.

use futures_util::{StreamExt, TryStreamExt, future, stream};

use super::Layout;
use super::open::{find, objects};
use crate::directory::Folder;
use crate::disk::Objects;
use crate::rbd::format::{Features, HEAD, Header, MapObject, Message, ObjectState};
use crate::store::Store;
use crate::support::error::{Context, Kind, Result};
use crate::support::spec::Spec;

const PROBES_IN_FLIGHT: usize = 64;
const IS_OPEN: &str = "is open";
const HOLDS_DATA: &str = "holds data";

/// An image that has been found.
pub enum Inspection {
    /// In a directory store.
    Directory(Folder),
    /// In a cluster.
    Ceph(Header),
}

impl Inspection {
    /// Looks up `spec`, whose pool is filled in.
    pub async fn of(store: &Store, spec: &Spec) -> Result<Self> {
        Ok(match store {
            Store::Directory(root) => Self::Directory(Folder::locate(root, spec)?),
            Store::Ceph(options) => Self::Ceph(find(options, spec).await?.1),
        })
    }

    /// In bytes.
    pub async fn size(&self) -> Result<u64> {
        Ok(match self {
            Self::Directory(folder) => folder.header()?.size,
            Self::Ceph(header) => header.revision(HEAD).await?.size,
        })
    }

    /// The value that the image has under this name.
    pub async fn metadata(&self, name: &str) -> Result<Option<String>> {
        match self {
            Self::Directory(folder) => folder.metadata(name),
            Self::Ceph(header) => header.metadata(name).await,
        }
    }

    /// Stores a value under a new name.
    pub async fn add_metadata(&self, name: &str, value: &str) -> Result<()> {
        match self {
            Self::Directory(folder) => folder.add_metadata(name, value),
            Self::Ceph(header) => header.set_metadata(name, value).await,
        }
    }

    /// Why the image may have somebody's data, such as "holds data". `None` means that it is as good as new.
    pub async fn sign_of_use(&self) -> Result<Option<&'static str>> {
        match self {
            Self::Directory(folder) => {
                let Some((header, files)) = folder.open(false).unless(Kind::Busy)? else { return Ok(Some(IS_OPEN)) };
                let count = Layout::new(header.order, None)?.object_count(header.size);
                Ok(any_exists(&files, count).await?.then_some(HOLDS_DATA))
            }
            Self::Ceph(header) => sign_of_use_in_cluster(header).await,
        }
    }
}

async fn sign_of_use_in_cluster(header: &Header) -> Result<Option<&'static str>> {
    // This comes first: a client may have writes in its cache, and one that has left has stored them.
    if header.notify(Message::Progress).await?.watchers().next().is_some() {
        return Ok(Some(IS_OPEN));
    }
    let revision = header.revision(HEAD).await?;
    if !revision.snapshots.ids.is_empty() {
        return Ok(Some("has snapshots"));
    }
    if revision.parent.is_some() {
        return Ok(Some("is a clone"));
    }
    if revision.features.check_writable().is_err() {
        return Ok(Some("may have data in a journal or in another place"));
    }
    let (layout, objects) = objects(header, HEAD, &revision).await?;
    let count = layout.object_count(revision.size);
    let has_data = if revision.features.has(Features::OBJECT_MAP) && !revision.map_invalid {
        let states = MapObject::new(header, HEAD)?.load().await?;
        (0..count).any(|object| states.get(object) != Some(ObjectState::Absent))
    } else {
        any_exists(&*objects, count).await?
    };
    Ok(has_data.then_some(HOLDS_DATA))
}

async fn any_exists(objects: &dyn Objects, count: u64) -> Result<bool> {
    let probes = stream::iter(0..count).map(|object| objects.exists(object));
    probes.buffer_unordered(PROBES_IN_FLIGHT).try_any(future::ready).await
}
