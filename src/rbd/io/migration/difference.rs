//! The changes that turn one revision of an object into the next.
//!
//! librados's C interface does not tell which extents a revision has written, so the contents are compared.

use std::ops::Range;

use bytes::Bytes;

use crate::disk::{Change, Extent, relative, split};

/// The unit in which contents are compared. No smaller, since one operation must have no gap within a page.
const BLOCK_BYTES: u64 = 4096;

/// An object's content up to its length. `None` is an absent object.
pub type Content = Option<Bytes>;

fn is_zero(data: &[u8]) -> bool {
    data.iter().fold(0, |bits, byte| bits | byte) == 0
}

/// Where the last block of `data` that has anything but zeros ends.
pub fn used_bytes(data: &[u8]) -> u64 {
    let last = data.chunks(BLOCK_BYTES as usize).rposition(|block| !is_zero(block));
    last.map_or(0, |block| ((block as u64 + 1) * BLOCK_BYTES).min(data.len() as u64))
}

/// In the order of their offsets. There are none if both read the same and are equally long.
pub fn difference(old: &Content, new: &Content) -> Vec<Change> {
    let Some(new) = new else { return Vec::from_iter(old.as_ref().map(|_| Change::Remove)) };
    let before = old.as_deref().unwrap_or_default();
    let mut changes = store_blocks(new, |Range { start, end }| {
        let was = &before[start.min(before.len())..end.min(before.len())];
        let (now, beyond) = new[start..end].split_at(was.len());
        now != was || !is_zero(beyond) || (end == new.len() && !beyond.is_empty())
    });
    if new.len() < before.len() || (old.is_none() && changes.is_empty()) {
        changes.push(Change::Truncate(new.len() as u64));
    }
    changes
}

/// The changes that give an object this content, whatever it has.
pub fn replacement(new: &Content) -> Vec<Change> {
    let Some(new) = new else { return vec![Change::Remove] };
    [store_blocks(new, |_| true), vec![Change::Truncate(new.len() as u64)]].concat()
}

/// Blocks of zeros become holes, but for the last, which sets the length.
fn store_blocks(data: &Bytes, is_needed: impl Fn(Range<usize>) -> bool) -> Vec<Change> {
    let mut runs: Vec<(Range<u64>, bool)> = Vec::new();
    for (_, block) in split(&(0..data.len() as u64), BLOCK_BYTES).filter(|(_, block)| is_needed(relative(block, 0))) {
        let is_hole = block.end < data.len() as u64 && is_zero(&data[relative(&block, 0)]);
        match runs.last_mut() {
            Some((last, was_hole)) if last.end == block.start && *was_hole == is_hole => last.end = block.end,
            _ => runs.push((block, is_hole)),
        }
    }
    Vec::from_iter(runs.into_iter().map(|(run, is_hole)| match is_hole {
        true => Change::Zero(run),
        false => Change::Write(vec![Extent { offset: run.start, data: data.slice(relative(&run, 0)) }]),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random_content(random: &mut fastrand::Rng) -> Content {
        let mut data: Vec<u8> = (0..8).flat_map(|_| [random.u8(..3); BLOCK_BYTES as usize]).collect();
        data.truncate(random.usize(..=8) * BLOCK_BYTES as usize + random.choice([0, 700]).unwrap());
        (random.u8(..8) > 0).then(|| data.into())
    }

    #[test]
    fn the_changes_turn_one_content_into_the_other() {
        let mut random = fastrand::Rng::with_seed(1);
        let padded = |data: &[u8]| [data, &vec![0; 9 * BLOCK_BYTES as usize - data.len()]].concat();
        for _ in 0..500 {
            let (old, new) = (random_content(&mut random), random_content(&mut random));
            assert!(difference(&new, &new).is_empty());
            let mut object = old.as_deref().map(padded);
            for change in if random.bool() { difference(&old, &new) } else { replacement(&new) } {
                let data = object.get_or_insert_with(|| padded(&[]));
                match change {
                    Change::Write(all) => data[relative(&all[0].range(), 0)].copy_from_slice(&all[0].data),
                    Change::Zero(range) => data[relative(&range, 0)].fill(0),
                    Change::Truncate(length) => data[length as usize..].fill(0),
                    _ => object = None,
                }
            }
            assert!(object == new.as_deref().map(padded));
        }
    }
}
