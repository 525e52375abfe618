//! `rbd flatten`.

use nix::errno::Errno;

use super::JobContext;
use crate::disk::LUKS_CLONE;
use crate::rbd::format::{Features, Job, MutableMetadata};
use crate::support::error::{Context, Result, bail};

/// Half of what the image copies up at a time, so that writes find room too.
pub(super) const COPIES_AT_ONCE: usize = 4;

impl JobContext {
    pub(super) async fn flatten(&self) -> Result<()> {
        let (image, Some((_, overlap))) = (&self.image, self.metadata().parent) else {
            bail!(Invalid, "the image has no parent");
        };
        image.check_readable()?;
        if self.lacks_key_for(LUKS_CLONE).await? {
            // The client then takes the lock, and uses its own keys.
            return Err(Errno::EOPNOTSUPP).context(|| "the clone is encrypted, and we have no key");
        }
        self.queues.has_shrink_failed.set(false);
        let copy = async |object: u64| match image.shrinking_to.get() {
            Some(size) if object >= image.layout.object_count(size) => Ok(()),
            _ => image.fill_from_parent(object).await,
        };
        self.for_each_object(image.layout.object_count(overlap), COPIES_AT_ONCE, copy).await?;
        self.with_header(self.detach()).await
    }

    /// Only this is in the journal. The copies change no content, and the journal could not be trimmed during them.
    async fn detach(&self) -> Result<()> {
        let MutableMetadata { parent: Some((parent, _)), features, .. } = self.metadata() else { return Ok(()) };
        if self.queues.has_shrink_failed.get() {
            return Err(Errno::ERESTART.into());
        }
        // In a replay this has been done, before the job was recorded.
        if let Some(encryption) = self.image.encryption.as_ref().filter(|_| self.host.is_some()) {
            encryption.finish_flatten(&*self.image).await?;
        }
        let header = self.header();
        // Without deep-flatten the snapshots keep the parent, and the last of them detaches it.
        let is_last = features.has(Features::DEEP_FLATTEN) || !header.snapshots().await?.iter().any(|it| it.has_parent);
        let blocked = self.block().await?;
        let detach = async || {
            if is_last {
                header.detach_from(&parent).await?;
            }
            header.remove_parent().await
        };
        self.unblock_after(blocked, self.recorded(&Job::Flatten, detach)).await?;
        self.tidy_parent(is_last.then_some(parent)).await;
        Ok(())
    }
}
