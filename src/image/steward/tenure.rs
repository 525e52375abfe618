//! The exclusive lock: taking it, asking for it, breaking a dead owner's, and handing it over.

use std::time::Duration;

use nix::errno::Errno;
use tokio::time::Instant;
use tracing::{debug, warn};

use super::{Steward, check_supported};
use crate::disk::{Event, Sharing};
use crate::error::{Error, Kind, Result};
use crate::store::rbd::{Answer, Features, HEAD, MapObject, Message, Peer, owner_of};

/// Of two busy writers, each keeps the lock at least this long.
const TURN: Duration = Duration::from_millis(100);
/// How long to wait for a release that was promised before asking again.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(1);
/// How long a free lock is left to those who need it, before we take it only to be allowed to cache.
const IDLE_TAKE_AFTER: Duration = Duration::from_secs(1);
/// A job such as a flatten starts over whenever its client has to return the lock. So the time that our writes wait
/// before they ask for it doubles with each round, between these bounds.
const JOB_TIME_MIN: Duration = Duration::from_secs(2);
const JOB_TIME_MAX: Duration = Duration::from_secs(64);

pub(super) struct Tenure {
    /// The watch handle in the cookie of a lock that is ours, or may be after an attempt that failed.
    cookie: Option<u64>,
    /// A peer has been promised the lock.
    promised: bool,
    /// The peer wants it for a job.
    for_job: bool,
    job_time: Duration,
    keep_until: Instant,
    /// Waiting writes do not ask for the lock before this.
    ask_at: Instant,
    /// When to take the lock if it is free, although no write is waiting.
    take_at: Option<Instant>,
}

impl Tenure {
    pub fn new() -> Self {
        let now = Instant::now();
        let (promised, for_job, job_time) = (false, false, JOB_TIME_MIN);
        Self { cookie: None, promised, for_job, job_time, keep_until: now, ask_at: now, take_at: Some(now) }
    }

    pub fn note(&mut self, message: Message) {
        match message {
            Message::RequestLock(_) => self.promised = true,
            Message::Job => self.for_job = true,
            Message::AcquiredLock(_) => self.take_at = None,
            Message::ReleasedLock(_) => {
                let now = Instant::now();
                if now < self.ask_at {
                    self.job_time = JOB_TIME_MIN;
                }
                self.ask_at = now;
                self.take_at = Some(now + IDLE_TAKE_AFTER);
            }
            _ => {}
        }
    }

    /// The lock may have become ours to take, without anybody releasing it.
    pub fn try_soon(&mut self) {
        self.take_at.get_or_insert(Instant::now() + IDLE_TAKE_AFTER);
    }

    /// Gives the peer that we just made way for the time that it needs.
    fn stand_back(&mut self) {
        let pause = if self.for_job { self.job_time } else { TURN };
        if self.for_job {
            self.job_time = JOB_TIME_MAX.min(self.job_time * 2);
        }
        self.ask_at = Instant::now() + pause;
        self.take_at = Some(self.ask_at + IDLE_TAKE_AFTER);
    }
}

impl Steward {
    fn me(&self) -> Peer {
        let handle = self.registration.as_ref().map_or(0, |registration| registration.handle());
        Peer { instance: self.header.instance(), handle }
    }

    fn may_own_lock(&self) -> bool {
        !self.image.read_only && self.needs_lock() && check_supported(&self.revision, false).is_ok()
    }

    /// When `settle_lock` next has something to do, unless news comes first.
    pub(super) fn lock_deadline(&self) -> Option<Instant> {
        let Tenure { promised, keep_until, ask_at, take_at, .. } = self.tenure;
        match self.role.owns_lock.get() {
            true => promised.then_some(keep_until),
            false if !self.may_own_lock() => None,
            false if self.claims.is_empty() => take_at,
            false => Some(ask_at),
        }
    }

    pub(super) async fn settle_lock(&mut self) -> Result<()> {
        if self.lock_deadline().is_some_and(|time| time <= Instant::now()) {
            if self.role.owns_lock.get() {
                self.upstream.send(Event::Drain).await?;
                self.tenure.stand_back();
                self.release().await?;
            } else {
                self.acquire().await?;
            }
        }
        if self.tenure.cookie.is_some() && !self.may_own_lock() {
            self.upstream.send(Event::Drain).await?;
            self.release().await?;
        }
        Ok(())
    }

    async fn acquire(&mut self) -> Result<()> {
        let me = self.me();
        self.tenure.cookie = Some(me.handle);
        if !self.header.try_lock(me.handle).await? {
            (self.tenure.cookie, self.tenure.take_at) = (None, None);
            if !self.claims.is_empty() {
                let pause = self.ask(me).await?;
                self.tenure.ask_at = Instant::now() + pause;
            }
            return Ok(());
        }
        debug!("took the lock");
        self.role.owns_lock.set(true);
        (self.tenure.promised, self.tenure.for_job) = (false, false);
        drop(self.header.notify(Message::AcquiredLock(me)));
        // The last owner may have changed anything.
        (self.stale, self.map_ready) = (true, false);
        self.refresh().await?;
        self.load_map().await?;
        self.tenure.keep_until = Instant::now() + if self.claims.is_empty() { Duration::ZERO } else { TURN };
        Ok(())
    }

    /// Asks the owner for the lock, and breaks it if the owner is dead. Says how long to wait before trying again.
    async fn ask(&mut self, me: Peer) -> Result<Duration> {
        let Some(locker) = self.header.locker().await? else { return Ok(Duration::ZERO) };
        let client = &locker.client;
        let Some(owner) = owner_of(&locker) else {
            return Ok(self.refuse_claims(format!("{client} has locked the image by hand; see `rbd lock ls`")));
        };
        Ok(match self.header.notify(Message::RequestLock(me)).await?.from(owner) {
            Some(Some(Answer::No(Errno::EROFS))) => self.refuse_claims(format!("{client} has the image exclusively")),
            // It is alive, and between owning the lock and not.
            Some(Some(Answer::Seen)) => TURN,
            Some(_) => ASK_AGAIN_AFTER,
            None => {
                if self.header.locker().await?.as_ref() == Some(&locker) {
                    warn!("{client} holds the image's lock but has stopped watching; blocklisting it");
                    self.header.evict(&locker).await?;
                }
                Duration::ZERO
            }
        })
    }

    fn refuse_claims(&mut self, reason: String) -> Duration {
        self.answer_claims(&Err(Error::new(Kind::ReadOnly, format!("cannot write: {reason}"))));
        Duration::ZERO
    }

    /// Gives up the lock if it may be ours. Writes are paused, and nothing is dirty or in flight.
    pub(super) async fn release(&mut self) -> Result<()> {
        let Some(cookie) = self.tenure.cookie else { return Ok(()) };
        self.disown().await?;
        if self.revision.features.has(Features::OBJECT_MAP) {
            MapObject::new(&self.header, HEAD)?.unlock().await?;
        }
        self.header.unlock(cookie).await?;
        self.tenure.cookie = None;
        debug!("gave up the lock");
        drop(self.header.notify(Message::ReleasedLock(self.me())));
        Ok(())
    }

    /// Drops all that only the owner may believe.
    async fn disown(&mut self) -> Result<()> {
        self.role.owns_lock.set(false);
        self.image.map.take();
        self.tell_sharing(Sharing::Yielded).await
    }

    /// Ties our lock to the new watch, or finds that it was broken meanwhile.
    pub(super) async fn relock(&mut self) -> Result<()> {
        let (Some(lost), me) = (self.tenure.cookie, self.me()) else { return Ok(()) };
        if self.header.relock(lost, me.handle).await? {
            self.tenure.cookie = Some(me.handle);
            drop(self.header.notify(Message::AcquiredLock(me)));
            return Ok(());
        }
        // First, so that nothing dirty is written without the lock or the map.
        self.upstream.send(Event::Revoked).await?;
        warn!("the image's lock was broken while we were not watching");
        self.tenure.cookie = None;
        self.tenure.try_soon();
        self.disown().await
    }
}
