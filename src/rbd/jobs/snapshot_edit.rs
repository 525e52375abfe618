//! `rbd snap rename`, `protect`, `unprotect` and `rollback`. They come to the lock's owner only with a journal.

use bytes::Bytes;
use nix::errno::Errno;

use super::JobContext;
use super::context::OBJECTS_AT_ONCE;
use crate::rbd::format::{Features, HEAD, Job, Protection, SnapshotName, SnapshotRecord};
use crate::support::error::{Context, Kind, Result, bail};

impl JobContext {
    pub(super) async fn snapshot_named(&self, name: &SnapshotName) -> Result<SnapshotRecord> {
        self.header().find_snapshot(name).await?.map_or_else(|| bail!(NotFound, "no such snapshot"), Ok)
    }

    pub(super) async fn rename_snapshot(&self, id: u64, name: &Bytes) -> Result<()> {
        let header = self.header();
        let job = Job::RenameSnapshot { id, name: name.clone(), old_name: header.snapshot(id).await?.name.name };
        if header.find_snapshot(&SnapshotName::of_user(name.clone())).await?.is_some() {
            bail!(Exists, "the image has a snapshot of that name");
        }
        // The name can be taken only by an attempt of ours that has timed out.
        self.recorded(&job, async || header.rename_snapshot(id, name).await.unless(Kind::Exists).map(drop)).await
    }

    pub(super) async fn protect(&self, name: &SnapshotName) -> Result<()> {
        if !self.metadata().features.has(Features::LAYERING) {
            return Err(Errno::ENOSYS).context(|| "it needs the layering feature");
        }
        let SnapshotRecord { id, protection, .. } = self.snapshot_named(name).await?;
        if protection == Protection::Protected {
            bail!(Busy, "it is protected already");
        }
        let protect = async || self.header().set_protection(id, Protection::Protected).await;
        self.recorded(&Job::Protect(name.clone()), protect).await
    }

    pub(super) async fn unprotect(&self, name: &SnapshotName) -> Result<()> {
        let (header, SnapshotRecord { id, protection, .. }) = (self.header(), self.snapshot_named(name).await?);
        if protection == Protection::Unprotected {
            bail!(Invalid, "it is not protected");
        }
        let check_childless = async || match header.has_format_1_children(id).await? {
            true => bail!(Busy, "it has clones; see `rbd children`"),
            false => Ok(()),
        };
        check_childless().await?;
        let unprotect = async || {
            // A clone that is made from now on sees this, and undoes itself.
            header.set_protection(id, Protection::Unprotecting).await?;
            let childless = check_childless().await;
            let protection = if childless.is_ok() { Protection::Unprotected } else { Protection::Protected };
            header.set_protection(id, protection).await.and(childless)
        };
        self.recorded(&Job::Unprotect(name.clone()), unprotect).await
    }

    /// Finishes a rollback that librbd has died in. No peer can ask for one, so no write runs beside it.
    pub(super) async fn roll_back(&self, name: &SnapshotName) -> Result<()> {
        let (SnapshotRecord { id, size, .. }, features) = (self.snapshot_named(name).await?, self.metadata().features);
        let is_mapped = features.has(Features::OBJECT_MAP);
        if is_mapped {
            self.unblock_after(self.block().await?, self.header().invalidate_map(HEAD, features)).await?;
        }
        self.set_size(size).await?;
        let roll_back = async |object: u64| self.session.data.roll_back(object, id).await;
        self.for_each_object(self.image.layout.object_count(size), OBJECTS_AT_ONCE, roll_back).await?;
        if is_mapped {
            self.correct_map().await?;
            self.validate_map().await?;
        }
        Ok(())
    }
}
