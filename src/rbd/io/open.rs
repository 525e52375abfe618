//! From a header to the objects that it describes.

use std::rc::Rc;

use super::meters::ObjectMeters;
use super::{Ancestor, Image, Layout, Migration, ObjectMap, Parent, Unshared};
use crate::disk::ImageEncryption;
use crate::rbd::format::{DataObjects, HEAD, Header, MutableMetadata};
use crate::support::error::Result;

/// The layout and the objects of the head or of a snapshot.
pub async fn open_objects(
    header: &Header,
    snapshot: u64,
    metadata: &MutableMetadata,
) -> Result<(Layout, Rc<DataObjects>)> {
    let immutable = header.immutable_metadata(metadata.features).await?;
    let layout = Layout::new(metadata.order, immutable.striping)?;
    Ok((layout, DataObjects::open(header, immutable, snapshot, &metadata.snapshots)?))
}

/// Opens an image for reading, with no watch. It does not follow changes, so it suits a snapshot or a short look.
pub async fn open_unwatched(header: &Header, snapshot: u64) -> Result<Rc<Image>> {
    open_read_only(header, snapshot, OpenPurpose::Alone, Rc::default(), None).await
}

/// What an image is opened for.
#[derive(PartialEq, Eq)]
pub(super) enum OpenPurpose {
    /// For its own sake, or as a migration's source.
    Alone,
    /// As a clone's parent.
    Parent,
}

pub(super) async fn open_read_only(
    header: &Header,
    snapshot: u64,
    purpose: OpenPurpose,
    meters: Rc<ObjectMeters>,
    encryption: Option<Rc<dyn ImageEncryption>>,
) -> Result<Rc<Image>> {
    let metadata = header.mutable_metadata(snapshot).await?;
    if header.is_parent { metadata.check_ancestor() } else { metadata.check_supported(true) }?;
    let (layout, data) = open_objects(header, snapshot, &metadata).await?;
    let image = Image {
        meters,
        encryption,
        as_ancestor: (purpose == OpenPurpose::Parent).then(|| Ancestor::new(header, snapshot, &data)),
        ..Image::new(data.clone(), layout, metadata.size, true, Box::new(Unshared { is_writer: false }))
    };
    image.map.replace(match &image.as_ancestor {
        Some(ancestor) => ancestor.load_map(&image, &metadata).await?,
        None if snapshot != HEAD => ObjectMap::of_snapshot(header, snapshot, &metadata, layout).await?,
        None => None,
    });
    image.follow_ancestors(header, &data, snapshot, &metadata).await?;
    Ok(image.into())
}

impl Image {
    /// Opens the parent and the migration's source that `metadata` names, and lets go of any others.
    pub async fn follow_ancestors(
        &self,
        header: &Header,
        data: &Rc<DataObjects>,
        snapshot: u64,
        metadata: &MutableMetadata,
    ) -> Result<()> {
        let parent = Parent::follow(self, header, metadata).await?;
        self.migration.replace(Migration::follow(self, header, data, snapshot, metadata).await?);
        self.parent.replace(parent);
        Ok(())
    }
}
