//! Lets the writes of one turn of the event loop share a callback.
//!
//! A callback wakes one of librados's threads and then ours, which is much of the cost of a small write. These writes have
//! none. librados's flush calls back once all of them have ended, and then each is asked for its own result.

use std::pin::pin;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use ceph::rados::rados_aio_flush_async;
use futures_util::FutureExt;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::completion::{Polled, submit};
use super::ioctx::PoolHandle;

/// The writes are also polled, so that a stuck one does not hide the others. The pause doubles from the first to the last.
const FIRST_PAUSE: Duration = Duration::from_millis(4);
const LAST_PAUSE: Duration = Duration::from_millis(128);

/// The writes of one context that have been submitted in this turn.
#[derive(Default)]
pub(super) struct WriteGroup(Mutex<Vec<Polled>>);

impl WriteGroup {
    fn writes(&self) -> MutexGuard<'_, Vec<Polled>> {
        self.0.lock().expect("a panic aborts")
    }

    /// Adds a write that has been submitted to `pool`.
    pub fn add(&self, pool: &PoolHandle, write: Polled) {
        let mut writes = self.writes();
        if writes.is_empty() {
            // It runs after the tasks that are ready now, which add the others.
            spawn_local(collect(pool.clone()));
        }
        writes.push(write);
    }
}

/// Closes the pool's group, and passes on the result of each of its writes.
async fn collect(pool: PoolHandle) {
    let mut writes = std::mem::take(&mut *pool.write_group().writes());
    // SAFETY: the context is live, and a flush has no result to write.
    let flush = unsafe { submit(&pool, (), |_, completion| rados_aio_flush_async(pool.handle(), completion)) };
    let (mut flushed, mut pause) = (pin!(flush.outcome().fuse()), FIRST_PAUSE);
    while !writes.is_empty() {
        let _ = timeout(pause, &mut flushed).await;
        writes = writes.into_iter().filter_map(Polled::poll).collect();
        pause = LAST_PAUSE.min(pause * 2);
    }
}
