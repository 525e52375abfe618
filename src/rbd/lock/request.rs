//! Asking the owner for the lock, and breaking it if the owner is dead.
//!
//! This is a task of its own. An answer that is lost takes seconds, and a lock that is released meanwhile must not wait.

use std::rc::Rc;
use std::time::Duration;

use nix::errno::Errno;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::SessionEvent;
use super::notifier::SHORT_ANSWER_TIME;
use super::session::HeaderSession;
use crate::rados::Locker;
use crate::rbd::format::{ANSWER_TIME_MAX, Answer, Message, Peer, owner_of};
use crate::support::error::{Result, bail};
use crate::support::limits::WATCH_TIMEOUT;

/// How long to wait for a release that was promised before asking again.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(1);
/// librbd ends a watch before it begins the next, so an owner that is alive may be absent for a moment.
const ABSENCE_MAX: Duration = Duration::from_secs(3);
/// How long an owner may take to get ready, before its silence is taken for confusion.
const REMIND_AFTER: Duration = Duration::from_millis(500);
const LOOK_EVERY: Duration = Duration::from_millis(500);

impl HeaderSession {
    /// Ends when it is time to ask again. The coordinator hears at once if the lock is free, or refused.
    pub async fn request_lock(self: Rc<Self>) {
        match self.ask_owner().await {
            Ok(Some(pause)) => sleep(pause).await,
            ended => drop(self.events.send(SessionEvent::RequestEnded(ended.map(drop)))),
        }
    }

    /// Says how long the owner needs, or `None` if it no longer has the lock. A refusal has the kind `ReadOnly`.
    async fn ask_owner(&self) -> Result<Option<Duration>> {
        let Some(locker) = self.header.locker().await? else { return Ok(None) };
        let client = &locker.client;
        let Some(owner) = owner_of(&locker) else {
            bail!(ReadOnly, "cannot write: {client} has locked the image by hand; see `rbd lock ls`");
        };
        let (mut absent_since, mut answer_time) = (None, SHORT_ANSWER_TIME);
        loop {
            let asked_at = Instant::now();
            let replies = self.notifier.request(Message::RequestLock(self.me().await?), answer_time).await?;
            let absence_max = match replies.from(owner) {
                Some(Some(Answer::No(Errno::EROFS))) => bail!(
                    ReadOnly,
                    "cannot write: {client} has the image exclusively; `rbd lock ls` shows where to unmap it"
                ),
                // It is alive, and between owning the lock and not.
                Some(Some(Answer::Seen)) => return self.remind_owner(&locker, owner).await,
                Some(None) if answer_time < ANSWER_TIME_MAX => {
                    answer_time = ANSWER_TIME_MAX;
                    continue;
                }
                Some(None) => {
                    info!("{client} holds the image's lock and does not answer; if it is dead, that ends within 30 s");
                    return Ok(Some(Duration::ZERO));
                }
                Some(Some(_)) => return Ok(Some(ASK_AGAIN_AFTER)),
                None if owner.instance == self.header.instance() => Duration::ZERO,
                // It has a new watch, and has yet to tie its lock to that.
                None if replies.watchers().any(|watcher| watcher == owner.instance) => WATCH_TIMEOUT,
                None => ABSENCE_MAX,
            };
            if self.header.locker().await?.as_ref() != Some(&locker) {
                return Ok(None);
            }
            if asked_at.saturating_duration_since(*absent_since.get_or_insert_with(Instant::now)) >= absence_max {
                return self.evict(&locker).await.map(|()| None);
            }
            sleep(LOOK_EVERY).await;
        }
    }

    /// librbd learns who owns the lock from notifications, even when that is itself. If ours have reached it late, it
    /// may believe that nobody does, and then ignores every request. So an owner that goes on doing that is told.
    async fn remind_owner(&self, locker: &Locker, owner: Peer) -> Result<Option<Duration>> {
        sleep(REMIND_AFTER).await;
        let replies = self.notifier.request(Message::RequestLock(self.me().await?), SHORT_ANSWER_TIME).await?;
        if replies.from(owner) == Some(Some(Answer::Seen)) && self.header.locker().await?.as_ref() == Some(locker) {
            self.notifier.request(Message::AcquiredLock(owner), SHORT_ANSWER_TIME).await?;
        }
        Ok(Some(Duration::ZERO))
    }

    async fn evict(&self, locker: &Locker) -> Result<()> {
        // What we have seen is out of date if we were cut off ourselves.
        if self.lease.is_valid() && !self.is_owner.get() {
            let action = if self.header.blocklists() { "blocklisting it" } else { "breaking the lock" };
            warn!("{} holds the image's lock but has stopped watching; {action}", locker.client);
            return self.header.evict(locker).await;
        }
        self.lease.wait().await
    }
}
