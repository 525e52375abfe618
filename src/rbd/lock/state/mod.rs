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
/// is not seen to take it, since its link may be slow.
const WRITER_TIME_MIN: Duration = Duration::from_secs(2);
const WRITER_TIME_MAX: Duration = Duration::from_secs(16);
/// How long a free lock is left to those who need it, before we take it only to be allowed to cache.
const IDLE_TRY_AFTER: Duration = Duration::from_secs(1);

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
    /// We have released it for a writer that has not yet been seen with it.
    is_left_to_peer: bool,
    /// That writer says that it has taken or released it. This may be of an earlier turn, since librados sends an
    /// unfinished notification again after each reset.
    must_check: bool,
}

/// What we keep while the lock is ours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Turn {
    keep_until: Instant,
    /// A peer has been promised the lock.
    is_requested: bool,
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
    /// It must stay with us for now, because a job is running.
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
    /// `CheckPeer` has found that a peer has taken the lock.
    PeerSeen,
    /// `CheckPeer` has found that none has.
    PeerNotSeen,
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
    /// Find out whether a peer has taken it since we released it.
    CheckPeer,
    /// Ask the owner for it, unless that is under way.
    Request,
    /// Do all that must come before the first write: read the header, load the object map, replay the journal.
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
}

impl Waiting {
    /// The lock is tried at once.
    fn new(now: Instant) -> Self {
        Self { retry_at: now, idle_try_at: Some(now), is_left_to_peer: false, must_check: false }
    }

    /// Another client has the lock, and only a write makes us try it.
    fn for_owner(retry_at: Instant) -> Self {
        Self { idle_try_at: None, ..Self::new(retry_at) }
    }
}

impl Turn {
    fn new(keep_until: Instant) -> Self {
        Self { keep_until, is_requested: false }
    }

    fn note(self, event: LockEvent) -> Self {
        Self { is_requested: self.is_requested || event == LockEvent::PeerRequested, ..self }
    }
}

impl Demand {
    /// Whether the lock is worth asking its owner for.
    fn wants_lock(self) -> bool {
        self.is_exclusive || self.writes_wait
    }
}

impl LockMachine {
    /// It starts without the lock.
    pub fn new(now: Instant, has_hook: bool) -> Self {
        Self { state: LockState::Unowned(Waiting::new(now)), has_hook, writer_time: WRITER_TIME_MIN }
    }

    /// Whether the lock is ours, and ready for writes.
    pub fn is_owned(&self) -> bool {
        matches!(self.state, LockState::Owned(_))
    }

    /// Whether the cluster has the lock down as ours, although we cannot use it.
    pub fn is_held_unused(&self) -> bool {
        matches!(self.state, LockState::Preparing(..) | LockState::Releasing(_))
    }

    /// Whether we would give the lock up if `must_keep` allowed it.
    pub fn waits_to_release(&self, demand: Demand) -> bool {
        matches!(self.state, LockState::Owned(turn) if turn.is_requested || !demand.may_own)
    }

    /// When a `Poll` next has something to do, unless another event comes first. An action that has failed is not
    /// counted, since the coordinator paces those.
    pub fn deadline(&self, demand: Demand) -> Option<Instant> {
        match self.state {
            LockState::Unowned(waiting) if demand.may_own && demand.wants_lock() => Some(waiting.retry_at),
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
            (Unowned(waiting), LockEvent::Poll) if waiting.must_check => (self.state, Some(LockAction::CheckPeer)),
            (Unowned(waiting), LockEvent::Poll) if is_due => (Acquiring(waiting), Some(LockAction::TryLock)),
            (Acquiring(_), LockEvent::Poll) => (self.state, Some(LockAction::TryLock)),
            (Acquiring(_), LockEvent::Busy) if demand.wants_lock() => {
                (Unowned(Waiting::for_owner(now + TRY_EVERY)), Some(LockAction::Request))
            }
            (Acquiring(waiting), LockEvent::Busy) => (Unowned(Waiting::for_owner(waiting.retry_at)), None),
            (Unowned(waiting) | Acquiring(waiting), LockEvent::Acquired) => {
                (Preparing(waiting, Turn::new(now)), Some(LockAction::Prepare))
            }
            // `Prepare` has failed, and may go on failing. No write was admitted, so there is nothing to drain.
            (Preparing(_, turn), LockEvent::Poll) if turn.is_requested => (Releasing(turn), Some(LockAction::Unlock)),
            (Preparing(..), LockEvent::Poll) => (self.state, Some(LockAction::Prepare)),
            (Preparing(waiting, turn), LockEvent::Prepared) => {
                (Owned(Turn { keep_until: self.begin_turn(waiting, demand, now), ..turn }), None)
            }

            (Owned(turn), LockEvent::Poll) if is_due || (!demand.may_own && !demand.must_keep) => {
                (Draining(turn), Some(LockAction::Drain))
            }
            (Draining(_), LockEvent::Poll) => (self.state, Some(LockAction::Drain)),
            (Draining(turn), LockEvent::Drained) => (Releasing(turn), Some(LockAction::Unlock)),
            (Releasing(_), LockEvent::Poll) => (self.state, Some(LockAction::Unlock)),
            (Releasing(turn), LockEvent::Unlocked) if turn.is_requested => (Unowned(self.end_turn(now)), None),
            (Releasing(_), LockEvent::Unlocked) => (Unowned(Waiting::new(now)), None),

            (Owned(turn), _) => (Owned(turn.note(event)), None),
            (Draining(turn), _) => (Draining(turn.note(event)), None),
            (Unowned(waiting), _) => (Unowned(self.note_while_waiting(waiting, event, demand, now)), None),
            (Acquiring(waiting), _) => (Acquiring(self.note_while_waiting(waiting, event, demand, now)), None),
            (Preparing(waiting, turn), _) => (Preparing(waiting, turn.note(event)), None),
            (Releasing(_), _) => (self.state, None),
        };
        self.state = state;
        action
    }

    /// Says until when we keep the lock, even if a peer asks for it.
    fn begin_turn(&mut self, waiting: Waiting, demand: Demand, now: Instant) -> Instant {
        self.writer_time =
            if waiting.is_left_to_peer { WRITER_TIME_MAX.min(self.writer_time * 2) } else { WRITER_TIME_MIN };
        if demand.writes_wait { now + TURN } else { now }
    }

    /// Gives the peer that has asked the time that it needs.
    fn end_turn(&self, now: Instant) -> Waiting {
        let retry_at = now + self.writer_time;
        Waiting { retry_at, idle_try_at: Some(retry_at + IDLE_TRY_AFTER), is_left_to_peer: true, must_check: false }
    }

    fn note_while_waiting(&self, mut waiting: Waiting, event: LockEvent, demand: Demand, now: Instant) -> Waiting {
        let idle_try_at = if self.has_hook { now } else { now + IDLE_TRY_AFTER };
        match event {
            // It may have released the lock already.
            LockEvent::PeerSeen => waiting = Waiting { idle_try_at: Some(idle_try_at), ..Waiting::new(now + TURN) },
            LockEvent::PeerNotSeen => waiting.must_check = false,
            LockEvent::PeerAcquired | LockEvent::PeerReleased if waiting.is_left_to_peer => waiting.must_check = true,
            _ if waiting.is_left_to_peer => {}
            LockEvent::PeerAcquired => waiting.idle_try_at = None,
            LockEvent::PeerReleased => (waiting.retry_at, waiting.idle_try_at) = (now, Some(idle_try_at)),
            LockEvent::MayBeFree => waiting.idle_try_at = waiting.idle_try_at.or(Some(idle_try_at)),
            LockEvent::RequestFailed if demand.wants_lock() => waiting.retry_at = now + RETRY_AFTER,
            LockEvent::RequestEnded | LockEvent::RequestFailed => waiting.retry_at = now,
            _ => {}
        }
        waiting
    }
}
