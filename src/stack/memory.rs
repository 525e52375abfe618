//! Keeps a server within its memory bound: the cache shrinks for large payloads and for a clone's copy-ups.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::thread::LocalKey;
use std::time::{Duration, Instant};

use tokio::task::spawn_local;

use crate::layers::cache::Cache;
use crate::nbd::server::Budget;
use crate::rados::{fit_heap, reused_bytes_max, trim_heap};
use crate::store::Image;
use crate::support::limits::PAYLOAD_COPIES;

/// The heap is trimmed no more often, since what is then used again costs a fault for each page.
const TRIM_PERIOD: Duration = Duration::from_millis(100);
/// How long the heap keeps the buffers of copy-ups for the next ones. The cache leaves room for them longer.
const KEEP_TIME: Duration = Duration::from_secs(1);
/// The heap is trimmed this long after payloads have taken memory from the cache. The cache waits longer to take it back.
const TRIM_DELAY: Duration = Duration::from_secs(2);

thread_local! {
    static TRIMMED: Cell<Option<Instant>> = const { Cell::new(None) };
    /// Alive while a task waits to end the keeping. That task may be dropped with its image.
    static KEEPER: RefCell<Weak<()>> = const { RefCell::new(Weak::new()) };
    /// Alive while a task waits to trim the heap.
    static TRIMMER: RefCell<Weak<()>> = const { RefCell::new(Weak::new()) };
}

/// Large buffers are mapped on their own, so they cannot use the holes that small ones have left in the heap.
fn trim_heap_for(bytes: u64, cache: &Cache) {
    if bytes > cache.limit() / 4 && TRIMMED.get().is_none_or(|time| time.elapsed() >= TRIM_PERIOD) {
        trim_heap();
        TRIMMED.set(Some(Instant::now()));
    }
}

/// Runs `action` after `delay`, unless a task already `waits` to. Returns whether it has started one.
fn schedule(waits: &'static LocalKey<RefCell<Weak<()>>>, delay: Duration, action: impl FnOnce() + 'static) -> bool {
    let is_idle = waits.with_borrow(Weak::strong_count) == 0;
    if is_idle {
        let waiting = Rc::new(());
        waits.set(Rc::downgrade(&waiting));
        spawn_local(async move {
            tokio::time::sleep(delay).await;
            drop(waiting);
            action();
        });
    }
    is_idle
}

/// Buffers that the heap would give back between one copy-up and the next cost a fault for each page.
fn keep_heap_for(bytes: u64, cache: &Rc<Cache>) {
    let (spared_bytes, weak) = (cache.limit() / 4, Rc::downgrade(cache));
    let end_keeping = move || {
        if let Some(cache) = weak.upgrade() {
            fit_heap(cache.limit(), 0);
            trim_heap();
        }
    };
    if bytes > spared_bytes && schedule(&KEEPER, KEEP_TIME, end_keeping) {
        fit_heap(cache.limit(), spared_bytes);
    }
}

/// Fits the heap and the copy-ups of `image` to the size of its cache.
pub(super) fn fit(image: &Image, cache: &Rc<Cache>) {
    fit_heap(cache.size(), 0);
    let (bytes_max, cache) = (cache.size() / 4, Rc::downgrade(cache));
    image.limit_copies(bytes_max, move |bytes, buffer_bytes| {
        let Some(cache) = cache.upgrade() else { return };
        if buffer_bytes < reused_bytes_max(cache.limit()) {
            keep_heap_for(PAYLOAD_COPIES * bytes, &cache);
        } else {
            trim_heap_for(PAYLOAD_COPIES * bytes, &cache);
        }
        // Dirty pages are not waited for, since their write-back may need this very copy.
        drop(cache.reclaim(PAYLOAD_COPIES * bytes));
    });
}

/// Holds the cache, and the heap with it, to this part of its size.
pub fn limit_memory(cache: &Cache, bytes: u64) {
    let before = cache.limit();
    cache.set_limit(bytes);
    if cache.limit() != before {
        fit_heap(cache.limit(), 0);
    }
    if cache.limit() < before / 2 {
        trim_heap();
    }
}

/// A server's budget, for which `cache` shrinks.
pub fn budget(cache: &Rc<Cache>) -> Budget {
    let (followed, cache) = (cache.clone(), cache.clone());
    let budget = Budget::new(cache.size(), move |bytes| {
        trim_heap_for(bytes, &cache);
        // What payloads leave in the heap must be gone before the cache grows again.
        schedule(&TRIMMER, TRIM_DELAY, trim_heap);
        cache.reclaim(bytes)
    });
    budget.following(move || followed.limit())
}
