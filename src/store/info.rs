//! Describes an image, for `nbd info`.

use std::path::Path;
use std::time::Duration;

use serde::Serialize;
use tokio::time::timeout;
use tracing::warn;

use super::Store;
use super::open::peek_in_directory;
use crate::directory::ImageFolder;
use crate::layers::crypt::format_of;
use crate::rados::{Librados, Options};
use crate::rbd::format::ParentInfo;
use crate::rbd::{self, Layout};
use crate::support::error::{Context, Result};
use crate::support::spec::Spec;

/// A description of an image. The fields are named as in `rbd info --format json`.
#[derive(Serialize)]
pub struct Info {
    /// Without the pool.
    pub name: String,
    /// What stays the same when it is renamed.
    pub id: String,
    /// In bytes.
    pub size: u64,
    /// How many it can have.
    pub objects: u64,
    /// In bytes.
    pub object_size: u64,
    /// What each object's name begins with.
    pub block_name_prefix: String,
    /// By name.
    pub features: Vec<String>,
    /// Of every kind.
    pub snapshot_count: usize,
    /// The snapshot that a clone was made from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent: Option<ParentInfo>,
    /// The format of its encryption header: `luks1` or `luks2`, or `unknown` if its first bytes cannot be read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encryption: Option<String>,
}

impl Info {
    fn new(spec: &Spec, id: String, prefix: String, size: u64, layout: Layout) -> Self {
        Self {
            name: spec.image.clone(),
            id,
            size,
            objects: layout.object_count(size),
            object_size: layout.object_bytes(),
            block_name_prefix: prefix,
            features: Vec::new(),
            snapshot_count: 0,
            parent: None,
            encryption: None,
        }
    }
}

/// Describes an image or a snapshot, also one that is in use or that we could not serve.
pub async fn info(store: &Store, spec: &Spec) -> Result<Info> {
    let described = match store {
        Store::Directory(root) => in_directory(root, spec).await,
        Store::Ceph(options) => in_cluster(options, spec).await,
    };
    described.context(|| format!("cannot open {spec}"))
}

async fn in_directory(root: &Path, spec: &Spec) -> Result<Info> {
    let folder = ImageFolder::locate(root, spec)?;
    let header = folder.header()?;
    let layout = Layout::new(header.order, None)?;
    let encryption = optional("whether it is encrypted", Duration::MAX, async {
        format_of(&peek_in_directory(&folder, &header)?).await
    });
    let encryption = encryption.await.unwrap_or(Some("unknown")).map(Into::into);
    Ok(Info { encryption, ..Info::new(spec, header.id.clone(), header.prefix(), header.size, layout) })
}

async fn in_cluster(options: &Options, spec: &Spec) -> Result<Info> {
    let header = rbd::find(Librados::connect(options).await?, spec).await?;
    let snapshot = header.snapshot_id(spec).await?;
    let metadata = header.mutable_metadata(snapshot).await?;
    let immutable = header.immutable_metadata(metadata.features).await?;
    let layout = Layout::new(metadata.order, immutable.striping)?;
    let parent = optional("its parent's name", options.connect_timeout, async {
        let Some((parent, overlap)) = &metadata.parent else { return Ok(None) };
        header.describe_parent(parent, *overlap).await.map(Some)
    });
    let encryption = optional("whether it is encrypted", options.connect_timeout, async {
        format_of(&*rbd::open_unwatched(&header, snapshot).await?).await
    });
    Ok(Info {
        features: metadata.features.names(),
        snapshot_count: metadata.snapshots.ids.len(),
        parent: parent.await.flatten(),
        encryption: encryption.await.unwrap_or(Some("unknown")).map(Into::into),
        ..Info::new(spec, header.id.clone(), immutable.prefix, metadata.size, layout)
    })
}

/// A fact that needs more than the header. If it cannot be had that is a warning, and the rest is still shown.
async fn optional<T>(what: &str, time: Duration, fact: impl Future<Output = Result<T>>) -> Option<T> {
    match timeout(time, fact).await {
        Ok(Ok(fact)) => return Some(fact),
        Ok(Err(error)) => warn!("cannot find out {what}: {error}"),
        Err(_) => warn!("cannot find out {what}: no answer from the OSDs within {time:?}"),
    }
    None
}
