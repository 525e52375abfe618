//! Describes, lists and removes images, in either store.

use serde::Serialize;

use super::Layout;
use super::open::{Access, find};
use super::steward::Steward;
use crate::directory::{self, Folder};
use crate::disk::{Clear, Disk};
use crate::rados::{Cluster, Options};
use crate::rbd::format::{Catalog, HEAD, Header, Message, SettingsSource};
use crate::store::Store;
use crate::support::error::{Context, Kind, Result, bail};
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
}

pub(super) fn check_head(spec: &Spec) -> Result<()> {
    if spec.is_snapshot() {
        bail!(Unsupported, "that names a snapshot; use `rbd snap`");
    }
    Ok(())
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
                let (_, header) = find(options, spec).await?;
                let revision = header.revision(header.snapshot_id(spec).await?).await?;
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

/// Removes an image that nobody is using. `progress` is told how many objects are done, and of how many.
pub async fn remove(store: &Store, spec: &Spec, progress: impl Fn(u64, u64)) -> Result<()> {
    remove_as(Owner::User, store, spec, progress).await
}

/// The same for one that this process has created, and that is of no use in the trash.
pub async fn remove_own(store: &Store, spec: &Spec) -> Result<()> {
    remove_as(Owner::Process, store, spec, |_, _| {}).await
}

#[derive(PartialEq, Eq)]
enum Owner {
    User,
    Process,
}

async fn remove_as(owner: Owner, store: &Store, spec: &Spec, progress: impl Fn(u64, u64)) -> Result<()> {
    let removed = async {
        check_head(spec)?;
        match store {
            Store::Directory(root) => Folder::locate(root, spec)?.remove(progress),
            Store::Ceph(options) => remove_from_cluster(owner, options, spec, progress).await,
        }
    };
    removed.await.context(|| format!("cannot remove {spec}"))
}

async fn remove_from_cluster(owner: Owner, options: &Options, spec: &Spec, progress: impl Fn(u64, u64)) -> Result<()> {
    let catalog = Catalog::open(Cluster::connect(options).await?, &spec.pool, &spec.namespace).await?;
    let header = catalog.find_listed(&spec.image).await?;
    // Without a header, this finishes a removal that was cut short.
    if check_removable(&header).await.unless(Kind::NotFound)?.is_some() {
        let settings = SettingsSource(catalog.clone(), header.clone()).read().await?;
        if owner == Owner::User && settings.flag(c"rbd_move_to_trash_on_remove")? {
            bail!(Unsupported, "rbd_move_to_trash_on_remove is set, and only `rbd rm` can move it to the trash");
        }
        let (image, events) = Steward::start(header.clone(), HEAD, Access::default()).await?;
        drop(events);
        let emptied = async {
            image.acquire_lock().await?;
            check_removable(&header).await?;
            let (total, whole) = (image.layout.object_count(image.geometry().size), 0..image.layout.object_bytes());
            let objects = (0..total).inspect(|done| progress(*done, total)).map(|object| (object, whole.clone()));
            image.clear_objects(objects, Clear::Discard).await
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
    let tie = match revision.parent {
        Some(_) => Some("is a clone"),
        None if header.is_format_1() => Some("has format 1"),
        None if revision.features.check_writable().is_err() => Some("is journaled, or has a feature we cannot write"),
        None => header.dependant().await?,
    };
    if let Some(tie) = tie {
        bail!(Unsupported, "it {tie}, so it has records that only `rbd rm` can remove");
    }
    if let Some(client) = header.notify(Message::Progress).await?.other_than(header.instance()) {
        bail!(Busy, "client.{client} has it open (one that crashed counts for 30 s); see `rbd status`");
    }
    Ok(())
}
