//! Which objects may differ between two snapshots, as far as their object maps can be believed.

use crate::rbd::format::{DataObjects, Features, Header, MapObject, ObjectState, States};
use crate::support::concurrent::finish_all;
use crate::support::error::{Context, Kind, Result};

/// How many objects are checked together against what fast-diff says. It is more than a rollback has in flight.
const CHECKED_OBJECTS: usize = 16;

/// The maps of the earlier and of the later snapshot. In the latter, `Unchanged` means since the earlier.
pub struct Candidates {
    earlier: States,
    later: States,
    has_fast_diff: bool,
}

/// A snapshot's map if it is valid, and whether its `Unchanged` is too.
async fn load_map(header: &Header, snapshot: u64, count: impl Fn(u64) -> u64) -> Result<Option<(States, bool)>> {
    let validity = async || {
        let metadata = header.mutable_metadata(snapshot).await.unless(Kind::NotFound)?;
        let metadata = metadata.filter(|it| it.features.has(Features::OBJECT_MAP) && !it.map_invalid);
        Result::<_>::Ok(metadata.map(|it| (it.size, it.features.has(Features::FAST_DIFF) && !it.fast_diff_invalid)))
    };
    // A rebuild may end meanwhile, and so may the removal of the snapshot before this one, which can flag it.
    let Some(before) = validity().await? else { return Ok(None) };
    let states = MapObject::new(header, snapshot)?.load().await.unless(Kind::NotFound).unless(Kind::Invalid)?;
    let (is_settled, (size, has_fast_diff)) = (validity().await? == Some(before), before);
    Ok(states.flatten().filter(|it| is_settled && it.count() >= count(size)).map(|it| (it, has_fast_diff)))
}

impl Candidates {
    /// `None` if any object may differ. `count` gives the objects of an image of some size.
    pub async fn load(
        header: &Header,
        data: &DataObjects,
        [from, to]: [u64; 2],
        count: impl Fn(u64) -> u64,
    ) -> Result<Option<Self>> {
        let Some((earlier, mut has_fast_diff)) = load_map(header, from, &count).await? else { return Ok(None) };
        let ids = header.mutable_metadata(to).await?.snapshots.ids;
        // Oldest first, since the map of a snapshot that is removed is merged into the next.
        let mut between: Option<States> = None;
        for id in ids.into_iter().rev().filter(|id| (from + 1..to).contains(id)) {
            match load_map(header, id, &count).await? {
                Some((mut states, true)) => {
                    between.inspect(|older| states.absorb(older));
                    between = Some(states);
                }
                _ => {
                    (has_fast_diff, between) = (false, None);
                    break;
                }
            }
        }
        let Some((mut later, is_valid)) = load_map(header, to, &count).await? else { return Ok(None) };
        between.inspect(|older| later.absorb(older));
        let mut this = Self { earlier, later, has_fast_diff: has_fast_diff && is_valid };
        this.has_fast_diff &= !this.has_rollback(header, data, [from, to]).await?;
        Ok(Some(this))
    }

    /// A rollback gives the head an old snapshot's map, whose `Unchanged` refers to the snapshot before that one. It also
    /// gives every object a new revision, lowest first, so the first that are called unchanged show it. Those that were
    /// copied up afterwards do not, and so it looks on until it has seen one that is older than `from`.
    async fn has_rollback(&self, header: &Header, data: &DataObjects, [from, to]: [u64; 2]) -> Result<bool> {
        let created = header.snapshot(from).await?.created;
        let mut unchanged = (0..self.later.count()).filter(|object| self.is_unchanged(*object));
        loop {
            let checks = unchanged.by_ref().take(CHECKED_OBJECTS).map(async |object| {
                let (revisions, modified) = tokio::try_join!(data.revisions(object), data.modified(object))?;
                Ok((revisions.position(from) != revisions.position(to), modified.is_some_and(|time| time < created)))
            });
            let (differs, is_old): (Vec<bool>, Vec<bool>) = finish_all(checks).await?.into_iter().unzip();
            if differs.contains(&true) || is_old.contains(&true) || is_old.is_empty() {
                return Ok(differs.contains(&true));
            }
        }
    }

    fn is_unchanged(&self, object: u64) -> bool {
        self.has_fast_diff
            && self.later.get(object) == Some(ObjectState::Unchanged)
            && matches!(self.earlier.get(object), Some(ObjectState::Written | ObjectState::Unchanged))
    }

    /// Whether neither snapshot has the object.
    pub fn lacks(&self, object: u64) -> bool {
        [&self.earlier, &self.later].iter().all(|map| matches!(map.get(object), None | Some(ObjectState::Absent)))
    }

    /// Whether the two may have different revisions of it.
    pub fn may_differ(&self, object: u64) -> bool {
        !self.lacks(object) && !self.is_unchanged(object)
    }
}
