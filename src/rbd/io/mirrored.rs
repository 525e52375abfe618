//! Discards and zeroes on an image that is mirrored by snapshots.
//!
//! `rbd-mirror` 20.2 copies a hole only if data follows it in the same object, and has changed since the same snapshot.
//! Otherwise the other cluster keeps the old bytes. So here each hole ends in zeros that are written.

use std::cell::{Cell, RefCell};
use std::ops::Range;

use super::Image;
use super::allocation::Precision;
use super::write::CLEARS_IN_FLIGHT_MAX;
use crate::disk::Change;
use crate::rados::SnapContext;
use crate::rbd::format::{Header, SnapshotKind};
use crate::support::concurrent::for_each_bounded;
use crate::support::error::Result;
use crate::support::limits::KIB;

const WRITTEN_BYTES: u64 = 4 * KIB;

/// The image's snapshots for `rbd-mirror`.
#[derive(Default)]
pub struct MirrorSnapshots {
    ids: RefCell<Vec<u64>>,
    /// The newest snapshot whose kind we know.
    newest: Cell<u64>,
}

impl Image {
    /// Looks at the snapshots that are new.
    pub async fn find_mirror_snapshots(&self, header: &Header, snapshots: &SnapContext) -> Result<()> {
        let MirrorSnapshots { ids, newest } = &self.mirror_snapshots;
        let new = &snapshots.ids[..snapshots.ids.partition_point(|id| *id > newest.get())];
        if !new.is_empty() {
            let found = header.snapshots_among(new).await?;
            ids.borrow_mut().extend(found.iter().filter(|it| it.name.kind() == SnapshotKind::Mirror).map(|it| it.id));
            newest.set(new[0]);
        }
        ids.borrow_mut().retain(|id| snapshots.ids.contains(id));
        Ok(())
    }

    /// The newest snapshot for `rbd-mirror`, if the image is mirrored by snapshots.
    pub fn mirror_snapshot(&self) -> Option<u64> {
        self.mirror_snapshots.ids.borrow().iter().max().copied()
    }

    pub(super) async fn clear_for_mirror(&self, range: &Range<u64>) -> Result<()> {
        let clear = async |(object, part): (u64, Range<u64>)| {
            tokio::task::coop::consume_budget().await;
            if !self.may_have_data(object, &part).await? {
                return Ok(());
            }
            // First, so that the hole does not shorten the object.
            let hole = part.start..part.end.saturating_sub(WRITTEN_BYTES).max(part.start);
            self.change(object, Change::Provision(hole.end..part.end)).await?;
            if hole.is_empty() { Ok(()) } else { self.change(object, Change::Zero(hole)).await }
        };
        for_each_bounded(self.layout.objects(range), CLEARS_IN_FLIGHT_MAX, clear).await
    }

    async fn may_have_data(&self, object: u64, part: &Range<u64>) -> Result<bool> {
        // With fancy striping an object is in several places, and a parent may have data behind any.
        let skipped = self.layout.units(object, part.start).count().saturating_sub(1);
        for unit in self.layout.units(object, part.end).skip(skipped) {
            let data =
                self.with_parent(async |parent| self.data_through(&unit, parent, Precision::Objects).await).await?;
            if data.within() != unit || data.parts().next().is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
