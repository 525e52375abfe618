//! Removes an image that has nothing but data: no snapshots, no parent, and no records elsewhere.

use crate::disk::{Clear, Disk};
use crate::rbd::format::{HEAD, Header, Message};
use crate::rbd::io::Image;
use crate::support::error::{Result, bail};

/// Takes the lock and removes every object. `progress` is told how many are done, and of how many.
pub async fn remove_data(header: &Header, image: &Image, progress: impl Fn(u64, u64)) -> Result<()> {
    image.wait_until_writable().await?;
    check_removable(header).await?;
    let (total, whole) = (image.layout.object_count(image.geometry().size), 0..image.layout.object_bytes());
    let objects = (0..total).inspect(|done| progress(*done, total)).map(|object| (object, whole.clone()));
    image.clear_objects(objects, Clear::Discard).await
}

/// Refuses an image that is in use, or that only `rbd rm` can remove.
pub async fn check_removable(header: &Header) -> Result<()> {
    let metadata = header.mutable_metadata(HEAD).await?;
    if !metadata.snapshots.ids.is_empty() {
        bail!(Busy, "it has snapshots; remove them with `rbd snap purge`");
    }
    let tie = match metadata.parent {
        Some(_) => Some("is a clone"),
        None if header.is_format_1() => Some("has format 1"),
        None if metadata.features.check_writable().is_err() => Some("has a feature with which we cannot write"),
        None => header.dependant().await?,
    };
    if let Some(tie) = tie {
        bail!(Unsupported, "it {tie}, so it has records that only `rbd rm` can remove");
    }
    if let Some(client) = header.notify(Message::PING).await?.other_than(header.instance()) {
        bail!(Busy, "client.{client} has it open (one that crashed counts for 30 s); see `rbd status`");
    }
    Ok(())
}
