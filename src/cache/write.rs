//! The write path: admission, staging, and changes that go around the cache.

use std::ops::Range;

use tokio::sync::MutexGuard;
use tokio::task::coop::unconstrained;

use super::Cache;
use super::page::SECTOR_BYTES;
use super::policy::Writes;
use crate::disk::{Durability, Extent};
use crate::error::{Result, bail};

/// A change that has been admitted. A drain waits until it is dropped.
struct Ticket<'a>(&'a Cache);

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state();
        state.admitted -= 1;
        if !state.open {
            self.0.progress.notify_waiters();
        }
    }
}

impl Cache {
    /// Waits until `range` may be changed. No later change is admitted while the guard is held, so changes that
    /// overlap take effect in the order of their arrival, also across connections.
    async fn admit(&self, range: &Range<u64>) -> Result<(MutexGuard<'_, ()>, Ticket<'_>)> {
        // A forced yield here would let a later request take this one's place in the queue.
        let turn = unconstrained(self.admission.lock()).await;
        self.wait(|state| !state.dirty.is_held(range)).await?;
        while !self.state().open {
            self.vet(self.disk.claim().await)?;
            if !self.state().open {
                tokio::task::yield_now().await;
            }
            self.state().check()?;
        }
        if range.end > self.disk.geometry().size {
            bail!(NoSpace, "the image has shrunk");
        }
        self.state().admitted += 1;
        Ok((turn, Ticket(self)))
    }

    pub(super) async fn write_extent(&self, extent: Extent, durability: Durability) -> Result<()> {
        let range = extent.range();
        if !(range.start.is_multiple_of(SECTOR_BYTES) && range.end.is_multiple_of(SECTOR_BYTES)) {
            return self.bypass(&range, Some(&extent.data), self.disk.write(vec![extent.clone()], durability)).await;
        }
        let admitted = self.admit(&range).await?;
        let waits = durability == Durability::Now || self.state().policy.writes == Writes::Through;
        let (mut landings, mut done) = (Vec::new(), 0);
        while done < extent.data.len() {
            self.wait(|state| state.dirty.slots.used() < state.dirty_limit()).await?;
            let mut state = self.state();
            let (offset, limit) = (range.start + done as u64, state.dirty_limit());
            let taken = state.dirty.stage(offset, &extent.data[done..], limit);
            if waits && taken > 0 {
                landings.push(state.dirty.landing(offset));
            }
            done += taken;
            state.rebalance();
            self.work.notify_one();
        }
        drop((admitted, extent));
        for landing in landings {
            landing.await.expect("a batch answers its waiters before it goes")?;
        }
        match durability {
            Durability::Now => self.vet(self.disk.flush().await),
            Durability::OnFlush => Ok(()),
        }
    }

    /// Runs `commit`, which puts `data` or zeros in `range` of the disk below, in order with the dirty pages there.
    pub(super) async fn bypass(
        &self,
        range: &Range<u64>,
        data: Option<&[u8]>,
        commit: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let (turn, _ticket) = self.admit(range).await?;
        self.state().dirty.hold(range);
        drop(turn);
        let result = match self.wait(|state| !state.dirty.is_sealed(range)).await {
            Ok(()) => self.vet(commit.await),
            Err(error) => Err(error),
        };
        let mut state = self.state();
        if result.is_ok() {
            state.dirty.supersede(range, data);
        }
        // Part of a failed change may have landed.
        state.forget(range);
        state.dirty.release(range);
        self.progress.notify_waiters();
        self.work.notify_one();
        result
    }

    /// Makes stable what has been answered so far. Later writes are not waited for, unless they share a batch.
    pub(super) async fn flush_answered(&self) -> Result<()> {
        let barrier = self.hurry();
        self.wait(|state| state.dirty.has_landed(barrier)).await?;
        self.vet(self.disk.flush().await)
    }

    /// Sends off all that is dirty now, and returns the barrier that it lies below.
    fn hurry(&self) -> u64 {
        let mut state = self.state();
        state.flushed_before = state.dirty.barrier();
        self.work.notify_one();
        state.flushed_before
    }

    /// Stops admitting changes, and makes stable all that were admitted.
    pub(super) async fn drain(&self) -> Result<()> {
        self.state().open = false;
        self.hurry();
        self.wait(|state| state.admitted == 0).await?;
        self.flush_answered().await
    }
}
