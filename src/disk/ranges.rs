//! Arithmetic on byte ranges, and on the buffers that hold them.

use std::ops::Range;

use bytes::Bytes;

/// The bytes that two ranges share, if any.
pub fn overlap(a: &Range<u64>, b: &Range<u64>) -> Option<Range<u64>> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|shared| !shared.is_empty())
}

/// `range` as indices into a buffer that begins at offset `base`.
pub fn relative(range: &Range<u64>, base: u64) -> Range<usize> {
    (range.start - base) as usize..(range.end - base) as usize
}

/// The numbers of the `unit`-sized blocks that `range` touches.
pub fn blocks(range: &Range<u64>, unit: u64) -> Range<u64> {
    range.start / unit..range.end.div_ceil(unit)
}

/// Each `unit`-sized block that `range` touches, with the part of `range` inside it.
pub fn split(range: &Range<u64>, unit: u64) -> impl Iterator<Item = (u64, Range<u64>)> + use<> {
    let Range { start, end } = *range;
    blocks(range, unit).map(move |block| (block, start.max(block * unit)..end.min((block + 1).saturating_mul(unit))))
}

/// Joins buffers, without a copy if there is only one.
pub fn concat(mut parts: Vec<Bytes>) -> Bytes {
    if parts.len() == 1 {
        return parts.swap_remove(0);
    }
    let mut whole = Vec::with_capacity(parts.iter().map(Bytes::len).sum());
    // Each part is freed as soon as it has been copied.
    parts.into_iter().for_each(|part| whole.extend_from_slice(&part));
    whole.into()
}
