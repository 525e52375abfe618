//! The task that keeps confirming our watch and our lock, and so renews the lease.
//!
//! It runs apart from the coordinator, which may be waiting for a drain that in turn waits for the lease.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::timeout;
use tracing::info;

use super::session::{HeaderSession, LOCK_TAKEN, WatchState};
use super::{RETRY_AFTER, SessionEvent};
use crate::rbd::format::Message;
use crate::support::error::{Context, Kind, Result, bail};
use crate::support::limits::WATCH_TIMEOUT;

const CONFIRM_EVERY: Duration = Duration::from_secs(5);
/// A watch of which nothing was heard for this long is replaced. That is quicker than to wait for librados's verdict.
const WATCH_AGE_MAX: Duration = Duration::from_secs(15);

impl HeaderSession {
    /// Keeps the lease valid for as long as that is true.
    pub async fn keep_renewing(self: Rc<Self>) {
        loop {
            let pause = if self.lease.is_valid() { CONFIRM_EVERY } else { RETRY_AFTER };
            let _ = timeout(pause, self.lease.doubted()).await;
            if self.is_closed() {
                return;
            }
            match self.renew().await {
                Err(error) if error.kind() == Kind::Fenced => return self.fence(&error),
                Err(error) => self.warnings.warn(error),
                Ok(()) => {}
            }
        }
    }

    /// Watches the header unless that is done, confirms what we know, and extends the lease.
    pub async fn renew(&self) -> Result<()> {
        let attempt = self.lease.begin();
        let result = self.confirm().await;
        self.lease.conclude(attempt, result.clone());
        result.map(drop)
    }

    /// Gives the watch's age.
    async fn confirm(&self) -> Result<Duration> {
        let mut state = self.watch_state.lock().await;
        if state.closed {
            bail!(Fenced, "the image is closed");
        }
        if !state.may_not_watch && self.watch_age(&state) > WATCH_AGE_MAX {
            self.watch_again(&mut state).await?;
        }
        if state.may_not_watch {
            let _ = self.events.send(SessionEvent::HeaderRead(self.read_header().await?));
            return Ok(Duration::ZERO);
        }
        let me = self.peer(&state)?;
        if !self.watchers.is_own(me) {
            // Somebody may have come between the last check and the new watch.
            self.check_watchers().await?;
            self.watchers.adopt(me);
        }
        if let Some(cookie) = state.cookie {
            state.cookie = self.header.confirm_lock(cookie, me.handle).await?.then_some(me.handle);
        }
        if self.is_owner.get() && state.cookie.is_none() {
            // Somebody has had the image since, so neither our dirty data nor a file system above us is current.
            bail!(Fenced, "{LOCK_TAKEN}");
        }
        // The old watch ends only now, so that a client that asks for the lock never finds its owner absent.
        while let Some(replaced) = state.replaced.pop() {
            replaced.unregister().await?;
        }
        // A lock that has outlasted its feature keeps nobody away.
        if !self.is_owner.get() || self.lacks_lock(&self.metadata.borrow()) {
            self.confirm_header(&state).await?;
        } else if self.watch_age(&state) <= WATCH_AGE_MAX {
            self.is_lockless.set(false);
        }
        if self.is_rewatching.take() {
            info!("the image's header is watched again");
            let _ = self.events.send(SessionEvent::Rewatched);
            if self.is_owner.get() {
                self.notifier.announce(Message::AcquiredLock(me));
            }
        }
        Ok(self.watch_age(&state))
    }

    /// Without the lock, others may change the header at any time.
    async fn confirm_header(&self, state: &WatchState) -> Result<()> {
        let metadata = self.read_header().await?;
        let modified = if self.lacks_lock(&metadata) { Some(self.header.modified().await?) } else { None };
        // What was read after the watch had expired says nothing of the time when the image was ours.
        if self.watch_age(state) <= WATCH_AGE_MAX {
            self.is_lockless.set(self.lacks_lock(&metadata));
            self.watchers.note_modified(modified, self.header.cluster());
        }
        let _ = self.events.send(SessionEvent::HeaderRead(metadata));
        Ok(())
    }

    fn watch_age(&self, state: &WatchState) -> Duration {
        let has_slept = self.header.cluster().time_asleep() > state.time_asleep + Duration::from_secs(1);
        let registration = state.registration.as_ref().filter(|_| !has_slept);
        registration.and_then(|registration| registration.age()).unwrap_or(WATCH_TIMEOUT)
    }

    async fn watch_again(&self, state: &mut WatchState) -> Result<()> {
        // This finds a format 1 header that has moved.
        self.read_header().await?;
        // Then the rename has ended our watch, and it had not expired. The client that renamed it is no successor.
        if state.object != self.header.object() && self.header.cluster().now() < self.lease.end() {
            self.watchers.forget_own();
        }
        self.check_watchers().await?;
        self.watchers.expect_own_change(self.header.cluster());
        self.is_rewatching.set(state.registration.is_some());
        let (object, slept) = (self.header.object(), self.header.cluster().time_asleep());
        let register = self.watch.register(&object, WATCH_TIMEOUT);
        // If it arrived much later, it would cover the trace of a client that has come and gone.
        match if self.is_lockless.get() { self.lease.count(register).await } else { register.await } {
            Ok(registration) => {
                state.replaced.extend(state.registration.replace(registration));
                self.watchers.note_new(self.peer(state)?);
            }
            Err(error) if error.kind() == Kind::NotFound => bail!(Fenced, "the image was removed"),
            // A watch counts as a write. A reader does without, and reads the header more often.
            Err(error) if error.kind() == Kind::Denied && self.read_only => state.may_not_watch = true,
            Err(error) => return Err(error),
        }
        (state.object, state.time_asleep) = (object, slept);
        Ok(())
    }

    async fn check_watchers(&self) -> Result<()> {
        if self.is_lockless.get() {
            let checked = self.watchers.check(&self.header).await.unless(Kind::NotFound)?;
            let Some(()) = checked else { bail!(Fenced, "the image was removed") };
        }
        Ok(())
    }
}
