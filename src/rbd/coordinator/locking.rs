//! Performs what the lock's state machine asks for.

use tokio::task::spawn_local;
use tokio::time::Instant;

use super::ImageCoordinator;
use crate::disk::{ClientId, Event, RecoveryState, Sharing};
use crate::rbd::format::{Features, HEAD, MapObject};
use crate::rbd::jobs::replay_journal;
use crate::rbd::journal::{Journal, JournalReader};
use crate::rbd::lease::ends_waiting;
use crate::rbd::lock::{Demand, LockAction, LockEvent};
use crate::support::error::{Context, Error, Kind, Result};

fn advise_on_journal(error: Error) -> Error {
    let error = error.within("cannot open the image's journal");
    match error.kind() {
        Kind::Invalid | Kind::NotFound => error.advise("`rbd feature disable IMAGE journaling` gives it up"),
        _ => error,
    }
}

impl ImageCoordinator {
    pub(super) fn demand(&self) -> Demand {
        Demand {
            may_own: !self.image.read_only && self.needs_lock() && self.check_writable().is_ok(),
            is_exclusive: self.session.exclusive.get(),
            writes_wait: !self.writers.is_empty(),
            must_keep: self.jobs.are_running(),
        }
    }

    /// Passes on an event from outside. An action that it causes is dropped here, and the next `Poll` returns it again.
    pub(super) fn tell_lock(&mut self, event: LockEvent) {
        self.lock.handle(event, self.demand(), Instant::now());
    }

    /// Performs actions until the lock is at rest.
    pub(super) async fn drive_lock(&mut self) -> Result<()> {
        let mut event = LockEvent::Poll;
        while let Some(action) = self.lock.handle(event, self.demand(), Instant::now()) {
            event = match action {
                LockAction::TryLock if self.session.try_lock().await? => LockEvent::Acquired,
                LockAction::TryLock => LockEvent::Busy,
                LockAction::CheckPeer if self.session.has_peer_had_lock().await? => LockEvent::PeerSeen,
                LockAction::CheckPeer => LockEvent::PeerNotSeen,
                LockAction::Request => {
                    self.start_requesting();
                    break;
                }
                LockAction::Prepare => self.after_acquire().await.map(|()| LockEvent::Prepared)?,
                LockAction::Drain => self.cache.send(Event::Drain).await.map(|()| LockEvent::Drained)?,
                LockAction::Unlock => self.unlock().await.map(|()| LockEvent::Unlocked)?,
            };
        }
        // The last owner may have left an image that we must not write to.
        if self.lock.is_owned() && !self.demand().may_own && !self.demand().must_keep {
            return Box::pin(self.drive_lock()).await;
        }
        Ok(())
    }

    /// All that comes between taking the lock and the first write.
    async fn after_acquire(&mut self) -> Result<()> {
        self.stop_requesting();
        self.image.has_changed.set(false);
        // The last owner may have changed anything.
        (self.header.must_read, self.header.must_load_map) = (true, true);
        self.refresh().await?;
        self.load_map().await?;
        if self.header.metadata.features.has(Features::JOURNALING) && self.demand().may_own {
            self.open_journal().await?;
        }
        Ok(())
    }

    async fn open_journal(&mut self) -> Result<()> {
        let (mut replayed, header) = (self.replay().await?, self.session.header.clone());
        let mut left = self.commit_plan.find_left(&header, Some(&replayed)).await?;
        if left.has_unsent() {
            left.append_to(replayed).await?;
            replayed = self.replay().await?;
        }
        self.commit_plan.remove_left(&header, left).await?;
        let journal = Journal::open(replayed, &self.commit_plan).await.map_err(advise_on_journal)?;
        self.image.set_journal(Some(journal));
        self.session.note_journal(&self.image);
        Ok(())
    }

    async fn replay(&mut self) -> Result<JournalReader> {
        let replayed = replay_journal(&self.session, &self.image).await;
        // It may have held jobs.
        self.header.must_read = true;
        let replayed = replayed.map_err(advise_on_journal)?;
        self.refresh().await.map(|()| replayed)
    }

    /// Leaves the next owner no change that could still arrive, and nothing to replay but those that have failed.
    pub(super) async fn end_changes(&mut self) -> Result<()> {
        let _paused = self.image.pause_redo().await;
        // A job, a replay or a read may have sent one that has timed out.
        self.image.objects().sync().await.unless(Kind::Fenced)?;
        if let Some(journal) = self.image.journal() {
            journal.close().await.unless(Kind::Fenced).context(|| "cannot close the image's journal")?;
            self.image.set_journal(None);
            self.session.note_journal(&self.image);
        }
        Ok(())
    }

    /// Gives up the lock if it may be ours. Writes are paused, and nothing is dirty or in flight.
    pub(super) async fn unlock(&mut self) -> Result<()> {
        if !self.session.may_hold_lock().await {
            return Ok(());
        }
        self.end_changes().await?;
        self.session.is_owner.set(false);
        self.image.map.take();
        self.tell_sharing(Sharing::Unlocked).await?;
        if self.header.metadata.features.has(Features::OBJECT_MAP) {
            // The next owner breaks a map's lock that is left behind.
            match MapObject::new(&self.session.header, HEAD)?.unlock().await {
                Err(error) if error.kind() != Kind::Fenced => {
                    self.session.warnings.warn(format_args!("cannot unlock the object map: {error}"))
                }
                unlocked => unlocked?,
            }
        }
        self.session.unlock().await
    }

    fn start_requesting(&mut self) {
        if self.lock_request.as_ref().is_none_or(|request| request.is_finished()) {
            self.lock_request = Some(spawn_local(self.session.clone().request_lock()));
        }
    }

    pub(super) fn stop_requesting(&mut self) {
        self.lock_request.take().inspect(|request| request.abort());
    }

    /// Takes note of how a request for the lock has ended.
    pub(super) fn note_lock_answer(&mut self, answer: Result<()>) {
        match &answer {
            Err(error) if error.kind() == Kind::Fenced => self.session.fence(error),
            _ if self.lock_request.is_none() => return,
            Err(error) if error.kind() == Kind::ReadOnly || ends_waiting(error) => {
                self.commit_plan.end_opening();
                self.status.borrow_mut().refusal = Some(error.clone());
                self.answer_writers(&answer);
            }
            Err(error) => self.session.warnings.warn(format_args!("cannot ask for the lock: {error}")),
            Ok(()) => {}
        }
        self.tell_lock(if answer.is_ok() { LockEvent::RequestEnded } else { LockEvent::RequestFailed });
    }

    /// Takes the place of the device's earlier workers, and their lock if they have left it.
    pub(super) async fn take_over(&mut self, recovery: &mut RecoveryState, me: &ClientId) -> Result<()> {
        let taken_over = self.session.take_over(recovery, me, self.needs_lock()).await;
        if self.session.is_owner.get() {
            self.tell_lock(LockEvent::Acquired);
        }
        taken_over
    }

    /// The same for a worker that has handed over in a `restart`, after we had opened the image.
    pub(super) async fn accept_handover(&mut self) {
        let Some((mut recovery, waiter)) = self.handover.take() else { return };
        let accepted = async {
            let me = self.session.header.client_id()?;
            (self.header.must_read, self.header.must_load_map) = (true, true);
            self.take_over(&mut recovery, &me).await?;
            recovery.replay(&*self.image, &me).await
        };
        let _ = waiter.send(accepted.await);
    }
}
