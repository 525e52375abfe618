//! Answers the image's other clients, which must go on while the coordinator is busy.

use std::rc::Rc;
use std::time::Duration;

use nix::errno::Errno;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use tokio::time::Instant;
use tracing::warn;

use super::events::CoordinatorEvent;
use crate::rados::{Notification, WatchEvent};
use crate::rbd::format::{Answer, Features, Job, Message};
use crate::rbd::lock::HeaderSession;

/// How long after asking for a job a client may borrow an exclusive lock to do it.
const LOAN_OFFER_TIME: Duration = Duration::from_secs(10);

pub struct NotifyHandler {
    session: Rc<HeaderSession>,
    coordinator: UnboundedSender<CoordinatorEvent>,
    /// The clients whose jobs we have declined, and until when each may ask for the lock.
    borrowers: Vec<(u64, Instant)>,
    /// The client that was promised the lock, and after which of our acquisitions. It asks again until it has it.
    promised: Option<(u64, u64)>,
}

impl NotifyHandler {
    pub fn new(session: Rc<HeaderSession>, coordinator: UnboundedSender<CoordinatorEvent>) -> Self {
        Self { session, coordinator, borrowers: Vec::new(), promised: None }
    }

    pub async fn run(mut self, mut events: UnboundedReceiver<WatchEvent>) {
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
    fn respond(&mut self, notification: Notification) {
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
            Message::RequestLock(_) if owner && self.session.exclusive.get() && !self.may_borrow(sender) => {
                (Answer::No(Errno::EROFS), None)
            }
            Message::RequestLock(_) if owner => (Answer::Yes, Some(CoordinatorEvent::Message(message, None))),
            Message::Job(job) if owner => self.consider(job, sender),
            _ => (Answer::Seen, None),
        };
        session.watch.acknowledge(&notification, &answer.encode());
        event.into_iter().for_each(|event| drop(self.coordinator.send(event)));
    }

    fn consider(&mut self, job: Job, sender: u64) -> (Answer, Option<CoordinatorEvent>) {
        match job {
            Job::Resize { size, request }
                if self.session.image.upgrade().is_some_and(|image| size >= image.size.get()) =>
            {
                (Answer::Yes, Some(CoordinatorEvent::Grow(size, request)))
            }
            Job::Disable(features) if self.session.exclusive.get() && features.has(Features::EXCLUSIVE_LOCK) => {
                (Answer::No(Errno::EROFS), None)
            }
            _ => {
                self.borrowers.retain(|(client, until)| *client != sender && *until > Instant::now());
                self.borrowers.push((sender, Instant::now() + LOAN_OFFER_TIME));
                // This makes the sender ask for the lock and do the job itself. An empty answer would hang it.
                (Answer::No(Errno::EOPNOTSUPP), Some(CoordinatorEvent::Message(Message::Job(job), None)))
            }
        }
    }

    /// Each declined job is good for one loan, so a client that has taken a snapshot cannot go on to write.
    fn may_borrow(&mut self, sender: u64) -> bool {
        let offer = self.borrowers.iter().position(|(client, until)| *client == sender && *until > Instant::now());
        let loan = Some((sender, self.session.acquisitions.get()));
        if let Some(index) = offer {
            self.borrowers.swap_remove(index);
            self.promised = loan;
        }
        self.promised == loan
    }
}
