//! What has happened between two samples. This is the JSON output, so programs rely on these names.

use std::collections::BTreeMap;

use serde::Serialize;

use super::collect::ServerSample;
use crate::commit_log::CommitStatus;
use crate::layers::stats::Sample;
use crate::mapping::{Health, Restarts};
use crate::support::meter::{Tally, Wait};

#[derive(Serialize)]
pub struct IntervalReport {
    pub image: String,
    pub device: Option<String>,
    pub address: Option<String>,
    pub state: &'static str,
    pub waiting: Option<Wait>,
    pub failed: Option<String>,
    pub last_error: Option<String>,
    pub advice: Option<String>,
    /// These two are `None` for an export.
    pub supervised: Option<bool>,
    pub in_use: Option<bool>,
    /// This is `None` while there is no server, like every other field that only a server knows.
    pub uptime_seconds: Option<f64>,
    pub interval_seconds: f64,
    pub lock: Option<String>,
    pub restarts: Restarts,
    pub cache: CacheReport,
    pub commit: Option<CommitReport>,
    pub extents_per_write: Option<f64>,
    pub requests: BTreeMap<String, Rates>,
    pub store: BTreeMap<String, Rates>,
}

#[derive(Serialize)]
pub struct CacheReport {
    pub mode: Option<String>,
    pub reason: Option<String>,
    pub size_bytes: Option<u64>,
    pub clean_bytes: u64,
    pub dirty_bytes: u64,
    pub dirty_age_seconds: Option<f64>,
    pub hit_rate: Option<f64>,
}

#[derive(Serialize)]
pub struct CommitReport {
    #[serde(flatten)]
    pub status: CommitStatus,
    pub latency_us: Option<LatencyPercentiles>,
}

#[derive(Serialize)]
pub struct Rates {
    pub iops: f64,
    pub bytes_per_second: f64,
    pub latency_us: Option<LatencyPercentiles>,
    pub in_flight: u64,
    /// These three count from the server's start.
    pub total: u64,
    pub total_bytes: u64,
    pub total_errors: u64,
}

#[derive(Serialize)]
pub struct LatencyPercentiles {
    pub p50: u64,
    pub p90: u64,
    pub p99: u64,
    pub p99_9: u64,
    pub max: u64,
}

impl LatencyPercentiles {
    fn of(tally: &Tally) -> Option<Self> {
        let [p50, p90, p99, p99_9, max] = [0.5, 0.9, 0.99, 0.999, 1.0].map(|share| tally.quantile(share));
        Some(Self { p50: p50?, p90: p90?, p99: p99?, p99_9: p99_9?, max: max? })
    }
}

fn ratio(part: u64, whole: u64) -> Option<f64> {
    (whole > 0).then(|| part as f64 / whole as f64)
}

fn rates(now: &BTreeMap<String, Tally>, before: &BTreeMap<String, Tally>, seconds: f64) -> BTreeMap<String, Rates> {
    let rates = |name: &String, tally: &Tally| {
        let added = before.get(name).map_or_else(|| tally.clone(), |before| tally.since(before));
        Rates {
            iops: added.count() as f64 / seconds,
            bytes_per_second: added.bytes as f64 / seconds,
            latency_us: LatencyPercentiles::of(&added),
            in_flight: tally.in_flight,
            total: tally.count(),
            total_bytes: tally.bytes,
            total_errors: tally.errors,
        }
    };
    now.iter().map(|(name, tally)| (name.clone(), rates(name, tally))).collect()
}

impl IntervalReport {
    /// Without an earlier sample of the same server, the report covers the time since that server started.
    pub fn of(ServerSample { device, health, is_in_use }: &ServerSample, before: Option<&Sample>) -> Self {
        let Health { sample: now, restarts, is_supervised, .. } = health;
        let nothing = Sample::default();
        let before = before.unwrap_or(&nothing);
        let (seconds, is_served) = (now.seconds - before.seconds, now.server != 0);
        let writes = |sample: &Sample| sample.store.get("write").map_or(0, Tally::count);
        let hits = now.cache.hits.saturating_sub(before.cache.hits);
        Self {
            image: now.image.clone(),
            device: device.map(|device| device.to_string()),
            address: now.address.clone(),
            state: match (&now.failed, &now.waiting) {
                (Some(_), _) => "failed",
                (None, Some(wait)) if wait.cause == "silent" => "unknown",
                (None, Some(_)) => "waiting",
                (None, None) => "serving",
            },
            waiting: now.waiting.clone(),
            failed: now.failed.clone(),
            last_error: now.last_error.clone(),
            advice: now.advice.clone(),
            supervised: *is_supervised,
            in_use: *is_in_use,
            uptime_seconds: is_served.then_some(now.seconds),
            interval_seconds: seconds,
            lock: now.lock.clone(),
            restarts: *restarts,
            cache: CacheReport {
                mode: is_served.then(|| now.cache.mode.clone()),
                reason: is_served.then(|| now.cache.reason.clone()),
                size_bytes: is_served.then_some(now.cache.size_bytes),
                clean_bytes: now.cache.clean_bytes,
                dirty_bytes: now.cache.dirty_bytes,
                dirty_age_seconds: is_served.then_some(now.cache.dirty_age_seconds),
                hit_rate: ratio(hits, hits + now.cache.misses.saturating_sub(before.cache.misses)),
            },
            commit: is_served.then(|| CommitReport {
                status: now.commit.clone(),
                latency_us: LatencyPercentiles::of(&now.commits.since(&before.commits)),
            }),
            extents_per_write: ratio(
                now.extents.saturating_sub(before.extents),
                writes(now).saturating_sub(writes(before)),
            ),
            requests: rates(&now.requests, &before.requests, seconds),
            store: rates(&now.store, &before.store, seconds),
        }
    }

    /// The mapping's device, or the export's address.
    pub fn endpoint(&self) -> &str {
        self.device.as_deref().or(self.address.as_deref()).unwrap_or_default()
    }
}
