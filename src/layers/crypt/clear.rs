//! Zeroes and discards.
//!
//! Other readers decrypt a hole inside an object to noise, and dm-crypt does so with every hole. So zeroes are always
//! written. A discard promises nothing to dm-crypt: it removes the objects that it covers, which librbd reads as zeros.
//! In the objects at its edges it overwrites what is there, and leaves alone what was never written.

use std::ops::Range;

use super::cipher::{Direction, is_unwritten};
use super::{Crypt, align_outward};
use crate::disk::{Clear, Durability, Extent, relative, split};
use crate::support::concurrent::for_each_bounded;
use crate::support::error::Result;
use crate::support::limits::MIB;

/// Zeros are written a mebibyte at a time. This many such writes may be in flight, over all requests.
pub const ZERO_WRITES_MAX: usize = 8;

/// The caller must hold the lock on the sectors that a range touches.
impl Crypt {
    pub(super) async fn zero(&self, range: Range<u64>, durability: Durability) -> Result<()> {
        self.for_each_mebibyte(&[range], async |part| self.store(self.zeros_at(&part), durability).await).await
    }

    pub(super) async fn discard(&self, range: Range<u64>, durability: Durability) -> Result<()> {
        // The previous owner of the image's lock may still have writes in its cache.
        self.disk.wait_until_writable().await?;
        let objects = self.whole_objects_in(&range).unwrap_or(range.end..range.end);
        if !objects.is_empty() {
            self.disk.clear(self.engine.stored_at(&objects), Clear::Discard, Durability::OnFlush).await?;
        }
        let edges = [range.start..objects.start, objects.end..range.end];
        self.for_each_mebibyte(&edges, async |part| self.zero_what_is_written(part).await).await?;
        match durability {
            // Zeros that were there already may be dirty, so it is not enough to make our own writes stable.
            Durability::Now => self.disk.flush().await,
            Durability::OnFlush => Ok(()),
        }
    }

    /// The whole sectors in `range` that are all that some objects hold.
    fn whole_objects_in(&self, range: &Range<u64>) -> Option<Range<u64>> {
        let (stored, period) = (self.engine.stored_at(range), self.stripe_period);
        let end = if stored.end == self.disk.geometry().size { stored.end } else { stored.end / period * period };
        let (offset, sector) = (self.engine.data_offset, self.engine.sector_bytes);
        let start = (stored.start.next_multiple_of(period) - offset).next_multiple_of(sector);
        Some(start..end.saturating_sub(offset) / sector * sector).filter(|objects| !objects.is_empty())
    }

    async fn zero_what_is_written(&self, range: Range<u64>) -> Result<()> {
        let sectors = align_outward(&range, self.engine.sector_bytes);
        let stored = self.disk.read(self.engine.stored_at(&sectors)).await?;
        let plain = self.engine.convert(Direction::Decrypt, sectors.start, stored).await?;
        let mut runs: Vec<Range<u64>> = Vec::new();
        for (_, part) in split(&range, self.engine.sector_bytes) {
            match runs.last_mut() {
                _ if is_unwritten(&plain[relative(&part, sectors.start)]) => {}
                Some(last) if last.end == part.start => last.end = part.end,
                _ => runs.push(part),
            }
        }
        drop(plain);
        for run in runs {
            self.store(self.zeros_at(&run), Durability::OnFlush).await?;
        }
        Ok(())
    }

    async fn for_each_mebibyte(
        &self,
        ranges: &[Range<u64>],
        work: impl AsyncFn(Range<u64>) -> Result<()>,
    ) -> Result<()> {
        let parts = ranges.iter().filter(|range| !range.is_empty()).flat_map(|range| split(range, MIB));
        let bounded = async |(_, part): (u64, Range<u64>)| {
            let _permit = self.zero_writes.acquire().await;
            work(part).await
        };
        for_each_bounded(parts, ZERO_WRITES_MAX, bounded).await
    }

    fn zeros_at(&self, range: &Range<u64>) -> Extent {
        Extent { offset: range.start, data: self.zeros.slice(relative(range, range.start)) }
    }
}
