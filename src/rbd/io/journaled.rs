//! The way of every write and discard into the image: past a job that may block it, through the journal if there is
//! one, and on to the objects.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use tokio::sync::Mutex;

use super::Image;
use crate::disk::{Clear, Disk, Extent};
use crate::rbd::format::JournalEvent;
use crate::rbd::journal::{Appended, Journal};
use crate::support::error::Result;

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

    /// The cache only lends its data.
    fn copied(self) -> Self {
        let copy = |extent: Extent| Extent { data: Bytes::copy_from_slice(&extent.data), ..extent };
        match self {
            Self::Write(extents) => Self::Write(extents.into_iter().map(copy).collect()),
            clear => clear,
        }
    }
}

/// The changes that have failed after they were appended. A mirror will make them, so the image must too, before any
/// later change. They do not overlap, since all were in flight together.
#[derive(Default)]
pub struct FailedChanges {
    changes: RefCell<Vec<(Appended, DataChange)>>,
    redoing: Mutex<()>,
}

impl Image {
    /// The journal, while we own the lock of an image that has one.
    pub fn journal(&self) -> Option<Rc<Journal>> {
        self.journal.borrow().clone()
    }

    pub(super) async fn make(&self, change: DataChange) -> Result<()> {
        let _unblocked = self.gate.read().await;
        let Some(journal) = self.journal() else { return self.apply_change(change).await };
        // Its state is large, and most images do not need it.
        Box::pin(self.make_through(&journal, change)).await
    }

    async fn make_through(&self, journal: &Rc<Journal>, change: DataChange) -> Result<()> {
        self.redo_failed().await?;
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
            Some(DataChange::Clear(range, how)) => self.clear_objects(self.layout.objects(&range), how).await,
            None => Ok(()),
        }
    }

    pub(super) fn has_failed_changes(&self) -> bool {
        !self.failed.changes.borrow().is_empty()
    }

    /// The caller holds the gate.
    pub(super) async fn redo_failed(&self) -> Result<()> {
        let Some(journal) = self.journal().filter(|_| self.has_failed_changes()) else { return Ok(()) };
        let _redoing = self.failed.redoing.lock().await;
        let oldest = || self.failed.changes.borrow().first().cloned();
        while let Some((entries, change)) = oldest() {
            self.apply_when_safe(&journal, &entries, change).await?;
            self.failed.changes.borrow_mut().remove(0);
        }
        Ok(())
    }
}
