//! Working over a disk that has a [`WriteAheadLog`]: a write is appended as it is staged, and a flush waits only for that.

use std::collections::VecDeque;
use std::ops::Range;

use super::dirty::AnswerTime;
use super::{Cache, CacheState};
use crate::disk::{Extent, WriteAheadLog};
use crate::support::error::Result;

/// The writes that have opened a batch which may still be dirty: the barrier after each, and its position in the log.
pub(super) type LogPositions = VecDeque<(u64, u64)>;

impl CacheState {
    /// Stages a write whose slots are reserved.
    pub(super) fn stage_logged(&mut self, log: &dyn WriteAheadLog, extent: &Extent) {
        let (before, position) = (self.dirty.barrier(), log.append(extent));
        self.dirty.stage(extent, AnswerTime::Early);
        if self.dirty.barrier() > before {
            self.log_positions.push_back((self.dirty.barrier(), position));
            self.tell_oldest_dirty(log);
        }
    }

    fn tell_oldest_dirty(&mut self, log: &dyn WriteAheadLog) {
        while self.log_positions.front().is_some_and(|(barrier, _)| self.dirty.has_committed(*barrier)) {
            self.log_positions.pop_front();
        }
        log.set_oldest_dirty(self.log_positions.front().map(|(_, position)| *position));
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
