//! Writes, zeroes and discards: from a range of the image to a change of each object, and of the object map.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Image;
use crate::disk::{Change, Clear, Disk, Durability, Extent, IfAbsent, relative};
use crate::rbd::format::ObjectState;
use crate::support::concurrent::{finish_all, for_each_bounded};
use crate::support::error::Result;

/// How many objects one request clears at a time.
pub(super) const CLEARS_IN_FLIGHT_MAX: usize = 64;

impl Image {
    pub(super) async fn write_extents(&self, extents: Vec<Extent>) -> Result<()> {
        let mut by_object = BTreeMap::<u64, Vec<Extent>>::new();
        for extent in extents {
            for piece in self.layout.pieces(&extent.range()) {
                let data = extent.data.slice(relative(&piece.range, extent.offset));
                by_object.entry(piece.object).or_default().push(Extent { offset: piece.object_offset, data });
            }
        }
        finish_all(by_object.into_iter().map(|(object, extents)| self.change(object, Change::Write(extents)))).await?;
        Ok(())
    }

    pub(super) async fn change(&self, object: u64, change: Change) -> Result<()> {
        let _shared = self.object_locks.share(object).await;
        self.change_held(object, change).await
    }

    async fn change_held(&self, object: u64, change: Change) -> Result<()> {
        self.wait_for_lease().await?;
        let change = match self.migration() {
            Some(_) => Box::pin(self.change_migrating(object, change)).await?,
            None => Some(change),
        };
        let Some(change) = change else { return Ok(()) };
        match change {
            _ if self.parent_behind(object).is_some() => self.change_over_parent(object, change).await,
            Change::Write(_) | Change::Provision(_) => self.apply(object, change, IfAbsent::Create).await.map(drop),
            _ if self.exists(object) == Some(false) => Ok(()),
            _ => self.apply(object, change, IfAbsent::Skip).await.map(drop),
        }
    }

    /// The map is updated first, so that it never hides a change, whenever we die.
    pub(super) async fn apply(&self, object: u64, change: Change, if_absent: IfAbsent) -> Result<bool> {
        let Some(map) = self.map() else { return self.commit(object, change, if_absent).await };
        let removes = matches!(change, Change::Remove);
        map.set(object, if removes { ObjectState::Pending } else { ObjectState::Written }).await?;
        self.wait_for_lease().await?;
        let applied = self.commit(object, change, if_absent).await?;
        if removes {
            map.set(object, ObjectState::Absent).await?;
        }
        Ok(applied)
    }

    async fn clear_object(&self, object: u64, part: Range<u64>, how: Clear) -> Result<()> {
        // An image that is mostly empty would otherwise keep the event loop to itself.
        tokio::task::coop::consume_budget().await;
        let change = match how {
            Clear::Provision => Change::Provision(part),
            _ if part.end < self.layout.bytes_below(object, self.size.get()) => Change::Zero(part),
            _ if part.start > 0 => Change::Truncate(part.start),
            _ => Change::Remove,
        };
        self.change(object, change).await
    }

    /// Cuts an object down to `length` bytes for a shrink, and with 0 removes it.
    pub async fn trim_object(&self, object: u64, length: u64) -> Result<()> {
        let _held = self.hold_object(object).await;
        if length > 0 {
            return self.change_held(object, Change::Truncate(length)).await;
        }
        // The parent will no longer show through here, except in the snapshots, which a flatten will not look at.
        // A migration's copy that was cut short may have left an object that the map lacks.
        if self.objects.has_snapshots() || self.migration().is_some_and(|it| it.has_snapshots()) {
            self.fill_from_parent(object).await?;
        }
        if self.exists(object) != Some(false) {
            self.apply(object, Change::Remove, IfAbsent::Skip).await?;
        }
        Ok(())
    }

    /// Clears a part of each of these objects.
    pub async fn clear_objects(&self, parts: impl Iterator<Item = (u64, Range<u64>)>, how: Clear) -> Result<()> {
        for_each_bounded(parts, CLEARS_IN_FLIGHT_MAX, async |(object, part)| self.clear_object(object, part, how).await)
            .await
    }

    pub(super) async fn sync_if(&self, durability: Durability) -> Result<()> {
        match durability {
            Durability::Now => self.objects.sync().await,
            Durability::OnFlush => Ok(()),
        }
    }
}
