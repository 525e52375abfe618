//! When to take the exclusive lock, when to ask for it, and when to hand it over. No I/O happens here, and no clock is
//! read.
//!
//! The coordinator gives each event to [`LockMachine::handle`], performs the action that comes back, and reports its
//! end as the next event. Work that must follow the lock, such as a journal's replay, belongs in `Prepare` and `Drain`.

#[cfg(test)]
mod tests;

use std::time::Duration;

use tokio::time::Instant;

use super::RETRY_AFTER;

/// Of two busy writers, each keeps the lock at least this long.
const TURN: Duration = Duration::from_millis(100);
/// How often waiting writes try the lock, since the notification of its release may be lost.
const TRY_EVERY: Duration = Duration::from_millis(250);
/// How long a lock that we have released is left to the writer that asked for it. The time doubles whenever that writer
/// is not heard to take it, since its link may be slow.
const WRITER_TIME_MIN: Duration = Duration::from_secs(2);
const WRITER_TIME_MAX: Duration = Duration::from_secs(16);
/// How long a free lock is left to those who need it, before we take it only to be allowed to cache.
const IDLE_TRY_AFTER: Duration = Duration::from_secs(1);
/// A job such as a flatten starts over whenever its client has to return the lock. So the time that our writes wait
/// before they ask for it doubles with each round, until the job fits. Our turn in between is a quarter of that time.
const JOB_TIME_MIN: Duration = Duration::from_secs(2);

/// The lock's life, as we see it. Beside each arrow is the event that causes it, and below each state its action.
///
/// ```text
///           Poll              Acquired              Prepared
/// Unowned --------> Acquiring --------> Preparing ------------> Owned
///  ^   ^    Busy    (TryLock)           (Prepare)                 |
///  |   +---------------+                                          | Poll, after a peer has
///  |                                                              | asked for the lock
///  |        Unlocked                    Drained                   v
///  +------------------ Releasing <---------------------------- Draining
///                      (Unlock)                                (Drain)
///
/// Unowned --Acquired--> Preparing     in a takeover
/// Preparing --Poll--> Releasing       if `Prepare` has failed, and a peer has asked
/// Any state --Poll--> Draining        if the lock may be ours, and we may no longer own it
/// Any state --Fenced--> Lost
/// ```
///
/// An image with the lock feature admits writes only in `Owned`. An action that fails sends no event, so the next `Poll` asks for it again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum LockState {
    Unowned(Waiting),
    /// The cluster may have given us the lock, and has not said so.
    Acquiring(Waiting),
    Preparing(Waiting, Turn),
    Owned(Turn),
    Draining(Turn),
    Releasing(Turn),
    Lost,
}

/// What we keep while the lock is not ours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Waiting {
    /// Waiting writes do not try the lock before this.
    retry_at: Instant,
    /// When to take the lock if it is free, although no write is waiting.
    idle_try_at: Option<Instant>,
    released_for: ReleasedFor,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ReleasedFor {
    Nobody,
    /// A writer that has not yet said that it has the lock.
    Writer,
    /// A job that has not been seen to end. We wait for it until this time.
    Job(Instant),
    EndedJob,
}

/// What we keep while the lock is ours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Turn {
    keep_until: Instant,
    /// A peer has been promised the lock.
    is_requested: bool,
    /// A peer wants it for a job.
    is_for_job: bool,
}

/// What the rest of the image needs of the lock at this moment.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    /// The image has the feature, and we may write to it.
    pub may_own: bool,
    /// `--exclusive` wants the lock whether or not a write does.
    pub is_exclusive: bool,
    /// A write is waiting for it.
    pub writes_wait: bool,
    /// It must stay with us for now, because the quiesce hook has yet to write.
    pub must_keep: bool,
}

/// What has happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockEvent {
    /// Time has passed, or the demand has changed.
    Poll,
    /// `TryLock` has succeeded, or we have taken over a dead worker's lock.
    Acquired,
    /// `TryLock` has found another owner.
    Busy,
    /// `Prepare` has ended.
    Prepared,
    /// `Drain` has ended.
    Drained,
    /// `Unlock` has ended.
    Unlocked,
    /// `Request` has found the lock free.
    RequestEnded,
    /// `Request` was refused, or has failed.
    RequestFailed,
    /// We have promised a peer the lock.
    PeerRequested,
    /// We have declined a peer's job, so it will ask for the lock and do the job itself.
    PeerHasJob,
    /// A peer has changed the header, as a job does at its end, or no peer is left.
    JobEnded,
    /// A peer says that it has the lock.
    PeerAcquired,
    /// A peer says that it has given it up.
    PeerReleased,
    /// The lock may have become free without our hearing of it.
    MayBeFree,
    /// The image is no longer ours.
    Fenced,
}

/// What the coordinator is to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockAction {
    /// Take the lock if it is free.
    TryLock,
    /// Ask the owner for it, unless that is under way.
    Request,
    /// Do all that must come before the first write: read the header, and load the object map.
    Prepare,
    /// Do all that must come before another client writes: stop admitting writes, and store those that we have.
    Drain,
    /// Drop what only an owner may keep, and give up the lock.
    Unlock,
}

/// A [`LockState`], and what outlasts it.
pub struct LockMachine {
    state: LockState,
    /// A quiesce hook cannot freeze anything for a client that finds the lock free, so with one we leave it free as
    /// briefly as we can.
    has_hook: bool,
    /// How long the lock is left to the next writer.
    writer_time: Duration,
    /// How long the next job may keep the lock from our writes.
    job_time: Duration,
    /// We have interrupted a job. One that is announced before this time is taken to be its next round.
    next_round_by: Option<Instant>,
}

impl Waiting {
    /// The lock is tried at once.
    fn new(now: Instant) -> Self {
        Self { retry_at: now, idle_try_at: Some(now), released_for: ReleasedFor::Nobody }
    }
}

impl Turn {
    fn new(keep_until: Instant) -> Self {
        Self { keep_until, is_requested: false, is_for_job: false }
    }
}

impl LockMachine {
    /// It starts without the lock.
    pub fn new(now: Instant, has_hook: bool) -> Self {
        Self {
            state: LockState::Unowned(Waiting::new(now)),
            has_hook,
            writer_time: WRITER_TIME_MIN,
            job_time: JOB_TIME_MIN,
            next_round_by: None,
        }
    }

    /// Whether the lock is ours, and ready for writes.
    pub fn is_owned(&self) -> bool {
        matches!(self.state, LockState::Owned(_))
    }

    /// Whether the cluster has the lock down as ours, although we cannot use it.
    pub fn is_held_unused(&self) -> bool {
        matches!(self.state, LockState::Preparing(..) | LockState::Releasing(_))
    }

    /// Whether a peer has the lock for a job that has not been seen to end.
    pub fn waits_for_job(&self) -> bool {
        matches!(self.state, LockState::Unowned(Waiting { released_for: ReleasedFor::Job(_), .. }))
    }

    /// When a `Poll` next has something to do, unless another event comes first. An action that has failed is not
    /// counted, since the coordinator paces those.
    pub fn deadline(&self, demand: Demand) -> Option<Instant> {
        match self.state {
            LockState::Unowned(waiting) if demand.may_own && self.wants(waiting, demand) => Some(waiting.retry_at),
            LockState::Unowned(waiting) if demand.may_own => waiting.idle_try_at,
            LockState::Owned(turn) if turn.is_requested && !demand.must_keep => Some(turn.keep_until),
            _ => None,
        }
    }

    /// Moves on by one event, and says what to do next.
    pub fn handle(&mut self, event: LockEvent, demand: Demand, now: Instant) -> Option<LockAction> {
        use LockState::*;
        let is_due = self.deadline(demand).is_some_and(|time| time <= now);
        let (state, action) = match (self.state, event) {
            (Lost, _) | (_, LockEvent::Fenced) => (Lost, None),

            (Acquiring(_) | Preparing(..), LockEvent::Poll) if !demand.may_own => {
                (Draining(Turn::new(now)), Some(LockAction::Drain))
            }
            (Unowned(waiting), LockEvent::Poll) if is_due => (Acquiring(waiting), Some(LockAction::TryLock)),
            (Acquiring(_), LockEvent::Poll) => (self.state, Some(LockAction::TryLock)),
            (Acquiring(waiting), LockEvent::Busy) if self.wants(waiting, demand) => (
                Unowned(Waiting { retry_at: now + TRY_EVERY, idle_try_at: None, ..waiting }),
                Some(LockAction::Request),
            ),
            (Acquiring(waiting), LockEvent::Busy) => (Unowned(Waiting { idle_try_at: None, ..waiting }), None),
            (Unowned(waiting) | Acquiring(waiting), LockEvent::Acquired) => {
                (Preparing(waiting, Turn::new(now)), Some(LockAction::Prepare))
            }
            // `Prepare` has failed, and may go on failing. No write was admitted, so there is nothing to drain.
            (Preparing(_, turn), LockEvent::Poll) if turn.is_requested && !demand.must_keep => {
                (Releasing(turn), Some(LockAction::Unlock))
            }
            (Preparing(..), LockEvent::Poll) => (self.state, Some(LockAction::Prepare)),
            (Preparing(waiting, turn), LockEvent::Prepared) => {
                (Owned(Turn { keep_until: self.begin_turn(waiting, demand, now), ..turn }), None)
            }

            (Owned(turn), LockEvent::Poll) if is_due || !demand.may_own => (Draining(turn), Some(LockAction::Drain)),
            (Draining(_), LockEvent::Poll) => (self.state, Some(LockAction::Drain)),
            (Draining(turn), LockEvent::Drained) => (Releasing(turn), Some(LockAction::Unlock)),
            (Releasing(_), LockEvent::Poll) => (self.state, Some(LockAction::Unlock)),
            (Releasing(turn), LockEvent::Unlocked) if turn.is_requested => {
                (Unowned(self.end_turn(turn.is_for_job, now)), None)
            }
            (Releasing(_), LockEvent::Unlocked) => (Unowned(Waiting::new(now)), None),

            (Owned(turn), _) => (Owned(self.note_as_owner(turn, event, now)), None),
            (Draining(turn), _) => (Draining(self.note_as_owner(turn, event, now)), None),
            (Unowned(waiting), _) => (Unowned(self.note_while_waiting(waiting, event, demand, now)), None),
            (Acquiring(waiting), _) => (Acquiring(self.note_while_waiting(waiting, event, demand, now)), None),
            (Preparing(waiting, turn), _) => (Preparing(waiting, self.note_as_owner(turn, event, now)), None),
            (Releasing(_), _) => (self.state, None),
        };
        self.state = state;
        action
    }

    /// Whether the lock is worth asking its owner for. A hook needs it before the next snapshot is announced.
    fn wants(&self, waiting: Waiting, demand: Demand) -> bool {
        let is_lent = matches!(waiting.released_for, ReleasedFor::Job(_) | ReleasedFor::EndedJob);
        demand.is_exclusive || demand.writes_wait || (is_lent && self.has_hook)
    }

    /// Says until when we keep the lock, even if a peer asks for it.
    fn begin_turn(&mut self, waiting: Waiting, demand: Demand, now: Instant) -> Instant {
        self.writer_time = match waiting.released_for {
            ReleasedFor::Writer => WRITER_TIME_MAX.min(self.writer_time * 2),
            _ => WRITER_TIME_MIN,
        };
        let has_interrupted = matches!(waiting.released_for, ReleasedFor::Job(_));
        let time = if has_interrupted { self.job_time / 4 } else { TURN };
        let keep_until = if demand.writes_wait { now + time } else { now };
        self.next_round_by = has_interrupted.then_some(keep_until + JOB_TIME_MIN);
        keep_until
    }

    /// Gives the peer that has asked the time that it needs.
    fn end_turn(&self, is_for_job: bool, now: Instant) -> Waiting {
        let retry_at = now + if is_for_job { self.job_time } else { self.writer_time };
        let released_for = if is_for_job { ReleasedFor::Job(retry_at) } else { ReleasedFor::Writer };
        Waiting { retry_at, idle_try_at: Some(retry_at + IDLE_TRY_AFTER), released_for }
    }

    fn note_as_owner(&mut self, turn: Turn, event: LockEvent, now: Instant) -> Turn {
        match event {
            LockEvent::PeerRequested => Turn { is_requested: true, ..turn },
            LockEvent::PeerHasJob if !turn.is_for_job => {
                let is_next_round = self.next_round_by.take().is_some_and(|time| now < time);
                self.job_time = if is_next_round { self.job_time * 2 } else { JOB_TIME_MIN };
                Turn { is_for_job: true, ..turn }
            }
            _ => turn,
        }
    }

    fn note_while_waiting(&self, mut waiting: Waiting, event: LockEvent, demand: Demand, now: Instant) -> Waiting {
        let idle_try_at = if self.has_hook { now } else { now + IDLE_TRY_AFTER };
        match (event, waiting.released_for) {
            (LockEvent::PeerAcquired, ReleasedFor::Writer) => {
                waiting = Waiting { retry_at: now + TURN, idle_try_at: None, released_for: ReleasedFor::Nobody };
            }
            (LockEvent::PeerAcquired, _) => waiting.idle_try_at = None,
            (LockEvent::PeerReleased, released_for) => {
                // A job that gives the lock back before we have asked for it has ended.
                if matches!(released_for, ReleasedFor::Job(until) if now < until) {
                    waiting.released_for = ReleasedFor::EndedJob;
                }
                (waiting.retry_at, waiting.idle_try_at) = (now, Some(idle_try_at));
            }
            // A client that stays open keeps the lock after its job.
            (LockEvent::JobEnded, ReleasedFor::Job(_)) => {
                (waiting.retry_at, waiting.released_for) = (now + TURN, ReleasedFor::EndedJob);
            }
            (LockEvent::MayBeFree, _) => waiting.idle_try_at = waiting.idle_try_at.or(Some(idle_try_at)),
            (LockEvent::RequestFailed, _) if self.wants(waiting, demand) => waiting.retry_at = now + RETRY_AFTER,
            (LockEvent::RequestEnded | LockEvent::RequestFailed, _) => waiting.retry_at = now,
            _ => {}
        }
        waiting
    }
}
