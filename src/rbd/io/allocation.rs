//! Which ranges are holes: those with no object, here or in anything that shows through.

use std::ops::Range;

use super::{Image, Parent};
use crate::disk::Run;
use crate::support::concurrent::finish_all;
use crate::support::error::Result;

/// How many stripe units one answer covers, when the object map can give it and when not.
const MAPPED_UNITS_MAX: usize = 1 << 14;
const PROBED_UNITS_MAX: usize = 128;

impl Image {
    pub(super) async fn allocation_through(&self, range: &Range<u64>, parent: Option<&Parent>) -> Result<Vec<Run>> {
        let own = self.own_allocation(range).await?;
        let (Some(parent), Some(holes)) = (parent, span_of_holes(range.start, &own)) else { return Ok(own) };
        let mut behind = vec![Run { length: holes.start - range.start, hole: false }];
        behind.extend(parent.allocation(&holes).await?);
        if Run::total_length(&behind) == holes.end - range.start {
            behind.push(Run { length: range.end - holes.end, hole: false });
        }
        Ok(common_holes(own, behind))
    }

    /// Describes the start of `range` by this image's objects alone.
    async fn own_allocation(&self, range: &Range<u64>) -> Result<Vec<Run>> {
        let mut runs = Vec::new();
        for piece in self.layout.pieces(range).take(MAPPED_UNITS_MAX) {
            let Some(exists) = self.exists(piece.object) else { break };
            Run { length: piece.range.end - piece.range.start, hole: !exists }.append_to(&mut runs);
        }
        if !runs.is_empty() {
            return Ok(runs);
        }
        let probes = self.layout.pieces(range).take(PROBED_UNITS_MAX).map(async |piece| {
            let hole = self.is_known_absent(piece.object) || !self.probe(piece.object).await?;
            Ok(Run { length: piece.range.end - piece.range.start, hole })
        });
        finish_all(probes).await?.into_iter().for_each(|run| run.append_to(&mut runs));
        Ok(runs)
    }

    async fn probe(&self, object: u64) -> Result<bool> {
        self.migration().inspect(|migration| migration.note_fallback());
        let exists = self.objects.exists(object).await?;
        if !exists {
            self.note_missing(object);
        }
        Ok(exists)
    }
}

/// From the start of the first hole to the end of the last, in runs that begin at `start`.
fn span_of_holes(start: u64, runs: &[Run]) -> Option<Range<u64>> {
    let offset = |count: usize| start + Run::total_length(&runs[..count]);
    Some(offset(runs.iter().position(|run| run.hole)?)..offset(runs.iter().rposition(|run| run.hole)? + 1))
}

/// What both describe, with a hole where both have one.
fn common_holes(mut first: Vec<Run>, mut second: Vec<Run>) -> Vec<Run> {
    let (mut runs, mut a, mut b) = (Vec::new(), 0, 0);
    while let (Some(one), Some(other)) = (first.get_mut(a), second.get_mut(b)) {
        let length = one.length.min(other.length);
        Run { length, hole: one.hole && other.hole }.append_to(&mut runs);
        one.length -= length;
        other.length -= length;
        (a, b) = (a + usize::from(one.length == 0), b + usize::from(other.length == 0));
    }
    runs
}
