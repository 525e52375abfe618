//! The bound on payloads over all connections: each has a little memory of its own, and waits its turn for more.

use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, OptionFuture};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, Sleep, sleep, timeout};

use super::Budget;
use super::terms::Terms;
use crate::support::limits::STALL_TIME_MAX;

pub(super) struct Pool {
    size: u64,
    bytes: Semaphore,
    /// Whoever has waited for `STALL_TIME_MAX` holds a clone.
    overdue: Rc<()>,
}

impl Pool {
    pub fn new(size: u64) -> Self {
        Self { size, bytes: Semaphore::new(size as usize), overdue: Rc::default() }
    }

    fn lent_bytes(&self) -> u64 {
        self.size - self.bytes.available_permits() as u64
    }

    async fn wait_for(&self, bytes: u32) -> SemaphorePermit<'_> {
        let mut turn = pin!(self.bytes.acquire_many(bytes).map(|taken| taken.expect("it is never closed")));
        if let Ok(taken) = timeout(STALL_TIME_MAX, &mut turn).await {
            return taken;
        }
        let _overdue = self.overdue.clone();
        turn.await
    }
}

/// Takes `bytes` from the pool, or `bytes_max` in their place, and waits until there is room for all that is held.
async fn borrow(budget: &Budget, bytes: u64, bytes_max: u64) -> SemaphorePermit<'_> {
    let taken = budget.pool.wait_for(bytes.min(bytes_max) as u32).await;
    // The first lacks what is private, and the second what others have been granted just now.
    let in_all = budget.pool.lent_bytes().max(budget.held_bytes() + bytes);
    OptionFuture::from(budget.make_room(in_all)).await;
    taken
}

/// What one connection has taken. While its client reads, all of it comes back without its taking more.
pub(super) struct Claim<'a> {
    budget: &'a Budget,
    taken: SemaphorePermit<'a>,
    /// Its place in the queue, and since when it has had it.
    turn: Option<(LocalBoxFuture<'a, SemaphorePermit<'a>>, Instant)>,
    /// The time in which its client must move.
    trial: Option<Pin<Box<Sleep>>>,
    /// The connection sets this when its client has sent or taken a byte.
    pub has_moved: bool,
}

impl<'a> Claim<'a> {
    pub fn new(budget: &'a Budget) -> Self {
        let taken = budget.pool.bytes.try_acquire_many(0).expect("it is never closed");
        Self { budget, taken, turn: None, trial: None, has_moved: false }
    }

    /// Ready once a connection that holds `bytes` may hold `more`, which is no more than the largest payload.
    pub fn poll_take(&mut self, cx: &mut Context<'_>, bytes: u64, more: u64) -> Poll<()> {
        let Terms { usual, private, .. } = self.budget.terms;
        if more > 0 && bytes + more > private {
            let (budget, pool) = (self.budget, &self.budget.pool);
            let is_easy = self.turn.is_none() && budget.held_bytes().max(pool.lent_bytes() + more) <= usual;
            let taken = match is_easy.then(|| pool.bytes.try_acquire_many(more as u32)) {
                Some(Ok(taken)) => taken,
                _ => {
                    // It does not wait for its own part, since a client may send this request before it reads a reply.
                    let rest = pool.size - self.taken.num_permits() as u64;
                    let join = || (borrow(budget, more, rest).boxed_local(), Instant::now());
                    ready!(self.turn.get_or_insert_with(join).0.poll_unpin(cx))
                }
            };
            self.taken.merge(taken);
        }
        // A client that we have kept waiting has not stalled.
        self.has_moved |= more > 0;
        self.withdraw();
        Poll::Ready(())
    }

    /// Leaves the queue.
    pub fn withdraw(&mut self) {
        self.turn = None;
    }

    /// Gives back what a connection that holds `bytes` does not need.
    pub fn shrink_to(&mut self, bytes: u64) {
        let needed = bytes.saturating_sub(self.budget.terms.private);
        if let excess @ 1.. = self.taken.num_permits().saturating_sub(needed as usize) {
            drop(self.taken.split(excess));
        }
    }

    /// For a connection that waits for its client. Ready if that holds up another for too long.
    pub fn poll_stalled(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while self.taken.num_permits() > 0 {
            ready!(self.trial.get_or_insert_with(|| Box::pin(sleep(STALL_TIME_MAX))).poll_unpin(cx));
            self.trial = None;
            let is_overdue = self.turn.as_ref().is_some_and(|(_, since)| since.elapsed() >= STALL_TIME_MAX);
            let is_another_overdue = Rc::strong_count(&self.budget.pool.overdue) > 1 + usize::from(is_overdue);
            if !std::mem::take(&mut self.has_moved) && is_another_overdue {
                return Poll::Ready(());
            }
        }
        Poll::Pending
    }
}
