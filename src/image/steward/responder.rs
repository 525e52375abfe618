//! Talk with the image's other clients that must go on while the steward is busy.

use std::rc::Rc;
use std::time::Duration;

use nix::errno::Errno;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};

use super::{News, Role};
use crate::store::rados::{Watch, WatchEvent};
use crate::store::rbd::{Answer, Header, Message};

const PROBE_EVERY: Duration = Duration::from_secs(2);

/// Answers what can be answered at once, and passes on what the steward must know or do first.
pub(super) async fn respond(
    watch: Watch,
    mut events: UnboundedReceiver<WatchEvent>,
    instance: u64,
    role: Rc<Role>,
    steward: UnboundedSender<News>,
) {
    while let Some(event) = events.recv().await {
        let notification = match event {
            WatchEvent::Notified(notification) => notification,
            WatchEvent::Lost(errno) => {
                let _ = steward.send(News::WatchLost(errno));
                continue;
            }
        };
        // Reading the header again is the safe response to what we cannot read.
        let message = Message::decode(notification.payload.clone()).unwrap_or(Message::HeaderUpdate);
        let (answer, passed_on) = match message {
            _ if notification.sender == instance || steward.is_closed() => (Answer::Seen, false),
            Message::HeaderUpdate | Message::Quiesce(_) | Message::Unquiesce(_) => {
                let _ = steward.send(News::Message(message, Some(notification)));
                continue;
            }
            Message::AcquiredLock(_) | Message::ReleasedLock(_) => (Answer::Seen, true),
            Message::RequestLock(_) if role.owns_lock.get() => (Answer::Yes, true),
            // This makes the sender ask for the lock and do the job itself. An empty answer would hang it.
            Message::Job if role.owns_lock.get() => (Answer::No(Errno::EOPNOTSUPP), true),
            Message::RequestLock(_) | Message::Job | Message::Progress => (Answer::Seen, false),
        };
        watch.acknowledge(&notification, &answer.encode());
        if passed_on {
            let _ = steward.send(News::Message(message, None));
        }
    }
}

/// Looks for other watchers now and then. A client that opens an image tells nobody.
pub(super) async fn probe(header: Header, role: Rc<Role>, steward: UnboundedSender<News>) {
    while !steward.is_closed() {
        if role.probes.get() {
            let replies = header.notify(Message::Progress).await;
            let alone = replies.is_ok_and(|replies| replies.other_than(header.instance()).is_none());
            let _ = steward.send(News::Company(!alone));
        }
        tokio::time::sleep(PROBE_EVERY).await;
    }
}
