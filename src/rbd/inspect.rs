//! Finds out, without opening an image, whether anybody has used it.

use super::format::{Features, HEAD, Header, JournalHeader, MapObject, Message, ObjectState};
use super::io::open_objects;
use crate::disk::any_exists;
use crate::support::error::Result;

/// Why an image may have somebody's data.
#[derive(Clone, Copy)]
pub enum Usage {
    /// A client has it open.
    Open,
    /// It has snapshots.
    Snapshots,
    /// It is a clone.
    Clone,
    /// It has a feature with which data can be elsewhere than in its objects.
    Elsewhere,
    /// It has objects.
    Data,
}

/// `None` means that the image is as good as new.
pub async fn usage(header: &Header) -> Result<Option<Usage>> {
    // This comes first: a client may have writes in its cache, and one that has left has stored them.
    if header.notify(Message::PING).await?.watchers().next().is_some() {
        return Ok(Some(Usage::Open));
    }
    let metadata = header.mutable_metadata(HEAD).await?;
    if !metadata.snapshots.ids.is_empty() {
        return Ok(Some(Usage::Snapshots));
    }
    if metadata.parent.is_some() {
        return Ok(Some(Usage::Clone));
    }
    let has_entries = metadata.features.has(Features::JOURNALING) && !JournalHeader::new(header)?.is_unused().await?;
    if has_entries || metadata.features.check_writable().is_err() {
        return Ok(Some(Usage::Elsewhere));
    }
    let (layout, objects) = open_objects(header, HEAD, &metadata).await?;
    let count = layout.object_count(metadata.size);
    let has_data = if metadata.features.has(Features::OBJECT_MAP) && !metadata.map_invalid {
        let states = MapObject::new(header, HEAD)?.load().await?;
        (0..count).any(|object| states.get(object) != Some(ObjectState::Absent))
    } else {
        any_exists(&*objects, count).await?
    };
    Ok(has_data.then_some(Usage::Data))
}
