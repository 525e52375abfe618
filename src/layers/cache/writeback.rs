//! The task that sends batches to the store.

use std::collections::{BTreeSet, VecDeque};
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::{Instant, sleep_until};

use super::dirty::{AnswerTime, BatchId, Due};
use super::page::PAGE_BYTES;
use super::policy::WriteMode;
use super::{Cache, CacheState};
use crate::disk::{Durability, Extent, with_grouping};
use crate::support::error::Result;

const RETRY_AFTER: Duration = Duration::from_millis(500);
/// How long slots must be free for their memory to go back to clean pages or to the system.
const SHRINK_AFTER: Duration = Duration::from_secs(5);

/// No batch starts while this much is in flight. More would only lengthen the queue that reads wait in, and leave
/// less time for batches to fill.
const IN_FLIGHT_MAX: BatchLoad =
    BatchLoad { batches: 128, extents: 1024, pages: 6144, copies: COPIED_PAGES_MAX as usize };
/// The most that copies of pages in flight take: librados's of all of them, and ours of those that are not lent.
pub(super) const COPIED_PAGES_MAX: u64 = 8192;

/// Written pages stay cached unless they came in extents longer than this on average, like a copied file's.
const SCATTERED_PAGES_MAX: usize = 16;

/// No batch leaves early for even pacing while this many are in flight. A store that falls behind needs fewer, fuller ones.
const PACED_BATCHES_MAX: usize = 2;

/// A larger batch is not grouped. Its completion is a small part of its cost, and its pages should be freed early.
const GROUPED_PAGES_MAX: usize = 16;

#[derive(Clone, Copy, Default)]
struct BatchLoad {
    batches: usize,
    extents: usize,
    pages: usize,
    copies: usize,
}

/// A batch that is about to be sent.
struct StartedBatch {
    id: BatchId,
    extents: Vec<Extent>,
    load: BatchLoad,
    /// Whether we may learn of its end together with the others'.
    is_grouped: bool,
}

/// The sealed batches.
#[derive(Default)]
pub(super) struct WritebackQueue {
    in_flight: BatchLoad,
    /// Those that failed, and when to try each again.
    retries: VecDeque<(Instant, BatchId)>,
    /// The same, also during the next attempt.
    pub refused: BTreeSet<BatchId>,
    next_shrink: Option<Instant>,
}

impl WritebackQueue {
    fn has_room(&self) -> bool {
        let (BatchLoad { batches, extents, pages, copies }, max) = (self.in_flight, IN_FLIGHT_MAX);
        batches < max.batches && extents < max.extents && pages < max.pages && copies < max.copies
    }

    fn account(&mut self, load: BatchLoad, operation: fn(usize, usize) -> usize) {
        let BatchLoad { batches, extents, pages, copies } = self.in_flight;
        self.in_flight = BatchLoad {
            batches: operation(batches, load.batches),
            extents: operation(extents, load.extents),
            pages: operation(pages, load.pages),
            copies: operation(copies, load.copies),
        };
    }
}

impl CacheState {
    fn is_nearly_full(&self, pages: u64) -> bool {
        pages * 2 >= self.dirty_limit()
    }

    fn age_max(&self) -> Duration {
        // What a log has is stable already.
        if self.policy.writes == WriteMode::Back || !self.kept.is_empty() { self.dirty_age_max } else { Duration::ZERO }
    }

    fn next_turn(&self, now: Instant) -> Option<Instant> {
        let open = self.dirty.open_batches().filter(|_| self.queue.in_flight.batches < PACED_BATCHES_MAX)?;
        self.pacer.next_turn(now, open, self.age_max())
    }

    /// The next flush to be answered needs all batches numbered below this. A later one in their group would delay it.
    fn next_flush_barrier(&self) -> u64 {
        match self.dirty.has_committed(self.flushed_before) {
            // The flushes have failed, or have been woken and not yet said what they still need.
            false if self.lowest_barrier == u64::MAX => 0,
            false => self.flushed_before.min(self.lowest_barrier),
            true if self.flush_pattern.expects_flush() => u64::MAX,
            true => 0,
        }
    }

    /// Starts all batches that can be sent now. None is grouped if it would be alone, if the limit on those in flight
    /// holds back others, or while writes fail.
    fn start_batches(&mut self, now: Instant) -> Vec<StartedBatch> {
        let mut batches = Vec::from_iter(std::iter::from_fn(|| self.start_batch(now)));
        let is_alone = batches.iter().filter(|batch| batch.is_grouped).count() < 2;
        if is_alone || !self.queue.has_room() || !self.queue.refused.is_empty() {
            batches.iter_mut().for_each(|batch| batch.is_grouped = false);
        }
        batches
    }

    /// Picks the next batch to send, and counts it as in flight.
    fn start_batch(&mut self, now: Instant) -> Option<StartedBatch> {
        if self.fenced.is_some() || !self.queue.has_room() {
            return None;
        }
        let turn = self.next_turn(now).filter(|turn| *turn <= now);
        // A batch that cannot be sealed keeps its turn. Younger ones would otherwise merge less on a store that is slow.
        let oldest = turn.and(self.dirty.open_batches()).map(|(opened, _)| opened);
        let opened_by = now.checked_sub(self.age_max()).max(oldest);
        let flushed_before = if self.draining { u64::MAX } else { self.flushed_before };
        // What is on its way does not count, or each time it is nearly full it would send a burst for reads to queue behind.
        let is_nearly_full = self.is_nearly_full(self.dirty.slots.used() - self.queue.in_flight.pages as u64);
        let due = Due { flushed_before, opened_by, is_nearly_full };
        let id = match self.queue.retries.front() {
            Some((time, _)) if *time <= now => self.queue.retries.pop_front()?.1,
            _ => self.dirty.pick(&due).inspect(|id| self.dirty.seal(*id))?,
        };
        self.pacer.note_sent(now, turn);
        let batch = self.dirty.sealed(id);
        let ((extents, copied_bytes), pages) = (self.dirty.extents(id), batch.pages().len());
        let is_grouped =
            batch.answer == AnswerTime::Early && pages <= GROUPED_PAGES_MAX && id.number < self.next_flush_barrier();
        let copies = pages + copied_bytes.div_ceil(PAGE_BYTES as usize);
        let load = BatchLoad { batches: 1, extents: extents.len(), pages, copies };
        self.queue.account(load, |sum, more| sum + more);
        Some(StartedBatch { id, extents, load, is_grouped })
    }

    fn finish(&mut self, id: BatchId, load: BatchLoad, result: Result<()>) {
        self.queue.account(load, |sum, less| sum - less);
        if let Err(error) = result {
            if self.dirty.sealed(id).answer == AnswerTime::OnCommit {
                // Part of it may have reached the store.
                let span_bytes = self.dirty.span_bytes;
                self.forget(&(id.span * span_bytes..(id.span + 1) * span_bytes));
                return self.dirty.fail(id, &error);
            }
            self.dirty.fail_open(id.span, &error);
            self.failures = Some((self.failure_count() + 1, error));
            // Every request that waits fails with it.
            self.lowest_barrier = 0;
            self.queue.retries.push_back((Instant::now() + RETRY_AFTER, id));
            self.queue.refused.insert(id);
            return;
        }
        self.queue.refused.remove(&id);
        let batch = self.dirty.sealed(id);
        let adopt = self.policy.keeps_clean && load.pages <= load.extents * SCATTERED_PAGES_MAX;
        self.clean.apply_committed(batch, adopt);
        self.read_ahead.forget(|chunk| batch.touches(chunk));
        self.throttle.note_commit(load.pages as u64, self.is_nearly_full(self.dirty.slots.used()));
        self.dirty.commit(id);
    }

    /// When time alone makes something due. Batches that are due but have to wait are woken by a commit instead.
    fn next_deadline(&mut self, now: Instant) -> Option<Instant> {
        if self.queue.next_shrink.take_if(|time| *time <= now).is_some() {
            self.dirty.slots.shrink();
            self.reclaimed = std::mem::take(&mut self.reclaimed_lately);
            self.rebalance();
        }
        if self.dirty.slots.can_shrink() || self.reclaimed > 0 {
            self.queue.next_shrink.get_or_insert(now + SHRINK_AFTER);
        }
        if self.fenced.is_some() || !self.queue.has_room() {
            return self.queue.next_shrink;
        }
        let aged = self.dirty.next_opened_after(now.checked_sub(self.age_max())).map(|opened| opened + self.age_max());
        let turn = self.next_turn(now).filter(|turn| *turn > now);
        [aged, turn, self.queue.retries.front().map(|(time, _)| *time), self.queue.next_shrink]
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
            for batch in self.state().start_batches(now) {
                spawn_local(self.clone().send(batch));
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

    async fn send(self: Rc<Self>, StartedBatch { id, extents, load, is_grouped }: StartedBatch) {
        let log_end = self.state().dirty.sealed(id).log_end;
        let result = self.check_fenced(match self.disk.write_ahead_log() {
            Some(log) => log.write_back(extents, log_end).await,
            None => with_grouping(is_grouped, self.disk.write(extents, Durability::OnFlush)).await,
        });
        self.state().finish(id, load, result);
        self.release_log();
        self.note_progress();
        self.work.notify_one();
    }
}
