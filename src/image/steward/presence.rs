//! Our watch and our lock as the cluster records them, and the task that keeps confirming both.
//!
//! It runs apart from the steward, which may be waiting for a drain that in turn waits for the lease.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::timeout;
use tracing::info;

use super::lease::Lease;
use super::standing::Standing;
use super::{News, RETRY_AFTER};
use crate::error::{Context, Kind, Result, bail};
use crate::image::Image;
use crate::image::open::check_supported;
use crate::image::parent::Parent;
use crate::log::Sparse;
use crate::store::rados::{Locker, Registration, Watch};
use crate::store::rbd::{DataObjects, Features, HEAD, Header, Message, Peer, Revision};

const CONFIRM_EVERY: Duration = Duration::from_secs(5);

/// What the steward, the responder and the confirming task share.
pub struct Presence {
    pub header: Header,
    pub snapshot: u64,
    pub image: Weak<Image>,
    /// The features as last read. It is held while the header is read and applied, so that no older reading wins.
    pub features: Mutex<Features>,
    pub data: Rc<DataObjects>,
    pub watch: Watch,
    pub lease: Lease,
    pub steward: UnboundedSender<News>,
    /// Whether the lock is kept from other writers.
    pub exclusive: Cell<bool>,
    /// Whether we act as the lock's owner.
    pub owns_lock: Cell<bool>,
    /// How often we have taken the lock.
    pub tenures: Cell<u64>,
    pub watch_lost: Cell<bool>,
    /// Held during each operation on the watch or the lock, since the lock's cookie must name the watch.
    pub seat: Mutex<Seat>,
    /// For onlookers.
    pub standing: RefCell<Standing>,
    pub complaints: Sparse,
}

#[derive(Default)]
pub struct Seat {
    registration: Option<Registration>,
    /// The watch handle in the cookie of a lock that is ours, or may be after an operation that failed.
    cookie: Option<u64>,
    /// The watch is new, and whatever was sent before it was missed.
    rewatched: bool,
    closed: bool,
}

impl Presence {
    fn peer(&self, seat: &Seat) -> Result<Peer> {
        let Some(registration) = &seat.registration else { bail!(Io, "the image's header is not being watched") };
        Ok(Peer { instance: self.header.instance(), handle: registration.handle() })
    }

    /// Who we are to the other clients.
    pub async fn me(&self) -> Result<Peer> {
        self.peer(&*self.seat.lock().await)
    }

    /// Reads the header, and makes I/O from now on follow its snapshots, size and parent.
    pub async fn read_header(&self) -> Result<Revision> {
        let mut features = self.features.lock().await;
        let Some(image) = self.image.upgrade() else { bail!(Fenced, "the image is closed") };
        let Some(revision) = self.header.revision(self.snapshot).await.unless(Kind::NotFound)? else {
            bail!(Fenced, "the {} was removed", if self.snapshot == HEAD { "image" } else { "snapshot" });
        };
        if self.snapshot == HEAD {
            self.data.preserve(&revision.snapshots)?;
        }
        let gained_map = revision.features.has(Features::OBJECT_MAP) && !features.has(Features::OBJECT_MAP);
        if gained_map && !image.read_only && !self.lease.is_valid() {
            // It was built while we were away, and the writes that have waited for us will not be in it.
            self.header.invalidate_map(HEAD, revision.features).await?;
        }

        let readable = match Parent::follow(&image, &self.header, &revision).await {
            Err(error) if matches!(error.kind(), Kind::Fenced | Kind::TimedOut | Kind::Io) => return Err(error),
            parent => parent.map(|parent| drop(image.parent.replace(parent))),
        };
        image.unreadable.replace(check_supported(&revision, true).and(readable).err());
        image.size.set(revision.size);
        *features = revision.features;
        Ok(revision)
    }

    /// Takes the lock if it is free, and tells the others.
    pub async fn try_lock(&self) -> Result<bool> {
        self.take_lock(async |handle| self.header.try_lock(handle).await).await
    }

    /// Takes the lock if this dead client still has it, and tells the others.
    pub async fn inherit_lock(&self, locker: &Locker) -> Result<bool> {
        self.take_lock(async |handle| self.header.inherit_lock(locker, handle).await).await
    }

    async fn take_lock(&self, attempt: impl AsyncFnOnce(u64) -> Result<bool>) -> Result<bool> {
        let mut seat = self.seat.lock().await;
        let me = self.peer(&seat)?;
        seat.cookie = Some(me.handle);
        if attempt(me.handle).await? {
            self.owns_lock.set(true);
            self.tenures.update(|count| count + 1);
            drop(self.header.notify(Message::AcquiredLock(me)));
        } else {
            seat.cookie = None;
        }
        Ok(self.owns_lock.get())
    }

    pub async fn may_hold_lock(&self) -> bool {
        self.owns_lock.get() || self.seat.lock().await.cookie.is_some()
    }

    /// Gives up the lock if it may be ours, and tells the others.
    pub async fn unlock(&self) -> Result<()> {
        let mut seat = self.seat.lock().await;
        if let Some(handle) = seat.cookie {
            self.header.unlock(handle).await?;
            seat.cookie = None;
            drop(self.header.notify(Message::ReleasedLock(Peer { instance: self.header.instance(), handle })));
        }
        Ok(())
    }

    /// Ends the watch for good.
    pub async fn leave(&self) -> Result<()> {
        let mut seat = self.seat.lock().await;
        seat.closed = true;
        self.unwatch(&mut seat).await
    }

    async fn unwatch(&self, seat: &mut Seat) -> Result<()> {
        match seat.registration.take() {
            Some(registration) => self.watch.unregister(registration).await,
            None => Ok(()),
        }
    }

    /// Keeps the lease valid for as long as that is true.
    pub async fn keep(self: Rc<Self>) {
        while !self.steward.is_closed() {
            let pause = if self.lease.is_valid() { CONFIRM_EVERY } else { RETRY_AFTER };
            let _ = timeout(pause, self.lease.doubted()).await;
            match self.renew().await {
                Err(error) if error.kind() == Kind::Fenced => return drop(self.steward.send(News::Fenced)),
                Err(error) => self.complaints.warn(error),
                Ok(()) => {}
            }
        }
    }

    /// Watches the header unless that is done, confirms what we know, and extends the lease.
    pub async fn renew(&self) -> Result<()> {
        let attempt = self.lease.begin();
        let result = self.confirm().await;
        self.lease.conclude(attempt, result.clone());
        result
    }

    async fn confirm(&self) -> Result<()> {
        let mut seat = self.seat.lock().await;
        if seat.closed {
            bail!(Fenced, "the image is closed");
        }
        if self.watch_lost.take() {
            seat.rewatched = true;
            self.unwatch(&mut seat).await?;
        }
        if seat.registration.is_none() {
            // This finds a format 1 header that has moved.
            self.read_header().await?;
            let registration = self.watch.register(&self.header.object()).await.unless(Kind::NotFound)?;
            let Some(registration) = registration else { bail!(Fenced, "the image was removed") };
            seat.registration = Some(registration);
        }
        let me = self.peer(&seat)?;
        if let Some(cookie) = seat.cookie {
            seat.cookie = self.header.keep_lock(cookie, me.handle).await?.then_some(me.handle);
        }
        if !self.owns_lock.get() {
            let _ = self.steward.send(News::Seen(self.read_header().await?));
        } else if seat.cookie.is_none() {
            // Somebody has had the image since, so neither our dirty data nor a file system above us is current.
            bail!(Fenced, "the image's lock was taken from us; unmap it and map it again");
        } else if seat.rewatched {
            drop(self.header.notify(Message::AcquiredLock(me)));
        }
        if std::mem::take(&mut seat.rewatched) {
            info!("the image's header is watched again");
            let _ = self.steward.send(News::Rewatched);
        }
        Ok(())
    }
}
