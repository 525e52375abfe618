//! The interfaces between layers.
//!
//! Requests go down through the [`Disk`] trait, which every layer implements over the next. [`Event`]s come up from the
//! image, and the cache acknowledges each. Below the image, [`Objects`] is what a store provides. This folder defines
//! those types and does no I/O of its own. It may use only `support`.

mod encrypted;
mod events;
mod identity;
mod objects;
mod range_lock;
mod range_set;
mod ranges;
mod recovery;
mod volume_names;
mod write_ahead;
mod write_group;

use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;

pub use encrypted::{ImageEncryption, LUKS, LUKS_CLONE};
pub use events::{Event, EventReceiver, EventSender, QuiesceHook, Sharing};
pub use identity::{Identity, Lookup};
pub use objects::{Change, IfAbsent, Objects, any_exists};
pub use range_lock::{RangeGuard, RangeLock};
pub use range_set::RangeSet;
pub use ranges::{blocks, concat, overlap, relative, split};
pub use recovery::{ClientId, HeaderReading, LockRecord, RecoveryLog, RecoveryState, TakeoverCause, WatchEvidence};
pub use volume_names::VolumeNames;
pub use write_ahead::WriteAheadLog;
pub use write_group::{is_grouped, with_grouping};

use crate::support::error::{Result, bail};
use crate::support::limits::MIB;

/// A disk's shape, as of now.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Geometry {
    /// In bytes.
    pub size: u64,
    /// Whether every write is refused.
    pub read_only: bool,
    /// Writes within one aligned run of this many bytes are cheapest when sent together. A power of two.
    pub batch_bytes: u64,
}

impl Geometry {
    /// A writable disk of `size` bytes, with batches of 4 MiB.
    pub fn new(size: u64) -> Self {
        Self { size, read_only: false, batch_bytes: 4 * MIB }
    }
}

/// Bytes and where they belong.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extent {
    /// Where the first byte goes.
    pub offset: u64,
    /// The bytes.
    pub data: Bytes,
}

impl Extent {
    /// The bytes covered.
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.data.len() as u64
    }
}

/// How many bytes the extents hold.
pub fn total_bytes(extents: &[Extent]) -> u64 {
    extents.iter().map(|extent| extent.data.len() as u64).sum()
}

/// Whether a change must be on stable storage before it is answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// The next flush makes it stable.
    OnFlush,
    /// Stable when the call returns.
    Now,
}

/// The ways to drop a range's content.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Clear {
    /// The content is no longer needed. It must read as zeros all the same.
    Discard,
    /// It must read as zeros, and may become a hole.
    Zero,
    /// The same, unless that is no faster than a write.
    FastZero,
    /// It must read as zeros and stay allocated.
    Provision,
}

/// A run of bytes that are all holes, or that may all hold data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// In bytes.
    pub length: u64,
    /// A hole is unallocated and reads as zeros.
    pub hole: bool,
}

impl Run {
    /// How many bytes a list describes.
    pub(crate) fn total_length(runs: &[Run]) -> u64 {
        runs.iter().map(|run| run.length).sum()
    }

    /// Adds this run to a list, merged with the last one if they are alike.
    pub(crate) fn append_to(self, runs: &mut Vec<Run>) {
        match runs.last_mut() {
            _ if self.length == 0 => {}
            Some(last) if last.hole == self.hole => last.length += self.length,
            _ => runs.push(self),
        }
    }
}

/// A range of bytes to read and write, used from one thread.
///
/// Implement it under [`#[async_trait(?Send)]`](crate::async_trait). Callers pass non-empty ranges within the size, and
/// poll every call to its end. Calls may run at the same time, in any order. A disk below the cache is never given two
/// changes that overlap at once.
#[async_trait(?Send)]
pub trait Disk {
    /// The shape.
    fn geometry(&self) -> Geometry;

    /// False while it is unknown whether the last [`Sharing`] still holds. Copies of the data must not be used then,
    /// and no write may be answered.
    #[doc(hidden)]
    fn has_lease(&self) -> bool {
        true
    }

    /// Waits until it is current again, or gives the reason why writes must fail instead.
    #[doc(hidden)]
    async fn wait_for_lease(&self) -> Result<()> {
        Ok(())
    }

    /// Exactly the bytes of `range`.
    async fn read(&self, range: Range<u64>) -> Result<Bytes>;

    /// Writes extents that do not overlap each other.
    async fn write(&self, extents: Vec<Extent>, durability: Durability) -> Result<()>;

    /// Makes a range read as zeros. By default it writes them.
    async fn clear(&self, range: Range<u64>, how: Clear, durability: Durability) -> Result<()> {
        if how == Clear::FastZero {
            bail!(Unsupported, "zeros are no faster than a write");
        }
        let zeros = Bytes::from(vec![0; MIB.min(range.end - range.start) as usize]);
        for (_, part) in split(&range, MIB) {
            self.write(vec![Extent { offset: part.start, data: zeros.slice(relative(&part, part.start)) }], durability)
                .await?;
        }
        Ok(())
    }

    /// Makes every change that has returned stable.
    async fn flush(&self) -> Result<()>;

    /// Describes the start of `range`: at least one byte of it, and no more than all. By default it has no holes.
    async fn allocation(&self, range: Range<u64>) -> Result<Vec<Run>> {
        Ok(vec![Run { length: range.end - range.start, hole: false }])
    }

    /// The same with fewer operations, by which all of an object that exists may count as data.
    #[doc(hidden)]
    async fn rough_allocation(&self, range: Range<u64>) -> Result<Vec<Run>> {
        self.allocation(range).await
    }

    /// The bytes at the start of `range` that may differ from the earlier snapshot that the disk was opened with.
    #[doc(hidden)]
    async fn changes(&self, _range: Range<u64>) -> Result<RangeSet> {
        bail!(Unsupported, "there is no snapshot to compare with")
    }

    /// A hint that `range` will be read soon. The cache does not pass it on.
    #[doc(hidden)]
    async fn prefetch(&self, _range: Range<u64>) -> Result<()> {
        Ok(())
    }

    /// The log that makes writes stable before they are written back, while there is one.
    #[doc(hidden)]
    fn write_ahead_log(&self) -> Option<&dyn WriteAheadLog> {
        None
    }

    /// Asks for the right to write. It returns after [`Event::Resume`], or with the reason why none is coming.
    #[doc(hidden)]
    async fn wait_until_writable(&self) -> Result<()> {
        Ok(())
    }
}
