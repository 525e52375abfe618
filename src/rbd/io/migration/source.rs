//! A migration's source: an image for each of its revisions, and which of those may differ behind an object.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::OnceCell;

use crate::disk::Disk;
use crate::rados::ObjectStat;
use crate::rbd::format::{DataObjects, HEAD, Header, MigrationPlan};
use crate::rbd::io::open::{OpenPurpose, open_objects, open_read_only};
use crate::rbd::io::{Image, Layout, Parent, Unshared};
use crate::support::concurrent::finish_all;
use crate::support::error::{Context, Result};

/// How many revisions of an object are examined at a time.
const REVISIONS_IN_FLIGHT_MAX: usize = 16;

pub struct MigrationSource {
    header: Header,
    /// The snapshot of the source that the destination's head began as.
    head: u64,
    /// The revision that the destination reads.
    pub image: Rc<Image>,
    /// Only a writer needs them.
    revisions: OnceCell<Vec<SourceRevision>>,
    /// The migration has been executed. Every view of it must agree, since a copy stops when its own finds that out.
    pub is_over: Cell<bool>,
}

/// A snapshot of the source, or its head.
pub struct SourceRevision {
    /// The snapshot's id in the destination, or `HEAD`.
    pub id: u64,
    pub image: Image,
    data: Rc<DataObjects>,
}

/// What a revision has behind one object of the destination. Two that are equal have the same content.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Footprint {
    /// How much of the object is within the revision's size.
    pub length: u64,
    /// How much is within the overlap of the source's parent.
    pub over_parent: u64,
    /// Where the last byte that the source's objects or its parent have ends in it.
    pub stored: u64,
    /// Where the last of those objects that end in it does. Zeros before that were most likely written.
    pub written: u64,
    /// Those objects, by number.
    versions: BTreeMap<u64, ObjectStat>,
    /// The revision, if nothing tells whether it differs from others.
    unknown: Option<u64>,
}

impl Footprint {
    /// Whether the source has any object of its own there, even an empty one.
    pub fn has_objects(&self) -> bool {
        !self.versions.is_empty()
    }
}

impl MigrationSource {
    /// Opens it for `image`, which is the destination at `snapshot`. Both have the same keys.
    pub async fn open(image: &Image, destination: &Header, plan: &MigrationPlan, snapshot: u64) -> Result<Self> {
        let (header, head) = destination.migration_source(plan).await?;
        let read = plan.snapshots.get(&snapshot).copied().unwrap_or(head);
        let image =
            open_read_only(&header, read, OpenPurpose::Alone, image.meters.clone(), image.encryption.clone()).await?;
        Ok(Self { header, head, image, revisions: OnceCell::new(), is_over: Cell::new(false) })
    }

    /// Oldest first. Those whose snapshot the destination has removed are among them, since a copy that was cut short
    /// may have stopped at one.
    pub async fn revisions(&self, plan: &MigrationPlan) -> Result<&[SourceRevision]> {
        let open_all = async || {
            let mut revisions: Vec<SourceRevision> = Vec::new();
            for (&id, &theirs) in plan.snapshots.iter().chain([(&HEAD, &self.head)]) {
                let opened = self.open_revision(id, theirs, revisions.last().map_or(&self.image, |last| &last.image));
                revisions.push(opened.await.context(|| format!("cannot open the snapshot {theirs} of the source"))?);
            }
            Ok(revisions)
        };
        self.revisions.get_or_try_init(open_all).await.map(Vec::as_slice)
    }

    /// It shares its parent with `sibling`, and loads no object map, so that hundreds take little memory.
    async fn open_revision(&self, id: u64, theirs: u64, sibling: &Image) -> Result<SourceRevision> {
        let metadata = self.header.mutable_metadata(theirs).await?;
        let (layout, data) = open_objects(&self.header, theirs, &metadata).await?;
        let image = Image {
            meters: sibling.meters.clone(),
            encryption: sibling.encryption.clone(),
            parent: sibling.parent.clone(),
            ..Image::new(data.clone(), layout, metadata.size, true, Box::new(Unshared { is_writer: false }))
        };
        image.follow_ancestors(&self.header, &data, theirs, &metadata).await?;
        Ok(SourceRevision { id, image, data })
    }
}

impl SourceRevision {
    async fn footprint(&self, layout: Layout, object: u64, size: u64) -> Result<Footprint> {
        let (theirs, size) = (self.image.layout, size.min(self.image.geometry().size));
        let length = layout.bytes_below(object, size);
        let pieces = || layout.units(object, length).flat_map(|unit| theirs.pieces(&unit));
        let mut numbers = Vec::from_iter(pieces().map(|piece| piece.object));
        numbers.sort_unstable();
        numbers.dedup();
        let stats =
            numbers.into_iter().map(async |number| Ok(self.data.own_stat(number).await?.map(|it| (number, it))));
        let versions = BTreeMap::from_iter(finish_all(stats).await?.into_iter().flatten());
        // The source of an import may be migrating itself, and then its objects do not tell.
        if self.image.migration().is_some() {
            let unknown = (length > 0).then_some(self.id);
            return Ok(Footprint { length, over_parent: length, stored: length, unknown, ..Footprint::default() });
        }
        let overlap = self.image.parent.borrow().as_deref().map_or(0, |Parent { overlap, .. }| size.min(*overlap));
        let (mut stored, mut written) = (0, 0);
        for piece in pieces() {
            let own = versions.get(&piece.object);
            let end = own.map_or(overlap, |stat| piece.range.start + stat.bytes.saturating_sub(piece.object_offset));
            if end > piece.range.start {
                stored = layout.bytes_below(object, end.min(piece.range.end));
                if own.is_some() && end <= piece.range.end {
                    written = stored;
                }
            }
        }
        let over_parent = layout.bytes_below(object, overlap);
        Ok(Footprint { length, over_parent, stored, written, versions, unknown: None })
    }
}

/// What each revision has behind `object`, or `None` where it has the same as the one before. The head counts only up to
/// `head_size`.
pub async fn history(
    revisions: &[SourceRevision],
    layout: Layout,
    object: u64,
    head_size: u64,
) -> Result<Vec<Option<Footprint>>> {
    let size = |revision: &SourceRevision| if revision.id == HEAD { head_size } else { u64::MAX };
    let footprints = stream::iter(revisions).map(|revision| revision.footprint(layout, object, size(revision)));
    let mut last = Footprint::default();
    let changes = footprints.buffered(REVISIONS_IN_FLIGHT_MAX).map_ok(|footprint| {
        (footprint != last).then(|| {
            last = footprint.clone();
            footprint
        })
    });
    changes.try_collect().await
}
