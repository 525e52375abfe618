//! Following the header: telling the cache what has changed, and loading the object map that it describes.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::oneshot;
use tokio::task::spawn_local;
use tokio::time::{Instant, timeout};
use tracing::warn;

use super::Steward;
use crate::disk::{Event, Sharing};
use crate::rbd::object_map::ObjectMap;
use crate::support::error::{Context, Result};

use crate::rbd::format::{Features, HEAD, MapObject, Message};

/// How long a client that has resized the image waits for our device to follow. It gives up by itself after 5 s.
const FOLLOW_TIME_MAX: Duration = Duration::from_secs(3);

impl Steward {
    /// Reads the header if it may have changed. Whoever changed it is answered only when no write of ours that knew
    /// the old one is still in flight.
    pub(super) async fn refresh(&mut self) -> Result<()> {
        if self.stale {
            let revision = self.presence.read_header().await?;
            if revision != self.revision {
                (self.unsettled, self.map_ready) = (true, false);
                self.tenure.try_soon(Instant::now());
            }
            if std::mem::replace(&mut self.revision, revision).size != self.revision.size {
                let (follower, followed) = oneshot::channel();
                self.followed = followed.map(drop).boxed_local().shared();
                self.upstream.send(Event::Resized(follower)).await?;
            } else if self.sharing != Sharing::Exclusive {
                // A rollback changes the data and nothing else.
                self.upstream.send(Event::Invalidate).await?;
            }
            self.stale = false;
            self.image.refreshed.notify_one();
        }
        if self.unsettled {
            self.upstream.send(Event::Drain).await?;
            self.unsettled = false;
        }
        self.answer_updates();
        Ok(())
    }

    /// Answers those who changed the header, once the device has its size: callers grow a file system without waiting.
    /// The kernel may first wait for writes that wait for us, so this does not.
    pub(super) fn answer_updates(&mut self) {
        for notification in self.awaiting_refresh.drain(..) {
            let watch = self.presence.watch.clone();
            spawn_local(
                timeout(FOLLOW_TIME_MAX, self.followed.clone()).map(move |_| watch.acknowledge(&notification, &[])),
            );
        }
    }

    /// Loads the map of a snapshot, or of the head once we own its lock. Writes are paused and drained meanwhile.
    pub(super) async fn load_map(&mut self) -> Result<()> {
        if self.map_ready {
            return Ok(());
        }
        self.image.map.take();
        let (header, layout) = (&self.presence.header, self.image.layout);
        if self.presence.snapshot != HEAD {
            let map = ObjectMap::of_snapshot(header, self.presence.snapshot, &self.revision, layout).await?;
            self.image.map.replace(map);
        } else if self.presence.owns_lock.get() && self.revision.features.has(Features::OBJECT_MAP) {
            MapObject::new(header, HEAD)?.lock().await.context(|| "cannot lock the object map")?;
            match ObjectMap::load(header, HEAD, &self.revision, layout).await? {
                Some(map) => drop(self.image.map.replace(Some(map))),
                None => self.give_up_map().await?,
            }
        }
        self.map_ready = true;
        Ok(())
    }

    /// Tells everybody not to believe a map that we cannot keep up to date.
    async fn give_up_map(&mut self) -> Result<()> {
        warn!("the object map is missing or damaged, and is not used; `rbd object-map rebuild` mends it");
        // A copy-up would have to be recorded in the maps of a clone's snapshots too.
        let snapshots = self.revision.snapshots.ids.iter().filter(|_| self.revision.parent.is_some());
        for snapshot in snapshots.chain([&HEAD]) {
            self.presence.header.invalidate_map(*snapshot, self.revision.features).await?;
        }
        self.revision.map_invalid = true;
        self.presence.header.notify(Message::HeaderUpdate).await.map(drop)
    }
}
