//! The memory that payloads take, over all connections of a server.

use std::cell::Cell;

use crate::limits::{CONNECTION_BYTES_MIN, SERVER_BYTES_MAX};

/// What the connections hold together.
pub struct Budget {
    held: Cell<u64>,
    shares: Cell<u64>,
    make_room: Box<dyn Fn(u64)>,
}

impl Budget {
    /// A request is taken whatever its size, and a connection never waits for another. So the budget can be overdrawn,
    /// and `make_room` is told by how many bytes before they are allocated.
    pub fn new(make_room: impl Fn(u64) + 'static) -> Self {
        Self { held: 0.into(), shares: 0.into(), make_room: Box::new(make_room) }
    }

    pub(super) fn share(&self) -> Share<'_> {
        self.shares.update(|count| count + 1);
        Share { budget: self, bytes: 0 }
    }
}

impl Default for Budget {
    fn default() -> Self {
        Self::new(drop)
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
        self.others() + bytes < SERVER_BYTES_MAX
            || bytes < CONNECTION_BYTES_MIN.max(SERVER_BYTES_MAX / self.budget.shares.get())
    }

    /// What the other connections hold.
    pub fn others(&self) -> u64 {
        self.budget.held.get() - self.bytes
    }

    pub fn set(&mut self, bytes: u64) {
        let (before, Budget { held, make_room, .. }) = (std::mem::replace(&mut self.bytes, bytes), self.budget);
        held.update(|held| held - before + bytes);
        if bytes > before && held.get() > SERVER_BYTES_MAX {
            make_room(held.get() - SERVER_BYTES_MAX);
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
    use crate::limits::MIB;

    #[test]
    fn a_greedy_connection_leaves_the_others_their_part_and_asks_for_room() {
        let asked = Rc::new(Cell::new(0));
        let told = asked.clone();
        let budget = Budget::new(move |bytes| told.set(bytes));
        let (mut greedy, other) = (budget.share(), budget.share());
        greedy.set(32 * MIB);
        assert_eq!(asked.get(), 20 * MIB);
        assert!(!greedy.has_room(32 * MIB) && other.has_room(6 * MIB - 1) && !other.has_room(6 * MIB));
        let crowd = [(); 62].map(|()| budget.share());
        assert!(other.has_room(MIB - 1) && !other.has_room(MIB));
        drop(crowd);
        drop(greedy);
        assert!(other.has_room(11 * MIB) && !other.has_room(12 * MIB));
    }
}
