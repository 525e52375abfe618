//! Token buckets, and the queues in which requests wait for them.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use tokio::sync::{Mutex, Notify};
use tokio::task::coop::unconstrained;
use tokio::time::{Instant, timeout};

use super::limits::{Limit, Limits, RequestKind};

struct Bucket {
    limit: Limit,
    /// Tokens per second.
    rate: f64,
    capacity: f64,
    /// This is below zero while requests wait.
    tokens: f64,
    refilled_at: Instant,
}

impl Bucket {
    /// A limit needs two buckets. The one for the average rate starts full, and the one for the burst rate starts
    /// empty.
    fn pair(limit: Limit) -> [Self; 2] {
        let (rate, burst, refilled_at) = (limit.rate as f64, limit.burst as f64, Instant::now());
        let capacity = burst * limit.burst_seconds as f64;
        [
            Self { limit, rate, capacity, tokens: capacity, refilled_at },
            Self { limit, rate: burst, capacity: burst, tokens: 0.0, refilled_at },
        ]
    }

    /// Takes tokens, and says how many seconds it will be until they have been earned.
    fn take(&mut self, cost: u64, now: Instant) -> f64 {
        let earned = (now - std::mem::replace(&mut self.refilled_at, now)).as_secs_f64() * self.rate;
        self.tokens = (self.tokens + earned).min(self.capacity) - cost as f64;
        if cost == 0 { 0.0 } else { -self.tokens / self.rate }
    }
}

#[derive(Default)]
pub struct Limiter {
    limits: RefCell<Limits>,
    buckets: RefCell<Vec<Bucket>>,
    changed: Notify,
    /// Reads have one queue, and writes and discards share the other, since they must stay in the order of their
    /// arrival.
    queues: [Mutex<()>; 2],
    queued: Cell<usize>,
}

impl Limiter {
    /// Replaces the limits, also for the requests that are waiting. Returns whether they have changed.
    pub fn set(&self, limits: &Limits) -> bool {
        if *self.limits.borrow() == *limits {
            return false;
        }
        self.buckets.replace(limits.limits.iter().copied().flat_map(Bucket::pair).collect());
        self.limits.replace(limits.clone());
        self.changed.notify_waiters();
        true
    }

    pub fn has_queue(&self) -> bool {
        self.queued.get() > 0
    }

    /// Returns when the request may go ahead.
    pub async fn admit(&self, kind: RequestKind, bytes: u64) {
        if self.buckets.borrow().is_empty() && self.queued.get() == 0 {
            return;
        }
        self.queued.update(|count| count + 1);
        // A forced yield here would let a later request take this one's place in the queue.
        let _head = unconstrained(self.queues[usize::from(kind == RequestKind::Read)].lock()).await;
        while let Some(wait) = self.charge(kind, bytes)
            && timeout(wait, self.changed.notified()).await.is_ok()
        {}
        self.queued.update(|count| count - 1);
    }

    fn charge(&self, kind: RequestKind, bytes: u64) -> Option<Duration> {
        if self.limits.borrow().excluded & kind as u64 != 0 {
            return None;
        }
        let (mut buckets, now) = (self.buckets.borrow_mut(), Instant::now());
        let waits = buckets.iter_mut().map(|bucket| bucket.take(bucket.limit.cost(kind, bytes), now));
        Some(waits.fold(0.0, f64::max)).filter(|seconds| *seconds > 0.0).map(Duration::from_secs_f64)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use tokio::time::sleep;

    use super::RequestKind::*;
    use super::*;

    fn limits(limits: &[(&'static str, u64)]) -> Limits {
        let limit = |&(name, rate)| Limit { name, rate, burst: rate, burst_seconds: 1 };
        Limits { limits: limits.iter().map(limit).collect(), ..Limits::default() }
    }

    fn limiter(limits: Limits) -> Limiter {
        let limiter = Limiter::default();
        limiter.set(&limits);
        limiter
    }

    /// How many seconds it takes eight clients to make so many requests together.
    async fn time(limiter: &Limiter, kind: RequestKind, bytes: u64, requests: u64) -> f64 {
        let start = Instant::now();
        join_all((0..8).map(async |_| {
            for _ in 0..requests / 8 {
                limiter.admit(kind, bytes).await;
            }
        }))
        .await;
        start.elapsed().as_secs_f64()
    }

    #[track_caller]
    fn assert_near(seconds: f64, expected: f64) {
        assert!((seconds - expected).abs() <= expected / 100.0, "{seconds} s, not {expected}");
    }

    #[tokio::test(start_paused = true)]
    async fn each_limit_holds_its_own_requests_and_no_others() {
        for (name, rate, expected) in [
            ("iops", 8000, [1.0, 1.0, 1.0]),
            ("read_iops", 80, [100.0, 0.0, 0.0]),
            ("write_iops", 800, [0.0, 10.0, 10.0]),
            ("bps", 4096 * 800, [10.0, 10.0, 10.0]),
            // Each request is larger than a second's worth.
            ("read_bps", 1024, [32000.0, 0.0, 0.0]),
            ("write_bps", 4096 * 4000, [0.0, 2.0, 2.0]),
        ] {
            for (kind, expected) in [Read, Write, Discard].into_iter().zip(expected) {
                assert_near(time(&limiter(limits(&[(name, rate)])), kind, 4096, 8000).await, expected);
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn reads_and_writes_share_the_total_and_the_tightest_limit_wins() {
        let limiter = limiter(limits(&[("iops", 100), ("write_iops", 20), ("bps", 1 << 30)]));
        let (reads, writes) = tokio::join!(time(&limiter, Read, 512, 8000), time(&limiter, Write, 512, 2000));
        assert_near(reads, 100.0);
        assert_near(writes, 100.0);
    }

    #[tokio::test(start_paused = true)]
    async fn a_burst_runs_at_its_rate_until_it_is_spent_and_comes_back_with_rest() {
        let limit = Limit { name: "iops", rate: 100, burst: 400, burst_seconds: 30 };
        let limiter = limiter(Limits { limits: vec![limit], ..Limits::default() });
        // 12,000 are saved up, and 100 more come each second.
        assert_near(time(&limiter, Write, 1, 16_000).await, 40.0);
        assert_near(time(&limiter, Write, 1, 4000).await, 40.0);
        sleep(Duration::from_secs(1000)).await;
        assert_near(time(&limiter, Write, 1, 4400).await, 10.0);
    }

    #[tokio::test(start_paused = true)]
    async fn a_change_reaches_waiting_requests_and_keeps_their_order() {
        let (limiter, passed, start) = (limiter(limits(&[("bps", 1)])), RefCell::new(Vec::new()), Instant::now());
        let request = async |number: u64| {
            limiter.admit(Write, 1 << 20).await;
            passed.borrow_mut().push((number, start.elapsed().as_secs()));
        };
        let lift = async {
            sleep(Duration::from_secs(5)).await;
            limiter.set(&Limits::default());
            request(3).await;
        };
        tokio::join!(biased; request(1), request(2), lift);
        assert_eq!(*passed.borrow(), [(1, 5), (2, 5), (3, 5)]);
    }

    #[tokio::test(start_paused = true)]
    async fn excluded_operations_cost_nothing() {
        let limiter = limiter(Limits { excluded: Discard as u64, ..limits(&[("bps", 100)]) });
        assert_near(time(&limiter, Discard, 1 << 30, 8).await, 0.0);
        assert_near(time(&limiter, Write, 100, 8).await, 8.0);
    }
}
