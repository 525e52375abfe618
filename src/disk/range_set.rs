//! Which parts of a range have some property, such as holding data or having changed.

use std::ops::Range;

use super::{Run, overlap};

/// Some of the bytes of a range. It says nothing of those outside.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RangeSet {
    within: Range<u64>,
    /// In order, with gaps between them.
    parts: Vec<Range<u64>>,
}

impl RangeSet {
    /// The bytes of `within` that are in any of `parts`.
    pub fn new(within: Range<u64>, parts: impl IntoIterator<Item = Range<u64>>) -> Self {
        let mut parts: Vec<_> = parts.into_iter().filter_map(|part| overlap(&part, &within)).collect();
        parts.sort_by_key(|part| part.start);
        parts.dedup_by(|next, last| {
            let touches = next.start <= last.end;
            if touches {
                last.end = last.end.max(next.end);
            }
            touches
        });
        Self { within, parts }
    }

    /// The data among runs that begin at `start`.
    pub fn of_data(start: u64, runs: &[Run]) -> Self {
        let mut end = start;
        let data = runs.iter().filter_map(|run| {
            end += run.length;
            (!run.hole).then_some(end - run.length..end)
        });
        Self::new(start..start + Run::total_length(runs), data)
    }

    /// The range that it describes.
    pub fn within(&self) -> Range<u64> {
        self.within.clone()
    }

    /// Its bytes, in order.
    pub fn parts(&self) -> impl Iterator<Item = Range<u64>> {
        self.parts.iter().cloned()
    }

    /// Those of its bytes that are in `range`.
    pub fn parts_in(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let first = self.parts.partition_point(|part| part.end <= range.start);
        self.parts[first..].iter().map_while(move |part| overlap(part, &range))
    }

    /// The other bytes of its range.
    pub fn gaps(&self) -> impl Iterator<Item = Range<u64>> {
        let starts = [self.within.start].into_iter().chain(self.parts().map(|part| part.end));
        let ends = self.parts().map(|part| part.start).chain([self.within.end]);
        starts.zip(ends).map(|(start, end)| start..end).filter(|gap| !gap.is_empty())
    }

    /// All of its range, with holes for the gaps.
    pub fn runs(&self) -> Vec<Run> {
        let (mut runs, mut offset) = (Vec::new(), self.within.start);
        for part in self.parts().chain(std::iter::once(self.within.end..self.within.end)) {
            Run { length: part.start - offset, hole: true }.append_to(&mut runs);
            Run { length: part.end - part.start, hole: false }.append_to(&mut runs);
            offset = part.end;
        }
        runs
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_view_agrees_with_a_set_of_bytes() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let mut range = |length| Some(random.u64(..40)).map(|start| start..start + random.u64(..length)).unwrap();
            let (within, window, parts) = (range(40), range(20), [(); 5].map(|()| range(9)));
            let set = RangeSet::new(within.clone(), parts.clone());
            let (inside, outside): (Vec<u64>, Vec<u64>) =
                within.clone().partition(|byte| parts.iter().any(|part| part.contains(byte)));
            assert!(set.parts().flatten().eq(inside.clone()) && set.gaps().flatten().eq(outside));
            assert!(set.parts_in(window.clone()).flatten().eq(inside.into_iter().filter(|it| window.contains(it))));
            assert_eq!(RangeSet::of_data(within.start, &set.runs()), set);
        }
    }
}
