//! The caches of one process, which share one size.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use tokio::task::spawn_local;
use tokio::time::sleep;

use super::{SHARE_PERIOD, UsageMeter, limit_memory, shares};
use crate::layers::cache::Cache;
use crate::rados::fit_heap;
use crate::support::limits::CACHE_SHARE_BYTES_MIN;

pub(super) struct CacheGroup {
    /// What they take together.
    pub bytes: u64,
    meters: RefCell<Vec<UsageMeter>>,
}

impl CacheGroup {
    /// The shares follow the caches' usage until this is dropped.
    pub fn start(bytes: u64) -> Rc<Self> {
        let group = Rc::new(Self { bytes, meters: RefCell::default() });
        let followed = Rc::downgrade(&group);
        spawn_local(async move {
            while Weak::upgrade(&followed).map(|group| group.share()).is_some() {
                sleep(SHARE_PERIOD).await;
            }
        });
        group
    }

    /// Takes in a cache that has had no request yet. It gets at once what the others do not use, and more once it is active.
    pub fn add(&self, cache: &Rc<Cache>) {
        cache.set_limit(CACHE_SHARE_BYTES_MIN);
        self.meters.borrow_mut().push(UsageMeter::new(cache.clone()));
        // One round takes from the others, and the next gives.
        self.share();
        self.share();
        self.fit_heap();
    }

    pub fn remove(&self, cache: &Rc<Cache>) {
        self.meters.borrow_mut().retain(|meter| !Rc::ptr_eq(&meter.cache, cache));
    }

    fn share(&self) {
        let usage: Vec<_> = self.meters.borrow_mut().iter_mut().map(UsageMeter::measure).collect();
        let mut has_changed = false;
        for ((meter, before), bytes) in self.meters.borrow().iter().zip(&usage).zip(shares(self.bytes, &usage)) {
            limit_memory(&meter.cache, bytes);
            has_changed |= meter.cache.limit() != before.limit;
        }
        if has_changed {
            self.fit_heap();
        }
    }

    /// They have one heap, and an idle image must not slow the buffers of a busy one.
    fn fit_heap(&self) {
        if let Some(largest) = self.meters.borrow().iter().map(|meter| meter.cache.limit()).max() {
            fit_heap(largest, 0);
        }
    }
}
