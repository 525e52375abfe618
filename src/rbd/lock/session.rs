//! Our watch and our lock as the cluster records them.

use std::cell::{Cell, RefCell};
use std::ffi::CString;
use std::rc::{Rc, Weak};
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::sync::mpsc::UnboundedSender;
use tokio::task::spawn_local;
use tracing::info;

use super::LockNotifier;
use super::watchers::Watchers;
use crate::disk::LockRecord;
use crate::rados::{Locker, Registration, Watch};
use crate::rbd::format::{DataObjects, Features, Header, Message, MutableMetadata, Peer};
use crate::rbd::io::Image;
use crate::rbd::lease::Lease;
use crate::support::error::{Error, Result, bail};
use crate::support::log::RateLimitedLog;

pub(super) const LOCK_TAKEN: &str = "the image's lock was taken from us; unmap it and map it again";

/// What the session's tasks tell the coordinator.
pub enum SessionEvent {
    /// The header, as a renewal has just read it.
    HeaderRead(MutableMetadata),
    /// The watch was lost and is back.
    Rewatched,
    /// The lock that we have asked for is free, or else why we cannot have it.
    RequestEnded(Result<()>),
    /// The lease has ended for good.
    Fenced,
}

/// What the coordinator and the tasks beside it share.
pub struct HeaderSession {
    pub header: Header,
    pub snapshot: u64,
    pub read_only: bool,
    pub image: Weak<Image>,
    /// As last read.
    pub metadata: RefCell<MutableMetadata>,
    /// Held while the header is read and applied, so that no older reading wins.
    pub reading: Mutex<()>,
    /// The metadata that the object map was last loaded for. No change that knew an older one is in flight.
    pub map_metadata: RefCell<Option<MutableMetadata>>,
    pub data: Rc<DataObjects>,
    pub watch: Rc<dyn Watch>,
    pub notifier: Rc<LockNotifier>,
    pub lease: Rc<Lease>,
    pub events: UnboundedSender<SessionEvent>,
    /// Whether the lock is kept from other writers.
    pub exclusive: Cell<bool>,
    /// Whether we have told the other clients that we own the lock. It changes together with the cluster's record.
    pub is_owner: Cell<bool>,
    /// The header's version just after we last released the lock, if that could be read.
    pub released_version: Cell<Option<u64>>,
    pub lock_record: Option<LockRecord>,
    /// Whether we write to an image that has no lock, or did when our watch was last confirmed.
    pub is_lockless: Cell<bool>,
    pub watchers: Watchers,
    /// We may have two watches, and have missed what was sent before the new one.
    pub is_rewatching: Cell<bool>,
    pub is_fenced: Cell<bool>,
    /// Held during each operation on the watch or the lock, since the lock's cookie must name the watch.
    pub watch_state: Mutex<WatchState>,
    pub warnings: RateLimitedLog,
}

/// Our watch, and the lock that is tied to it.
#[derive(Default)]
pub struct WatchState {
    pub registration: Option<Box<dyn Registration>>,
    /// The object that it is on.
    pub object: CString,
    /// Earlier ones that have not been ended.
    pub replaced: Vec<Box<dyn Registration>>,
    /// How long the machine had been suspended when the watch began. librados does not notice more of that.
    pub time_asleep: Duration,
    pub may_not_watch: bool,
    /// The watch handle in the cookie of a lock that is ours, or may be after an operation that failed.
    pub cookie: Option<u64>,
    pub closed: bool,
}

impl HeaderSession {
    /// Whether the coordinator has ended.
    pub fn is_closed(&self) -> bool {
        self.events.is_closed()
    }

    pub fn peer(&self, state: &WatchState) -> Result<Peer> {
        let Some(registration) = &state.registration else { bail!(Io, "the image's header is not being watched") };
        Ok(Peer { instance: self.header.instance(), handle: registration.handle() })
    }

    /// Who we are to the other clients.
    pub async fn me(&self) -> Result<Peer> {
        self.peer(&*self.watch_state.lock().await)
    }

    /// Whether only our watch keeps other writers away.
    pub fn lacks_lock(&self, metadata: &MutableMetadata) -> bool {
        !self.read_only && !metadata.features.has(Features::EXCLUSIVE_LOCK)
    }

    /// Takes the lock if it is free, and tells the others.
    pub async fn try_lock(&self) -> Result<bool> {
        self.take_lock(async |handle| self.header.try_lock(handle).await).await
    }

    /// Takes the lock if this dead client still has it, and tells the others.
    pub async fn take_over_lock(&self, locker: &Locker) -> Result<bool> {
        self.take_lock(async |handle| self.header.take_over_lock(locker, handle).await).await
    }

    async fn take_lock(&self, attempt: impl AsyncFnOnce(u64) -> Result<bool>) -> Result<bool> {
        let mut state = self.watch_state.lock().await;
        let me = self.peer(&state)?;
        state.cookie = Some(me.handle);
        if attempt(me.handle).await? {
            self.record_lock(true);
            self.is_owner.set(true);
            info!("acquired the image's lock");
            self.notifier.announce(Message::AcquiredLock(me));
        } else {
            state.cookie = None;
        }
        Ok(self.is_owner.get())
    }

    /// A failure only makes the next worker stricter, or leaves it one proof fewer.
    fn record_lock(&self, is_held: bool) {
        if let Some(Err(error)) =
            self.lock_record.as_ref().map(|record| record(is_held.then(|| self.header.instance())))
        {
            self.warnings.warn(error);
        }
    }

    pub async fn may_hold_lock(&self) -> bool {
        self.is_owner.get() || self.watch_state.lock().await.cookie.is_some()
    }

    /// Gives up the lock if it may be ours, and tells the others.
    pub async fn unlock(&self) -> Result<()> {
        let mut state = self.watch_state.lock().await;
        if let Some(handle) = state.cookie {
            self.record_lock(false);
            self.header.unlock(handle).await?;
            state.cookie = None;
            info!("released the image's lock");
            self.released_version.set(self.header.version().await.ok());
            self.notifier.announce(Message::ReleasedLock(Peer { instance: self.header.instance(), handle }));
        }
        Ok(())
    }

    /// Whether another client has changed the header since we released the lock, as taking the lock does.
    pub async fn has_peer_had_lock(&self) -> Result<bool> {
        Ok(self.released_version.get() != Some(self.header.version().await?))
    }

    /// Ends all I/O for good.
    pub fn fence(self: &Rc<Self>, fence: &Error) {
        if self.is_fenced.replace(true) {
            return;
        }
        self.lease.revoke(fence);
        self.notifier.drop_unsent();
        self.stop_changes(fence);
        let _ = self.events.send(SessionEvent::Fenced);
        // Our watch would keep the next user of the image waiting. With a lock, it tells them to wait for a reason.
        let this = self.clone();
        spawn_local(async move {
            if !this.may_hold_lock().await {
                let _ = this.unwatch().await;
            }
        });
    }

    /// Ends the watch for good.
    pub async fn unwatch(&self) -> Result<()> {
        let mut state = self.watch_state.lock().await;
        state.closed = true;
        self.notifier.flush();
        while let Some(registration) = state.replaced.pop().or_else(|| state.registration.take()) {
            registration.unregister().await?;
        }
        Ok(())
    }
}
