//! The write path: admission, staging, and changes that go around the cache.

use std::ops::Range;

use tokio::task::coop::unconstrained;
use tokio::time::{Instant, sleep_until};

use super::dirty::{AnswerTime, CommitResult};
use super::page::{PAGE_BYTES, SECTOR_BYTES};
use super::policy::WriteMode;
use super::{Cache, CacheState};
use crate::disk::RangeGuard;
use crate::disk::{Durability, Extent, blocks};
use crate::support::concurrent::finish_all;
use crate::support::error::{Result, bail};
use crate::support::limits::KIB;

/// A write that must wait for the store anyway, and fills an eighth of a span, gains less from a batch than its copy
/// costs. It must also be this long.
const DIRECT_BYTES_MIN: u64 = 16 * KIB;

/// A change that holds its range, until it has been staged or committed.
struct PendingChange<'a> {
    cache: &'a Cache,
    _guard: RangeGuard<'a>,
    range: Range<u64>,
    /// A drain waits for it.
    admitted: bool,
}

impl<'a> PendingChange<'a> {
    async fn take(cache: &'a Cache, range: &Range<u64>) -> Result<Self> {
        let _guard = cache.range_lock.take(range).await;
        cache.state().check()?;
        Ok(Self { cache, _guard, range: range.clone(), admitted: false })
    }

    /// Waits until the disk may be changed. A change with no data may join a drain, which could be waiting for space.
    async fn admit(&mut self, has_data: bool) -> Result<()> {
        let cache = self.cache;
        let needs_space = |state: &CacheState| !state.dirty.is_empty() || state.direct_writes > 0;
        let may_pass = |state: &CacheState| state.open || (!has_data && state.draining && needs_space(state));
        while !may_pass(&cache.state()) {
            cache.check_fenced(cache.disk.wait_until_writable().await)?;
            if !cache.state().open {
                tokio::task::yield_now().await;
            }
            cache.state().check()?;
        }
        self.check_size()?;
        cache.state().admitted += 1;
        cache.state().changes += 1;
        self.admitted = true;
        Ok(())
    }

    fn check_size(&self) -> Result<()> {
        if self.range.end > self.cache.disk.geometry().size {
            bail!(NoSpace, "the image has shrunk");
        }
        Ok(())
    }
}

impl Drop for PendingChange<'_> {
    fn drop(&mut self) {
        self.cache.state().admitted -= usize::from(self.admitted);
        self.cache.note_progress();
    }
}

impl CacheState {
    fn writes_through(&self) -> bool {
        self.is_writethrough_forced || self.policy.writes == WriteMode::Through
    }

    /// How many slots there are for dirty pages, however fast the store is.
    fn dirty_capacity(&self) -> u64 {
        self.dirty_room().min(self.dirty.slots.ceiling()).min(self.throttle.pages_max())
    }

    /// A smaller write that finds no room has found the cache nearly full, so room is being made.
    fn is_too_large(&self, pages: u64) -> bool {
        pages > self.dirty_capacity() / 2
    }

    fn pace(&mut self, pages: u64) -> Option<Instant> {
        self.throttle.pace(pages, self.dirty.slots.used() as f64 / self.dirty_limit() as f64)
    }

    fn has_room_for(&self, pages: u64) -> bool {
        let used = self.dirty.slots.used();
        used < self.dirty_limit() && used + pages <= self.dirty_capacity() && !self.kept.is_full()
    }
}

impl Cache {
    pub(super) async fn write_extent(&self, extent: Extent, durability: Durability) -> Result<()> {
        let range = extent.range();
        let must_wait = || durability == Durability::Now || self.state().writes_through();
        let is_aligned = range.start.is_multiple_of(SECTOR_BYTES) && range.end.is_multiple_of(SECTOR_BYTES);
        let is_large = range.end - range.start >= DIRECT_BYTES_MIN.max(self.state().dirty.span_bytes / 8);
        let mut pending = PendingChange::take(self, &range).await?;
        let may_stage = is_aligned && !(is_large && must_wait() && self.disk.write_ahead_log().is_none());
        let staged = if may_stage { self.stage(&mut pending, &extent, must_wait).await? } else { None };
        let Some(commits) = staged else {
            return self
                .change_directly(pending, Some(&extent.data), self.disk.write(vec![extent.clone()], durability))
                .await;
        };
        drop((pending, extent));
        match self.disk.write_ahead_log() {
            Some(_) if self.state().is_writethrough_forced => return self.write_back_answered().await,
            Some(log) if must_wait() => return self.commit_logged(log).await,
            _ => {}
        }
        // No part of it may be left to send once it has failed.
        finish_all(commits.into_iter().map(async |commit| commit.await.expect("a batch answers its waiters"))).await?;
        match durability {
            Durability::Now => self.check_fenced(self.disk.flush().await),
            Durability::OnFlush => Ok(()),
        }
    }

    /// Puts all of a write in dirty pages, or none of it, so that one that fails leaves nothing behind. Gives what to
    /// wait for before answering it, or `None` if it must go around the cache.
    async fn stage(
        &self,
        pending: &mut PendingChange<'_>,
        extent: &Extent,
        must_wait: impl Fn() -> bool,
    ) -> Result<Option<Vec<CommitResult>>> {
        let pages = blocks(&pending.range, PAGE_BYTES).count() as u64;
        let paced_until = self.state().pace(pages);
        if let Some(time) = paced_until {
            sleep_until(time).await;
        }
        // A forced yield here would let a later write take this one's place in the queue.
        let _guard = unconstrained(self.staging.lock()).await;
        pending.admit(true).await?;
        loop {
            self.state().awaits_room = true;
            if !self.state().has_room_for(pages) {
                self.start_write_back();
            }
            let waited = self.wait(|state| state.is_too_large(pages) || state.has_room_for(pages)).await;
            self.state().awaits_room = false;
            waited?;
            if !self.disk.has_lease() {
                self.check_fenced(self.disk.wait_for_lease().await)?;
                continue;
            }
            let log = self.disk.write_ahead_log();
            if let Some(log) = log.filter(|log| !log.has_room()) {
                self.check_fenced(log.wait_for_room().await)?;
                continue;
            }
            pending.check_size()?;
            let answer = if must_wait() && log.is_none() { AnswerTime::OnCommit } else { AnswerTime::Early };
            let mut state = self.state();
            if state.is_too_large(pages) || !state.dirty.accepts(&pending.range, answer) {
                return Ok(None);
            }
            if state.dirty.slots.reserve(pages) {
                let mut commits = Vec::new();
                match log {
                    Some(log) => state.stage_logged(log, extent),
                    None => commits = state.dirty.stage(extent, answer),
                }
                let span = extent.offset / state.dirty.span_bytes;
                if log.is_none() && state.flush_pattern.note_write(span) {
                    state.dirty.make_urgent(&pending.range);
                }
                state.rebalance();
                self.work.notify_one();
                return Ok(Some(commits));
            }
            self.work.notify_one();
        }
    }

    /// Runs `clear`, which puts zeros in `range` of the disk below, in order with the dirty pages there.
    pub(super) async fn clear_below(&self, range: &Range<u64>, clear: impl Future<Output = Result<()>>) -> Result<()> {
        self.change_directly(PendingChange::take(self, range).await?, None, clear).await
    }

    /// Runs `change`, which puts `data` or zeros in the change's range of the disk below.
    async fn change_directly(
        &self,
        mut pending: PendingChange<'_>,
        data: Option<&[u8]>,
        change: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        if !pending.admitted {
            pending.admit(data.is_some()).await?;
        }
        let range = &pending.range;
        if self.disk.write_ahead_log().is_some() {
            self.write_back_range(range).await?;
        }
        self.state().dirty.hold(range);
        self.state().direct_writes += usize::from(data.is_some());
        let result = match self.wait(|state| !state.dirty.is_sealed(range)).await {
            Ok(()) => self.check_fenced(change.await),
            Err(error) => Err(error),
        };
        let mut state = self.state();
        state.direct_writes -= usize::from(data.is_some());
        if result.is_ok() {
            state.dirty.supersede(range, data);
        }
        // Part of a failed change may have reached the store.
        state.forget(range);
        state.dirty.release(range);
        drop(state);
        self.work.notify_one();
        result
    }

    /// Writes back what has been answered so far, and makes it stable. Later writes are not waited for, unless they
    /// share a batch.
    pub async fn store_answered(&self) -> Result<()> {
        self.write_back_answered().await?;
        self.check_fenced(self.disk.flush().await)
    }

    /// The same, but the disk below is not asked to flush.
    pub(super) async fn write_back_answered(&self) -> Result<()> {
        let barrier = self.state().dirty.barrier();
        self.state().flushed_before = barrier;
        self.start_write_back();
        self.wait_after(barrier, |_| true).await
    }

    /// Stops admitting changes, and makes stable all that were admitted.
    pub(super) async fn drain(&self) -> Result<()> {
        self.state().open = false;
        self.state().draining = true;
        self.start_write_back();
        let drained = self.wait(|state| state.admitted == 0 && state.dirty.is_empty()).await;
        self.state().draining = false;
        drained?;
        self.check_fenced(self.disk.flush().await)
    }
}
