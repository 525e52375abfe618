//! The state machine alone, with events in place of a cluster.

use super::LockAction::*;
use super::LockEvent::*;
use super::*;

const IDLE: Demand = Demand { may_own: true, is_exclusive: false, writes_wait: false, must_keep: false };
const WRITING: Demand = Demand { writes_wait: true, ..IDLE };

struct LockRig {
    machine: LockMachine,
    demand: Demand,
    now: Instant,
}

impl LockRig {
    fn new(demand: Demand) -> Self {
        let now = Instant::now();
        Self { machine: LockMachine::new(now, false), demand, now }
    }

    fn owner(demand: Demand) -> Self {
        let mut rig = Self::new(demand);
        rig.acquire();
        rig
    }

    /// The actions that these events cause.
    fn feed(&mut self, events: &[LockEvent]) -> Vec<LockAction> {
        events.iter().filter_map(|event| self.machine.handle(*event, self.demand, self.now)).collect()
    }

    /// Moves the clock to the deadline, and says how far that was.
    fn wait(&mut self) -> Duration {
        let time = self.machine.deadline(self.demand).unwrap().saturating_duration_since(self.now);
        self.now += time;
        time
    }

    fn acquire(&mut self) {
        assert_eq!(self.feed(&[Poll, Acquired, Prepared]), [TryLock, Prepare]);
        assert!(self.machine.is_owned());
    }

    fn release(&mut self) {
        self.feed(&[PeerRequested]);
        self.wait();
        assert_eq!(self.feed(&[Poll, Drained, Unlocked]), [Drain, Unlock]);
    }
}

#[test]
fn a_busy_lock_is_requested_only_for_a_write() {
    let mut rig = LockRig::new(IDLE);
    assert_eq!(rig.feed(&[Poll, Busy, Poll]), [TryLock]);
    assert_eq!(rig.machine.deadline(IDLE), None);
    rig.demand = WRITING;
    assert_eq!(rig.feed(&[Poll, Busy, Poll]), [TryLock, Request]);
    assert_eq!(rig.wait(), TRY_EVERY);
    rig.feed(&[RequestFailed]);
    assert_eq!(rig.wait(), RETRY_AFTER);
}

#[test]
fn an_idle_client_takes_a_released_lock_after_a_pause_unless_it_has_a_hook() {
    for (has_hook, pause) in [(false, IDLE_TRY_AFTER), (true, Duration::ZERO)] {
        let mut rig = LockRig::new(IDLE);
        rig.machine.has_hook = has_hook;
        rig.feed(&[Poll, Busy, PeerReleased]);
        assert_eq!(rig.wait(), pause);
        rig.acquire();
    }
}

#[test]
fn two_writers_each_get_a_turn() {
    let mut rig = LockRig::owner(WRITING);
    assert_eq!(rig.feed(&[PeerRequested, Poll]), []);
    rig.release();
    assert_eq!(rig.machine.deadline(WRITING), Some(rig.now + WRITER_TIME_MIN));
    assert_eq!(rig.feed(&[PeerAcquired, Poll, PeerSeen]), [CheckPeer]);
    assert_eq!(rig.wait(), TURN);
}

#[test]
fn a_lock_is_taken_back_soon_after_a_turn_that_has_ended_before_we_hear_of_it() {
    for (demand, has_hook, pause) in
        [(WRITING, false, TURN), (IDLE, false, IDLE_TRY_AFTER), (IDLE, true, Duration::ZERO)]
    {
        let mut rig = LockRig::owner(demand);
        rig.machine.has_hook = has_hook;
        rig.release();
        assert_eq!(rig.feed(&[PeerReleased, Poll, Poll, PeerSeen]), [CheckPeer; 2]);
        assert_eq!(rig.wait(), pause);
        rig.acquire();
    }
}

#[test]
fn notifications_of_an_earlier_turn_do_not_shorten_a_writers_time() {
    for (demand, time) in [(WRITING, WRITER_TIME_MIN), (IDLE, WRITER_TIME_MIN + IDLE_TRY_AFTER)] {
        let mut rig = LockRig::owner(demand);
        rig.release();
        assert_eq!(rig.feed(&[PeerAcquired, PeerReleased, RequestEnded, Poll, PeerNotSeen, Poll]), [CheckPeer]);
        assert_eq!(rig.wait(), time);
    }
}

#[test]
fn a_writer_that_misses_its_turn_gets_more_time_from_the_moment_of_the_release() {
    let mut rig = LockRig::owner(WRITING);
    let mut missed_turn = || {
        rig.feed(&[PeerRequested]);
        rig.wait();
        rig.feed(&[Poll, Drained]);
        rig.now += Duration::from_secs(60);
        rig.feed(&[Unlocked]);
        let time = rig.wait();
        rig.acquire();
        time.as_secs()
    };
    assert_eq!([(); 5].map(|()| missed_turn()), [2, 4, 8, 16, 16]);
}

#[test]
fn a_running_job_keeps_the_lock_and_hears_that_it_is_wanted() {
    for (events, may_own) in [(&[PeerRequested, Poll][..], true), (&[Poll], false)] {
        let mut rig = LockRig::owner(IDLE);
        assert!(!rig.machine.waits_to_release(rig.demand));
        rig.demand = Demand { must_keep: true, may_own, ..IDLE };
        assert_eq!(rig.feed(events), []);
        assert!(rig.machine.waits_to_release(rig.demand));
        rig.demand.must_keep = false;
        assert_eq!(rig.feed(&[Poll]), [Drain]);
    }
}

#[test]
fn a_lock_that_cannot_be_prepared_goes_to_a_peer() {
    let mut rig = LockRig::new(IDLE);
    assert_eq!(rig.feed(&[Poll, Acquired, Poll, PeerRequested, Poll]), [TryLock, Prepare, Prepare, Unlock]);
}

#[test]
fn an_action_that_has_failed_is_asked_for_again() {
    let mut rig = LockRig::new(IDLE);
    let events = [Poll, Poll, Acquired, Poll, Prepared, PeerRequested, Poll, Poll, Drained, Poll];
    assert_eq!(rig.feed(&events), [TryLock, TryLock, Prepare, Prepare, Drain, Drain, Unlock, Unlock]);
}

#[test]
fn a_lock_that_may_be_ours_is_released_when_the_feature_goes() {
    for events in [&[Poll][..], &[Poll, Acquired], &[Poll, Acquired, Prepared]] {
        let mut rig = LockRig::new(IDLE);
        rig.feed(events);
        rig.demand.may_own = false;
        assert_eq!(rig.feed(&[Poll, Drained, Unlocked, Poll]), [Drain, Unlock]);
    }
}

/// Any action may fail, after it has taken effect or before, and any event may come between two.
#[test]
fn writes_are_admitted_only_with_a_prepared_lock_and_drained_before_it_goes() {
    let noise = [Poll, Poll, Poll, PeerRequested, PeerAcquired, PeerReleased, MayBeFree, RequestEnded];
    let mut releases = 0;
    for seed in 0..500 {
        let (mut random, mut rig) = (fastrand::Rng::with_seed(seed), LockRig::new(IDLE));
        let (mut is_locked, mut is_prepared, mut is_dirty) = (false, false, false);
        for _ in 0..200 {
            rig.now += Duration::from_millis(random.u64(..700));
            let [is_exclusive, writes_wait, must_keep, lacks_feature] =
                [8, 2, 5, 12].map(|odds| random.u8(..odds) == 0);
            rig.demand = Demand { may_own: !lacks_feature, is_exclusive, writes_wait, must_keep };
            let mut event = random.choice(noise);
            while let Some(action) = event.take().and_then(|event| rig.feed(&[event]).pop()) {
                let (takes_effect, succeeds) =
                    random.choice([(false, false), (true, false), (true, true), (true, true)]).unwrap();
                assert!(action != Unlock || !is_dirty, "seed {seed}");
                assert!(action != Prepare || is_locked, "seed {seed}");
                let end = match action {
                    _ if !takes_effect => continue,
                    Request => continue,
                    CheckPeer => random.choice([PeerSeen, PeerNotSeen]).unwrap(),
                    TryLock => {
                        is_locked |= random.bool();
                        if is_locked { Acquired } else { Busy }
                    }
                    Prepare => {
                        is_prepared = true;
                        Prepared
                    }
                    Drain => {
                        is_dirty = false;
                        Drained
                    }
                    Unlock => {
                        (is_locked, is_prepared, releases) = (false, false, releases + 1);
                        Unlocked
                    }
                };
                event = succeeds.then_some(end);
            }
            is_dirty |= rig.machine.is_owned();
            assert!(!rig.machine.is_owned() || (is_locked && is_prepared), "seed {seed}");
            assert!(!is_locked || !matches!(rig.machine.state, LockState::Unowned(_)), "seed {seed} forgets its lock");
        }
        assert_eq!(rig.feed(&[Fenced, Poll, Acquired, Prepared, Poll]), []);
        assert!(!rig.machine.is_owned());
    }
    assert!(releases > 1000, "{releases}");
}
