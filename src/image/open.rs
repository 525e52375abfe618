//! Opens an image in either store.

use std::path::Path;
use std::rc::Rc;

use super::steward::Steward;
use super::{Image, Layout};
use crate::disk::{Event, Events, Sharing, Upstream};
use crate::error::{Context, Result, bail};
use crate::limits::IMAGE_BYTES_MAX;
use crate::spec::Spec;
use crate::store::Store;
use crate::store::directory::Folder;
use crate::store::rados::{Cluster, Options};
use crate::store::rbd::{Catalog, Header};

/// An open image.
pub struct Opened {
    /// The image.
    pub image: Rc<Image>,
    /// Its news, for the cache above it. They start with what the cache may do.
    pub events: Events,
    /// False if Ceph's configuration says `rbd_cache = false`.
    pub cache_wanted: bool,
}

/// Opens `spec`, whose pool is filled in. A snapshot is always read-only.
pub async fn open(store: &Store, spec: &Spec, read_only: bool) -> Result<Opened> {
    let read_only = read_only || !spec.snap.is_empty();
    let opened = match store {
        Store::Directory(root) => in_directory(root, spec, read_only),
        Store::Ceph(options) => in_cluster(options, spec, read_only).await,
    };
    opened.context(|| format!("cannot open {spec}"))
}

fn in_directory(root: &Path, spec: &Spec, read_only: bool) -> Result<Opened> {
    let (header, files) = Folder::locate(root, spec)?.open(read_only)?;
    check_size(header.size)?;
    let image = Image::new(Rc::new(files), Layout::new(header.order, None)?, header.size, read_only, None);
    let (upstream, events) = Upstream::channel();
    drop((upstream.send(Event::Sharing(Sharing::Exclusive)), upstream.send(Event::Resume)));
    Ok(Opened { image, events, cache_wanted: true })
}

async fn in_cluster(options: &Options, spec: &Spec, read_only: bool) -> Result<Opened> {
    let (cluster, _, header) = find(options, spec).await?;
    let cache_wanted = cluster.setting(c"rbd_cache")? != "false";
    let snapshot = header.snapshot_id(&spec.snap).await?;
    let (image, events) = Steward::start(header, snapshot, read_only).await?;
    Ok(Opened { image, events, cache_wanted })
}

pub(super) async fn find(options: &Options, spec: &Spec) -> Result<(&'static Cluster, Catalog, Header)> {
    let cluster = Cluster::connect(options).await?;
    let catalog = Catalog::open(cluster, &spec.pool, &spec.namespace).await?;
    let header = catalog.find(&spec.image).await?;
    Ok((cluster, catalog, header))
}

pub(super) fn check_size(size: u64) -> Result<()> {
    if size > IMAGE_BYTES_MAX {
        bail!(Unsupported, "an image must be smaller than 8 EiB");
    }
    Ok(())
}
