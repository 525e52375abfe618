//! A mapped file, cut into regions that each have one owner.
//!
//! No two regions overlap, and a region cannot be copied. So Rust's usual rules for `&` and `&mut` hold for their bytes.

#![allow(unsafe_code)]

use std::fs::File;
use std::ops::Range;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, compiler_fence};

use memmap2::{Advice, MmapRaw};

use crate::support::error::Result;

/// A part of a mapping, which it keeps alive.
pub struct Region {
    map: Arc<MmapRaw>,
    /// It lies inside the mapping.
    range: Range<usize>,
}

impl Region {
    /// All of `file`, which nobody else may write to or truncate.
    pub fn map(file: &File) -> Result<Self> {
        let map = MmapRaw::map_raw(file)?;
        Ok(Self { range: 0..map.len(), map: map.into() })
    }

    /// Gives away its first `length` bytes.
    pub fn split_front(&mut self, length: usize) -> Self {
        assert!(length <= self.range.len());
        self.range.start += length;
        Self { map: self.map.clone(), range: self.range.start - length..self.range.start }
    }

    /// Takes back the region that ends where this one starts.
    pub fn join_front(&mut self, front: Self) {
        assert!(front.is_followed_by(self));
        self.range.start = front.range.start;
    }

    fn is_followed_by(&self, next: &Self) -> bool {
        Arc::ptr_eq(&self.map, &next.map) && self.range.end == next.range.start
    }

    /// Gets the memory of its first `length` bytes with one call, in place of a fault for each page. Linux has that
    /// call since 5.14.
    pub fn populate(&self, length: usize) {
        let _ = self.map.advise_range(Advice::PopulateWrite, self.range.start, length.min(self.range.len()));
    }

    pub fn bytes(&self) -> &[u8] {
        join([self])
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: mapping is what lets the pages outlive us. The range is inside the mapping, only this region covers
        // it, and the region is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.map.as_mut_ptr().add(self.range.start), self.range.len()) }
    }

    /// Stores a word after all earlier stores, before all later ones, and never in halves.
    pub fn store_word(&mut self, start: usize, value: u64) {
        let word: *mut u64 = self.bytes_mut()[start..][..8].as_mut_ptr().cast();
        assert!(word.is_aligned());
        // SAFETY: only an atomic rules out a torn store. The eight bytes are aligned, and borrowed exclusively.
        unsafe { AtomicU64::from_ptr(word) }.store(value.to_le(), Ordering::Release);
        compiler_fence(Ordering::SeqCst);
    }
}

/// The bytes of regions that lie one behind the other, as one slice. It panics if they do not.
pub fn join<'a>(regions: impl IntoIterator<Item = &'a Region>) -> &'a [u8] {
    let mut regions = regions.into_iter();
    let Some(first) = regions.next() else { return &[] };
    let last = regions.fold(first, |last, next| {
        assert!(last.is_followed_by(next));
        next
    });
    // SAFETY: this spares a copy of all that is written in bulk. The regions cover the range without a gap, in one
    // mapping, and each is borrowed for as long as the slice.
    unsafe { slice::from_raw_parts(first.map.as_ptr().add(first.range.start), last.range.end - first.range.start) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn thirds() -> [Region; 3] {
        let file = tempfile::tempfile().unwrap();
        file.set_len(6).unwrap();
        let mut whole = Region::map(&file).unwrap();
        whole.bytes_mut().copy_from_slice(b"abcdef");
        [(); 3].map(|()| whole.split_front(2))
    }

    #[test]
    fn only_neighbours_in_one_mapping_are_joined() {
        let ([first, second, third], [_, foreign, _]) = (thirds(), thirds());
        assert_eq!(join([&second, &third]), b"cdef");
        for pair in [[&first, &third], [&second, &first], [&first, &foreign]] {
            assert!(std::panic::catch_unwind(|| join(pair).len()).is_err());
        }
    }
}
