//! How the cache's memory is shared among dirty pages, clean pages and the server's large payloads.

use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tokio::time::timeout;

use super::clean::{ReadAhead, RegionPrefetch};
use super::page::PAGE_BYTES;
use super::writeback::COPIED_PAGES_MAX;
use super::{Cache, CacheState};

/// A store that takes no writes holds up requests for no longer, and only once.
const RECLAIM_TIME_MAX: Duration = Duration::from_secs(3);

/// The pages that dirty and clean data share. A sixteenth is left for the copies of reads in flight, and for the
/// indexes.
pub(super) fn shared_pages(bytes: u64, read_ahead: &ReadAhead) -> u64 {
    (bytes - bytes / 16 - read_ahead.capacity_bytes()) / PAGE_BYTES
}

impl CacheState {
    /// How many slots fit, with their copies in flight, in what large payloads have left.
    pub(super) fn dirty_room(&self) -> u64 {
        let room = self.pages.saturating_sub(self.reclaimed).max(self.pages / 4);
        room.div_ceil(2).max(room.saturating_sub(COPIED_PAGES_MAX))
    }

    /// How many slots may be in use.
    pub(super) fn dirty_limit(&self) -> u64 {
        self.throttle.limit().min(self.dirty.slots.ceiling()).min(self.dirty_room())
    }

    /// Gives clean data the memory that dirty data, its copies in flight and large payloads have not taken.
    pub(super) fn rebalance(&mut self) {
        let dirty = self.dirty.slots.reserved();
        self.clean.set_capacity(self.pages.saturating_sub(self.reclaimed + dirty + dirty.min(COPIED_PAGES_MAX)));
    }
}

impl Cache {
    /// In bytes.
    pub fn size(&self) -> u64 {
        self.tuning.bytes
    }

    /// The part of its size that it may use now.
    pub fn limit(&self) -> u64 {
        self.limit.get()
    }

    /// Makes it behave as a cache of this size, but of no more than its own. Clean pages go at once. The slots of dirty
    /// ones go as they are written back, or at the next call.
    pub fn set_limit(&self, bytes: u64) {
        let (bytes, mut state) = (bytes.min(self.size()), self.state());
        if self.limit.replace(bytes) != bytes {
            state.read_ahead.resize(bytes);
            state.pages = shared_pages(bytes, &state.read_ahead);
            state.region_prefetch = RegionPrefetch::new(state.pages, state.dirty.span_bytes);
            self.work.notify_one();
            self.progress.notify_waiters();
        }
        let room = state.dirty_room();
        if state.dirty.slots.reserved() > room + state.dirty.slots.step() {
            state.dirty.slots.shrink_to(room);
        }
        state.rebalance();
    }

    /// The size of a cache that would be just full with what this one holds.
    pub fn used_bytes(&self) -> u64 {
        let state = self.state();
        let slots = &state.dirty.slots;
        let pages = state.clean.pages() + slots.reserved() + slots.used().min(COPIED_PAGES_MAX);
        pages * self.limit() / state.pages
    }

    /// How many reads and changes it has had.
    pub fn request_count(&self) -> u64 {
        let state = self.state();
        state.hits + state.misses + state.changes
    }

    /// Makes do with so many bytes less, for the next few seconds. Clean pages go at once. If dirty ones are in the
    /// way too, the future writes them back and frees their slots.
    pub fn reclaim(self: &Rc<Self>, bytes: u64) -> Option<LocalBoxFuture<'static, ()>> {
        let mut state = self.state();
        state.reclaimed_lately = state.reclaimed_lately.max(bytes / PAGE_BYTES);
        if state.reclaimed_lately > state.reclaimed {
            state.reclaimed = state.reclaimed_lately;
            state.rebalance();
            self.work.notify_one();
        }
        let slots = &state.dirty.slots;
        let is_in_the_way = slots.reserved() > state.dirty_room() + slots.step();
        (is_in_the_way && state.dirty.has_committed(state.stuck_before))
            .then(|| self.clone().free_slots().boxed_local())
    }

    async fn free_slots(self: Rc<Self>) {
        // Later writes take the lowest slots. A failure is for the next flush to report.
        let barrier = self.state().dirty.barrier();
        let committed = timeout(RECLAIM_TIME_MAX, self.write_back_answered()).await;
        let mut state = self.state();
        if !matches!(committed, Ok(Ok(()))) {
            state.stuck_before = barrier;
        }
        let room = state.dirty_room();
        state.dirty.slots.shrink_to(room);
        state.rebalance();
    }
}
