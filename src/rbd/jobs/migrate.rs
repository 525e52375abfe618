//! `rbd migration execute`, and what a migration asks of a resize.

use nix::errno::Errno;

use super::JobContext;
use super::flatten::COPIES_AT_ONCE;
use crate::disk::LUKS_CLONE;
use crate::rbd::format::{HEAD, MapObject};
use crate::rbd::io::CopyScope;
use crate::support::error::{Result, bail};

impl JobContext {
    /// Copies every object. It changes no content, so the journal has no event for it. The peer records the end.
    pub(super) async fn migrate(&self) -> Result<()> {
        let image = &self.image;
        image.check_readable()?;
        let Some(migration) = image.migration() else { bail!(Invalid, "the image has no migration to execute") };
        let flattens = self.metadata().parent.is_none() && !image.ancestors().is_empty();
        // In another layout, one object can get both the source's data and its parent's.
        let copies_parent = flattens || (!image.ancestors().is_empty() && migration.source_layout() != image.layout);
        if copies_parent && self.lacks_key_for(LUKS_CLONE).await? {
            bail!(
                Invalid,
                "it copies from an encrypted clone's parent, and we have no key; map it with its passphrases"
            );
        }
        self.queues.has_shrink_failed.set(false);
        // A snapshot may be larger than the head.
        let count = image.layout.object_count(migration.source_size().await?);
        let copy = async |object: u64| {
            self.check_cancelled()?;
            let _held = image.hold_object(object).await;
            image.copy_from_source(object, CopyScope::Source).await
        };
        self.for_each(0..count, count, COPIES_AT_ONCE, copy).await?;
        // The copies have left out what a shrink was cutting off, so that must have succeeded.
        let check = async { if self.queues.has_shrink_failed.get() { Err(Errno::ERESTART.into()) } else { Ok(()) } };
        self.with_header(check).await?;
        match image.encryption.as_ref().filter(|_| flattens) {
            Some(encryption) => encryption.finish_flatten(&**image).await,
            None => Ok(()),
        }
    }

    /// Prepares a growth to `size`. A shrink does not lower a migration's overlap, so what it has cut off would return.
    pub(super) async fn hide_source(&self, size: u64) -> Result<()> {
        let (metadata, layout) = (self.metadata(), self.image.layout);
        let end = metadata.migration_plan().map_or(0, |plan| plan.overlap).min(size);
        if end <= metadata.size {
            return Ok(());
        }
        let count = layout.object_count(end);
        if self.image.map().is_some_and(|map| map.count() < count) {
            let lengthen = self.until_answered(async || MapObject::new(self.header(), HEAD)?.resize(count).await);
            self.unblock_after(self.block().await?, lengthen).await?;
        }
        let hide = async |(object, part)| self.image.hide_source(object, part).await.and(self.check_cancelled());
        let total = count - layout.object_count(metadata.size);
        self.for_each(layout.objects(&(metadata.size..end)), total, COPIES_AT_ONCE, hide).await
    }
}
