//! Gives an object its history from the source, and changes it only after that.

use std::ops::Range;

use super::Migration;
use super::difference::{Content, difference, replacement, used_bytes};
use super::source::{Footprint, SourceRevision, history};
use crate::disk::{Change, Disk, IfAbsent, concat};
use crate::rados::SnapContext;
use crate::rbd::format::{HEAD, ObjectState};
use crate::rbd::io::{Image, Parent};
use crate::support::concurrent::finish_all;
use crate::support::error::Result;

/// Which objects a copy creates.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CopyScope {
    /// None that the image can go on reading from its own parent.
    Source,
    /// Those too.
    SourceAndParent,
}

#[derive(PartialEq, Eq)]
enum CopyProgress {
    /// The object is absent in all revisions so far.
    NotBegun,
    /// We have left out a revision, which an earlier copy may have written.
    Skipped,
    /// The object is what the last revision has.
    Begun,
}

async fn any_data(source: &Parent, ranges: impl Iterator<Item = Range<u64>>) -> Result<bool> {
    for range in ranges {
        if source.has_data(&range).await? {
            return Ok(true);
        }
    }
    Ok(false)
}

impl Image {
    /// Changes an object of a migrating image. It gives the change back if the image is not, or no longer, migrating.
    pub(in crate::rbd::io) async fn change_migrating(&self, object: u64, change: Change) -> Result<Option<Change>> {
        self.copy_from_source(object, CopyScope::SourceAndParent).await?;
        let Some(migration) = self.migration() else { return Ok(Some(change)) };
        // An object that went would let the source show through again.
        let covered = self.layout.bytes_below(object, migration.plan.overlap);
        let change = match change {
            Change::Write(_) | Change::Provision(_) => {
                return self.apply(object, change, IfAbsent::Create).await.map(|_| None);
            }
            Change::Remove if covered > 0 => Change::Truncate(0),
            _ => change,
        };
        if self.exists(object) != Some(false) && self.apply(object, change.clone(), IfAbsent::Skip).await? {
            return Ok(None);
        }
        // One that is still absent reads as zeros, unless a shrink that did not end has removed it.
        match any_data(&migration.behind, self.layout.units(object, covered)).await {
            Ok(true) => self.apply(object, change, IfAbsent::Create).await.map(|_| None),
            Err(error) if migration.is_still_needed().await? => Err(error),
            _ => Ok(None),
        }
    }

    /// Makes an object independent of the migration's source, if there is one, in the head and in every snapshot.
    pub async fn copy_from_source(&self, object: u64, scope: CopyScope) -> Result<()> {
        let Some(migration) = self.migration().filter(|it| !it.is_copied(object)) else { return Ok(()) };
        let copy = async {
            self.check_readable()?;
            match self.copy_history(&migration, object, scope).await {
                Err(error) if migration.is_still_needed().await? => Err(error),
                _ => Ok(()),
            }
        };
        Box::pin(self.copy_ups.share(object, copy)).await
    }

    /// Keeps the source from showing through in a range that the image has lost to a shrink, and is about to get back.
    pub async fn hide_source(&self, object: u64, part: Range<u64>) -> Result<()> {
        let _held = self.hold_object(object).await;
        self.copy_from_source(object, CopyScope::SourceAndParent).await?;
        let Some(migration) = self.migration() else { return Ok(()) };
        let source = Parent::of_source(migration.source.image.clone(), migration.plan.overlap);
        if any_data(&source, self.layout.units(object, part.end).filter(|unit| unit.end > self.size.get())).await? {
            self.apply(object, Change::Truncate(part.start), IfAbsent::Create).await?;
        }
        Ok(())
    }

    async fn copy_history(&self, migration: &Migration, object: u64, scope: CopyScope) -> Result<()> {
        let Migration { data, plan, behind, keeps_later_snapshot, source, .. } = migration;
        self.wait_for_lease().await?;
        // librbd marks some maps after the last step, and may have died before.
        let is_unmarked = self.map().is_some_and(|map| map.may_lack(object));
        if data.has_seen(object, plan.last_snapshot()).await? && !(is_unmarked && self.objects.exists(object).await?) {
            migration.note_copied(object);
            return Ok(());
        }
        // Only a later snapshot needs what a shrink is cutting off. One that has ended has copied that already.
        let head_size = if *keeps_later_snapshot { behind.overlap } else { behind.overlap.min(self.geometry().size) };
        let revisions = source.revisions(plan).await?;
        let history = history(revisions, self.layout, object, head_size).await?;
        let footprints = || history.iter().flatten();
        let has_objects = footprints().any(Footprint::has_objects);
        let is_inherited = footprints().any(|footprint| footprint.over_parent > 0);
        let is_optional = !has_objects && self.parent.borrow().is_some();
        // One that exists may have been begun for a write.
        if scope == CopyScope::Source && is_optional && is_inherited && !self.objects.exists(object).await? {
            return Ok(());
        }
        if has_objects || is_inherited {
            let _room = self.copy_ups.take_room(self.layout.object_bytes()).await;
            self.take_steps(migration, object, revisions.iter().zip(&history), is_optional).await?;
        }
        migration.note_copied(object);
        Ok(())
    }

    /// The migration may end in the middle of a copy that `is_optional`, and nobody would finish that. So there all maps
    /// are marked before the first step. Its data is the parent's, which is the same in every revision.
    async fn take_steps(
        &self,
        migration: &Migration,
        object: u64,
        history: impl Iterator<Item = (&SourceRevision, &Option<Footprint>)>,
        is_optional: bool,
    ) -> Result<()> {
        let (mut content, mut before, mut is_written) = (None, SnapContext::default(), false);
        let (mut progress, mut steps) = (CopyProgress::NotBegun, Vec::new());
        for (revision, footprint) in history {
            let mut changes = Vec::new();
            if let Some(footprint) = footprint {
                let next = self.read_revision(revision, object, footprint, &content).await?;
                changes = difference(&content, &next);
                content = next;
            }
            // An object that only removed snapshots have is not created. It may have been here and gone, and then the
            // OSD can remember the snapshots that it had seen, and refuse the step that removes it again.
            if progress == CopyProgress::Skipped || (progress == CopyProgress::NotBegun && content.is_some()) {
                if !migration.will_keep(revision.id).await? {
                    (changes, progress) = (Vec::new(), CopyProgress::Skipped);
                } else {
                    if progress == CopyProgress::Skipped {
                        changes = replacement(&content);
                    }
                    progress = if content.is_some() { CopyProgress::Begun } else { CopyProgress::NotBegun };
                }
            }
            if !changes.is_empty() && !migration.is_still_needed().await? {
                return Ok(());
            }
            is_written |= !changes.is_empty();
            // Each map is marked no sooner than it must be: librbd reads what the head's says is there, finished or not.
            let holders = if revision.id == HEAD { before.sequence + 1..=HEAD } else { revision.id..=revision.id };
            let head = (revision.id == HEAD && !is_optional).then_some((&HEAD, self.size.get()));
            for (&id, size) in migration.sizes.range(holders).map(|(id, size)| (id, *size)).chain(head) {
                match self.map().filter(|_| object < self.layout.object_count(size)) {
                    Some(_) if content.is_some() => self.mark_copied(object, id, is_written).await?,
                    // It may have been made between two steps, and a removal is a change too.
                    Some(map) if is_written && id != HEAD => {
                        map.mark_in_snapshot(id, object, ObjectState::Written, Some(ObjectState::Unchanged)).await?
                    }
                    _ => {}
                }
                is_written = false;
            }
            if !changes.is_empty() {
                steps.push((before.clone(), changes));
            }
            if revision.id == HEAD && !steps.is_empty() {
                // An earlier copy may have marked what a shrink now cuts off.
                let is_pending = |state| is_optional || (content.is_none() && state != ObjectState::Absent);
                if let Some(map) = self.map().filter(|map| map.state(object).is_some_and(is_pending)) {
                    map.set(object, ObjectState::Pending).await?;
                }
            }
            if revision.id == HEAD || !is_optional {
                for (before, changes) in steps.drain(..) {
                    self.wait_for_lease().await?;
                    migration.data.take_step(object, &before, changes).await?;
                }
            }
            before.sequence = revision.id;
            if migration.sizes.contains_key(&revision.id) {
                before.ids.insert(0, revision.id);
            }
        }
        if is_optional && content.is_some() && object < self.layout.object_count(self.size.get()) {
            self.mark_copied(object, HEAD, true).await?;
        }
        Ok(())
    }

    /// What the object is to hold in a revision, after it has held `previous`.
    async fn read_revision(
        &self,
        revision: &SourceRevision,
        object: u64,
        footprint: &Footprint,
        previous: &Content,
    ) -> Result<Content> {
        let reads =
            self.layout.units(object, footprint.stored).map(async |unit| revision.image.read_stored(&unit).await);
        let data = concat(finish_all(reads).await?);
        Ok(match used_bytes(&data).max(footprint.written) {
            // An empty object hides the parent.
            0 => (footprint.over_parent > 0).then(|| data.slice(..0)),
            // It gets shorter only where the source has.
            used => Some(data.slice(..data.len().min(previous.as_ref().map_or(0, |it| it.len())).max(used as usize))),
        })
    }

    async fn mark_copied(&self, object: u64, snapshot: u64, is_written: bool) -> Result<()> {
        let Some(map) = self.map() else { return Ok(()) };
        let is_written = is_written || map.diff_base().is_none();
        let state = if is_written { ObjectState::Written } else { ObjectState::Unchanged };
        match map.state(object) {
            // A map that was made between two steps calls the object unchanged.
            _ if snapshot != HEAD => {
                map.mark_in_snapshot(snapshot, object, state, (!is_written).then_some(ObjectState::Absent)).await
            }
            Some(ObjectState::Written | ObjectState::Unchanged) if !is_written => Ok(()),
            // A change was on its way, and may have been made.
            Some(ObjectState::Pending) => map.set(object, ObjectState::Written).await,
            _ => map.set(object, state).await,
        }
    }
}
