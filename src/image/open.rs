//! Opens an image in either store.

use std::path::Path;
use std::rc::Rc;

use super::steward::{Hook, Steward};
use super::{Identity, Image, Layout};
use crate::disk::{Event, Events, Sharing, Upstream};
use crate::error::{Context, Result, bail};
use crate::limits::IMAGE_BYTES_MAX;
use crate::spec::Spec;
use crate::store::Store;
use crate::store::directory::Folder;
use crate::store::rados::{Cluster, Options};
use crate::store::rbd::{Catalog, DataObjects, Header, Revision, Settings};

/// How an image is to be used.
#[derive(Default)]
pub struct Access {
    /// Refuse writes. A snapshot always does.
    pub read_only: bool,
    /// Keep the lock from other writers, and lend it only for maintenance.
    pub exclusive: bool,
    /// What to run around snapshots.
    pub hook: Option<Rc<dyn Hook>>,
}

/// An open image.
pub struct Opened {
    /// The image.
    pub image: Rc<Image>,
    /// Which it is.
    pub identity: Identity,
    /// Its news, for the cache above it. They start with what the cache may do.
    pub events: Events,
    /// Ceph's options for it. The directory store has none.
    pub settings: Option<Settings>,
}

/// Opens `spec`, whose pool is filled in.
pub async fn open(store: &Store, spec: &Spec, mut access: Access) -> Result<Opened> {
    let opened = async {
        access.read_only |= spec.is_snapshot();
        if access.read_only && access.exclusive {
            bail!(Invalid, "--exclusive is for writers, and this is read-only");
        }
        match store {
            Store::Directory(root) => in_directory(root, spec, access.read_only),
            Store::Ceph(options) => in_cluster(options, spec, access).await,
        }
    };
    opened.await.context(|| format!("cannot open {spec}"))
}

fn in_directory(root: &Path, spec: &Spec, read_only: bool) -> Result<Opened> {
    let (header, files) = Folder::locate(root, spec)?.open(read_only)?;
    check_size(header.size)?;
    let image = Image::new(Rc::new(files), Layout::new(header.order, None)?, header.size, read_only, None);
    let (upstream, events) = Upstream::channel();
    drop((upstream.send(Event::Sharing(Sharing::Exclusive)), upstream.send(Event::Resume)));
    Ok(Opened { image: image.into(), identity: Identity::in_directory(&header.id), events, settings: None })
}

async fn in_cluster(options: &Options, spec: &Spec, access: Access) -> Result<Opened> {
    let (catalog, header) = find(options, spec).await?;
    let settings = Some(catalog.settings(Some(&header)).await?);
    let snapshot = header.snapshot_id(spec).await?;
    let identity = Identity::of(&header, snapshot).await?;
    let (image, events) = Steward::start(header, snapshot, access).await?;
    Ok(Opened { image, identity, events, settings })
}

pub(super) async fn find(options: &Options, spec: &Spec) -> Result<(Catalog, Header)> {
    let catalog = Catalog::open(Cluster::connect(options).await?, &spec.pool, &spec.namespace).await?;
    let header = catalog.find(&spec.image).await?;
    Ok((catalog, header))
}

/// The layout and the objects of one revision of an RBD image.
pub(super) async fn objects(header: &Header, snapshot: u64, revision: &Revision) -> Result<(Layout, Rc<DataObjects>)> {
    let shape = header.shape(revision.features).await?;
    let layout = Layout::new(revision.order, shape.striping)?;
    Ok((layout, DataObjects::open(header, shape, snapshot, &revision.snapshots)?))
}

/// Refuses, by name, what we would misread or harm.
pub(super) fn check_supported(revision: &Revision, read_only: bool) -> Result<()> {
    revision.features.check_readable(revision.essential)?;
    check_size(revision.size)?;
    if read_only { Ok(()) } else { revision.features.check_writable() }
}

pub(super) fn check_size(size: u64) -> Result<()> {
    if size > IMAGE_BYTES_MAX {
        bail!(Unsupported, "an image must be smaller than 8 EiB");
    }
    Ok(())
}
