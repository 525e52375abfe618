//! The hard bound on payloads over all connections. Each has a little memory of its own, and queues here for more.

use std::pin::pin;
use std::rc::Rc;

use futures_util::FutureExt;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use crate::support::limits::STALL_TIME_MAX;

pub(super) struct PayloadPool {
    pub size: u64,
    bytes: Semaphore,
    /// Whoever has waited for `STALL_TIME_MAX` holds a clone.
    overdue: Rc<()>,
}

impl PayloadPool {
    pub fn new(size: u64) -> Self {
        Self { size, bytes: Semaphore::new(size as usize), overdue: Rc::default() }
    }

    pub fn reserved_bytes(&self) -> u64 {
        self.size - self.bytes.available_permits() as u64
    }

    /// Takes `bytes` if they are free and nobody is waiting.
    pub fn try_take(&self, bytes: u32) -> Option<SemaphorePermit<'_>> {
        self.bytes.try_acquire_many(bytes).ok()
    }

    /// How many connections have waited for `STALL_TIME_MAX` or longer.
    pub fn overdue_waiters(&self) -> usize {
        Rc::strong_count(&self.overdue) - 1
    }

    pub async fn wait_for(&self, bytes: u32) -> SemaphorePermit<'_> {
        let mut waiting = pin!(self.bytes.acquire_many(bytes).map(|taken| taken.expect("it is never closed")));
        if let Ok(taken) = timeout(STALL_TIME_MAX, &mut waiting).await {
            return taken;
        }
        let _overdue = self.overdue.clone();
        waiting.await
    }
}
