//! The memory that payloads take, over all connections of a server.

use std::cell::Cell;

use futures_util::future::LocalBoxFuture;

use super::pool::Pool;
use super::terms::Terms;
use crate::support::limits::{CACHE_BYTES_MAX, PAYLOAD_BYTES_MAX};

/// Memory that is being freed. It need not be waited for.
pub(super) type Freeing = LocalBoxFuture<'static, ()>;

/// What the connections hold together.
pub struct Budget {
    held: Cell<u64>,
    shares: Cell<u64>,
    make_room: Box<dyn Fn(u64) -> Option<Freeing>>,
    pub(super) terms: Terms,
    pub(super) pool: Pool,
}

impl Budget {
    /// The budget beside a cache of `cache_bytes`. Large requests and many connections overdraw it, as far as the pool
    /// lets them. `make_room` is told by how many bytes before they are allocated.
    pub fn new(cache_bytes: u64, make_room: impl Fn(u64) -> Option<Freeing> + 'static) -> Self {
        let terms = Terms::beside(cache_bytes);
        Self { held: 0.into(), shares: 0.into(), make_room: Box::new(make_room), terms, pool: Pool::new(terms.pool) }
    }

    /// Serves no request in pieces. The kernel would send a read for ever that ends its connection by failing.
    pub fn for_kernel(mut self) -> Self {
        self.terms.whole = PAYLOAD_BYTES_MAX;
        self
    }

    /// Asks for the room to hold `bytes` in all.
    pub(super) fn make_room(&self, bytes: u64) -> Option<Freeing> {
        if bytes > self.terms.usual { (self.make_room)(bytes - self.terms.usual) } else { None }
    }

    pub(super) fn held_bytes(&self) -> u64 {
        self.held.get()
    }

    pub(super) fn share(&self) -> Share<'_> {
        self.shares.update(|count| count + 1);
        Share { budget: self, bytes: 0 }
    }
}

impl Default for Budget {
    fn default() -> Self {
        Self::new(CACHE_BYTES_MAX, |_| None)
    }
}

/// One connection's part of it.
pub(super) struct Share<'a> {
    budget: &'a Budget,
    bytes: u64,
}

impl Share<'_> {
    /// Whether a connection that holds `bytes` may take another request.
    pub fn has_room(&self, bytes: u64) -> bool {
        let Terms { usual, private, .. } = self.budget.terms;
        self.others() + bytes < usual || bytes < private.max(usual / self.budget.shares.get())
    }

    /// What the other connections hold.
    pub fn others(&self) -> u64 {
        self.budget.held.get() - self.bytes
    }

    pub fn set(&mut self, bytes: u64) {
        let (before, held) = (std::mem::replace(&mut self.bytes, bytes), &self.budget.held);
        held.update(|held| held - before + bytes);
        if bytes > before {
            self.budget.make_room(held.get());
        }
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        self.set(0);
        self.budget.shares.update(|count| count - 1);
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;
    use crate::support::limits::{MIB, PRIVATE_BYTES_MAX};

    #[test]
    fn a_greedy_connection_leaves_the_others_their_part_and_asks_for_room() {
        let asked = Rc::new(Cell::new(0));
        let told = asked.clone();
        let budget = Budget::new(128 * MIB, move |bytes| {
            told.set(bytes);
            None
        });
        let (mut greedy, other) = (budget.share(), budget.share());
        greedy.set(32 * MIB);
        assert_eq!(asked.get(), 20 * MIB);
        assert!(!greedy.has_room(32 * MIB) && other.has_room(6 * MIB - 1) && !other.has_room(6 * MIB));
        let crowd = [(); 62].map(|()| budget.share());
        assert!(other.has_room(PRIVATE_BYTES_MAX - 1) && !other.has_room(PRIVATE_BYTES_MAX));
        drop(crowd);
        drop(greedy);
        assert!(other.has_room(11 * MIB) && !other.has_room(12 * MIB));
    }
}
