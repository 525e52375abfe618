//! Answers the image's other clients, which must go on while the coordinator is busy.

use std::rc::Rc;

use nix::errno::Errno;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use tracing::warn;

use super::events::CoordinatorEvent;
use crate::rados::{Notification, WatchEvent};
use crate::rbd::format::{Answer, Message};
use crate::rbd::lock::HeaderSession;

pub struct NotifyHandler {
    pub session: Rc<HeaderSession>,
    pub coordinator: UnboundedSender<CoordinatorEvent>,
}

impl NotifyHandler {
    pub async fn run(self, mut events: UnboundedReceiver<WatchEvent>) {
        while let Some(event) = events.recv().await {
            match event {
                WatchEvent::Notified(notification) => self.respond(notification),
                WatchEvent::Lost(errno) => {
                    warn!("the watch on the image's header was lost: {}", errno.desc());
                    self.session.lease.doubt();
                }
            }
        }
    }

    /// Answers what can be answered at once, and passes on what the coordinator must know or do first.
    fn respond(&self, notification: Notification) {
        let session = self.session.clone();
        let (owner, sender) = (session.is_owner.get(), notification.sender);
        // Reading the header again is the safe response to what we cannot read.
        let message = Message::decode(notification.payload.clone()).unwrap_or(Message::HeaderUpdate);
        let (answer, event) = match message {
            _ if sender == session.header.instance() || session.is_closed() => (Answer::Seen, None),
            Message::HeaderUpdate | Message::Quiesce(_) | Message::Unquiesce(_) => {
                return drop(self.coordinator.send(CoordinatorEvent::Message(message, Some(notification))));
            }
            Message::AcquiredLock(_) | Message::ReleasedLock(_) if owner => {
                // Either this is late, or our lock was broken.
                session.lease.doubt();
                (Answer::Seen, None)
            }
            Message::AcquiredLock(_) | Message::ReleasedLock(_) => {
                (Answer::Seen, Some(CoordinatorEvent::Message(message, None)))
            }
            // librbd gives up if two watchers answer as the owner, and asks again if none does.
            _ if session.is_rewatching.get() => (Answer::Seen, None),
            Message::RequestLock(_) if owner && session.exclusive.get() => (Answer::No(Errno::EROFS), None),
            Message::RequestLock(_) | Message::Request(..) if owner => {
                (Answer::Yes, Some(CoordinatorEvent::Message(message, None)))
            }
            // This makes the sender ask for the lock and do the job itself. An empty answer would hang it.
            Message::UnknownRequest if owner => (Answer::No(Errno::EOPNOTSUPP), None),
            _ => (Answer::Seen, None),
        };
        session.watch.acknowledge(&notification, &answer.encode());
        event.into_iter().for_each(|event| drop(self.coordinator.send(event)));
    }
}
