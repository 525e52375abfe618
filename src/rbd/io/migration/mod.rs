//! The destination of a live migration, until that has been executed.
//!
//! Before an object is first changed it gets its whole history from the source, in one step for each revision that
//! differs from the one before. A step is written as if the snapshot before it were the newest, and the OSD refuses it
//! once the object has seen that snapshot. librbd takes the same steps, so either can finish what the other has begun.
//!
//! Between two steps the object's head has old data. So it is read only when it is known to be past its last step, and
//! otherwise the source is. The source goes at the commit, which a clone of this image is not told of. So what the source
//! has said counts only if the header shows afterwards that it was still needed.

mod copy;
mod difference;
mod source;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

pub use copy::CopyScope;

use self::source::MigrationSource;
use super::object_set::ObjectSet;
use super::{Image, Layout, Parent};
use crate::rbd::format::{DataObjects, HEAD, Header, MigrationPlan, MutableMetadata, SnapshotRecord};
use crate::support::error::{Context, Kind, Result};

/// An image's view of its migration. A new one replaces it whenever the header is read.
pub struct Migration {
    header: Header,
    data: Rc<DataObjects>,
    /// The snapshot that the image is open at.
    snapshot: u64,
    plan: MigrationPlan,
    source: Rc<MigrationSource>,
    /// What shows through where an object is not to be read.
    pub(super) behind: Parent,
    /// The size of each snapshot that the image has now, by id.
    sizes: BTreeMap<u64, u64>,
    /// Whether any that was taken after the migration began is to stay.
    keeps_later_snapshot: bool,
    /// The objects that are known to need nothing more from the source. One that is forgotten is examined again.
    copied: RefCell<ObjectSet>,
    /// Counts the queries that have gone on to the source.
    pub(super) fallbacks: Cell<u64>,
}

impl Migration {
    /// The migration that `metadata` describes, if it still needs its source. One that `image` has open is reused.
    pub async fn follow(
        image: &Image,
        header: &Header,
        data: &Rc<DataObjects>,
        snapshot: u64,
        metadata: &MutableMetadata,
    ) -> Result<Option<Rc<Self>>> {
        let Some(plan) = metadata.migration_plan().cloned() else { return Ok(None) };
        let current = image.migration.borrow().clone();
        let source = match current.filter(|current| current.plan == plan) {
            Some(current) => current.source.clone(),
            None => {
                let opened = Box::pin(MigrationSource::open(image, header, &plan, snapshot)).await;
                // A commit may have removed it since the header was read.
                if opened.is_err() && header.mutable_metadata(HEAD).await?.migration_plan().is_none() {
                    return Ok(None);
                }
                opened.context(|| "cannot open the source of its migration")?.into()
            }
        };
        let mut records = header.snapshots().await?;
        records.retain(|it| metadata.snapshots.ids.contains(&it.id));
        let sizes = BTreeMap::from_iter(records.iter().map(|it| (it.id, it.size)));
        let keeps_later_snapshot = records.iter().any(|it| it.id > plan.last_snapshot() && it.is_kept());
        // These sizes are the header's only trace of a shrink.
        let since = sizes.iter().filter(|(id, _)| (plan.last_snapshot() + 1..=snapshot).contains(id));
        let overlap = match plan.snapshots.contains_key(&snapshot) {
            true => metadata.size,
            false => since.fold(plan.overlap.min(metadata.size), |overlap, (_, size)| overlap.min(*size)),
        };
        let behind = Parent::of_source(source.image.clone(), overlap);
        let (header, data, (copied, fallbacks)) = (header.clone(), data.clone(), Default::default());
        Ok(Some(Rc::new(Self {
            header,
            data,
            snapshot,
            plan,
            source,
            behind,
            sizes,
            keeps_later_snapshot,
            copied,
            fallbacks,
        })))
    }

    /// The most that the source has had, in any revision.
    pub async fn source_size(&self) -> Result<u64> {
        let revisions = self.source.revisions(&self.plan).await?;
        Ok(revisions.iter().map(|revision| revision.image.size.get()).max().unwrap_or(0))
    }

    /// How the source is laid out.
    pub fn source_layout(&self) -> Layout {
        self.source.image.layout
    }

    /// Whether the source has been there until now. If not, the image no longer has this migration.
    pub(super) async fn is_still_needed(&self) -> Result<bool> {
        let is_over = &self.source.is_over;
        if !is_over.get() && self.header.mutable_metadata(HEAD).await?.migration_plan().is_none() {
            is_over.set(true);
        }
        Ok(!is_over.get())
    }

    /// Whether this is the head, or a snapshot that is still kept.
    async fn will_keep(&self, snapshot: u64) -> Result<bool> {
        if !self.sizes.contains_key(&snapshot) {
            return Ok(snapshot == HEAD);
        }
        let record = self.header.snapshot(snapshot).await.unless(Kind::NotFound)?;
        Ok(record.as_ref().is_some_and(SnapshotRecord::is_kept))
    }

    /// Whether any snapshots came with the image, which makes a copy take several steps.
    pub(super) fn has_snapshots(&self) -> bool {
        !self.plan.snapshots.is_empty()
    }

    pub(super) fn note_fallback(&self) {
        self.fallbacks.update(|count| count + 1);
    }

    fn is_copied(&self, object: u64) -> bool {
        self.copied.borrow().contains(object)
    }

    fn note_copied(&self, object: u64) {
        self.copied.borrow_mut().insert(object);
    }

    /// Whether the object, if it exists, has the right data. If not, the source does. A reader may lack the right to call
    /// the method that guards the steps, so this compares versions.
    pub(super) async fn may_read(&self, object: u64) -> Result<bool> {
        if self.plan.snapshots.contains_key(&self.snapshot) {
            return Ok(false);
        }
        if !self.has_snapshots() || self.is_copied(object) {
            return Ok(true);
        }
        // Only the last step and later changes set it apart from the last snapshot. Another client may be making either,
        // so one of the two versions must have stayed the same while the other was looked at.
        let (mut ours, mut earlier) = (self.data.own_stat(object).await?, None);
        while ours.is_some() {
            let last = self.data.stat(object, self.plan.last_snapshot()).await?;
            if last == ours {
                break;
            }
            let before = std::mem::replace(&mut ours, self.data.own_stat(object).await?);
            if ours == before || earlier.replace(last) == Some(last) {
                self.note_copied(object);
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Image {
    /// Its migration, while some of its data may be only in the source.
    pub fn migration(&self) -> Option<Rc<Migration>> {
        self.migration.borrow().clone().filter(|migration| !migration.source.is_over.get())
    }
}
