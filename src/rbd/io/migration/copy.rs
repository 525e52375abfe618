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

impl Image {
    /// Changes an object of a migrating image. It gives the change back if the image is not, or no longer, migrating.
    pub(in crate::rbd::io) async fn change_migrating(&self, object: u64, change: Change) -> Result<Option<Change>> {
        self.copy_from_source(object, CopyScope::SourceAndParent).await?;
        let Some(migration) = self.migration() else { return Ok(Some(change)) };
        // An object that is still absent reads as zeros, and one that went would let the source show through again.
        let is_covering = self.layout.bytes_below(object, migration.plan.overlap) > 0;
        let (change, if_absent) = match change {
            Change::Write(_) | Change::Provision(_) => (change, IfAbsent::Create),
            _ if self.exists(object) == Some(false) => return Ok(None),
            Change::Remove if is_covering => (Change::Truncate(0), IfAbsent::Skip),
            _ => (change, IfAbsent::Skip),
        };
        self.apply(object, change, if_absent).await.map(|_| None)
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
        for unit in self.layout.units(object, part.end).filter(|unit| unit.end > self.size.get()) {
            if source.has_data(&unit).await? {
                return self.apply(object, Change::Truncate(part.start), IfAbsent::Create).await.map(drop);
            }
        }
        Ok(())
    }

    async fn copy_history(&self, migration: &Migration, object: u64, scope: CopyScope) -> Result<()> {
        let Migration { data, plan, sizes, source, .. } = migration;
        self.wait_for_lease().await?;
        // librbd marks some maps after the last step, and may have died before.
        let is_unmarked = self.map().is_some_and(|map| map.may_lack(object));
        if data.has_seen(object, plan.last_snapshot()).await? && !(is_unmarked && self.objects.exists(object).await?) {
            migration.note_copied(object);
            return Ok(());
        }
        // The source's head is what the first of the later snapshots has.
        let first_later = sizes.range(plan.last_snapshot() + 1..).next();
        let head_size = first_later.map_or(self.geometry().size, |(_, size)| *size).min(plan.overlap);
        let revisions = source.revisions(plan).await?;
        let history = history(revisions, self.layout, object, head_size).await?;
        let footprints = || history.iter().flatten();
        let has_objects = footprints().any(Footprint::has_objects);
        let is_inherited = footprints().any(|footprint| footprint.over_parent > 0);
        // One that exists may have been begun for a write.
        let may_stay_absent = scope == CopyScope::Source && !has_objects && self.parent.borrow().is_some();
        if may_stay_absent && is_inherited && !self.objects.exists(object).await? {
            return Ok(());
        }
        if has_objects || is_inherited {
            let _room = self.copy_ups.take_room().await;
            self.take_steps(migration, object, revisions.iter().zip(&history)).await?;
        }
        migration.note_copied(object);
        Ok(())
    }

    async fn take_steps(
        &self,
        migration: &Migration,
        object: u64,
        history: impl Iterator<Item = (&SourceRevision, &Option<Footprint>)>,
    ) -> Result<()> {
        let (mut content, mut before, mut is_written) = (None, SnapContext::default(), false);
        let mut progress = CopyProgress::NotBegun;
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
            let head = (revision.id == HEAD).then_some((&HEAD, self.size.get()));
            for (&id, size) in migration.sizes.range(holders).map(|(id, size)| (id, *size)).chain(head) {
                if content.is_some() && object < self.layout.object_count(size) {
                    self.mark_copied(object, id, is_written).await?;
                }
                is_written = false;
            }
            if !changes.is_empty() {
                self.wait_for_lease().await?;
                migration.data.take_step(object, &before, changes).await?;
            }
            before.sequence = revision.id;
            if migration.sizes.contains_key(&revision.id) {
                before.ids.insert(0, revision.id);
            }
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
            _ if snapshot != HEAD => map.mark_in_snapshot(snapshot, object, state).await,
            Some(ObjectState::Written | ObjectState::Unchanged) if !is_written => Ok(()),
            _ => map.set(object, state).await,
        }
    }
}
