//! The memory that payloads take, over all connections of a server.

use std::cell::Cell;
use std::mem::replace;

use futures_util::future::LocalBoxFuture;

use super::memory_limits::MemoryLimits;
use super::pool::PayloadPool;
use crate::support::limits::{CACHE_BYTES_MAX, PAYLOAD_BYTES_MAX, PAYLOAD_COPIES, PIECE_BYTES_MAX};

/// Memory that is being freed. It need not be waited for.
pub(super) type Reclaiming = LocalBoxFuture<'static, ()>;

/// Counts the memory that all connections hold, and reclaims from the cache what that and its copies take
/// beyond the soft limit.
pub struct Budget {
    held: Cell<u64>,
    /// The part of it that requests have, and that is copied below. The rest lies idle in buffers for input.
    in_flight: Cell<u64>,
    shares: Cell<u64>,
    reclaim: Box<dyn Fn(u64) -> Option<Reclaiming>>,
    /// How much of its size the cache may use now. The soft limit follows that.
    cache_limit: Box<dyn Fn() -> u64>,
    pub(super) limits: MemoryLimits,
    pub(super) pool: PayloadPool,
}

impl Budget {
    /// The budget beside a cache of `cache_bytes`. Large requests and many connections may exceed the soft limit, as
    /// far as the pool allows. `reclaim` is called with the excess, copies included.
    pub fn new(cache_bytes: u64, reclaim: impl Fn(u64) -> Option<Reclaiming> + 'static) -> Self {
        let limits = MemoryLimits::for_cache(cache_bytes);
        Self {
            held: 0.into(),
            in_flight: 0.into(),
            shares: 0.into(),
            reclaim: Box::new(reclaim),
            cache_limit: Box::new(move || cache_bytes),
            limits,
            pool: PayloadPool::new(limits.pool),
        }
    }

    /// For a cache that may be held to less than its size.
    pub fn following(self, cache_limit: impl Fn() -> u64 + 'static) -> Self {
        Self { cache_limit: Box::new(cache_limit), ..self }
    }

    fn soft_total(&self) -> u64 {
        MemoryLimits::for_cache((self.cache_limit)()).soft_total
    }

    /// Never splits a request. A split read that fails closes the connection, and the kernel would resend it for ever.
    pub fn for_kernel(mut self) -> Self {
        self.limits.unsplit_max = PAYLOAD_BYTES_MAX;
        self
    }

    /// For one of a server's many images. Each has a budget of its own, so that one whose store hangs holds up no other.
    /// Whole requests of the largest size would take that much for each.
    pub fn for_one_of_many(mut self) -> Self {
        self.limits = self.limits.with_large_max(PIECE_BYTES_MAX);
        self.pool = PayloadPool::new(self.limits.pool);
        self
    }

    /// Reclaims enough memory for what the connections hold, and for a request of `more` bytes.
    pub(super) fn reclaim(&self, more: u64) -> Option<Reclaiming> {
        // Both figures may be too low. The first leaves out private memory, and the second what others have just reserved.
        let in_flight = self.pool.reserved_bytes().max(self.in_flight.get() + more);
        let bytes = self.held.get() - self.in_flight.get() + PAYLOAD_COPIES * in_flight;
        bytes.checked_sub(self.soft_total()).filter(|excess| *excess > 0).and_then(&self.reclaim)
    }

    pub(super) fn held_bytes(&self) -> u64 {
        self.held.get()
    }

    pub(super) fn share(&self) -> BudgetShare<'_> {
        self.shares.update(|count| count + 1);
        BudgetShare { budget: self, bytes: 0, in_flight: 0 }
    }
}

impl Default for Budget {
    fn default() -> Self {
        Self::new(CACHE_BYTES_MAX, |_| None)
    }
}

/// One connection's part of the budget.
pub(super) struct BudgetShare<'a> {
    budget: &'a Budget,
    bytes: u64,
    in_flight: u64,
}

impl BudgetShare<'_> {
    /// Whether a connection that holds `bytes` may take another request.
    pub fn has_room(&self, bytes: u64) -> bool {
        let (soft_total, private) = (self.budget.soft_total(), self.budget.limits.private);
        self.others() + bytes < soft_total || bytes < private.max(soft_total / self.budget.shares.get())
    }

    /// What the other connections hold.
    pub fn others(&self) -> u64 {
        self.budget.held.get() - self.bytes
    }

    /// The connection holds `bytes`, of which its requests have `in_flight`.
    pub fn set(&mut self, bytes: u64, in_flight: u64) {
        // What is freed stays in the heap for a while. After a long wait, the cache has to be told of it again.
        if in_flight < self.in_flight {
            self.budget.reclaim(0);
        }
        let has_grown = bytes > self.bytes || in_flight > self.in_flight;
        self.count(bytes, in_flight);
        if has_grown {
            self.budget.reclaim(0);
        }
    }

    fn count(&mut self, bytes: u64, in_flight: u64) {
        self.budget.held.update(|sum| sum - replace(&mut self.bytes, bytes) + bytes);
        self.budget.in_flight.update(|sum| sum - replace(&mut self.in_flight, in_flight) + in_flight);
    }
}

impl Drop for BudgetShare<'_> {
    fn drop(&mut self) {
        self.count(0, 0);
        self.budget.shares.update(|count| count - 1);
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;
    use crate::support::limits::{MIB, PRIVATE_BYTES_MAX};

    #[test]
    fn a_greedy_connection_leaves_the_others_their_part_and_reclaims_the_excess() {
        let asked = Rc::new(Cell::new(0));
        let told = asked.clone();
        let budget = Budget::new(128 * MIB, move |bytes| {
            told.set(bytes);
            None
        });
        let (mut greedy, other) = (budget.share(), budget.share());
        greedy.set(12 * MIB, 0);
        greedy.set(4 * MIB, 4 * MIB);
        assert_eq!(asked.get(), 0);
        greedy.set(12 * MIB, 12 * MIB);
        assert_eq!(asked.take(), 24 * MIB);
        greedy.set(0, 0);
        assert_eq!(asked.get(), 24 * MIB);
        greedy.set(32 * MIB, 30 * MIB);
        assert_eq!(asked.get(), 80 * MIB);
        assert!(!greedy.has_room(32 * MIB) && other.has_room(6 * MIB - 1) && !other.has_room(6 * MIB));
        let crowd = [(); 62].map(|()| budget.share());
        assert!(other.has_room(PRIVATE_BYTES_MAX - 1) && !other.has_room(PRIVATE_BYTES_MAX));
        drop(crowd);
        drop(greedy);
        assert!(other.has_room(11 * MIB) && !other.has_room(12 * MIB));
    }
}
