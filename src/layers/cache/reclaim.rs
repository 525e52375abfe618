//! How the cache's memory is shared among dirty pages, clean pages and the server's large payloads.

use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tokio::time::timeout;

use super::page::PAGE_BYTES;
use super::writeback::COPIED_PAGES_MAX;
use super::{Cache, CacheState};

/// A store that takes no writes holds up requests for no longer, and only once.
const RECLAIM_TIME_MAX: Duration = Duration::from_secs(3);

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
