//! Keeps the data operations in flight below the point at which librados would block our thread.

use tokio::sync::{Semaphore, SemaphorePermit};

/// librados blocks the thread that submits its 1,025th operation or 101st MiB. Each class stays within 256 operations
/// and 32 MiB, which leaves room for locks, maps and acknowledgements.
const CLASS_BYTES: u64 = 32 << 20;
const OPERATION_BYTES_MIN: u64 = CLASS_BYTES / 256;

/// A kind of data operation. Each has its own allowance, so writes that are stuck hold up nothing else.
#[derive(Clone, Copy)]
pub enum ThrottleClass {
    /// Reads.
    Read,
    /// Changes that may need space.
    Write,
    /// Changes that free it.
    Free,
}

/// One client's allowances.
pub struct InFlightLimit([Semaphore; 3]);

impl Default for InFlightLimit {
    fn default() -> Self {
        Self([(); 3].map(|()| Semaphore::new(CLASS_BYTES as usize)))
    }
}

impl InFlightLimit {
    /// Waits for the right to have an operation of `bytes` in flight.
    pub async fn enter(&self, class: ThrottleClass, bytes: u64) -> SemaphorePermit<'_> {
        let permits = bytes.clamp(OPERATION_BYTES_MIN, CLASS_BYTES) as u32;
        self.0[class as usize].acquire_many(permits).await.expect("the semaphores are never closed")
    }
}
