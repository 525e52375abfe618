//! The exclusive lock: when to take it, to ask for it, and to hand it over.

use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::Instant;
use tracing::debug;

use super::{RETRY_AFTER, Steward};
use crate::disk::{Event, Sharing};
use crate::rbd::format::{Features, HEAD, MapObject, Message, ends_waiting};
use crate::support::error::{Kind, Result};

/// Of two busy writers, each keeps the lock at least this long.
const TURN: Duration = Duration::from_millis(100);
/// How often waiting writes try the lock, since the news of its release may be lost.
const TRY_EVERY: Duration = Duration::from_millis(250);
/// How long a lock that we have released is left to the writer that asked for it.
const HAND_OVER_TIME: Duration = Duration::from_secs(2);
/// How long a free lock is left to those who need it, before we take it only to be allowed to cache.
const IDLE_TAKE_AFTER: Duration = Duration::from_secs(1);
/// A job such as a flatten starts over whenever its client has to return the lock. So the time that our writes wait
/// before they ask for it doubles with each round, until the job fits. Our turn in between is a quarter of it.
const JOB_TIME_MIN: Duration = Duration::from_secs(2);

/// When to give the lock and when to want it back. It has no clock and does no I/O.
pub(super) struct Tenure {
    /// A peer has been promised the lock.
    promised: bool,
    /// The peer wants it for a job.
    for_job: bool,
    job_time: Duration,
    /// A peer has the lock for a job that has not been seen to end, and we wait for it until this time.
    job_until: Option<Instant>,
    /// We have interrupted a job. One that is announced before this time is taken to be its next round.
    next_round_by: Option<Instant>,
    /// The lock is away on loan for a job, ended or not.
    lent: bool,
    /// We have released it for a writer, and not heard that it was taken.
    handing_over: bool,
    keep_until: Instant,
    /// Waiting writes do not ask for the lock before this.
    ask_at: Instant,
    /// When to take the lock if it is free, although no write is waiting.
    take_at: Option<Instant>,
    idle_take_after: Duration,
}

impl Tenure {
    /// An `eager` one leaves no free lock lying.
    pub fn new(now: Instant, eager: bool) -> Self {
        Self {
            promised: false,
            for_job: false,
            job_time: JOB_TIME_MIN,
            job_until: None,
            next_round_by: None,
            lent: false,
            handing_over: false,
            keep_until: now,
            ask_at: now,
            take_at: Some(now),
            idle_take_after: if eager { Duration::ZERO } else { IDLE_TAKE_AFTER },
        }
    }

    pub fn note(&mut self, message: Message, now: Instant) {
        match message {
            Message::RequestLock(_) => self.promised = true,
            Message::Job(_) if !self.for_job => {
                let again = self.next_round_by.take().is_some_and(|time| now < time);
                self.job_time = if again { self.job_time * 2 } else { JOB_TIME_MIN };
                self.for_job = true;
            }
            // Jobs end with this, and a client that stays open keeps the lock afterwards.
            Message::HeaderUpdate => self.end_job(now),
            Message::AcquiredLock(_) => {
                self.take_at = None;
                if std::mem::take(&mut self.handing_over) {
                    self.ask_at = now + TURN;
                }
            }
            Message::ReleasedLock(_) => {
                self.job_until.take_if(|until| now < *until);
                self.ask_at = now;
                self.take_at = Some(now + self.idle_take_after);
            }
            _ => {}
        }
    }

    pub fn waits_for_job(&self) -> bool {
        self.job_until.is_some()
    }

    pub fn end_job(&mut self, now: Instant) {
        if self.job_until.take().is_some() {
            self.ask_at = now + TURN;
        }
    }

    /// The lock may have become ours to take, without our hearing of a release.
    pub fn try_soon(&mut self, now: Instant) {
        self.take_at.get_or_insert(now + self.idle_take_after);
    }

    fn gained(&mut self, now: Instant, writes_wait: bool) {
        let interrupted = self.job_until.take().is_some();
        let turn = if interrupted { self.job_time / 4 } else { TURN };
        self.keep_until = now + if writes_wait { turn } else { Duration::ZERO };
        self.next_round_by = interrupted.then_some(self.keep_until + JOB_TIME_MIN);
        (self.promised, self.for_job, self.lent, self.handing_over) = (false, false, false, false);
    }

    /// Gives the peer that we are making way for the time that it needs.
    fn stand_back(&mut self, now: Instant) {
        self.ask_at = now + if self.for_job { self.job_time } else { HAND_OVER_TIME };
        self.job_until = self.for_job.then_some(self.ask_at);
        (self.lent, self.handing_over) = (self.for_job, !self.for_job);
        self.take_at = Some(self.ask_at + IDLE_TAKE_AFTER);
    }
}

impl Steward {
    fn may_own_lock(&self) -> bool {
        !self.image.read_only && self.needs_lock() && self.check_writable().is_ok()
    }

    /// Whether the lock is worth asking its owner for. A hook needs it before the next snapshot is announced.
    fn wants_lock(&self) -> bool {
        self.presence.exclusive.get() || !self.claims.is_empty() || (self.tenure.lent && self.quiesce.has_hook())
    }

    /// When `settle_lock` next has something to do, unless news comes first.
    pub(super) fn lock_deadline(&self) -> Option<Instant> {
        let Tenure { promised, keep_until, ask_at, take_at, .. } = self.tenure;
        match self.presence.owns_lock.get() {
            true => (promised && !self.quiesce.keeps_lock()).then_some(keep_until),
            false if !self.may_own_lock() => None,
            false if self.wants_lock() => Some(ask_at),
            false => take_at,
        }
    }

    pub(super) async fn settle_lock(&mut self) -> Result<()> {
        if self.lock_deadline().is_some_and(|time| time <= Instant::now()) {
            if self.presence.owns_lock.get() {
                self.upstream.send(Event::Drain).await?;
                self.tenure.stand_back(Instant::now());
                self.quiesce.go_on_expecting();
                self.release().await?;
            } else {
                self.acquire().await?;
            }
        }
        if !self.may_own_lock() && self.presence.may_hold_lock().await {
            self.upstream.send(Event::Drain).await?;
            self.release().await?;
        }
        Ok(())
    }

    async fn acquire(&mut self) -> Result<()> {
        if !self.presence.try_lock().await? {
            self.tenure.take_at = None;
            if self.wants_lock() {
                self.tenure.ask_at = Instant::now() + TRY_EVERY;
                if self.request.as_ref().is_none_or(|request| request.is_finished()) {
                    self.request = Some(spawn_local(self.presence.clone().request_lock()));
                }
            }
            return Ok(());
        }
        debug!("took the lock");
        self.stop_asking();
        self.quiesce.expect_none();
        // The last owner may have changed anything.
        (self.stale, self.map_ready) = (true, false);
        let prepared = async {
            self.refresh().await?;
            self.load_map().await
        };
        let prepared = prepared.await;
        self.tenure.gained(Instant::now(), !self.claims.is_empty());
        prepared
    }

    pub(super) fn stop_asking(&mut self) {
        self.request.take().inspect(|request| request.abort());
    }

    /// Takes note of how a request for the lock has ended.
    pub(super) fn note_answer(&mut self, answer: Result<()>) {
        match &answer {
            Err(error) if error.kind() == Kind::Fenced => self.presence.give_up(error),
            _ if self.request.is_none() => return,
            Err(error) if error.kind() == Kind::ReadOnly || ends_waiting(error) => {
                self.presence.standing.borrow_mut().refusal = Some(error.clone());
                self.answer_claims(&answer);
            }
            Err(error) => self.presence.warnings.warn(format_args!("cannot ask for the lock: {error}")),
            Ok(()) => {}
        }
        let pause = if answer.is_err() && self.wants_lock() { RETRY_AFTER } else { Duration::ZERO };
        self.tenure.ask_at = Instant::now() + pause;
    }

    /// Gives up the lock if it may be ours. Writes are paused, and nothing is dirty or in flight.
    pub(super) async fn release(&mut self) -> Result<()> {
        if !self.presence.may_hold_lock().await {
            return Ok(());
        }
        self.presence.owns_lock.set(false);
        self.image.map.take();
        self.tell_sharing(Sharing::Yielded).await?;
        if self.revision.features.has(Features::OBJECT_MAP) {
            MapObject::new(&self.presence.header, HEAD)?.unlock().await?;
        }
        self.presence.unlock().await?;
        debug!("gave up the lock");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rbd::format::{Job, Peer};

    /// Lends the lock for a job at `now`, and gets it back `after` that. Gives the seconds that it was ready to wait.
    fn round(tenure: &mut Tenure, now: &mut Instant, after: Option<Duration>) -> u64 {
        tenure.note(Message::Job(Job::Other), *now);
        tenure.stand_back(*now);
        let patience = tenure.ask_at - *now;
        *now += after.unwrap_or(patience);
        tenure.note(Message::ReleasedLock(Peer::default()), *now);
        tenure.gained(*now, true);
        patience.as_secs()
    }

    #[test]
    fn only_a_job_that_we_interrupt_gets_more_time() {
        let mut now = Instant::now();
        let mut tenure = Tenure::new(now, false);
        let rounds = [(); 7].map(|()| round(&mut tenure, &mut now, None));
        assert_eq!(rounds, [2, 4, 8, 16, 32, 64, 128]);
        let rounds = [(); 3].map(|()| round(&mut tenure, &mut now, Some(TURN)));
        assert_eq!(rounds, [256, 2, 2]);
        round(&mut tenure, &mut now, None);
        now += 2 * JOB_TIME_MIN;
        assert_eq!(round(&mut tenure, &mut now, None), 2);
    }

    #[test]
    fn a_released_lock_is_left_to_the_writer_that_asked_until_it_has_had_a_turn() {
        let now = Instant::now();
        let mut tenure = Tenure::new(now, false);
        tenure.note(Message::RequestLock(Peer::default()), now);
        tenure.stand_back(now);
        assert_eq!(tenure.ask_at, now + HAND_OVER_TIME);
        tenure.note(Message::AcquiredLock(Peer::default()), now + TURN);
        assert_eq!(tenure.ask_at, now + 2 * TURN);
    }

    #[test]
    fn a_client_that_keeps_the_lock_after_its_job_is_asked_at_once() {
        let now = Instant::now();
        let mut tenure = Tenure::new(now, false);
        tenure.note(Message::Job(Job::Other), now);
        tenure.stand_back(now);
        tenure.note(Message::HeaderUpdate, now);
        assert_eq!(tenure.ask_at, now + TURN);
    }
}
