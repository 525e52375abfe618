//! Opens an image in either store.

use std::path::Path;
use std::rc::Rc;

use super::steward::Steward;
use super::{Identity, Image, Layout, Lookup};
use crate::directory::Folder;
use crate::disk::{ClientId, EventReceiver, EventSender, LockRecord, QuiesceHook, RecoveryState};
use crate::rados::{Cluster, Options};
use crate::rbd::format::{Catalog, DataObjects, Header, MutableMetadata, Settings, SettingsSource};
use crate::store::Store;
use crate::support::error::{Context, Result, bail};
use crate::support::limits::IMAGE_BYTES_MAX;
use crate::support::spec::Spec;

/// How an image is to be used.
#[derive(Default)]
pub struct Access {
    /// Refuse writes. A snapshot always does.
    pub read_only: bool,
    /// Keep the lock from other writers, and lend it only for maintenance.
    pub exclusive: bool,
    /// What to run around snapshots.
    pub hook: Option<Rc<dyn QuiesceHook>>,
    /// Which image is meant.
    pub lookup: Lookup,
    /// What to take over before anything else is done.
    pub recovery: Option<RecoveryState>,
    /// Where to keep whether we hold the lock.
    pub lock_record: Option<LockRecord>,
}

/// An open image.
pub struct Opened {
    /// The image.
    pub image: Rc<Image>,
    /// Which it is.
    pub identity: Identity,
    /// Who we are to the store.
    pub client: ClientId,
    /// Its news, for the cache above it. They start with what the cache may do.
    pub events: EventReceiver,
    /// Ceph's options for it, and where to read them again. The directory store has none.
    pub settings: Option<(Settings, SettingsSource)>,
}

/// Opens `spec`, whose pool is filled in.
pub async fn open(store: &Store, spec: &Spec, mut access: Access) -> Result<Opened> {
    let opened = async {
        access.read_only |= spec.is_snapshot();
        if access.read_only && access.exclusive {
            bail!(Invalid, "--exclusive is for writers, and this is read-only");
        }
        if access.read_only && access.recovery.as_ref().is_some_and(|recovery| recovery.writes.is_some()) {
            bail!(Invalid, "the device has writes to recover, and this is read-only");
        }
        match store {
            Store::Directory(root) => in_directory(root, spec, access).await,
            Store::Ceph(options) => in_cluster(options, spec, access).await,
        }
    };
    opened.await.context(|| format!("cannot open {spec}"))
}

async fn in_directory(root: &Path, spec: &Spec, access: Access) -> Result<Opened> {
    let (folder, read_only) = (Folder::locate(root, spec)?, access.read_only);
    let (header, files) = folder.open(read_only)?;
    let identity = Identity::in_directory(root, spec, &header.id)?;
    check_size(header.size).and(access.lookup.check(&identity, spec))?;
    let image = Image::new(Rc::new(files), Layout::new(header.order, None)?, header.size, read_only, None);
    let client = ClientId { instance: uuid::Uuid::new_v4().as_u64_pair().1, address: String::new() };
    let mut recovery = access.recovery;
    if let Some(recovery) = recovery.as_mut().filter(|recovery| !recovery.predecessors.is_empty() && !read_only) {
        if folder.last_writer().map_or(recovery.writes.is_some(), |writer| !recovery.includes(writer)) {
            recovery.discard_unreplayed("another process has had the image open for writing since the last server")?;
        }
        recovery.log.add(&client).and_then(|()| folder.sync_all())?;
    }
    if !read_only {
        folder.sign(client.instance)?;
    }
    if let Some(recovery) = &mut recovery {
        recovery.replay(&image, &client).await?;
    }
    Ok(Opened { image: image.into(), identity, client, events: EventSender::alone(), settings: None })
}

async fn in_cluster(options: &Options, spec: &Spec, access: Access) -> Result<Opened> {
    let (catalog, header, snapshot) = match &access.lookup {
        Lookup::ByIdentity(Identity { pool, namespace, image, snapshot, .. }) => {
            let catalog = Catalog::by_id(Cluster::connect(options).await?, *pool, namespace).await?;
            let header = catalog.find_again(image, &spec.image)?;
            (catalog, header, *snapshot)
        }
        _ => {
            let (catalog, header) = find(options, spec).await?;
            let snapshot = header.snapshot_id(spec).await?;
            (catalog, header, snapshot)
        }
    };
    let identity = Identity::of(&header, snapshot).await?;
    access.lookup.check(&identity, spec)?;
    let source = SettingsSource(catalog, header.clone());
    let settings = Some((source.read().await?, source));
    let client = header.client_id()?;
    let (image, events) = Steward::start(header, snapshot, access).await?;
    Ok(Opened { image, identity, client, events, settings })
}

pub(super) async fn find(options: &Options, spec: &Spec) -> Result<(Catalog, Header)> {
    let catalog = Catalog::open(Cluster::connect(options).await?, &spec.pool, &spec.namespace).await?;
    let header = catalog.find(&spec.image).await?;
    Ok((catalog, header))
}

/// The layout and the objects of one revision of an RBD image.
pub(super) async fn objects(
    header: &Header,
    snapshot: u64,
    revision: &MutableMetadata,
) -> Result<(Layout, Rc<DataObjects>)> {
    let shape = header.shape(revision.features).await?;
    let layout = Layout::new(revision.order, shape.striping)?;
    Ok((layout, DataObjects::open(header, shape, snapshot, &revision.snapshots)?))
}

/// Refuses, by name, what we would misread or harm.
pub(super) fn check_supported(revision: &MutableMetadata, read_only: bool) -> Result<()> {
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
