//! Creates, describes, lists and removes images, in either store.

use serde::Serialize;

use super::Layout;
use super::open::{check_size, find};
use super::steward::Steward;
use crate::disk::{Clear, Disk, Durability};
use crate::error::{Context, Kind, Result, bail};
use crate::limits::MAPPED_OBJECTS_MAX;
use crate::spec::{Spec, human_size};
use crate::store::Store;
use crate::store::directory::{self, Folder};
use crate::store::rados::{Cluster, Options};
use crate::store::rbd::{Catalog, Features, HEAD, Header, Message, NewImage};

/// 4 MiB objects, as `rbd create` makes.
const DEFAULT_ORDER: u8 = 22;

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
}

fn check_head(spec: &Spec) -> Result<()> {
    if !spec.snap.is_empty() {
        bail!(Unsupported, "that names a snapshot; use `rbd snap`");
    }
    Ok(())
}

/// Creates an empty image of `size` bytes.
pub async fn create(store: &Store, spec: &Spec, size: u64) -> Result<()> {
    let created = async {
        check_head(spec)?;
        check_size(size)?;
        let options = match store {
            Store::Directory(root) => return Folder::locate(root, spec)?.create(size, DEFAULT_ORDER),
            Store::Ceph(options) => options,
        };
        let layout = Layout::new(DEFAULT_ORDER, None)?;
        let objects = layout.object_count(size);
        if objects > MAPPED_OBJECTS_MAX {
            let most = human_size(MAPPED_OBJECTS_MAX * layout.object_bytes());
            bail!(Invalid, "an image with an object map can hold at most {most}");
        }
        let catalog = Catalog::open(Cluster::connect(options).await?, &spec.pool, &spec.namespace).await?;
        catalog
            .create(&spec.image, &NewImage { size, order: DEFAULT_ORDER, objects, features: Features::DEFAULT })
            .await
    };
    created.await.context(|| format!("cannot create {spec}"))
}

/// Describes an image or a snapshot, also one that is in use or that we could not serve.
pub async fn info(store: &Store, spec: &Spec) -> Result<Info> {
    let describe = |id: String, prefix: String, size: u64, layout: Layout| Info {
        name: spec.image.clone(),
        id,
        size,
        objects: layout.object_count(size),
        object_size: layout.object_bytes(),
        block_name_prefix: prefix,
        features: Vec::new(),
        snapshot_count: 0,
    };
    let described = async {
        match store {
            Store::Directory(root) => {
                let header = Folder::locate(root, spec)?.header()?;
                Ok(describe(header.id.clone(), header.prefix(), header.size, Layout::new(header.order, None)?))
            }
            Store::Ceph(options) => {
                let (_, _, header) = find(options, spec).await?;
                let revision = header.revision(header.snapshot_id(&spec.snap).await?).await?;
                let shape = header.shape(revision.features).await?;
                let info =
                    describe(header.id, shape.prefix, revision.size, Layout::new(revision.order, shape.striping)?);
                Result::<Info>::Ok(Info {
                    features: revision.features.names(),
                    snapshot_count: revision.snapshots.ids.len(),
                    ..info
                })
            }
        }
    };
    described.await.context(|| format!("cannot open {spec}"))
}

/// The names of the images in a pool's namespace, sorted.
pub async fn list(store: &Store, pool: &str, namespace: &str) -> Result<Vec<String>> {
    let listed = async {
        match store {
            Store::Directory(root) => directory::list(root, pool, namespace),
            Store::Ceph(options) => {
                Catalog::open(Cluster::connect(options).await?, pool, namespace).await?.list().await
            }
        }
    };
    listed.await.context(|| format!("cannot list {pool}"))
}

/// Removes an image that nobody is using.
pub async fn remove(store: &Store, spec: &Spec) -> Result<()> {
    let removed = async {
        check_head(spec)?;
        match store {
            Store::Directory(root) => Folder::locate(root, spec)?.remove(),
            Store::Ceph(options) => remove_from_cluster(options, spec).await,
        }
    };
    removed.await.context(|| format!("cannot remove {spec}"))
}

async fn remove_from_cluster(options: &Options, spec: &Spec) -> Result<()> {
    let (_, catalog, header) = find(options, spec).await?;
    // Without a header, this finishes a removal that was cut short.
    if check_removable(&header).await.unless(Kind::NotFound)?.is_some() {
        let (image, events) = Steward::start(header.clone(), HEAD, false).await?;
        drop(events);
        let emptied = async {
            image.claim().await?;
            check_removable(&header).await?;
            image.clear(0..image.geometry().size, Clear::Discard, Durability::Now).await
        };
        let emptied = emptied.await;
        emptied.and(image.close().await)?;
    }
    catalog.forget(&spec.image, &header).await
}

async fn check_removable(header: &Header) -> Result<()> {
    let revision = header.revision(HEAD).await?;
    if !revision.snapshots.ids.is_empty() {
        bail!(Busy, "it has snapshots; remove them with `rbd snap purge`");
    }
    let tie = match revision.overlap {
        Some(_) => Some("is a clone"),
        None if revision.features.check_writable().is_err() => Some("is journaled, or has a feature we cannot write"),
        None => header.dependant().await?,
    };
    if let Some(tie) = tie {
        bail!(Unsupported, "it {tie}, so other objects refer to it; use `rbd rm`");
    }
    if let Some(client) = header.notify(Message::Progress).await?.other_than(header.instance()) {
        bail!(Busy, "client.{client} has it open (one that crashed counts for 30 s); see `rbd status`");
    }
    Ok(())
}
