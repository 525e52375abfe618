//! Makes changes that overlap take effect in the order of their arrival, also across connections.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;

use tokio::sync::Notify;

use crate::disk::overlap;

/// The ranges of the changes that are under way or waiting, in the order of their arrival.
#[derive(Default)]
pub struct RangeLock {
    ranges: RefCell<BTreeMap<u64, Range<u64>>>,
    ended: Notify,
}

/// The right to change a range.
pub struct RangeGuard<'a>(&'a RangeLock, u64);

impl RangeLock {
    /// Waits for the earlier changes that overlap `range`. Others pass: a discard must not queue behind writes that
    /// wait for space.
    pub async fn take(&self, range: &Range<u64>) -> RangeGuard<'_> {
        let number = self.ranges.borrow().last_key_value().map_or(0, |(last, _)| last + 1);
        self.ranges.borrow_mut().insert(number, range.clone());
        let guard = RangeGuard(self, number);
        while self.ranges.borrow().range(..number).any(|(_, other)| overlap(other, range).is_some()) {
            self.ended.notified().await;
        }
        guard
    }
}

impl Drop for RangeGuard<'_> {
    fn drop(&mut self) {
        self.0.ranges.borrow_mut().remove(&self.1);
        self.0.ended.notify_waiters();
    }
}
