//! `rbd resize`, both ways.

use nix::errno::Errno;

use super::JobContext;
use super::context::OBJECTS_AT_ONCE;
use crate::disk::{LUKS, LUKS_CLONE};
use crate::rbd::format::{Features, HEAD, Job, MapObject};
use crate::support::error::{Context, Result, bail};
use crate::support::limits::{IMAGE_BYTES_MAX, MAPPED_OBJECTS_MAX};

impl JobContext {
    pub(super) async fn resize(&self, asked: u64, may_shrink: bool) -> Result<()> {
        // The journal has the size of the image itself.
        let encryption = self.image.encryption.as_ref().filter(|_| self.host.is_some());
        let size = encryption.map_or(asked, |encryption| encryption.size_for_resize(asked));
        let metadata = self.metadata();
        let is_mapped = metadata.features.has(Features::OBJECT_MAP);
        if size > IMAGE_BYTES_MAX || (is_mapped && self.image.layout.object_count(size) > MAPPED_OBJECTS_MAX) {
            bail!(Invalid, "the image cannot be that large");
        }
        if size < metadata.size && !may_shrink {
            bail!(Invalid, "it would shrink the image, which needs --allow-shrink");
        }
        // A client with the key means the size without the header, and can do the job itself. We go by the plain size
        // only to grow the image, and only where rbd-nbd would have the lock too.
        let is_idle = !self.image.has_changed.get() && !self.session.exclusive.get();
        if self.host.is_some() && (size < metadata.size || is_idle) {
            for magic in [LUKS, LUKS_CLONE] {
                if self.lacks_key_for(magic).await? {
                    return Err(Errno::EOPNOTSUPP).context(|| "the image is encrypted, and we have no key");
                }
            }
        }
        self.set_size(size).await
    }

    pub(super) async fn set_size(&self, size: u64) -> Result<()> {
        let (old, job) = (self.metadata().size, Job::Resize { size, may_shrink: true });
        if size >= old {
            return if size == old { Ok(()) } else { self.grow(&job, size).await };
        }
        let shrunk = self.shrink(&job, old, size).await;
        self.image.shrinking_to.set(None);
        self.queues.has_shrink_failed.update(|has| has || shrunk.is_err());
        if let (Err(_), Some(host)) = (&shrunk, &self.host) {
            host.invalidate().await;
        }
        shrunk
    }

    async fn grow(&self, job: &Job, size: u64) -> Result<()> {
        self.hide_source(size).await?;
        let (blocked, objects) = (self.block().await?, self.image.layout.object_count(size));
        let grow = async || {
            // The map first: one that is too long is valid, and one that is too short is not.
            if self.image.map().is_some_and(|map| map.count() < objects) {
                MapObject::new(self.header(), HEAD)?.resize(objects).await?;
            }
            self.header().set_size(size).await
        };
        self.unblock_after(blocked, self.recorded(job, grow)).await
    }

    /// The objects go first, so that a later growth finds zeros there.
    async fn shrink(&self, job: &Job, old: u64, size: u64) -> Result<()> {
        // A write that is in the journal before the shrink must not reach its object after it.
        let blocked = if self.image.writes_ahead() { self.block_drained().await? } else { self.block().await? };
        let layout = self.image.layout;
        let recorded = self.record_ahead(job).await?;
        self.image.shrinking_to.set(Some(size));
        drop(blocked);

        let trim = async |(object, part): (u64, std::ops::Range<u64>)| match recorded {
            Some(_) => self.until_done(async || self.image.trim_object(object, part.start).await).await,
            None => self.image.trim_object(object, part.start).await.and(self.check_cancelled()),
        };
        let total = layout.object_count(old) - layout.object_count(size);
        self.for_each(layout.objects(&(size..old)), total, 6 * OBJECTS_AT_ONCE, trim).await?;

        let cut = async || {
            self.header().set_size(size).await?;
            match self.image.map() {
                Some(_) => match MapObject::new(self.header(), HEAD)?.resize(layout.object_count(size)).await {
                    // It has marks past the old end, and stays too long.
                    Err(error) if error.errno() == Errno::ESTALE => Ok(()),
                    resized => resized,
                },
                None => Ok(()),
            }
        };
        let blocked = self.until_done(async || self.block().await).await?;
        self.unblock_after(blocked, self.until_done(cut)).await?;
        recorded.into_iter().for_each(|recorded| recorded.finish());
        Ok(())
    }
}
