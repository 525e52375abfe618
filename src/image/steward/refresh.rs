//! Following the header: reading it again, watching it again, and loading the object map that it describes.

use tracing::{info, warn};

use super::{Steward, check_supported};
use crate::disk::{Event, Sharing};
use crate::error::{Context, Kind, Result, bail};
use crate::image::object_map::ObjectMap;
use crate::store::rbd::{Features, HEAD, MapObject, Message};

impl Steward {
    /// Registers a new watch. Until then peers take us for dead, so nothing cached can be vouched for.
    pub(super) async fn rewatch(&mut self) -> Result<()> {
        self.upstream.send(Event::Pause).await?;
        self.announce_sharing().await?;
        if let Some(lost) = self.registration.take() {
            self.watch.unregister(lost).await?;
        }
        let Some(registration) = self.watch.register().await.unless(Kind::NotFound)? else {
            bail!(Fenced, "the image was removed");
        };
        self.registration = Some(registration);
        self.stale = true;
        self.relock().await?;
        self.watch_lost = false;
        info!("the image's header is watched again");
        Ok(())
    }

    /// Reads the header if it may have changed. Whoever changed it is answered only when no write of ours that knew
    /// the old one is still in flight.
    pub(super) async fn refresh(&mut self) -> Result<()> {
        if self.stale {
            let Some(revision) = self.header.revision(self.snapshot).await.unless(Kind::NotFound)? else {
                bail!(Fenced, "the {} was removed", if self.snapshot == HEAD { "image" } else { "snapshot" });
            };
            if self.snapshot == HEAD && revision.snapshots != self.revision.snapshots {
                self.data.preserve(&revision.snapshots)?;
            }
            if revision != self.revision {
                (self.unsettled, self.map_ready) = (true, false);
                self.tenure.try_soon();
            }
            self.image.unreadable.replace(check_supported(&revision, true).err());
            self.revision = revision;
            if self.image.size.replace(self.revision.size) != self.revision.size {
                self.upstream.send(Event::Resized).await?;
            } else if self.sharing != Sharing::Exclusive {
                // A rollback changes the data and nothing else.
                self.upstream.send(Event::Invalidate).await?;
            }
            self.stale = false;
        }
        if self.unsettled {
            self.upstream.send(Event::Drain).await?;
            self.unsettled = false;
        }
        self.awaiting_refresh.drain(..).for_each(|notification| self.watch.acknowledge(&notification, &[]));
        Ok(())
    }

    /// Loads the map of a snapshot, or of the head once we own its lock. Writes are paused and drained meanwhile.
    pub(super) async fn load_map(&mut self) -> Result<()> {
        if self.map_ready {
            return Ok(());
        }
        self.image.map.take();
        let (features, owner) = (self.revision.features, self.role.owns_lock.get());
        if features.has(Features::OBJECT_MAP) && (owner || self.snapshot != HEAD) {
            let stored = MapObject::new(&self.header, self.snapshot)?;
            if owner {
                stored.lock().await.context(|| "cannot lock the object map")?;
            }
            let needed = self.image.layout.object_count(self.revision.size);
            let loaded = stored.load().await.unless(Kind::NotFound).unless(Kind::Invalid);
            match loaded.context(|| "cannot load the object map")?.flatten().filter(|states| states.count() >= needed) {
                Some(states) => {
                    drop(self.image.map.replace(Some(ObjectMap::new(stored, states, !self.revision.map_invalid))))
                }
                None if owner => self.give_up_map().await?,
                None => {}
            }
        }
        self.map_ready = true;
        Ok(())
    }

    /// Tells everybody not to believe a map that we cannot keep up to date.
    async fn give_up_map(&mut self) -> Result<()> {
        warn!("the object map is missing or damaged, and is not used; `rbd object-map rebuild` mends it");
        self.header.invalidate_map(self.revision.features).await?;
        self.revision.map_invalid = true;
        self.header.notify(Message::HeaderUpdate).await.map(drop)
    }
}
