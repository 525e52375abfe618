//! `rbd snap rm`.

use super::JobContext;
use crate::rbd::format::{
    Features, HEAD, Header, Job, MapObject, ParentSpec, Protection, SnapshotKind, SnapshotName, SnapshotRecord, States,
};
use crate::support::error::{Context, Kind, Result, bail};

/// What the first half of a removal has left to do.
pub(super) enum Retired {
    /// Nothing: the snapshot stays in the trash for its clones.
    Kept,
    /// Its records are to be deleted. It may have been the last of the image to need this parent.
    Released(Option<ParentSpec>),
}

/// The first half, which writes need not wait for: nothing refers to the snapshot afterwards, and its data goes.
pub(super) async fn retire_snapshot(header: &Header, snapshot: &SnapshotRecord) -> Result<Retired> {
    let id = snapshot.id;
    header.trash_snapshot(id).await?;
    if header.snapshot(id).await?.children > 0 && header.has_children(id).await? {
        return Ok(Retired::Kept);
    }
    let mut parent = header.mutable_metadata(id).await?.parent.map(|(parent, _)| parent);
    if parent.is_some() {
        let head_needs_it = header.mutable_metadata(HEAD).await?.parent.is_some();
        let is_needed = head_needs_it || header.snapshots().await?.iter().any(|it| it.id != id && it.has_parent);
        parent.take_if(|_| is_needed);
    }
    if let Some(parent) = &parent {
        header.detach_from(parent).await?;
    }
    if snapshot.name.kind() == SnapshotKind::Mirror {
        header.remove_mirror_state(id).await?;
    }
    header.snapshot_pool().await?.release_snapshot(id).await.unless(Kind::NotFound)?;
    Ok(Retired::Released(parent))
}

/// The second half. The caller has the lock of the head's object map, and no update of any map is in flight.
pub(super) async fn delete_snapshot(header: &Header, id: u64) -> Result<()> {
    let Some(metadata) = header.mutable_metadata(id).await.unless(Kind::NotFound)? else { return Ok(()) };
    let map = MapObject::new(header, id)?;
    if metadata.features.has(Features::FAST_DIFF) {
        // What has changed in this snapshot has now changed in the next.
        let next = metadata.snapshots.ids.iter().rfind(|other| **other > id).copied().unwrap_or(HEAD);
        let absorbed = match map.load().await.unless(Kind::NotFound).unless(Kind::Invalid)? {
            Some(Some(states)) if !metadata.map_invalid => MapObject::new(header, next)?
                .absorb(&states)
                .await
                .unless(Kind::NotFound)
                .unless(Kind::Invalid)?
                .is_some(),
            // An earlier attempt has removed it.
            Some(None) => true,
            _ => false,
        };
        if !absorbed {
            header.invalidate_map(next, metadata.features).await?;
            // A rebuild that is under way will take that flag off, so nothing may count as unchanged.
            MapObject::new(header, next)?
                .absorb(&States::default())
                .await
                .unless(Kind::NotFound)
                .unless(Kind::Invalid)?;
        }
    }
    map.remove().await?;
    header.remove_snapshot(id).await
}

impl JobContext {
    pub(super) async fn remove_snapshot(&self, name: &SnapshotName) -> Result<()> {
        let (header, snapshot) = (self.header(), self.snapshot_named(name).await?);
        if snapshot.protection == Protection::Protected {
            bail!(Busy, "it is protected");
        }
        if name.kind() == SnapshotKind::Trash && header.has_children(snapshot.id).await? {
            bail!(Busy, "it has clones; see `rbd children`");
        }
        let remove = async || {
            let Some(Retired::Released(parent)) = retire_snapshot(header, &snapshot).await.unless(Kind::NotFound)?
            else {
                return Ok(());
            };
            let delete = async || delete_snapshot(header, snapshot.id).await;
            self.unblock_after(self.image.block_changes().await, self.until_answered(delete)).await?;
            self.tidy_parent(parent).await;
            Ok(())
        };
        self.recorded(&Job::RemoveSnapshot(name.clone()), remove).await
    }
}
