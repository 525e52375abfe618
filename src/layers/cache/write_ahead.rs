//! Working over a disk that has a [`WriteAheadLog`]: a write is appended as it is staged, and a flush waits only for that.

use std::collections::VecDeque;
use std::ops::Range;

use super::dirty::AnswerTime;
use super::{Cache, CacheState};
use crate::disk::{Extent, WriteAheadLog};
use crate::support::error::Result;
use crate::support::limits::MIB;

/// A batch is due once this much has been appended after its first write, since the log must keep all of that.
const DUE_BYTES: u64 = 128 * MIB;
/// Writes wait once that much has.
const KEPT_BYTES_MAX: u64 = 512 * MIB;

/// A write that has opened a batch.
struct FirstWrite {
    /// The batches that it has opened are numbered below this.
    barrier: u64,
    position: u64,
    bytes_before: u64,
}

/// The part of the log that dirty batches still need.
#[derive(Default)]
pub(super) struct KeptLog {
    /// Oldest first.
    writes: VecDeque<FirstWrite>,
    appended_bytes: u64,
}

impl KeptLog {
    pub fn is_empty(&self) -> bool {
        self.writes.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.writes.front().is_some_and(|oldest| self.appended_bytes - oldest.bytes_before >= KEPT_BYTES_MAX)
    }

    fn due_before(&self) -> u64 {
        let due = self.writes.partition_point(|write| self.appended_bytes - write.bytes_before >= DUE_BYTES);
        due.checked_sub(1).map_or(0, |last| self.writes[last].barrier)
    }
}

impl CacheState {
    /// Stages a write whose slots are reserved.
    pub(super) fn stage_logged(&mut self, log: &dyn WriteAheadLog, extent: &Extent) {
        let (before, positions, bytes_before) = (self.dirty.barrier(), log.append(extent), self.kept.appended_bytes);
        self.dirty.stage(extent, AnswerTime::Early);
        self.dirty.note_logged(&extent.range(), positions.end);
        self.kept.appended_bytes += extent.data.len() as u64;
        self.flushed_before = self.flushed_before.max(self.kept.due_before());
        if self.dirty.barrier() > before {
            self.kept.writes.push_back(FirstWrite {
                barrier: self.dirty.barrier(),
                position: positions.start,
                bytes_before,
            });
            self.tell_oldest_dirty(log);
        }
    }

    fn tell_oldest_dirty(&mut self, log: &dyn WriteAheadLog) {
        while self.kept.writes.front().is_some_and(|oldest| self.dirty.has_committed(oldest.barrier)) {
            self.kept.writes.pop_front();
        }
        log.set_oldest_dirty(self.kept.writes.front().map(|oldest| oldest.position));
    }
}

impl Cache {
    /// Lets the log drop what has been written back.
    pub(super) fn release_log(&self) {
        self.disk.write_ahead_log().inspect(|log| self.state().tell_oldest_dirty(*log));
    }

    /// Has due batches sent as soon as they can be.
    pub(super) fn start_write_back(&self) {
        self.disk.write_ahead_log().inspect(|log| log.send_now());
        self.work.notify_one();
    }

    /// Writes back the dirty pages in `range`, before it is changed around the cache. If that change fails the log still
    /// has it, and older data must not reach the disk after it.
    pub(super) async fn write_back_range(&self, range: &Range<u64>) -> Result<()> {
        let batches = self.state().dirty.make_urgent(range);
        self.start_write_back();
        self.wait(|state| !batches.iter().any(|id| state.dirty.contains(*id))).await
    }

    /// Makes stable what has been answered so far.
    pub(super) async fn commit_logged(&self, log: &dyn WriteAheadLog) -> Result<()> {
        self.state().check()?;
        self.check_fenced(log.commit().await)
    }
}
