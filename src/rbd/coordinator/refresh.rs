//! Following the header: telling the cache what has changed, and loading the object map that it describes.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::oneshot;
use tokio::task::spawn_local;
use tokio::time::timeout;
use tracing::info;

use super::ImageCoordinator;
use crate::disk::{Event, Sharing};
use crate::rados::Notification;
use crate::rbd::format::MutableMetadata;
use crate::rbd::jobs::DeviceResized;
use crate::rbd::lock::LockEvent;
use crate::support::error::Result;

/// How long a client that has resized the image waits for our device to follow. It gives up by itself after 5 s.
const FOLLOW_TIME_MAX: Duration = Duration::from_secs(3);

/// The header as we last read it, and what is left to do about that.
pub struct HeaderView {
    pub metadata: MutableMetadata,
    /// The header may have changed since.
    pub must_read: bool,
    /// Writes that were sent for older metadata may still be in flight.
    must_drain: bool,
    /// The metadata has changed, or the lock has, since the object map was loaded.
    pub must_load_map: bool,
    /// Ends when the layers above have followed the latest resize.
    pub device_resized: DeviceResized,
    /// Notifications to answer after the next refresh.
    pub unanswered: Vec<Notification>,
}

impl HeaderView {
    /// `metadata` was read before the watch began, so it must be read again.
    pub fn new(metadata: MutableMetadata) -> Self {
        let device_resized = async {}.boxed_local().shared();
        Self {
            metadata,
            must_read: true,
            must_drain: false,
            must_load_map: true,
            device_resized,
            unanswered: Vec::new(),
        }
    }
}

fn log_snapshots(old: &MutableMetadata, new: &MutableMetadata) {
    for (from, to, change) in [(old, new, "created"), (new, old, "removed")] {
        for id in to.snapshots.ids.iter().rev().filter(|id| !from.snapshots.ids.contains(id)) {
            info!("the snapshot with the id {id} was {change}");
        }
    }
}

impl ImageCoordinator {
    /// Reads the header if it may have changed. Whoever changed it is answered only when no write of ours that knew
    /// the old one is still in flight.
    pub(super) async fn refresh(&mut self) -> Result<()> {
        if self.header.must_read {
            let metadata = self.session.read_header().await?;
            if metadata != self.header.metadata {
                // A job of ours has followed its own change.
                if self.session.map_metadata.borrow().as_ref() != Some(&metadata) {
                    self.header.must_load_map = true;
                    if metadata.only_ends_migration(&self.header.metadata) {
                        // What is dirty will need no source, so it can stay, and writes go on.
                        drop(self.image.block_changes().await);
                    } else {
                        self.header.must_drain = true;
                    }
                }
                log_snapshots(&self.header.metadata, &metadata);
                self.tell_lock(LockEvent::MayBeFree);
            }
            if std::mem::replace(&mut self.header.metadata, metadata).size != self.header.metadata.size {
                let (follower, followed) = oneshot::channel();
                self.header.device_resized = followed.map(drop).boxed_local().shared();
                self.cache.send(Event::Resized(follower)).await?;
            } else if self.sharing != Sharing::Exclusive {
                // A rollback changes the data and nothing else.
                self.cache.send(Event::Invalidate).await?;
            }
            self.header.must_read = false;
            self.image.refreshed.notify_one();
        }
        if self.header.must_drain {
            self.cache.send(Event::Drain).await?;
            self.header.must_drain = false;
        }
        self.answer_updates();
        Ok(())
    }

    /// Answers those who changed the header, once the device has its size: callers grow a file system without waiting.
    /// The kernel may first wait for writes that wait for us, so this does not.
    pub(super) fn answer_updates(&mut self) {
        for notification in self.header.unanswered.drain(..) {
            let watch = self.session.watch.clone();
            spawn_local(
                timeout(FOLLOW_TIME_MAX, self.header.device_resized.clone())
                    .map(move |_| watch.acknowledge(&notification, &[])),
            );
        }
    }

    /// Loads the object map if it is out of date.
    pub(super) async fn load_map(&mut self) -> Result<()> {
        if self.header.must_load_map {
            self.session.load_map(&self.image.block_changes().await).await?;
            self.header.must_load_map = false;
        }
        Ok(())
    }
}
