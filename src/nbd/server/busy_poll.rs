//! Polls a socket for the client's next request for a moment, in place of sleeping.
//!
//! A client that sends one request at a time follows a reply within microseconds, and waking a thread takes about as
//! long again. Polling saves that time. One that is in vain wastes the processor's, so it makes the next ones rarer.

use std::pin::pin;
use std::task::Context;
use std::time::Duration;

use tokio::time::Instant;

/// A poll that has lasted this long has been in vain.
const POLL_TIME_MAX: Duration = Duration::from_micros(60);
/// The same, where the clock stands still.
const ROUNDS_MAX: u32 = 256;
/// A client that is always slower costs one poll for this many requests.
const SKIPS_MAX: u32 = 1024;
/// So many more pass after the processor was taken from a poll, since others have a use for it.
const PREEMPTED_SKIPS: u32 = 64;

/// One connection's poll, and how well the last ones have gone.
#[derive(Default)]
pub(super) struct BusyPoll {
    /// When the poll that is under way began, and how often it has looked.
    current: Option<(Instant, u32)>,
    /// How many requests pass before the next poll.
    skips_left: u32,
    /// The same after the next poll, if that is in vain.
    skips: u32,
}

impl BusyPoll {
    /// Called when no input is left, with the number of requests that have `started` since the last call. Has the task
    /// woken again at once if the next request is likely to come soon.
    pub fn wait(&mut self, cx: &mut Context<'_>, started: usize, all_answered: bool) {
        if self.should_poll(started, all_answered, Instant::now) {
            // Unlike a plain wake-up, this lets the event loop look at its sockets first.
            let _ = pin!(tokio::task::yield_now()).poll(cx);
        }
    }

    fn should_poll(&mut self, started: usize, all_answered: bool, now: impl Fn() -> Instant) -> bool {
        if let Some((began, rounds)) = self.current.take() {
            let time = now() - began;
            if time >= POLL_TIME_MAX || rounds == ROUNDS_MAX {
                self.skips_left = self.skips + if time >= 4 * POLL_TIME_MAX { PREEMPTED_SKIPS } else { 0 };
                self.skips = (self.skips * 2 + 2).min(SKIPS_MAX);
            } else if started > 0 {
                self.skips = self.skips * 3 / 4;
            } else {
                self.current = Some((began, rounds + 1));
            }
        }
        if started == 1 && all_answered {
            match self.skips_left.checked_sub(1) {
                Some(left) => self.skips_left = left,
                None => self.current = Some((now(), 0)),
            }
        }
        self.current.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For how many of 10,000 requests it polls, if each comes so many microseconds after the last reply.
    fn polls(gap: impl Fn(u64) -> u64, started: usize, all_answered: bool) -> usize {
        let (mut busy_poll, mut now) = (BusyPoll::default(), Instant::now());
        let has_polled = |request: &u64| {
            let polls = busy_poll.should_poll(started, all_answered, || now);
            let next = now + Duration::from_micros(gap(*request));
            while now < next && busy_poll.should_poll(0, all_answered, || now) {
                now += Duration::from_micros(2);
            }
            now = next;
            polls
        };
        (0..10_000).filter(has_polled).count()
    }

    #[test]
    fn only_a_quick_client_with_one_request_at_a_time_is_polled_for() {
        assert_eq!(polls(|_| 20, 1, true), 10_000);
        assert_eq!(polls(|request| if request % 100 == 0 { 5000 } else { 20 }, 1, true), 10_000);
        assert!(polls(|_| 100, 1, true) <= 20);
        assert!(polls(|request| [20, 100][request as usize % 2], 1, true) <= 100);
        assert!(polls(|request| if request < 5000 { 100 } else { 20 }, 1, true) > 2500);
        assert_eq!((polls(|_| 20, 2, true), polls(|_| 20, 1, false)), (0, 0));
    }

    #[test]
    fn a_poll_ends_although_the_clock_stands_still() {
        let (mut busy_poll, now) = (BusyPoll::default(), Instant::now());
        assert!(busy_poll.should_poll(1, true, || now));
        assert!((0..=ROUNDS_MAX).any(|_| !busy_poll.should_poll(0, true, || now)));
    }
}
