//! Growing the image for another client.
//!
//! This is the one job that we do ourselves. If we lent the lock instead, the kernel could not resize the device until
//! its waiting writes had the lock back, by when `rbd resize` has returned and the caller is growing the file system.

use nix::errno::Errno;
use tokio::task::spawn_local;
use tracing::warn;

use super::Steward;
use crate::rbd::format::{Answer, Features, Message};
use crate::support::error::Result;
use crate::support::limits::{IMAGE_BYTES_MAX, MAPPED_OBJECTS_MAX};

impl Steward {
    pub(super) async fn grow(&mut self) -> Result<()> {
        while let Some(&(size, request)) = self.growths.front() {
            let answer = self.grow_to(size).await?;
            self.growths.pop_front();
            let (header, followed) = (self.presence.header.clone(), self.followed.clone());
            spawn_local(async move {
                followed.await;
                for message in [Message::HeaderUpdate, Message::Complete(request, answer)] {
                    if let Err(error) = header.notify(message).await {
                        warn!("{error}");
                    }
                }
            });
        }
        Ok(())
    }

    async fn grow_to(&mut self, size: u64) -> Result<Answer> {
        if !self.presence.owns_lock.get() || size < self.revision.size {
            return Ok(Answer::No(Errno::ERESTART));
        }
        let objects = self.image.layout.object_count(size);
        if size > IMAGE_BYTES_MAX || (self.revision.features.has(Features::OBJECT_MAP) && objects > MAPPED_OBJECTS_MAX)
        {
            return Ok(Answer::No(Errno::EINVAL));
        }
        self.presence.lease.wait().await?;
        // The map first: one that is too long is valid, and one that is too short is not.
        self.load_map().await?;
        if let Some(map) = self.image.map().filter(|map| map.count() < objects) {
            map.lengthen(objects).await?;
        }
        self.stale = true;
        self.presence.header.set_size(size).await?;
        self.refresh().await?;
        Ok(Answer::Yes)
    }
}
