//! Grows the image for another client.
//!
//! This is the one job that we do for a peer. If we lent the lock instead, the kernel could not resize the device until
//! its waiting writes had the lock back. By then `rbd resize` has returned, and the caller is growing the file system.

use nix::errno::Errno;

use crate::rbd::format::{Answer, Features, MutableMetadata};
use crate::rbd::io::Image;
use crate::rbd::lock::HeaderSession;
use crate::support::error::Result;
use crate::support::limits::{IMAGE_BYTES_MAX, MAPPED_OBJECTS_MAX};

/// Gives the answer for that client. The object map must be loaded, and the header must be read again afterwards.
pub async fn grow(session: &HeaderSession, image: &Image, metadata: &MutableMetadata, size: u64) -> Result<Answer> {
    if !session.is_owner.get() || size < metadata.size {
        return Ok(Answer::No(Errno::ERESTART));
    }
    let objects = image.layout.object_count(size);
    if size > IMAGE_BYTES_MAX || (metadata.features.has(Features::OBJECT_MAP) && objects > MAPPED_OBJECTS_MAX) {
        return Ok(Answer::No(Errno::EINVAL));
    }
    session.lease.wait().await?;
    // The map first: one that is too long is valid, and one that is too short is not.
    if let Some(map) = image.map().filter(|map| map.count() < objects) {
        map.lengthen(objects).await?;
    }
    session.header.set_size(size).await.map(|()| Answer::Yes)
}
