//! A file in memory, parts of which can be lent out while others change.

#![allow(unsafe_code)]

use std::fs::File;
use std::ops::Range;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, compiler_fence};

use bytes::Bytes;
use memmap2::{Advice, MmapRaw};

use crate::support::error::Result;

/// Nobody else may write to the file or truncate it.
pub struct Mapped(Arc<MmapRaw>);

fn locate(map: &MmapRaw, place: &Range<usize>) -> *mut u8 {
    assert!(place.start <= place.end && place.end <= map.len());
    map.as_mut_ptr().wrapping_add(place.start)
}

impl Mapped {
    pub fn new(file: &File) -> Result<Self> {
        Ok(Self(MmapRaw::map_raw(file)?.into()))
    }

    /// One call in place of a fault for each page. Linux has it since 5.14.
    pub fn populate(&self, start: usize, length: usize) {
        let _ = self.0.advise_range(Advice::PopulateWrite, start, length);
    }

    pub fn bytes(&self, place: Range<usize>) -> &[u8] {
        // SAFETY: mapping is what lets the pages outlive us. The range is inside it, and changes need `&mut self`.
        unsafe { slice::from_raw_parts(locate(&self.0, &place), place.len()) }
    }

    /// None of them may be on loan.
    pub fn bytes_mut(&mut self, place: Range<usize>) -> &mut [u8] {
        // SAFETY: as above. Loans are the only other references, and only the slots of sealed batches are lent.
        unsafe { slice::from_raw_parts_mut(locate(&self.0, &place), place.len()) }
    }

    /// Stores a word after all earlier stores, before all later ones, and never in halves.
    pub fn store(&mut self, start: usize, value: u64) {
        assert!(start.is_multiple_of(8));
        // SAFETY: only an atomic rules out a torn store. The eight bytes are borrowed exclusively, and they are
        // aligned because the mapping starts on a page.
        let word = unsafe { AtomicU64::from_ptr(self.bytes_mut(start..start + 8).as_mut_ptr().cast()) };
        word.store(value.to_le(), Ordering::Release);
        compiler_fence(Ordering::SeqCst);
    }

    pub fn credit(&self) -> Credit {
        Credit { map: self.0.clone(), loans: Arc::new(()) }
    }
}

/// Counts the loans that were made with it.
#[derive(Clone)]
pub struct Credit {
    map: Arc<MmapRaw>,
    loans: Arc<()>,
}

impl Credit {
    pub fn is_repaid(&self) -> bool {
        Arc::strong_count(&self.loans) == 1
    }

    /// These bytes, without a copy. They must not be changed until `is_repaid`.
    pub fn lend(&self, place: Range<usize>) -> Bytes {
        Bytes::from_owner(Loan(self.clone(), place))
    }
}

struct Loan(Credit, Range<usize>);

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: this spares a copy of all that is written in bulk. The range is inside the mapping, which the credit
        // keeps. Only a sealed batch lends, and that neither changes nor goes before its credit is repaid.
        unsafe { slice::from_raw_parts(locate(&self.0.map, &self.1), self.1.len()) }
    }
}
