//! The task that sends batches to the store.

use std::collections::{BTreeSet, VecDeque};
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::{Instant, sleep_until};

use super::batch::{Answer, BatchId};
use super::dirty::Due;
use super::page::PAGE_BYTES;
use super::policy::Writes;
use super::{Cache, State};
use crate::disk::{Durability, Extent};
use crate::support::error::Result;

const RETRY_AFTER: Duration = Duration::from_millis(500);
/// How long slots must be free for their memory to go back to clean pages or to the system.
const SHRINK_AFTER: Duration = Duration::from_secs(5);

/// No batch starts while this much is in flight. More would only lengthen the queue that reads wait in, and leave
/// less time for batches to fill.
const IN_FLIGHT_MAX: Load = Load { batches: 128, extents: 1024, pages: 6144, copies: COPIED_PAGES_MAX as usize };
/// The most that copies of pages in flight take: librados's of all of them, and ours of those that are not lent.
pub(super) const COPIED_PAGES_MAX: u64 = 8192;

/// Written pages stay cached unless they came in extents longer than this on average, like a copied file's.
const SCATTERED_PAGES_MAX: usize = 16;

#[derive(Clone, Copy, Default)]
struct Load {
    batches: usize,
    extents: usize,
    pages: usize,
    copies: usize,
}

/// The sealed batches.
#[derive(Default)]
pub(super) struct Traffic {
    in_flight: Load,
    /// Those that failed, and when to try each again.
    retries: VecDeque<(Instant, BatchId)>,
    /// The same, also during the next attempt.
    pub refused: BTreeSet<BatchId>,
    next_shrink: Option<Instant>,
}

impl Traffic {
    fn has_room(&self) -> bool {
        let (Load { batches, extents, pages, copies }, max) = (self.in_flight, IN_FLIGHT_MAX);
        batches < max.batches && extents < max.extents && pages < max.pages && copies < max.copies
    }

    fn account(&mut self, load: Load, operation: fn(usize, usize) -> usize) {
        let Load { batches, extents, pages, copies } = self.in_flight;
        self.in_flight = Load {
            batches: operation(batches, load.batches),
            extents: operation(extents, load.extents),
            pages: operation(pages, load.pages),
            copies: operation(copies, load.copies),
        };
    }
}

impl State {
    fn is_crowded(&self, pages: u64) -> bool {
        pages * 2 >= self.dirty_limit()
    }

    fn age_max(&self) -> Duration {
        if self.policy.writes == Writes::Back { self.dirty_age_max } else { Duration::ZERO }
    }

    /// Picks the next batch to send, and counts it as in flight.
    fn launch(&mut self, now: Instant) -> Option<(BatchId, Vec<Extent>, Load)> {
        if self.fenced.is_some() || !self.traffic.has_room() {
            return None;
        }
        let opened_by = now.checked_sub(self.age_max());
        let flushed_before = if self.draining { u64::MAX } else { self.flushed_before };
        // What is on its way does not count, or each crowding would send a burst for reads to queue behind.
        let crowded = self.is_crowded(self.dirty.slots.used() - self.traffic.in_flight.pages as u64);
        let due = Due { flushed_before, opened_by, crowded };
        let id = match self.traffic.retries.front() {
            Some((time, _)) if *time <= now => self.traffic.retries.pop_front()?.1,
            _ => self.dirty.pick(&due).inspect(|id| self.dirty.seal(*id))?,
        };
        let ((extents, copied_bytes), pages) = (self.dirty.extents(id), self.dirty.sealed(id).pages.len());
        let copies = pages + copied_bytes.div_ceil(PAGE_BYTES as usize);
        let load = Load { batches: 1, extents: extents.len(), pages, copies };
        self.traffic.account(load, |sum, more| sum + more);
        Some((id, extents, load))
    }

    fn finish(&mut self, id: BatchId, load: Load, result: Result<()>) {
        self.traffic.account(load, |sum, less| sum - less);
        if let Err(error) = result {
            if self.dirty.sealed(id).answer == Answer::OnLanding {
                // Part of it may have landed.
                let span_bytes = self.dirty.span_bytes;
                self.forget(&(id.span * span_bytes..(id.span + 1) * span_bytes));
                return self.dirty.abandon(id, &error);
            }
            self.dirty.abandon_open(id.span, &error);
            self.failures = Some((self.failure_count() + 1, error));
            self.traffic.retries.push_back((Instant::now() + RETRY_AFTER, id));
            self.traffic.refused.insert(id);
            return;
        }
        self.traffic.refused.remove(&id);
        let batch = self.dirty.sealed(id);
        let adopt = self.policy.keeps_clean && load.pages <= load.extents * SCATTERED_PAGES_MAX;
        self.clean.absorb(batch, &self.dirty.slots, adopt);
        self.ahead.forget(|chunk| batch.touches(chunk));
        self.pace.landed(load.pages as u64, self.is_crowded(self.dirty.slots.used()));
        self.dirty.land(id);
    }

    /// When time alone makes something due. Batches that are due but have to wait are woken by a landing instead.
    fn next_deadline(&mut self, now: Instant) -> Option<Instant> {
        if self.traffic.next_shrink.take_if(|time| *time <= now).is_some() {
            self.dirty.slots.shrink();
            self.ceded = std::mem::take(&mut self.ceded_lately);
            self.rebalance();
        }
        if self.dirty.slots.can_shrink() || self.ceded > 0 {
            self.traffic.next_shrink.get_or_insert(now + SHRINK_AFTER);
        }
        if self.fenced.is_some() || !self.traffic.has_room() {
            return self.traffic.next_shrink;
        }
        let aged = self.dirty.next_opened_after(now.checked_sub(self.age_max())).map(|opened| opened + self.age_max());
        [aged, self.traffic.retries.front().map(|(time, _)| *time), self.traffic.next_shrink]
            .into_iter()
            .flatten()
            .min()
    }
}

impl Cache {
    pub(super) async fn write_back(self: Rc<Self>) {
        let mut timer = pin!(sleep_until(Instant::now()));
        while !self.state().closed {
            let now = Instant::now();
            while let Some((id, extents, load)) = self.state().launch(now) {
                spawn_local(self.clone().send(id, extents, load));
            }
            let deadline = self.state().next_deadline(now);
            // A timer that is set too early costs one idle round, which is cheaper than moving it for every write.
            if let Some(time) = deadline.filter(|time| timer.is_elapsed() || *time < timer.deadline()) {
                timer.as_mut().reset(time);
            }
            tokio::select! {
                biased;
                () = self.work.notified() => {}
                () = &mut timer, if deadline.is_some() => {}
            }
        }
    }

    async fn send(self: Rc<Self>, id: BatchId, extents: Vec<Extent>, load: Load) {
        let result = self.vet(self.disk.write(extents, Durability::OnFlush).await);
        self.state().finish(id, load, result);
        self.progress.notify_waiters();
        self.work.notify_one();
    }
}
