//! The proof that an image without a lock is still ours.
//!
//! Kubernetes maps an image only if nobody watches it. So the image is ours while our watch lasts, and after that only
//! if nobody has come since.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use crate::disk::{HeaderReading, WatchEvidence};
use crate::rados::Clock;
use crate::rbd::format::{Header, Peer, Replies};
use crate::support::error::{Result, bail};

/// A change within this many seconds of a reading was made while our watch lasted, which is at least 15 s.
const SURE_SECONDS: i64 = 10;

/// Whether the header, which has this time now, was changed after our watch may have expired. To begin or end a watch
/// changes it, so a client that has come and gone leaves a trace.
pub(super) fn has_changed(reading: HeaderReading, modified: i64) -> bool {
    modified != reading.modified && modified > reading.at + SURE_SECONDS
}

#[derive(Default)]
pub struct Watchers {
    /// The last watch of ours that began while the image was ours.
    own: Cell<Option<Peer>>,
    /// The clients that were watching beside it. They have chosen to share the image with us.
    known: RefCell<BTreeSet<u64>>,
    reading: Cell<Option<HeaderReading>>,
}

impl Watchers {
    /// Takes note of who has answered a notification.
    pub fn note(&self, replies: &Replies) {
        if self.includes_own(replies) {
            self.known.replace(replies.watchers().collect());
        }
    }

    fn includes_own(&self, replies: &Replies) -> bool {
        self.own.get().is_some_and(|own| replies.from(own).is_some())
    }

    pub fn is_own(&self, watch: Peer) -> bool {
        self.own.get() == Some(watch)
    }

    /// Goes by this watch from now on.
    pub fn adopt(&self, watch: Peer) {
        self.own.set(Some(watch));
    }

    /// A new watch has begun. If it has the handle of our own, that one has ended, and this one proves nothing.
    pub fn note_new(&self, watch: Peer) {
        if self.is_own(watch) {
            self.own.set(Some(Peer { handle: u64::MAX, ..watch }));
        }
    }

    /// Lets every check pass until the next watch is adopted.
    pub fn forget_own(&self) {
        self.own.set(None);
    }

    /// Takes note of the header's time of change, as read while our watch lasted. `None` forgets it.
    pub fn note_modified(&self, modified: Option<i64>, clock: &dyn Clock) {
        let at = clock.unix_seconds();
        self.reading.set(modified.map(|modified| HeaderReading { modified, at }));
    }

    /// The check has just passed, and we are about to change the header ourselves.
    pub fn expect_own_change(&self, clock: &dyn Clock) {
        self.note_modified(self.reading.get().map(|reading| reading.modified), clock);
    }

    /// What a later worker needs for the same check.
    pub fn evidence(&self) -> WatchEvidence {
        WatchEvidence { watchers: self.known.borrow().clone(), header: self.reading.get() }
    }

    /// Fails for good if another client may have taken the image for unused.
    pub async fn check(&self, header: &Header) -> Result<()> {
        const ADVICE: &str = "unmap it and map it again";
        let Some(own) = self.own.get() else { return Ok(()) };
        // In this order, a client that has changed it and is still there is among the watchers.
        let modified = header.modified().await?;
        let replies = header.list_watchers().await?;
        if self.includes_own(&replies) {
            return Ok(());
        }
        if let Some(client) = replies.watchers().find(|id| *id != own.instance && !self.known.borrow().contains(id)) {
            bail!(Fenced, "our watch had expired, and client.{client} has opened the image since; {ADVICE}");
        }
        if replies.other_than(own.instance).is_none() && self.reading.get().is_some_and(|it| has_changed(it, modified))
        {
            bail!(Fenced, "our watch had expired, and another client has used the image since; {ADVICE}");
        }
        Ok(())
    }
}
