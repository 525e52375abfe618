//! A large batch for one object goes in several operations at once. The OSD can work on one while the next arrives, and
//! finds their buffers in its heap, where a whole object's can cost it a fault for each page.

use std::collections::BTreeMap;

use crate::disk::{Extent, relative, split, total_bytes};
use crate::limits::MIB;

const PART_BYTES: u64 = MIB;

/// A single extent may be a client's own write, which stays whole.
pub fn is_bulk(extents: &[Extent]) -> bool {
    extents.len() > 1 && total_bytes(extents) > 2 * PART_BYTES
}

/// The cuts are aligned, so they go through no aligned page of a database.
pub fn cut(extents: Vec<Extent>) -> impl Iterator<Item = Vec<Extent>> {
    let mut parts = BTreeMap::<u64, Vec<Extent>>::new();
    for extent in extents {
        for (number, range) in split(&extent.range(), PART_BYTES) {
            let data = extent.data.slice(relative(&range, extent.offset));
            parts.entry(number).or_default().push(Extent { offset: range.start, data });
        }
    }
    parts.into_values()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cuts_are_aligned_and_keep_every_byte_in_its_place() {
        let object: Vec<u8> = (0..4 * MIB).map(|offset| (offset % 251) as u8).collect();
        let extent =
            |start: u64, end: u64| Extent { offset: start, data: object[relative(&(start..end), 0)].to_vec().into() };
        let extents = vec![extent(7, 512), extent(MIB - 1, 3 * MIB + 1), extent(4 * MIB - 1, 4 * MIB)];
        assert!(is_bulk(&extents));
        assert!(!is_bulk(&[extent(0, 4 * MIB)]) && !is_bulk(&[extent(0, MIB), extent(MIB, 2 * MIB)]));
        let expected = [
            vec![extent(7, 512), extent(MIB - 1, MIB)],
            vec![extent(MIB, 2 * MIB)],
            vec![extent(2 * MIB, 3 * MIB)],
            vec![extent(3 * MIB, 3 * MIB + 1), extent(4 * MIB - 1, 4 * MIB)],
        ];
        assert!(cut(extents).eq(expected));
    }
}
