//! How much may be dirty: about what the store takes in two seconds, so that a flush or a hand-over is never long.

use std::time::Duration;

use tokio::time::Instant;

const BACKLOG: Duration = Duration::from_secs(2);
const SAMPLE_TIME: Duration = Duration::from_millis(250);
/// Before anything is measured: 16 MiB.
const FIRST_PAGES: u64 = 4096;
/// However slow the store: 1 MiB.
const PAGES_MIN: u64 = 256;

pub struct DirtyThrottle {
    limit: u64,
    target: u64,
    pages_max: u64,
    /// When the running sample began, and the pages that have been committed since.
    sample: Option<(Instant, u64)>,
}

impl DirtyThrottle {
    pub fn new(pages_max: u64) -> Self {
        let limit = FIRST_PAGES.min(pages_max);
        Self { limit, target: limit, pages_max, sample: None }
    }

    /// In pages.
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// The most that the limit can be.
    pub fn pages_max(&self) -> u64 {
        self.pages_max
    }

    /// Notes that `pages` have been committed. The store shows its speed only while it is `saturated`.
    pub fn note_commit(&mut self, pages: u64, saturated: bool) {
        let now = Instant::now();
        self.sample = match self.sample {
            _ if !saturated => None,
            None => Some((now, 0)),
            Some((since, sum)) if now - since < SAMPLE_TIME => Some((since, sum + pages)),
            Some((since, sum)) => {
                let measured = ((sum + pages) as f64 * BACKLOG.div_duration_f64(now - since)) as u64;
                self.target = self.target.midpoint(measured).max(PAGES_MIN).min(self.pages_max);
                Some((now, 0))
            }
        };
        // The limit falls at half the pace of draining, so writers slow down and do not stop.
        self.limit = self.limit.saturating_sub(pages.div_ceil(2)).max(self.target);
    }
}
