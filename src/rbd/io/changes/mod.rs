//! Which bytes of a snapshot may differ from an earlier one. Past its end, the earlier one counts as zeros.
//!
//! The object maps name the `candidates`, and the OSDs know which bytes each revision of those shares with the next.
//! No data is read. Where one snapshot has an object and the other shows the parent, the parent's data counts too.

mod candidates;

use std::ops::Range;
use std::rc::Rc;

use self::candidates::Candidates;
use super::allocation::Precision;
use super::lookup::look_up;
use super::{Image, Parent, open_objects};
use crate::disk::{RangeSet, overlap};
use crate::rados::Revisions;
use crate::rbd::format::{DataObjects, HEAD, Header, MutableMetadata};
use crate::support::error::{Result, bail};

/// Two snapshots of one image. Each pair has the earlier one first.
pub struct Comparison {
    header: Header,
    data: Rc<DataObjects>,
    snapshots: [u64; 2],
    earlier_size: u64,
    /// How far the parent shows through in each.
    overlaps: [u64; 2],
    candidates: Option<Candidates>,
}

/// How an object differs between the two.
struct Difference {
    /// Its length in each that has it.
    lengths: [Option<u64>; 2],
    /// In offsets within it.
    changed: Vec<Range<u64>>,
}

impl Difference {
    fn of(revisions: &Revisions, snapshots: [u64; 2]) -> Self {
        let positions = snapshots.map(|id| revisions.position(id));
        let lengths = positions.map(|position| Some(revisions.list[position?].bytes));
        let whole = 0..lengths[0].max(lengths[1]).unwrap_or(0);
        let changed = match positions {
            [Some(from), Some(to)] if from <= to => Vec::from_iter(revisions.list[from..to].iter().flat_map(|step| {
                Vec::from_iter(RangeSet::new(whole.clone(), step.shared_with_next.iter().cloned()).gaps())
            })),
            _ => vec![whole],
        };
        Self { lengths, changed }
    }
}

impl Image {
    /// Makes `changes` compare this image, which is the snapshot `to` of `header`, with the earlier snapshot `from`.
    pub async fn compare_with(&self, header: &Header, from: u64, to: u64) -> Result<()> {
        if to == HEAD {
            bail!(Invalid, "changes are told only between two snapshots");
        }
        if from > to {
            bail!(Invalid, "it is the later of the two snapshots");
        }
        let (earlier, later) = (header.mutable_metadata(from).await?, header.mutable_metadata(to).await?);
        if later.migration_plan().is_some() {
            bail!(Unsupported, "some of the image's history is still in its source; run `rbd migration execute` first");
        }
        let (layout, data) = open_objects(header, to, &later).await?;
        let candidates = Candidates::load(header, &data, [from, to], |size| layout.object_count(size)).await?;
        let overlap = |it: &MutableMetadata| it.parent.as_ref().map_or(0, |(_, overlap)| it.size.min(*overlap));
        let (header, earlier_size, overlaps) = (header.clone(), earlier.size, [&earlier, &later].map(overlap));
        let comparison = Comparison { header, data, snapshots: [from, to], earlier_size, overlaps, candidates };
        comparison.confirm().await?;
        let _ = self.comparison.set(comparison);
        Ok(())
    }

    /// Describes the start of `range`.
    pub(super) async fn changes_in(&self, comparison: &Comparison, range: &Range<u64>) -> Result<RangeSet> {
        self.check_readable()?;
        let Comparison { data, snapshots, earlier_size, overlaps, candidates, .. } = comparison;
        let below = |object, offset| self.layout.bytes_below(object, offset);
        let is_unknown = |object| match candidates {
            _ if snapshots[0] == snapshots[1] => false,
            // Whether the parent shows through it matters here, and a copy-up may have changed that since.
            _ if below(object, overlaps[0]) != below(object, overlaps[1]) => true,
            Some(maps) if below(object, *earlier_size) < below(object, self.size.get()) => !maps.lacks(object),
            Some(maps) => maps.may_differ(object),
            None => true,
        };
        let lookup = async |object| Ok(Difference::of(&data.revisions(object).await?, *snapshots));
        let (range, differences) = look_up(self.layout, range, is_unknown, lookup).await?;
        let (mut changed, mut inherited_once) = (Vec::new(), Vec::new());
        for (&object, Difference { lengths, changed: parts }) in &differences {
            let grown = below(object, *earlier_size)..lengths[1].unwrap_or(0);
            // How much of the object each takes from the parent.
            let [a, b] = [0, 1].map(|side| if lengths[side].is_some() { 0 } else { below(object, overlaps[side]) });
            let in_image = |part: &Range<u64>| {
                let asked = overlap(part, &(below(object, range.start)..below(object, range.end)));
                asked.into_iter().flat_map(move |part| self.layout.ranges(object, &part))
            };
            changed.extend(parts.iter().chain([&grown]).flat_map(in_image));
            inherited_once.extend(in_image(&(a.min(b)..a.max(b))));
        }
        let inherited_once = RangeSet::new(range.clone(), inherited_once);
        for part in inherited_once.parts() {
            changed.extend(self.parent_data(part).await?);
        }
        if !differences.is_empty() {
            comparison.confirm().await?;
        }
        Ok(RangeSet::new(range, changed))
    }

    /// Where the parent may have data in `range`. Past what shows through in this image, that is everywhere.
    async fn parent_data(&self, range: Range<u64>) -> Result<Vec<Range<u64>>> {
        let query = async |parent: Option<&Parent>| {
            let (mut offset, mut data) = (range.start, Vec::new());
            while let Some(parent) = parent.filter(|parent| offset < range.end.min(parent.overlap)) {
                let runs = parent.allocation(&(offset..range.end.min(parent.overlap)), Precision::Bytes).await?;
                let found = RangeSet::of_data(offset, &runs);
                data.extend(found.parts());
                offset = found.within().end;
            }
            data.push(offset..range.end);
            Ok(data)
        };
        self.with_parent(query).await
    }
}

impl Comparison {
    /// The OSDs drop the revisions of a snapshot that is removed. So what they have said counts only if both are still
    /// there afterwards.
    async fn confirm(&self) -> Result<()> {
        let [from, to] = self.snapshots.map(|id| self.header.keeps_snapshot(id));
        match tokio::try_join!(from, to, self.data.check_pools())? {
            (true, true, ()) => Ok(()),
            _ => bail!(NotFound, "one of the two snapshots whose changes are asked for was removed"),
        }
    }
}
