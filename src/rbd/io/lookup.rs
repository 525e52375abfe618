//! How far one answer about a range goes, and what the store says of the objects there.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::Layout;
use crate::support::concurrent::finish_all;
use crate::support::error::Result;

/// How many stripe units one answer covers, and how many objects it asks the store about.
const UNITS_MAX: usize = 1 << 14;
const LOOKUPS_MAX: usize = 128;

/// Looks up each object that `is_unknown` at the start of `range`. Gives that start, and the results by object.
pub async fn look_up<T>(
    layout: Layout,
    range: &Range<u64>,
    mut is_unknown: impl FnMut(u64) -> bool,
    lookup: impl AsyncFn(u64) -> Result<T>,
) -> Result<(Range<u64>, BTreeMap<u64, T>)> {
    let (mut end, mut objects) = (range.start, BTreeSet::new());
    for piece in layout.pieces(range).take(UNITS_MAX) {
        if is_unknown(piece.object) && !objects.contains(&piece.object) {
            if objects.len() == LOOKUPS_MAX {
                break;
            }
            objects.insert(piece.object);
        }
        end = piece.range.end;
    }
    let found = finish_all(objects.into_iter().map(async |object| Ok((object, lookup(object).await?)))).await?;
    Ok((range.start..end, found.into_iter().collect()))
}
