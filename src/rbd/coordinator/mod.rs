//! The task that keeps an open RBD image in step with its header, its lock and its other clients.
//!
//! An event only updates the coordinator's picture of what should be. [`ImageCoordinator::reconcile`] then does whatever
//! is missing, and is run again if it fails. Writes are paused from any failure until a run succeeds. The coordinator
//! steers the cache with [`Event`]s, and the image reaches it through `handle`. It may use all other folders of `rbd`.

mod events;
mod handle;
mod locking;
mod notify_handler;
mod peer_jobs;
mod quiesce;
mod refresh;
mod start;

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout_at};

pub use start::Access;

use self::events::{CoordinatorEvent, Waiter};
use self::handle::LockStatus;
use self::peer_jobs::PeerJobs;
use self::quiesce::Quiesce;
use self::refresh::HeaderView;
use super::RETRY_AFTER;
use super::format::{Features, HEAD};
use super::io::Image;
use super::journal::CommitPlan;
use super::lease::ends_waiting;
use super::lock::{HeaderSession, LockEvent, LockMachine, SessionEvent};
use crate::disk::{Event, EventSender, RecoveryState, Sharing};
use crate::support::error::{Error, Kind, Result};

pub struct ImageCoordinator {
    image: Rc<Image>,
    session: Rc<HeaderSession>,
    cache: EventSender,
    /// For the tasks that it starts.
    sender: UnboundedSender<CoordinatorEvent>,
    status: Rc<RefCell<LockStatus>>,

    commit_plan: CommitPlan,
    header: HeaderView,
    lock: LockMachine,
    quiesce: Quiesce,
    /// What the cache was last told.
    sharing: Sharing,
    /// We want to know whether we are alone: the image has no lock.
    is_polling_watchers: Rc<Cell<bool>>,
    has_other_watchers: bool,

    /// The writes that are waiting to be allowed.
    writers: Vec<Waiter>,
    /// The task that asks the owner for the lock.
    lock_request: Option<JoinHandle<()>>,
    /// The last worker has handed over, and left us its lock.
    handover: Option<(Box<RecoveryState>, Waiter)>,
    jobs: PeerJobs,
    /// Who has asked us to close the image, or to retire. Both wait for the running jobs.
    closing: Option<Waiter>,
    retiring: Option<Waiter>,
}

/// Where the coordinator's events arrive.
struct Inbox {
    events: UnboundedReceiver<CoordinatorEvent>,
    session: UnboundedReceiver<SessionEvent>,
}

impl Inbox {
    async fn next(&mut self) -> CoordinatorEvent {
        tokio::select! {
            biased;
            Some(event) = self.session.recv() => CoordinatorEvent::Session(event),
            Some(event) = self.events.recv() => event,
        }
    }

    fn next_ready(&mut self) -> Option<CoordinatorEvent> {
        self.session.try_recv().map(CoordinatorEvent::Session).or_else(|_| self.events.try_recv()).ok()
    }
}

impl ImageCoordinator {
    async fn run(mut self, mut inbox: Inbox) {
        loop {
            let reconciled = self.reconcile().await;
            self.publish_status(reconciled.as_ref().err());
            let wake = match reconciled {
                Ok(()) => self.lock.deadline(self.demand()),
                Err(error) => self.fail(error).await,
            };
            let mut next = match wake.into_iter().chain(self.quiesce.deadline()).min() {
                Some(time) => timeout_at(time, inbox.next()).await.ok(),
                None => Some(inbox.next().await),
            };
            while let Some(event) = next {
                self.note(event);
                next = inbox.next_ready();
            }
            if let Some(waiter) = self.retiring.take_if(|_| !self.jobs.are_running()) {
                let _ = waiter.send(self.end_changes().await);
            }
            if let Some(waiter) = self.closing.take_if(|_| !self.jobs.are_running()) {
                let fence = self.session.lease.fence_error();
                let closed = self.close().await;
                return drop(waiter.send(fence.map_or(closed, Err)));
            }
        }
    }

    async fn reconcile(&mut self) -> Result<()> {
        self.accept_handover().await;
        self.session.lease.fence_error().map_or(Ok(()), Err)?;
        // A header that cannot be read must not keep the lock from a peer.
        if self.lock.is_held_unused() {
            self.drive_lock().await?;
        }
        self.quiesce_for_snapshots().await?;
        self.refresh().await?;
        self.serve_jobs().await?;
        self.drive_lock().await?;
        self.load_map().await?;
        self.clear_log_without_journal().await?;
        self.is_polling_watchers.set(!self.image.read_only && !self.needs_lock());
        self.start_jobs();
        // The lock outlasts its feature until the job that has disabled that is reported.
        let is_alone = self.lock.is_owned() && self.needs_lock();
        let sharing = match () {
            () if is_alone || self.session.snapshot != HEAD => Sharing::Exclusive,
            () if self.needs_lock() => Sharing::Unlocked,
            () if self.has_other_watchers => Sharing::Watched,
            () => Sharing::Unwatched,
        };
        self.tell_sharing(sharing).await?;

        if let Err(refusal) = self.check_writable() {
            self.cache.send(Event::Pause).await?;
            self.answer_writers(&Err(refusal));
        } else if !self.quiesce.stops_writes() && !self.jobs.stop_writes() && (is_alone || !self.needs_lock()) {
            self.cache.send(Event::Resume).await?;
            self.answer_writers(&Ok(()));
        }
        Ok(())
    }

    /// Pauses writes or ends all I/O, answers whoever would wait in vain, and says when to try again.
    async fn fail(&mut self, error: Error) -> Option<Instant> {
        let is_refused = self.is_refusal(&error);
        let event = if error.kind() == Kind::Fenced {
            self.tell_lock(LockEvent::Fenced);
            self.session.is_owner.set(false);
            self.session.fence(&error);
            self.stop_requesting();
            self.is_polling_watchers.set(false);
            Event::Fenced(error.clone())
        } else {
            let effect = if is_refused { "requests fail" } else { "writes are paused" };
            self.session.warnings.warn(format_args!("{effect}: {error}"));
            Event::Pause
        };
        let _ = self.cache.send(event).await;
        self.fail_jobs(&error);
        if is_refused {
            self.answer_writers(&Err(Error::new(Kind::Io, error)));
        } else if ends_waiting(&error) {
            self.answer_writers(&Err(error));
        }
        self.refuse_snapshots();
        self.answer_updates();
        self.session.lease.fence_error().is_none().then(|| Instant::now() + RETRY_AFTER)
    }

    /// Whether the journal is damaged, or lacks commits that cannot be replayed. Waiting mends neither.
    fn is_refusal(&self, error: &Error) -> bool {
        (self.image.awaits_replay.get() && self.lock.is_held_unused() || self.may_have_log_without_journal())
            && matches!(error.kind(), Kind::Invalid | Kind::NotFound | Kind::Unsupported)
    }

    /// The journal may have been disabled at any time since the log was left, even while we were opening the image.
    fn may_have_log_without_journal(&self) -> bool {
        self.commit_plan.is_opening() && !self.header.metadata.features.has(Features::JOURNALING)
    }

    async fn clear_log_without_journal(&self) -> Result<()> {
        let (plan, header) = (&self.commit_plan, &self.session.header);
        if self.may_have_log_without_journal() {
            plan.remove_left(header, plan.find_left(header, None).await?).await?;
        }
        Ok(())
    }

    fn answer_writers(&mut self, answer: &Result<()>) {
        self.writers.drain(..).for_each(|writer| drop(writer.send(answer.clone())));
    }

    fn check_writable(&self) -> Result<()> {
        self.header.metadata.check_supported(false).and(self.image.check_readable())
    }

    fn needs_lock(&self) -> bool {
        self.header.metadata.features.has(Features::EXCLUSIVE_LOCK)
    }

    async fn tell_sharing(&mut self, sharing: Sharing) -> Result<()> {
        if std::mem::replace(&mut self.sharing, sharing) == sharing {
            return Ok(());
        }
        self.cache.send(Event::Sharing(sharing)).await
    }

    async fn close(&mut self) -> Result<()> {
        self.is_polling_watchers.set(false);
        self.stop_requesting();
        let unlocked = self.unlock().await;
        unlocked.and(self.session.unwatch().await)
    }
}
