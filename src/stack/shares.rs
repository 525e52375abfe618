//! Shares one amount of memory among several caches.
//!
//! Active caches come first, with twice what they use. Then idle ones keep what they hold, and then all get room to
//! grow. Where the memory runs out, those that want the most get equal parts. A cache gets more only once another has
//! given that up, so the sum holds while the shares move.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::Instant;

use crate::layers::cache::Cache;
use crate::support::limits::{CACHE_BYTES_MAX, CACHE_SHARE_BYTES_MIN, MIB};

/// How often a cache is measured and given its share.
pub const SHARE_PERIOD: Duration = Duration::from_millis(500);
/// A cache counts as active for this long after a request.
const ACTIVE_TIME: Duration = Duration::from_secs(10);
/// What an active cache wants beyond twice its usage, so that an empty one grows quickly.
const HEADROOM_BYTES: u64 = 16 * MIB;

/// What a cache takes and needs. The sizes are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CacheUsage {
    /// The most that it can use.
    pub size: u64,
    /// The limit that it keeps to now.
    pub limit: u64,
    /// This is above the limit while dirty pages are in the way.
    pub used: u64,
    /// Whether it has had requests lately.
    pub is_active: bool,
}

/// Follows a cache's usage.
pub struct UsageMeter {
    pub(super) cache: Rc<Cache>,
    requests: u64,
    active_until: Instant,
}

impl UsageMeter {
    /// The cache is idle until its first request.
    pub fn new(cache: Rc<Cache>) -> Self {
        Self { cache, requests: 0, active_until: Instant::now() }
    }

    /// Its usage now.
    pub fn measure(&mut self) -> CacheUsage {
        let cache = &self.cache;
        if std::mem::replace(&mut self.requests, cache.request_count()) != self.requests {
            self.active_until = Instant::now() + ACTIVE_TIME;
        }
        let (size, limit, used) = (cache.size(), cache.limit(), cache.used_bytes());
        CacheUsage { size, limit, used, is_active: Instant::now() < self.active_until }
    }
}

/// The next limit of each cache.
pub fn shares(budget: u64, caches: &[CacheUsage]) -> Vec<u64> {
    // A word that was read while it changed may be anything.
    let each = |bytes: &dyn Fn(&CacheUsage) -> u64| -> Vec<u64> {
        caches.iter().map(|cache| bytes(cache).min(cache.size).clamp(CACHE_SHARE_BYTES_MIN, CACHE_BYTES_MAX)).collect()
    };
    let used = |cache: &CacheUsage| cache.used.min(CACHE_BYTES_MAX).next_multiple_of(MIB);
    let needed = each(&|cache| if cache.is_active { 2 * used(cache) + HEADROOM_BYTES } else { 0 });
    let mut targets = each(&|_| 0);
    for wanted in [needed, each(&used), each(&|cache| cache.size)] {
        raise(&mut targets, &wanted, budget);
    }
    let held = each(&|cache| cache.limit.max(cache.used));
    let mut shares: Vec<u64> = targets.iter().zip(&held).map(|(target, held)| *target.min(held)).collect();
    let total = shares.iter().sum::<u64>() + budget.saturating_sub(held.iter().sum());
    raise(&mut shares, &targets, total);
    shares
}

/// Raises the lowest shares towards what each wants, to the highest level at which their sum is within `total`.
fn raise(shares: &mut [u64], wanted: &[u64], total: u64) {
    let raised = |share: u64, wanted: u64, mebibytes: u64| share.max(wanted.min(mebibytes * MIB));
    let mut level = 0;
    for bit in (0..=(CACHE_BYTES_MAX / MIB).ilog2()).rev().map(|place| 1 << place) {
        let sum: u64 = shares.iter().zip(wanted).map(|(share, wanted)| raised(*share, *wanted, level | bit)).sum();
        level |= if sum <= total { bit } else { 0 };
    }
    shares.iter_mut().zip(wanted).for_each(|(share, wanted)| *share = raised(*share, *wanted, level));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cache(used: u64, is_active: bool) -> CacheUsage {
        CacheUsage { size: 128 * MIB, limit: used.max(2) * MIB, used: used * MIB, is_active }
    }

    /// Each cache obeys at once, and an active one fills up to `demand`. Gives the shares in MiB.
    fn settle(budget: u64, caches: &mut [CacheUsage], demand: &[u64]) -> Vec<u64> {
        for _ in 0..12 {
            let shares = shares(budget * MIB, caches);
            for ((cache, share), demand) in caches.iter_mut().zip(shares).zip(demand) {
                (cache.limit, cache.used) = (share, if cache.is_active { demand * MIB } else { cache.used }.min(share));
            }
        }
        caches.iter().map(|cache| cache.limit / MIB).collect()
    }

    #[test]
    fn memory_goes_where_it_is_needed() {
        let (idle, busy) = (cache(1, false), cache(1, true));
        assert_eq!(settle(1024, &mut [idle, busy], &[0, 500]), [128, 128]);
        assert_eq!(settle(100, &mut [cache(98, false), busy], &[0, 500]), [2, 98]);
        assert_eq!(settle(100, &mut [cache(98, true), busy], &[500, 500]), [50, 50]);
        assert_eq!(settle(100, &mut [busy, busy, idle], &[500, 4, 0]), [74, 24, 2]);
        assert_eq!(settle(100, &mut [cache(70, false), busy], &[0, 4]), [70, 30]);
        assert_eq!(settle(1, &mut [busy, busy], &[500, 500]), [2, 2]);
        let (mut crowd, mut demand) = ([idle; 200], [0; 200]);
        (crowd[7], demand[7]) = (busy, 500);
        assert_eq!(settle(1024, &mut crowd, &demand)[6..9], [4, 128, 4]);
    }

    #[test]
    fn the_budget_holds_while_caches_obey_late_or_cannot_shrink() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let new = |_| CacheUsage { size: random.u64(2 * MIB..300 * MIB), ..cache(0, false) };
            let mut caches: Vec<_> = (0..1 + seed % 20).map(new).collect();
            let budget = random.u64(40 * MIB..1000 * MIB);
            for _ in 0..100 {
                let shares = shares(budget, &caches);
                for (cache, share) in caches.iter_mut().zip(shares) {
                    assert!((CACHE_SHARE_BYTES_MIN..=cache.size).contains(&share), "seed {seed}");
                    cache.limit = if random.bool() { share } else { cache.limit };
                    cache.used = if random.bool() { random.u64(..=cache.limit) } else { cache.used };
                    cache.is_active ^= random.u8(..8) == 0;
                }
                assert!(caches.iter().map(|cache| cache.limit.max(cache.used)).sum::<u64>() <= budget, "seed {seed}");
            }
        }
        let nonsense = CacheUsage { size: u64::MAX, limit: u64::MAX, used: u64::MAX, is_active: true };
        assert_eq!(shares(64 * MIB, &[nonsense; 2]), [32 * MIB; 2]);
    }
}
