//! Striping: which bytes of which object an offset of the image stands for.

use std::ops::Range;

use crate::disk::split;
use crate::support::error::{Result, bail};

/// Stripe units are dealt out in turn to a set of `stripe_count` objects until those are full, then to the next set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    object_bytes: u64,
    unit_bytes: u64,
    stripe_count: u64,
}

/// Bytes that are contiguous both in the image and in one object.
#[derive(Debug, PartialEq, Eq)]
pub struct ObjectExtent {
    /// The object's number.
    pub object: u64,
    /// Where they start in the object.
    pub object_offset: u64,
    /// Where they are in the image.
    pub range: Range<u64>,
}

impl Layout {
    /// Objects of `1 << order` bytes, with this stripe unit and count or else with none.
    pub fn new(order: u8, striping: Option<(u64, u64)>) -> Result<Self> {
        if !(12..=25).contains(&order) {
            bail!(Unsupported, "the object size must be from 4 KiB to 32 MiB, not 2^{order} bytes");
        }
        let object_bytes: u64 = 1 << order;
        let (unit_bytes, stripe_count) = striping.unwrap_or((object_bytes, 1));
        if !object_bytes.is_multiple_of(unit_bytes) || !(1..=u32::MAX.into()).contains(&stripe_count) {
            bail!(Invalid, "the stripe unit must divide the object size, and the stripe count must be at least 1");
        }
        Ok(Self { object_bytes, unit_bytes: if stripe_count == 1 { object_bytes } else { unit_bytes }, stripe_count })
    }

    /// The order of objects of this size.
    pub fn order_of(object_bytes: u64) -> Result<u8> {
        if !object_bytes.is_power_of_two() {
            bail!(Invalid, "the object size must be a power of two, not {object_bytes} bytes");
        }
        let order = object_bytes.ilog2() as u8;
        Self::new(order, None).map(|_| order)
    }

    /// The most that an object holds.
    pub fn object_bytes(self) -> u64 {
        self.object_bytes
    }

    /// The stripe period: an aligned run of this many bytes is made of whole objects.
    pub fn set_bytes(self) -> u64 {
        self.object_bytes * self.stripe_count
    }

    /// Cuts `range` at stripe units.
    pub fn pieces(self, range: &Range<u64>) -> impl Iterator<Item = ObjectExtent> + use<> {
        let rows_per_object = self.object_bytes / self.unit_bytes;
        split(range, self.unit_bytes).map(move |(unit, range)| {
            let (row, column) = (unit / self.stripe_count, unit % self.stripe_count);
            ObjectExtent {
                object: row / rows_per_object * self.stripe_count + column,
                object_offset: row % rows_per_object * self.unit_bytes + range.start % self.unit_bytes,
                range,
            }
        })
    }

    /// How many bytes of `object` stand for image offsets below `offset`.
    pub fn bytes_below(self, object: u64, offset: u64) -> u64 {
        let (set, column) = (object / self.stripe_count, object % self.stripe_count);
        let in_set = offset.saturating_sub(set * self.set_bytes()).min(self.set_bytes());
        let row_bytes = self.unit_bytes * self.stripe_count;
        in_set / row_bytes * self.unit_bytes
            + (in_set % row_bytes).saturating_sub(column * self.unit_bytes).min(self.unit_bytes)
    }

    /// Each object that `range` touches, once, with its part of the range. That part is always contiguous.
    pub fn objects(self, range: &Range<u64>) -> impl Iterator<Item = (u64, Range<u64>)> + use<> {
        let Range { start, end } = *range;
        split(range, self.set_bytes())
            .flat_map(move |(_, part)| self.pieces(&part).take(self.stripe_count as usize))
            .map(move |ObjectExtent { object, .. }| {
                (object, self.bytes_below(object, start)..self.bytes_below(object, end))
            })
    }

    /// The image's ranges that the first `length` bytes of `object` stand for, in order.
    pub fn units(self, object: u64, length: u64) -> impl Iterator<Item = Range<u64>> {
        self.ranges(object, &(0..length))
    }

    /// The same for any part of it.
    pub fn ranges(self, object: u64, part: &Range<u64>) -> impl Iterator<Item = Range<u64>> + use<> {
        let first = object / self.stripe_count * self.set_bytes() + object % self.stripe_count * self.unit_bytes;
        split(part, self.unit_bytes).map(move |(row, part)| {
            let start = first + row * self.unit_bytes * self.stripe_count + part.start % self.unit_bytes;
            start..start + (part.end - part.start)
        })
    }

    /// How many objects an image of `size` bytes can have.
    pub fn object_count(self, size: u64) -> u64 {
        size / self.set_bytes() * self.stripe_count
            + (size % self.set_bytes()).div_ceil(self.unit_bytes).min(self.stripe_count)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn offsets_land_where_librbd_puts_them() {
        let (plain, fancy) = (Layout::new(22, None).unwrap(), Layout::new(20, Some((65536, 4))).unwrap());
        for (offset, in_plain, in_fancy) in [
            (65536, (0, 65536), (1, 0)),
            (200_000, (0, 200_000), (3, 3392)),
            (1_048_576, (0, 1_048_576), (0, 262_144)),
            (4_194_296, (0, 4_194_296), (3, 1_048_568)),
            (5_000_000, (1, 805_696), (4, 215_872)),
            (8_519_680, (2, 131_072), (10, 0)),
        ] {
            let locate =
                |layout: Layout| layout.pieces(&(offset..offset + 1)).map(|p| (p.object, p.object_offset)).next();
            assert_eq!((locate(plain), locate(fancy)), (Some(in_plain), Some(in_fancy)), "{offset}");
        }
        assert_eq!((plain.object_count(9_507_184), fancy.object_count(8_520_192)), (3, 11));
    }

    #[test]
    fn an_objects_part_is_the_sum_of_its_pieces() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..2000 {
            let layout = Layout::new(random.u8(12..15), Some((1 << random.u8(9..13), random.u64(1..6)))).unwrap();
            let start = random.u64(..200_000) + random.choice([0, 1 << 62]).unwrap();
            let range = start..start + random.u64(1..200_000);
            let mut expected = BTreeMap::<u64, Range<u64>>::new();
            for ObjectExtent { object, object_offset, range } in layout.pieces(&range) {
                let unit = layout.units(object, object_offset + (range.end - range.start)).last().unwrap();
                assert_eq!(unit.end, range.end);
                let part = object_offset..object_offset + (range.end - range.start);
                assert!(layout.ranges(object, &part).eq([range.clone()]));
                let part = expected.entry(object).or_insert(object_offset..object_offset);
                assert_eq!(part.end, object_offset);
                part.end += range.end - range.start;
            }
            let mut found: Vec<_> = layout.objects(&range).collect();
            found.sort_by_key(|(object, _)| *object);
            assert!(found.last().unwrap().0 < layout.object_count(range.end));
            assert_eq!(found, Vec::from_iter(expected), "{layout:?} {range:?}");
        }
    }
}
