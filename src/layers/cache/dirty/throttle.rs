//! How much may be dirty: about what the store takes in two seconds, so that a flush or a hand-over is never long.
//!
//! The store commits in bursts, so a writer that fills the cache would stop and go. Large writes are therefore paced
//! as it fills, and the room that is left bridges the pauses.

use std::time::Duration;

use tokio::time::Instant;

const BACKLOG: Duration = Duration::from_secs(2);
const SAMPLE_TIME: Duration = Duration::from_millis(250);
/// Before anything is measured: 16 MiB.
const FIRST_PAGES: u64 = 4096;
/// However slow the store: 1 MiB.
const PAGES_MIN: u64 = 256;
/// Shorter writes take less time than the timer can wait.
const PACED_PAGES_MIN: u64 = 32;
/// The store may have become faster since it was measured.
const PAUSE_MAX: Duration = Duration::from_millis(20);
/// How much a writer may catch up after the timer has fired late.
const CREDIT_MAX: Duration = Duration::from_millis(2);

pub struct DirtyThrottle {
    limit: u64,
    target: u64,
    pages_max: u64,
    /// When the running sample began, and the pages that have been committed since.
    sample: Option<(Instant, u64)>,
    /// How long the store takes for a page, while it is saturated.
    page_time: Option<Duration>,
    /// When the last paced write was due.
    paced_until: Instant,
}

impl DirtyThrottle {
    pub fn new(pages_max: u64) -> Self {
        let limit = FIRST_PAGES.min(pages_max);
        Self { limit, target: limit, pages_max, sample: None, page_time: None, paced_until: Instant::now() }
    }

    /// In pages.
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// The most that the limit can be.
    pub fn pages_max(&self) -> u64 {
        self.pages_max
    }

    /// Until when a write of `pages` must wait, if `fill` is the share of the limit that is dirty.
    pub fn pace(&mut self, pages: u64, fill: f64) -> Option<Instant> {
        let page_time = self.page_time.filter(|_| pages >= PACED_PAGES_MIN && fill >= 0.5)?;
        // Writes slow to the store's speed only at seven eighths, so it never runs short of work.
        let share = 0.3 + 0.8 * fill.min(1.0);
        let (now, pause) = (Instant::now(), page_time.mul_f64(pages as f64 * share).min(PAUSE_MAX));
        self.paced_until = (self.paced_until + CREDIT_MAX).max(now) + pause - CREDIT_MAX;
        Some(self.paced_until).filter(|until| *until > now)
    }

    /// Notes that `pages` have been committed. The store shows its speed only while it is `saturated`.
    pub fn note_commit(&mut self, pages: u64, saturated: bool) {
        let now = Instant::now();
        // Writes that were paced by a figure that is out of date could keep it from being measured again.
        self.page_time = self.page_time.filter(|_| saturated);
        self.sample = match self.sample {
            _ if !saturated => None,
            None => Some((now, 0)),
            Some((since, sum)) if now - since < SAMPLE_TIME => Some((since, sum + pages)),
            Some((since, sum)) => {
                let measured = ((sum + pages) as f64 * BACKLOG.div_duration_f64(now - since)) as u64;
                let page_time = (now - since).div_f64((sum + pages).max(1) as f64);
                self.page_time = Some(self.page_time.map_or(page_time, |last| (last + page_time) / 2));
                self.target = self.target.midpoint(measured).max(PAGES_MIN).min(self.pages_max);
                Some((now, 0))
            }
        };
        // The limit falls at half the pace of draining, so writers slow down and do not stop.
        self.limit = self.limit.saturating_sub(pages.div_ceil(2)).max(self.target);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn large_writes_slow_to_the_speed_of_the_store_as_the_cache_fills() {
        let mut throttle = DirtyThrottle::new(16384);
        assert_eq!(throttle.pace(256, 1.0), None);
        // The store takes 10 ms for a write.
        for _ in 0..30 {
            throttle.note_commit(256, true);
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        for (pages, fill, millis) in [(256, 0.49, 0), (16, 1.0, 0), (256, 0.5, 70), (256, 1.0, 110), (4096, 1.0, 200)] {
            let began = Instant::now();
            for _ in 0..10 {
                tokio::time::sleep_until(throttle.pace(pages, fill).unwrap_or(began)).await;
            }
            assert!(began.elapsed().abs_diff(Duration::from_millis(millis)) <= CREDIT_MAX, "{pages} at {fill}");
        }
        // A store that has become faster drains the cache.
        throttle.note_commit(256, false);
        assert_eq!(throttle.pace(256, 1.0), None);
    }
}
