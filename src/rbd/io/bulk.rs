//! Cuts a large batch for one object into several operations.

use std::collections::BTreeMap;

use crate::disk::{Extent, relative, split, total_bytes};

/// The cuts are at multiples of `part_bytes`, so they go through no database's page that is aligned in the image. A
/// single extent is left whole, since it may be a write that has gone around the cache.
pub fn cut(extents: Vec<Extent>, part_bytes: Option<u64>) -> Vec<Vec<Extent>> {
    let Some(part_bytes) = part_bytes.filter(|bytes| extents.len() > 1 && total_bytes(&extents) > 2 * bytes) else {
        return vec![extents];
    };
    let mut parts = BTreeMap::<u64, Vec<Extent>>::new();
    for extent in extents {
        for (number, range) in split(&extent.range(), part_bytes) {
            let data = extent.data.slice(relative(&range, extent.offset));
            parts.entry(number).or_default().push(Extent { offset: range.start, data });
        }
    }
    parts.into_values().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const PART: u64 = 2048;

    #[test]
    fn cuts_are_aligned_and_keep_every_byte_in_its_place() {
        let object: Vec<u8> = (0..4 * PART).map(|offset| (offset % 251) as u8).collect();
        let extent =
            |start: u64, end: u64| Extent { offset: start, data: object[relative(&(start..end), 0)].to_vec().into() };
        let extents = vec![extent(7, 512), extent(PART - 1, 3 * PART + 1), extent(4 * PART - 1, 4 * PART)];
        for small in [vec![extent(0, 4 * PART)], vec![extent(0, PART), extent(PART, 2 * PART)]] {
            assert!(cut(small.clone(), Some(PART)) == [small]);
        }
        let expected = [
            vec![extent(7, 512), extent(PART - 1, PART)],
            vec![extent(PART, 2 * PART)],
            vec![extent(2 * PART, 3 * PART)],
            vec![extent(3 * PART, 3 * PART + 1), extent(4 * PART - 1, 4 * PART)],
        ];
        assert!(cut(extents, Some(PART)) == expected);
    }
}
