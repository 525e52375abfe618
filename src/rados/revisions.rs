//! The revisions that an OSD keeps of one object, and which bytes they share.

use std::ops::Range;

/// All revisions of an object. One that has never existed has none.
#[derive(Clone, Debug, Default)]
pub struct Revisions {
    /// Oldest first.
    pub list: Vec<Revision>,
    /// The newest snapshot that a writer of the object has known of.
    pub sequence: u64,
}

/// An object as some snapshots have it, or as it is now.
#[derive(Clone, Debug)]
pub struct Revision {
    /// The snapshots that have it. The head has none of its own, but is in all that are newer than the sequence.
    pub snapshots: Option<Vec<u64>>,
    /// Its length.
    pub bytes: u64,
    /// The parts that were not changed on the way to the next revision.
    pub shared_with_next: Vec<Range<u64>>,
}

impl Revisions {
    /// The place in the list of the one that `snapshot` has, unless the object is absent there.
    pub fn position(&self, snapshot: u64) -> Option<usize> {
        let has = |ids: Option<&Vec<u64>>| ids.map_or(snapshot > self.sequence, |ids| ids.contains(&snapshot));
        self.list.iter().position(|revision| has(revision.snapshots.as_ref()))
    }
}
