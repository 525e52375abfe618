//! A log that takes writes as they are answered, so that a flush need not wait for the cache's write-back.

use std::ops::Range;

use async_trait::async_trait;

use super::Extent;
use crate::support::error::Result;

/// What a disk with such a log offers the cache. A disk gains or loses it only while nothing is dirty.
#[async_trait(?Send)]
pub trait WriteAheadLog {
    /// Whether a write may be appended now.
    fn has_room(&self) -> bool;

    /// Waits until that is likely.
    async fn wait_for_room(&self) -> Result<()>;

    /// Appends a write, and gives the positions that it takes.
    fn append(&self, extent: &Extent) -> Range<u64>;

    /// Makes all that has been appended stable.
    async fn commit(&self) -> Result<()>;

    /// Somebody is waiting for a write-back, so the log must not gather more first.
    fn send_now(&self);

    /// Puts data that was appended below the position `end` in its place, once the log could repeat that after a crash.
    async fn write_back(&self, extents: Vec<Extent>, end: u64) -> Result<()>;

    /// The position of the oldest write that is still dirty. The log may drop those before it.
    fn set_oldest_dirty(&self, position: Option<u64>);
}
