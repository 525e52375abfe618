//! Sends our notifications about the lock, with at most one announcement and one request unfinished.
//!
//! librados cannot cancel a notification. It sends an unfinished one again after each reset, and every watcher answers
//! every copy. On a link that keeps failing, a few of them leave no room for anything else, and then none ever finishes.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::task::spawn_local;

use crate::rbd::format::{Header, Message, Peer, Replies};
use crate::support::error::Result;

/// How long a dead watcher usually holds up our next notification. The OSD counts in whole seconds.
pub(super) const SHORT_ANSWER_TIME: Duration = Duration::from_secs(1);

pub struct LockNotifier {
    header: Header,
    /// The latest announcement, while it waits for an earlier one.
    unsent: Cell<Option<Message>>,
    is_announcing: Cell<bool>,
    requesting: Arc<Mutex<()>>,
}

impl LockNotifier {
    pub fn new(header: Header) -> Rc<Self> {
        let (unsent, is_announcing, requesting) = Default::default();
        Rc::new(Self { header, unsent, is_announcing, requesting })
    }

    /// Tells the others that we have taken or released the lock. A later announcement replaces one that is unsent.
    pub fn announce(self: &Rc<Self>, message: Message) {
        self.unsent.set(Some(match (self.unsent.take(), message) {
            // librbd and krbd ignore a release by a client that they did not know as the owner, unless it names nobody.
            (Some(Message::AcquiredLock(_)), Message::ReleasedLock(_)) => Message::ReleasedLock(Peer::default()),
            (_, message) => message,
        }));
        if !self.is_announcing.replace(true) {
            let (this, mut sent) = (self.clone(), self.send_unsent());
            spawn_local(async move {
                while let Some(replies) = sent {
                    let _ = replies.await;
                    sent = this.send_unsent();
                }
                this.is_announcing.set(false);
            });
        }
    }

    /// Sends the last announcement now, since the process may be about to end.
    pub fn flush(&self) {
        drop(self.send_unsent());
    }

    /// After a fence it may no longer be true.
    pub fn drop_unsent(&self) {
        self.unsent.take();
    }

    fn send_unsent(&self) -> Option<impl Future<Output = Result<Replies>> + use<>> {
        self.unsent.take().map(|message| self.header.notify_within(message, SHORT_ANSWER_TIME))
    }

    /// Sends a message once the last request has finished, even if nobody waits for that one any more.
    pub async fn request(&self, message: Message, time: Duration) -> Result<Replies> {
        let guard = self.requesting.clone().lock_owned().await;
        let replies = self.header.notify_within(message, time);
        let task = spawn_local(async move {
            let _guard = guard;
            replies.await
        });
        task.await.expect("the task is never aborted")
    }
}
