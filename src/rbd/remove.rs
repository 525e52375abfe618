//! `nbd rm`: opens an image as its writer, removes its data, and then its records.

use super::coordinator::{Access, ImageCoordinator};
use super::format::{Catalog, HEAD, SettingsSource};
use super::jobs::{check_removable, remove_data};
use crate::commit_log::CommitOptions;
use crate::rados::Cluster;
use crate::support::error::{Context, Kind, Result, bail};
use crate::support::spec::Spec;

/// What to do if `rbd_move_to_trash_on_remove` is set.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TrashPolicy {
    /// Refuse, since we cannot move an image to the trash.
    Honour,
    /// Remove it all the same.
    Ignore,
}

/// Removes an image that nobody is using. `progress` is told how many objects are done, and of how many.
pub async fn remove(
    cluster: &'static dyn Cluster,
    spec: &Spec,
    trash: TrashPolicy,
    progress: impl Fn(u64, u64),
) -> Result<()> {
    let catalog = Catalog::open(cluster, &spec.pool, &spec.namespace).await?;
    let header = catalog.find_listed(&spec.image).await?;
    // Without a header, this finishes a removal that was cut short.
    if check_removable(&header).await.unless(Kind::NotFound)?.is_some() {
        let settings = SettingsSource(catalog.clone(), header.clone()).read().await?;
        if trash == TrashPolicy::Honour && settings.flag(c"rbd_move_to_trash_on_remove")? {
            bail!(Unsupported, "rbd_move_to_trash_on_remove is set, and only `rbd rm` can move it to the trash");
        }
        let access = Access { commit: CommitOptions { may_discard: true, ..Default::default() }, ..Access::default() };
        let (image, events, _) = ImageCoordinator::start(header.clone(), HEAD, spec, access).await?;
        drop(events);
        let removed = remove_data(&header, &image, progress).await;
        removed.and(image.close().await)?;
    }
    catalog.remove_records(&spec.image, &header).await
}
