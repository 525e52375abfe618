//! Reading the header, and making the image's I/O follow it.

use std::rc::Rc;

use tracing::warn;

use super::HeaderSession;
use crate::rbd::format::{Features, HEAD, Header, JournalHeader, MapObject, Message, MutableMetadata};
use crate::rbd::io::{Blocked, Image, ObjectMap};
use crate::support::error::{Context, Kind, Result, bail};

/// Adds the feature `non-primary` to an image that is mirrored by its journal, which has that only in its tags.
pub async fn note_demotion(header: &Header, metadata: &mut MutableMetadata) -> Result<()> {
    if metadata.features.has(Features::JOURNALING) {
        // A journal that is missing or damaged is reported when it is opened.
        let is_primary = JournalHeader::new(header)?.is_primary().await.unless(Kind::NotFound).unless(Kind::Invalid)?;
        if is_primary.flatten() == Some(false) {
            metadata.features = metadata.features.with(Features::NON_PRIMARY);
        }
    }
    Ok(())
}

impl HeaderSession {
    fn open_image(&self) -> Result<Rc<Image>> {
        self.image.upgrade().map_or_else(|| bail!(Fenced, "the image is closed"), Ok)
    }

    /// Reads the header, and makes I/O from now on follow its snapshots, size and parent.
    pub async fn read_header(&self) -> Result<MutableMetadata> {
        let (_reading, image) = (self.reading.lock().await, self.open_image()?);
        let Some(mut metadata) = self.header.mutable_metadata(self.snapshot).await.unless(Kind::NotFound)? else {
            bail!(Fenced, "the {} was removed", if self.snapshot == HEAD { "image" } else { "snapshot" });
        };
        if self.snapshot == HEAD {
            self.data.preserve(&metadata.snapshots)?;
        }
        if !image.read_only && image.journal().is_none() {
            note_demotion(&self.header, &mut metadata).await?;
        }
        if !image.read_only && !self.header.is_format_1() {
            image.find_mirror_snapshots(&self.header, &metadata.snapshots).await?;
        }
        let had_map = self.metadata.borrow().features.has(Features::OBJECT_MAP);
        if metadata.features.has(Features::OBJECT_MAP) && !had_map && !image.read_only && !self.lease.is_valid() {
            // It was built while we were away, and the writes that have waited for us will not be in it.
            self.header.invalidate_map(HEAD, metadata.features).await?;
        }

        let readable = match image.follow_ancestors(&self.header, &self.data, self.snapshot, &metadata).await {
            Err(error) if matches!(error.kind(), Kind::Fenced | Kind::TimedOut | Kind::Io) => return Err(error),
            followed => followed,
        };
        image.unreadable.replace(metadata.check_supported(true).and(readable).err());
        image.size.set(metadata.size);
        self.metadata.replace(metadata.clone());
        self.note_journal(&image);
        if self.lacks_lock(&metadata) && !self.is_lockless.replace(true) && self.lease.is_valid() {
            // We may be cut off before the header's time is first read. Any later time is then another client's.
            self.watchers.note_modified(Some(0), self.header.cluster());
        }
        Ok(metadata)
    }

    /// Keeps reads from objects that may be behind the journal. It is called when that has been opened or closed.
    pub fn note_journal(&self, image: &Image) {
        let metadata = self.metadata.borrow();
        let may_replay = metadata.features.has(Features::JOURNALING) && metadata.check_supported(false).is_ok();
        image.awaits_replay.set(may_replay && !image.read_only && image.journal().is_none());
    }

    /// Loads the map of a snapshot, or of the head once we own its lock, for the header as last read.
    pub async fn load_map(&self, _: &Blocked<'_>) -> Result<()> {
        let (image, header, metadata) = (self.open_image()?, &self.header, self.metadata.borrow().clone());
        self.map_metadata.take();
        // The old one stays until then, so that a job never takes a failure here for an image without a map.
        let map = if self.snapshot != HEAD {
            ObjectMap::of_snapshot(header, self.snapshot, &metadata, image.layout).await?
        } else if self.is_owner.get() && metadata.features.has(Features::OBJECT_MAP) {
            if image.map().is_none() {
                MapObject::new(header, HEAD)?.lock().await.context(|| "cannot lock the object map")?;
            }
            let map = ObjectMap::load(header, HEAD, &metadata, image.layout).await?;
            if map.is_none() {
                self.invalidate_map(&metadata).await?;
            }
            map
        } else {
            None
        };
        image.map.replace(map);
        self.map_metadata.replace(Some(metadata));
        Ok(())
    }

    /// Tells everybody not to believe a map that we cannot keep up to date.
    async fn invalidate_map(&self, metadata: &MutableMetadata) -> Result<()> {
        warn!("the object map is missing or damaged, and is not used; `rbd object-map rebuild` mends it");
        // A copy-up would have to be recorded in the maps of the snapshots too.
        let snapshots = metadata.snapshots.ids.iter().filter(|_| metadata.inherits());
        for snapshot in snapshots.chain([&HEAD]) {
            self.header.invalidate_map(*snapshot, metadata.features).await?;
        }
        self.header.notify(Message::HeaderUpdate).await.map(drop)
    }
}
