//! What the coordinator hears, and how each event changes its picture. Nothing here waits.

use tokio::sync::oneshot;

use super::ImageCoordinator;
use super::peer_jobs::JobEvent;
use super::quiesce::FreezeState;
use crate::disk::RecoveryState;
use crate::rados::Notification;
use crate::rbd::format::{Features, Message};
use crate::rbd::lock::{LockEvent, SessionEvent};
use crate::support::error::Result;

pub type Waiter = oneshot::Sender<Result<()>>;

pub enum CoordinatorEvent {
    /// A write is waiting to be allowed.
    WriteWaits(Waiter),
    Close(Waiter),
    /// The next worker is to take over our lock, and must find nothing of ours in flight.
    Retire(Waiter),
    /// The last worker has handed over, and left us its lock.
    Handover(Box<RecoveryState>, Waiter),
    Session(SessionEvent),
    /// From another client, with its notification if that is still to be answered.
    Message(Message, Option<Notification>),
    Job(JobEvent),
    /// Whether any other client is watching.
    OtherWatchers(bool),
    /// The quiesce hook has ended, and left things like this.
    HookEnded(FreezeState),
}

impl ImageCoordinator {
    pub(super) fn note(&mut self, event: CoordinatorEvent) {
        match event {
            CoordinatorEvent::Close(waiter) => {
                self.closing = Some(waiter);
                self.jobs.stop();
            }
            CoordinatorEvent::Retire(waiter) => {
                self.retiring = Some(waiter);
                self.jobs.stop();
            }
            CoordinatorEvent::WriteWaits(waiter) => {
                // Nobody announces that a journaled image has been promoted.
                self.header.must_read |= self.header.metadata.features.has(Features::NON_PRIMARY);
                self.writers.push(waiter);
            }
            CoordinatorEvent::Handover(recovery, waiter) => self.handover = Some((recovery, waiter)),
            CoordinatorEvent::Session(event) => self.note_session(event),
            CoordinatorEvent::Message(message, notification) => self.note_message(message, notification),
            CoordinatorEvent::Job(event) => self.note_job(event),
            CoordinatorEvent::OtherWatchers(exist) => self.has_other_watchers = exist,
            CoordinatorEvent::HookEnded(freeze) => self.quiesce.hook_ended(freeze),
        }
    }

    fn note_session(&mut self, event: SessionEvent) {
        match event {
            SessionEvent::HeaderRead(metadata) => self.header.must_read |= metadata != self.header.metadata,
            SessionEvent::Rewatched => {
                self.header.must_read = true;
                self.tell_lock(LockEvent::MayBeFree);
            }
            SessionEvent::RequestEnded(answer) => self.note_lock_answer(answer),
            // The next run finds it in the lease.
            SessionEvent::Fenced => {}
        }
    }

    fn note_message(&mut self, message: Message, notification: Option<Notification>) {
        match message {
            Message::RequestLock(_) => self.tell_lock(LockEvent::PeerRequested),
            Message::AcquiredLock(_) => self.tell_lock(LockEvent::PeerAcquired),
            Message::ReleasedLock(_) => self.tell_lock(LockEvent::PeerReleased),
            Message::Request(request, ref job) => self.note_request(request, job.clone()),
            Message::Unquiesce(request) => self.quiesce.end(request),
            _ => {}
        }
        match (message, notification) {
            (Message::Quiesce(request), Some(notification)) => self.quiesce.begin(request, notification),
            // UNQUIESCE comes before HEADER_UPDATE, so it too must bring the new snapshot into our writes.
            (_, Some(notification)) => {
                self.header.must_read = true;
                self.header.unanswered.push(notification);
            }
            (_, None) => {}
        }
    }
}
