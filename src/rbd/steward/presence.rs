//! Our watch and our lock as the cluster records them.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::sync::mpsc::UnboundedSender;
use tokio::task::spawn_local;

use super::News;
use super::standing::Standing;
use super::watchers::Watchers;
use crate::disk::LockRecord;
use crate::rados::{Locker, Registration, Watch};
use crate::rbd::Image;
use crate::rbd::format::{DataObjects, Features, HEAD, Header, Lease, Message, MutableMetadata, Peer};
use crate::rbd::open::check_supported;
use crate::rbd::parent::Parent;
use crate::support::error::{Context, Error, Kind, Result, bail};
use crate::support::log::RateLimitedLog;

pub const LOCK_TAKEN: &str = "the image's lock was taken from us; unmap it and map it again";

/// What the steward and the tasks beside it share.
pub struct Presence {
    pub header: Header,
    pub snapshot: u64,
    pub read_only: bool,
    pub image: Weak<Image>,
    /// The features as last read. It is held while the header is read and applied, so that no older reading wins.
    pub features: Mutex<Features>,
    pub data: Rc<DataObjects>,
    pub watch: Watch,
    pub lease: Rc<Lease>,
    pub steward: UnboundedSender<News>,
    /// Whether the lock is kept from other writers.
    pub exclusive: Cell<bool>,
    /// Whether we act as the lock's owner.
    pub owns_lock: Cell<bool>,
    /// How often we have taken the lock.
    pub tenures: Cell<u64>,
    pub lock_record: Option<LockRecord>,
    /// Whether we write to an image that has no lock, or did when our watch was last confirmed.
    pub is_lockless: Cell<bool>,
    pub watchers: Watchers,
    /// We may have two watches, and have missed what was sent before the new one.
    pub is_rewatching: Cell<bool>,
    pub has_given_up: Cell<bool>,
    /// Held during each operation on the watch or the lock, since the lock's cookie must name the watch.
    pub seat: Mutex<Seat>,
    /// For onlookers.
    pub standing: RefCell<Standing>,
    pub warnings: RateLimitedLog,
}

#[derive(Default)]
pub struct Seat {
    pub registration: Option<Registration>,
    /// Earlier ones that have not been ended.
    pub replaced: Vec<Registration>,
    /// How long the machine had been suspended when the watch began. librados does not notice more of that.
    pub time_asleep: Duration,
    pub may_not_watch: bool,
    /// The watch handle in the cookie of a lock that is ours, or may be after an operation that failed.
    pub cookie: Option<u64>,
    pub closed: bool,
}

impl Presence {
    pub fn peer(&self, seat: &Seat) -> Result<Peer> {
        let Some(registration) = &seat.registration else { bail!(Io, "the image's header is not being watched") };
        Ok(Peer { instance: self.header.instance(), handle: registration.handle() })
    }

    /// Who we are to the other clients.
    pub async fn me(&self) -> Result<Peer> {
        self.peer(&*self.seat.lock().await)
    }

    /// Reads the header, and makes I/O from now on follow its snapshots, size and parent.
    pub async fn read_header(&self) -> Result<MutableMetadata> {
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
        self.is_lockless.update(|was| was || self.lacks_lock(&revision));
        Ok(revision)
    }

    /// Whether only our watch keeps other writers away.
    pub fn lacks_lock(&self, revision: &MutableMetadata) -> bool {
        !self.read_only && !revision.features.has(Features::EXCLUSIVE_LOCK)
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
            self.record_lock(true);
            self.owns_lock.set(true);
            self.tenures.update(|count| count + 1);
            drop(self.header.notify(Message::AcquiredLock(me)));
        } else {
            seat.cookie = None;
        }
        Ok(self.owns_lock.get())
    }

    /// A failure only makes an heir stricter, or leaves it one proof fewer.
    fn record_lock(&self, is_held: bool) {
        if let Some(Err(error)) =
            self.lock_record.as_ref().map(|record| record(is_held.then(|| self.header.instance())))
        {
            self.warnings.warn(error);
        }
    }

    pub async fn may_hold_lock(&self) -> bool {
        self.owns_lock.get() || self.seat.lock().await.cookie.is_some()
    }

    /// Gives up the lock if it may be ours, and tells the others.
    pub async fn unlock(&self) -> Result<()> {
        let mut seat = self.seat.lock().await;
        if let Some(handle) = seat.cookie {
            self.record_lock(false);
            self.header.unlock(handle).await?;
            seat.cookie = None;
            drop(self.header.notify(Message::ReleasedLock(Peer { instance: self.header.instance(), handle })));
        }
        Ok(())
    }

    /// Ends all I/O for good.
    pub fn give_up(self: &Rc<Self>, fence: &Error) {
        if self.has_given_up.replace(true) {
            return;
        }
        self.lease.revoke(fence);
        self.stop_changes(fence);
        let _ = self.steward.send(News::Fenced);
        // Our watch would keep the next user of the image waiting. With a lock, it tells them to wait for a reason.
        let this = self.clone();
        spawn_local(async move {
            if !this.may_hold_lock().await {
                let _ = this.leave().await;
            }
        });
    }

    /// Ends the watch for good.
    pub async fn leave(&self) -> Result<()> {
        let mut seat = self.seat.lock().await;
        seat.closed = true;
        while let Some(registration) = seat.replaced.pop().or_else(|| seat.registration.take()) {
            self.watch.unregister(registration).await?;
        }
        Ok(())
    }
}
