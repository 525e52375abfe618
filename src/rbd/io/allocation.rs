//! Which ranges are holes: those past an object's end, and those with no object here or in anything that shows through.
//!
//! That is what `rbd diff` says too. librados's C interface cannot tell the holes inside an object.

use std::collections::BTreeSet;
use std::ops::Range;

use super::lookup::look_up;
use super::{Image, Parent};
use crate::disk::{RangeSet, Run};
use crate::support::error::Result;
use crate::support::limits::{KIB, MIB};

/// How closely holes are looked for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Precision {
    /// Each object that exists is asked for its length.
    Bytes,
    /// All of it counts as data, so the object map can answer alone.
    Objects,
}

/// A smaller object is read about as quickly as it is looked up, so only a short request has that done.
const SMALL_OBJECT_BYTES: u64 = 256 * KIB;
const SHORT_REQUEST_BYTES: u64 = 2 * MIB;

impl Image {
    /// How closely a request about `range` is worth answering.
    pub(super) fn precision_for(&self, range: &Range<u64>) -> Precision {
        let is_costly =
            self.layout.object_bytes() < SMALL_OBJECT_BYTES && range.end - range.start > SHORT_REQUEST_BYTES;
        if is_costly { Precision::Objects } else { Precision::Bytes }
    }

    /// Describes the start of `range`.
    pub(super) async fn allocation_with(&self, range: &Range<u64>, precision: Precision) -> Result<Vec<Run>> {
        self.wait_for_replay(range).await?;
        self.with_parent(async |parent| Ok(self.data_through(range, parent, precision).await?.runs())).await
    }

    pub(super) async fn data_through(
        &self,
        range: &Range<u64>,
        parent: Option<&Parent>,
        precision: Precision,
    ) -> Result<RangeSet> {
        let (own, absent) = self.own_data(range, precision).await?;
        let (Some(parent), Some(first), Some(last)) = (parent, absent.parts().next(), absent.parts().last()) else {
            return Ok(own);
        };
        let behind = RangeSet::of_data(first.start, &parent.allocation(&(first.start..last.end), precision).await?);
        let end = if behind.within().end == last.end { own.within().end } else { behind.within().end };
        let inherited = absent.parts().flat_map(|part| behind.parts_in(part));
        Ok(RangeSet::new(range.start..end, own.parts().chain(inherited)))
    }

    /// What this image's objects hold of the start of `range`, and where there is none.
    async fn own_data(&self, range: &Range<u64>, precision: Precision) -> Result<(RangeSet, RangeSet)> {
        // A migration fills an object in several steps, so its length says nothing yet.
        let is_exact = precision == Precision::Bytes && self.migration().is_none();
        let known = |object| if self.is_known_absent(object) { Some(false) } else { self.exists(object) };
        // The map may be gone by the time that the answers are here.
        let mut marked = BTreeSet::new();
        let is_unknown = |object| match known(object) {
            Some(true) if !is_exact => {
                marked.insert(object);
                false
            }
            known => known != Some(false),
        };
        let lookup = async |object| self.length_of(object, is_exact).await;
        let (range, lengths) = look_up(self.layout, range, is_unknown, lookup).await?;
        let (mut data, mut absent) = (Vec::new(), Vec::new());
        for piece in self.layout.pieces(&range) {
            let Range { start, end } = piece.range;
            match lengths.get(&piece.object) {
                Some(Some(length)) => {
                    data.push(start..start + length.saturating_sub(piece.object_offset).min(end - start))
                }
                None if marked.contains(&piece.object) => data.push(start..end),
                _ => absent.push(start..end),
            }
        }
        Ok((RangeSet::new(range.clone(), data), RangeSet::new(range, absent)))
    }

    async fn length_of(&self, object: u64, is_exact: bool) -> Result<Option<u64>> {
        self.migration().inspect(|migration| migration.note_fallback());
        match self.objects.length(object).await? {
            None => {
                self.note_missing(object);
                Ok(None)
            }
            Some(length) if is_exact && length < self.layout.object_bytes() => {
                self.note_unconfirmed();
                Ok(Some(length))
            }
            Some(_) => Ok(Some(self.layout.object_bytes())),
        }
    }
}
