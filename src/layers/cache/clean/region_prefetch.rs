//! Finds the areas that are worth reading whole.
//!
//! A region read whole costs the store far less than its pages read one at a time. So while the cache has room, and the
//! misses fall in an area small enough to fit, it is filled by the region and not by the page.

use std::num::NonZeroUsize;
use std::ops::Range;

use lru::LruCache;

use crate::layers::cache::page::PAGE_BYTES;
use crate::support::limits::MIB;

const REGION_BYTES_MAX: u64 = MIB;
const REGIONS_MAX: u64 = 1 << 16;
/// Misses that are spread over ten times the cache reach this count in one case of ten million.
const MISSES_MIN: u8 = 8;

pub struct RegionPrefetch {
    region_bytes: u64,
    /// For as many regions as the cache could hold.
    misses: LruCache<u64, u8>,
}

impl RegionPrefetch {
    /// No region is larger than `span_bytes`, so a read seldom waits for an object that it did not ask for.
    pub fn new(cache_pages: u64, span_bytes: u64) -> Self {
        let region_bytes = span_bytes.min(REGION_BYTES_MAX);
        let regions = NonZeroUsize::new((cache_pages * PAGE_BYTES / region_bytes).min(REGIONS_MAX) as usize);
        Self { region_bytes, misses: LruCache::sparse(regions.unwrap_or(NonZeroUsize::MIN)) }
    }

    /// Notes a miss, and gives the region around it if that has had enough of them.
    pub fn miss(&mut self, range: &Range<u64>) -> Option<Range<u64>> {
        let number = range.start / self.region_bytes;
        let region = number * self.region_bytes..(number + 1) * self.region_bytes;
        let count = self.misses.get_or_insert_mut(number, || 0);
        *count = (*count + 1) % MISSES_MIN;
        (*count == 0 && range.end <= region.end).then_some(region)
    }
}
