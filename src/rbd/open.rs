//! Finds an image in a cluster, and opens it.

use std::rc::Rc;

use super::coordinator::{Access, ImageCoordinator};
use super::format::{Catalog, Header, Settings, SettingsSource};
use super::io::Image;
use crate::disk::{ClientId, EventReceiver, Identity, Lookup};
use crate::rados::Cluster;
use crate::support::error::Result;
use crate::support::spec::Spec;

/// An open image.
pub struct Opened {
    /// The image.
    pub image: Rc<Image>,
    /// Which it is.
    pub identity: Identity,
    /// Who we are to the store.
    pub client: ClientId,
    /// Its events, for the cache above it. They start with what the cache may do.
    pub events: EventReceiver,
    /// Ceph's options for it, and where to read them again. The directory store has none.
    pub settings: Option<(Settings, SettingsSource)>,
    /// An earlier owner may have left commits in a local log. Only taking the lock shows whether they can be replayed.
    pub may_have_commits: bool,
}

/// Opens `spec`, or the image that `access` identifies.
pub async fn open(cluster: &'static dyn Cluster, spec: &Spec, access: Access) -> Result<Opened> {
    let (catalog, header, snapshot) = match &access.lookup {
        Lookup::ByIdentity(Identity { pool, namespace, image, snapshot, .. }) => {
            let catalog = Catalog::by_id(cluster, *pool, namespace).await?;
            let header = catalog.find_again(image, &spec.image)?;
            (catalog, header, *snapshot)
        }
        _ => {
            let catalog = Catalog::open(cluster, &spec.pool, &spec.namespace).await?;
            let header = catalog.find(&spec.image).await?;
            let snapshot = header.snapshot_id(spec).await?;
            (catalog, header, snapshot)
        }
    };
    let identity = header.identity(snapshot).await?;
    access.lookup.check(&identity, spec)?;
    let source = SettingsSource(catalog, header.clone());
    let settings = Some((source.read().await?, source));
    let client = header.client_id()?;
    let (image, events, may_have_commits) = ImageCoordinator::start(header, snapshot, spec, access).await?;
    Ok(Opened { image, identity, client, events, settings, may_have_commits })
}

/// The header of the image that `spec` names.
pub async fn find(cluster: &'static dyn Cluster, spec: &Spec) -> Result<Header> {
    Catalog::open(cluster, &spec.pool, &spec.namespace).await?.find(&spec.image).await
}
