//! A connection's part of the payload pool, and the detection of clients that stall while they hold one.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, OptionFuture};
use tokio::sync::SemaphorePermit;
use tokio::time::{Instant, Sleep, sleep};

use super::budget::Budget;
use super::memory_limits::MemoryLimits;
use crate::support::limits::STALL_TIME_MAX;

/// Takes `bytes` from the pool, but at most `bytes_max`, and waits until enough has been reclaimed from the cache.
async fn reserve(budget: &Budget, bytes: u64, bytes_max: u64) -> SemaphorePermit<'_> {
    let taken = budget.pool.wait_for(bytes.min(bytes_max) as u32).await;
    OptionFuture::from(budget.reclaim(bytes)).await;
    taken
}

/// What one connection has taken from the pool. As long as its client reads replies, the connection can return all of
/// it without taking more, so connections cannot deadlock.
pub(super) struct Reservation<'a> {
    budget: &'a Budget,
    taken: SemaphorePermit<'a>,
    /// The connection's wait for the pool, and when that began.
    waiting: Option<(LocalBoxFuture<'a, SemaphorePermit<'a>>, Instant)>,
    /// Ends the period in which the client must make progress.
    stall_timer: Option<Pin<Box<Sleep>>>,
    /// The connection sets this when its client has sent or taken a byte.
    pub made_progress: bool,
}

impl<'a> Reservation<'a> {
    pub fn new(budget: &'a Budget) -> Self {
        let taken = budget.pool.try_take(0).expect("it is never closed");
        Self { budget, taken, waiting: None, stall_timer: None, made_progress: false }
    }

    /// Ready once a connection that holds `bytes` may hold `more`, which is no more than the largest payload.
    pub fn poll_take(&mut self, cx: &mut Context<'_>, bytes: u64, more: u64) -> Poll<()> {
        let MemoryLimits { soft_total, private, .. } = self.budget.limits;
        if more > 0 && bytes + more > private {
            let (budget, pool) = (self.budget, &self.budget.pool);
            let is_uncontended =
                self.waiting.is_none() && budget.held_bytes().max(pool.reserved_bytes() + more) <= soft_total;
            let taken = match is_uncontended.then(|| pool.try_take(more as u32)) {
                Some(Some(taken)) => taken,
                _ => {
                    // It does not wait for its own part, since a client may send this request before it reads a reply.
                    let rest = pool.size - self.taken.num_permits() as u64;
                    let enqueue = || (reserve(budget, more, rest).boxed_local(), Instant::now());
                    ready!(self.waiting.get_or_insert_with(enqueue).0.poll_unpin(cx))
                }
            };
            self.taken.merge(taken);
        }
        // A client that we have kept waiting has not stalled.
        self.made_progress |= more > 0;
        self.cancel_wait();
        Poll::Ready(())
    }

    /// Leaves the queue.
    pub fn cancel_wait(&mut self) {
        self.waiting = None;
    }

    /// Gives back what a connection that holds `bytes` does not need.
    pub fn shrink_to(&mut self, bytes: u64) {
        let needed = bytes.saturating_sub(self.budget.limits.private);
        if let excess @ 1.. = self.taken.num_permits().saturating_sub(needed as usize) {
            drop(self.taken.split(excess));
        }
    }

    /// Called while the connection waits for its client. It is ready if the client has held up another for too long.
    pub fn poll_stalled(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while self.taken.num_permits() > 0 {
            ready!(self.stall_timer.get_or_insert_with(|| Box::pin(sleep(STALL_TIME_MAX))).poll_unpin(cx));
            self.stall_timer = None;
            let is_overdue = self.waiting.as_ref().is_some_and(|(_, since)| since.elapsed() >= STALL_TIME_MAX);
            let is_another_overdue = self.budget.pool.overdue_waiters() > usize::from(is_overdue);
            if !std::mem::take(&mut self.made_progress) && is_another_overdue {
                return Poll::Ready(());
            }
        }
        Poll::Pending
    }
}
