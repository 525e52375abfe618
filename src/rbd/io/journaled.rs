//! The way of every write and discard into the image: past a job that may block it, through the journal if there is
//! one, and on to the objects.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use tokio::sync::{Mutex, MutexGuard};

use super::Image;
use crate::disk::{Clear, Disk, Extent, overlap, total_bytes};
use crate::rbd::format::JournalEvent;
use crate::rbd::journal::{Appended, Journal};
use crate::support::error::Result;
use crate::support::limits::{KIB, MIB};

/// With this much of failed changes, no other is appended until they have been made. Each counts for `CHANGE_BYTES` more.
const FAILED_BYTES_MAX: u64 = 4 * MIB;
const CHANGE_BYTES: u64 = 32 * KIB;
pub(super) const EVERYTHING: &[Range<u64>] = std::slice::from_ref(&(0..u64::MAX));

/// A change of the image's content.
#[derive(Clone)]
pub enum DataChange {
    /// Extents that do not overlap.
    Write(Vec<Extent>),
    /// A range that is to read as zeros.
    Clear(Range<u64>, Clear),
}

impl DataChange {
    /// What is left of it in an image of this size. A change that a shrink has overtaken must not bring back objects.
    fn below(self, size: u64) -> Option<Self> {
        match self {
            Self::Write(mut extents) => {
                extents.retain_mut(|Extent { offset, data }| {
                    data.truncate(size.saturating_sub(*offset).min(data.len() as u64) as usize);
                    !data.is_empty()
                });
                (!extents.is_empty()).then_some(Self::Write(extents))
            }
            Self::Clear(range, how) => Some(range.start..range.end.min(size))
                .filter(|range| !range.is_empty())
                .map(|range| Self::Clear(range, how)),
        }
    }

    pub(super) fn ranges(&self) -> Vec<Range<u64>> {
        match self {
            Self::Write(extents) => extents.iter().map(Extent::range).collect(),
            Self::Clear(range, _) => vec![range.clone()],
        }
    }

    fn touches(&self, ranges: &[Range<u64>]) -> bool {
        self.ranges().iter().any(|own| ranges.iter().any(|other| overlap(own, other).is_some()))
    }

    /// The memory that it takes, roughly.
    fn weight(&self) -> u64 {
        CHANGE_BYTES + if let Self::Write(extents) = self { total_bytes(extents) } else { 0 }
    }

    /// The cache only lends its data.
    fn copied(self) -> Self {
        let copy = |extent: Extent| Extent { data: Bytes::copy_from_slice(&extent.data), ..extent };
        match self {
            Self::Write(extents) => Self::Write(extents.into_iter().map(copy).collect()),
            clear => clear,
        }
    }
}

/// The changes that have failed after they were appended. A mirror will make them, so the image must too, before their
/// range is read or changed again. So they never overlap.
#[derive(Default)]
pub struct FailedChanges {
    changes: RefCell<Vec<(Appended, DataChange)>>,
    redoing: Mutex<()>,
}

impl FailedChanges {
    /// Whether there are any, and nobody is making them.
    pub(super) fn are_idle(&self) -> bool {
        !self.changes.borrow().is_empty() && self.redoing.try_lock().is_ok()
    }

    pub(super) fn touch(&self, ranges: &[Range<u64>]) -> bool {
        self.changes.borrow().iter().any(|(_, change)| change.touches(ranges))
    }
}

impl Image {
    /// The journal, while we own the lock of an image that has one.
    pub fn journal(&self) -> Option<Rc<Journal>> {
        self.journal.borrow().clone()
    }

    /// The failed changes stay in a journal that is closed, for its next owner to replay.
    pub fn set_journal(&self, journal: Option<Rc<Journal>>) {
        self.journal.replace(journal);
        self.failed.changes.take();
    }

    /// Waits for a failed change that is being made again, and holds back others. Reads make them too, and no drain
    /// waits for those.
    pub async fn pause_redo(&self) -> MutexGuard<'_, ()> {
        self.failed.redoing.lock().await
    }

    pub(super) async fn make(&self, change: DataChange) -> Result<()> {
        let _unblocked = self.gate.read().await;
        self.has_changed.set(true);
        let Some(journal) = self.journal() else { return self.apply_change(change).await };
        // Its state is large, and most images do not need it.
        Box::pin(self.make_through(&journal, change)).await
    }

    async fn make_through(&self, journal: &Rc<Journal>, change: DataChange) -> Result<()> {
        let failed_bytes: u64 = self.failed.changes.borrow().iter().map(|(_, change)| change.weight()).sum();
        if failed_bytes >= FAILED_BYTES_MAX {
            self.redo_failed(EVERYTHING).await?;
        } else if failed_bytes > 0 {
            self.redo_failed(&change.ranges()).await?;
        }
        self.wait_for_lease().await?;
        journal.wait_for_room().await?;
        let Some(change) = change.below(self.geometry().size) else { return Ok(()) };
        let entries = match &change {
            DataChange::Write(extents) => journal.append_writes(extents),
            DataChange::Clear(range, _) => journal.append([JournalEvent::Discard(range.clone(), 0)]),
        };
        self.apply_when_safe(journal, &entries, change.clone()).await.inspect_err(|_| {
            self.failed.changes.borrow_mut().push((entries.clone(), change.copied()));
        })
    }

    async fn apply_when_safe(&self, journal: &Journal, entries: &Appended, change: DataChange) -> Result<()> {
        journal.wait_until_safe(entries).await?;
        self.apply_change(change).await?;
        journal.applied(entries);
        Ok(())
    }

    /// Makes a change in the objects alone, as a replay does.
    pub async fn apply_change(&self, change: DataChange) -> Result<()> {
        match change.below(self.geometry().size) {
            Some(DataChange::Write(extents)) => self.write_extents(extents).await,
            Some(DataChange::Clear(range, how)) if how != Clear::Provision && self.mirror_snapshot().is_some() => {
                Box::pin(self.clear_for_mirror(&range)).await
            }
            Some(DataChange::Clear(range, how)) => self.clear_objects(self.layout.objects(&range), how).await,
            None => Ok(()),
        }
    }

    /// The same as `redo_failed`, for a caller that does not hold the gate.
    pub(super) async fn catch_up(&self, ranges: &[Range<u64>]) -> Result<()> {
        if self.failed.touch(ranges) {
            let _unblocked = self.gate.read().await;
            Box::pin(self.redo_failed(ranges)).await?;
        }
        Ok(())
    }

    /// Makes the failed changes that touch `ranges`. The caller holds the gate.
    pub(super) async fn redo_failed(&self, ranges: &[Range<u64>]) -> Result<()> {
        let Some(journal) = self.journal() else { return Ok(()) };
        let _redoing = self.failed.redoing.lock().await;
        let next = || self.failed.changes.borrow().iter().find(|(_, change)| change.touches(ranges)).cloned();
        while let Some((entries, change)) = next() {
            self.apply_when_safe(&journal, &entries, change).await?;
            self.failed.changes.borrow_mut().retain(|(other, _)| *other != entries);
        }
        Ok(())
    }
}
