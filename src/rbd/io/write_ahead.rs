//! The journal as the cache's write-ahead log, for `--commit journal` and `--commit local`.

use std::ops::Range;

use async_trait::async_trait;

use super::journaled::EVERYTHING;
use super::{DataChange, Image};
use crate::commit_log::{CommitMode, CommitStatus};
use crate::disk::{Disk, Extent, WriteAheadLog};
use crate::support::error::Result;

impl Image {
    /// Whether the cache may have flushed writes that only the journal keeps.
    pub fn writes_ahead(&self) -> bool {
        self.commit_mode != CommitMode::Data && self.journal.borrow().is_some()
    }

    /// How flushes are answered now.
    pub fn commit_status(&self) -> CommitStatus {
        match self.journal() {
            _ if self.commit_mode == CommitMode::Data => CommitStatus::default(),
            Some(journal) => journal.commit_status(),
            None if self.awaits_replay.get() => CommitStatus { mode: self.commit_mode, ..CommitStatus::default() },
            None => CommitStatus { reason: Some("the image has no journal to write to".into()), ..Default::default() },
        }
    }
}

#[async_trait(?Send)]
impl WriteAheadLog for Image {
    /// A mirror must not find a write between the two events of a job that blocks changes.
    fn has_room(&self) -> bool {
        self.gate.try_read().is_ok() && self.journal().is_none_or(|journal| journal.has_room())
    }

    async fn wait_for_room(&self) -> Result<()> {
        drop(self.gate.read().await);
        let Some(journal) = self.journal() else { return Ok(()) };
        journal.wait_for_room().await
    }

    fn append(&self, extent: &Extent) -> Range<u64> {
        self.has_changed.set(true);
        self.journal().expect("the log is offered only with a journal").append_ahead(extent)
    }

    async fn commit(&self) -> Result<()> {
        let Some(journal) = self.journal() else { return Ok(()) };
        journal.flush().await?;
        // A local log is of no use once the image may be another client's.
        if journal.depends_on_log() { self.wait_for_lease().await } else { Ok(()) }
    }

    fn send_now(&self) {
        self.journal().inspect(|journal| journal.send_now());
    }

    async fn write_back(&self, extents: Vec<Extent>, end: u64) -> Result<()> {
        let (_unblocked, change) = (self.gate.read().await, DataChange::Write(extents));
        // No flush makes them, and the journal cannot be trimmed past them. So one batch at a time tries.
        if self.failed.are_idle()
            && let Err(error) = Box::pin(self.redo_failed(EVERYTHING)).await
            && let Some(journal) = self.journal()
        {
            journal.warnings.warn(format_args!("a change that has failed stays in the journal: {error}"));
        }
        if self.failed.touch(&change.ranges()) {
            Box::pin(self.redo_failed(&change.ranges())).await?;
        }
        if let Some(journal) = self.journal() {
            journal.wait_for_entries(end).await?;
        }
        self.apply_change(change).await
    }

    fn set_oldest_dirty(&self, position: Option<u64>) {
        self.journal().inspect(|journal| journal.oldest_dirty.set(position));
    }
}
