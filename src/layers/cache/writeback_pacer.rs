//! Spreads write-back over time while reads go to the store.
//!
//! Batches that were opened together come of age together, and under a steady load their successors do so again. Reads
//! would queue behind each such burst. So the open batches leave at even intervals, oldest first. Under a steady load
//! that holds each for as long as its age limit would.

use std::time::Duration;

use tokio::time::Instant;

/// For how long after a miss more of them are expected.
const MISS_WINDOW: Duration = Duration::from_secs(1);
/// How much may be caught up after the timer has fired late.
const CREDIT_MAX: Duration = Duration::from_millis(2);

#[derive(Default)]
pub(super) struct WritebackPacer {
    last_miss: Option<Instant>,
    /// When the last batch that was sent had its turn.
    last_turn: Option<Instant>,
}

impl WritebackPacer {
    pub fn note_miss(&mut self, now: Instant) {
        self.last_miss = Some(now);
    }

    /// When the oldest of `count` open batches should leave, if that was `opened` then and all may wait `age_max`.
    pub fn next_turn(&self, now: Instant, (opened, count): (Instant, usize), age_max: Duration) -> Option<Instant> {
        self.last_miss.filter(|miss| now - *miss < MISS_WINDOW && !age_max.is_zero())?;
        Some(self.last_turn.map_or(opened, |last| last.max(opened)) + age_max / count as u32)
    }

    /// Notes that a batch is sent, in its `turn` or for another reason.
    pub fn note_sent(&mut self, now: Instant, turn: Option<Instant>) {
        self.last_turn = Some(turn.map_or(now, |turn| now - (now - turn).min(CREDIT_MAX)));
    }
}
