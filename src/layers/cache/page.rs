//! Pages, and sets of the sectors in one.

use std::ops::Range;

use crate::disk::blocks;

pub const PAGE_BYTES: u64 = 4096;
pub const SECTOR_BYTES: u64 = 512;

/// A set of a page's eight sectors. The lowest bit is the first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sectors(pub u8);

impl Sectors {
    pub const ALL: Self = Self(u8::MAX);

    /// The sectors that these bytes of a page touch.
    pub fn touching(bytes: &Range<usize>) -> Self {
        Self::numbered(blocks(&(bytes.start as u64..bytes.end as u64), SECTOR_BYTES))
    }

    /// The sectors that lie wholly inside these bytes of a page.
    pub fn inside(bytes: &Range<usize>) -> Self {
        Self::numbered((bytes.start as u64).div_ceil(SECTOR_BYTES)..bytes.end as u64 / SECTOR_BYTES)
    }

    fn numbered(numbers: Range<u64>) -> Self {
        Self((1u16 << numbers.end).saturating_sub(1 << numbers.start) as u8)
    }

    pub fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// The bytes of each run of neighbouring sectors.
    pub fn runs(self) -> impl Iterator<Item = Range<usize>> {
        let mut left = self;
        std::iter::from_fn(move || {
            let first = (!left.is_empty()).then(|| left.0.trailing_zeros())?;
            let end = first + (left.0 >> first).trailing_ones();
            left = left.without(Self::numbered(first.into()..end.into()));
            Some(first as usize * SECTOR_BYTES as usize..end as usize * SECTOR_BYTES as usize)
        })
    }
}
