//! Samples in Prometheus's text format. Dashboards rely on these names.

use std::collections::{BTreeMap, HashSet};

use prometheus::TextEncoder;
use prometheus::proto::{Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType};

use super::collect::ServerSample;
use crate::mapping::Health;
use crate::support::error::{Error, Kind, Result};
use crate::support::meter::Tally;

/// The histograms' bounds are these powers of two, in microseconds: from 16 µs to 34 s.
const BOUNDS: std::ops::RangeInclusive<u32> = 4..=25;

pub fn text(servers: &[ServerSample]) -> Result<String> {
    encode(families_of(servers))
}

/// The same, and what the daemon says of itself.
pub fn daemon_metrics(servers: &[ServerSample], memory_budget: u64) -> Result<String> {
    let mut families = families_of(servers);
    let mut series = Series { families: &mut families, labels: Vec::new() };
    series.gauge("memory_budget_bytes", "The most that all mappings' caches take.", memory_budget as f64);
    encode(families)
}

fn encode(families: BTreeMap<String, MetricFamily>) -> Result<String> {
    let families: Vec<MetricFamily> = families.into_values().collect();
    TextEncoder::new().encode_to_string(&families).map_err(|error| Error::new(Kind::Invalid, error))
}

fn families_of(servers: &[ServerSample]) -> BTreeMap<String, MetricFamily> {
    let (mut families, mut label_sets) = (BTreeMap::new(), HashSet::new());
    for server in servers {
        let ServerSample { device, health: Health { sample, names, .. }, .. } = server;
        let device = device.map(|device| device.to_string()).unwrap_or_default();
        let labels = vec![
            ("image", &*sample.image),
            ("device", &device),
            ("address", sample.address.as_deref().unwrap_or("")),
            // The kubelet's metrics have the same three.
            ("persistentvolume", &names.volume),
            ("persistentvolumeclaim", &names.claim),
            ("namespace", &names.namespace),
        ];
        // A server that is still storing its last writes may have the same labels as the next, and series must be
        // unique.
        if label_sets.insert(format!("{labels:?}")) {
            describe(&mut Series { families: &mut families, labels }, server);
        }
    }
    families
}

fn describe(series: &mut Series, ServerSample { health, is_in_use, .. }: &ServerSample) {
    let Health { sample, restarts, is_supervised, .. } = health;
    let (cache, flag) = (&sample.cache, |is_set: bool| f64::from(u8::from(is_set)));
    series.gauge("up", "Whether a server answers for it.", flag(sample.server != 0));
    series.gauge("failed", "Whether its requests fail. `nbd stats` says why.", flag(sample.failed.is_some()));
    series.gauge("fenced", "Whether it has lost the image to another client.", flag(sample.fenced));
    if let Some((is_supervised, is_in_use)) = is_supervised.zip(*is_in_use) {
        series.gauge("supervised", "Whether its supervisor is there to replace a dead worker.", flag(is_supervised));
        series.gauge("in_use", "Whether anything has the device mounted or open.", flag(is_in_use));
    }
    let cause = sample.waiting.as_ref().map_or("", |wait| &wait.cause);
    series.with(&[("cause", cause)]).gauge("waiting", "Whether its requests wait, and why.", flag(!cause.is_empty()));
    for (kind, count) in [("planned", restarts.planned), ("unplanned", restarts.unplanned)] {
        series.with(&[("kind", kind)]).counter("restarts", "Changes of a mapping's worker.", count);
    }
    series.gauge("cache_dirty_bytes", "Writes that the store does not have yet.", cache.dirty_bytes as f64);
    let Some(lock) = &sample.lock else { return };
    series.gauge("uptime_seconds", "How long its server has been serving.", sample.seconds);
    series.with(&[("state", lock)]).gauge("lock_info", "The state of the image's lock.", 1.0);
    series.with(&[("mode", &cache.mode), ("reason", &cache.reason)]).gauge(
        "cache_info",
        "The mode in force, and why.",
        1.0,
    );
    series.gauge("cache_size_bytes", "The most that the cache takes now.", cache.size_bytes as f64);
    series.gauge("cache_clean_bytes", "Copies of what the store has.", cache.clean_bytes as f64);
    series.gauge("cache_dirty_age_seconds", "The age of the oldest unstored write.", cache.dirty_age_seconds);
    series.counter("cache_hits", "Reads that were answered from memory or by a read ahead.", cache.hits);
    series.counter("cache_misses", "Reads that were not.", cache.misses);
    let commit = &sample.commit;
    series.with(&[("mode", &commit.mode.to_string())]).gauge("commit_info", "Where flushed writes are.", 1.0);
    series.gauge("commit_lag_bytes", "Commits that only the local log has.", commit.lag_bytes as f64);
    series.gauge("commit_lag_seconds", "The age of the oldest of them.", commit.lag_seconds);
    series.histogram("commit", "flushes and FUA requests", &sample.commits);
    series.counter("store_extents", "Extents in all writes to the store.", sample.extents);
    for (command, tally) in &sample.requests {
        series.with(&[("command", command)]).tally("request", "clients' requests", tally);
    }
    for (operation, tally) in &sample.store {
        series.with(&[("operation", operation)]).tally("store", "operations on data objects", tally);
    }
}

/// Adds values that have these labels.
struct Series<'a> {
    families: &'a mut BTreeMap<String, MetricFamily>,
    labels: Vec<(&'static str, &'a str)>,
}

impl Series<'_> {
    fn with<'a>(&'a mut self, more: &[(&'static str, &'a str)]) -> Series<'a> {
        Series { labels: [&self.labels, more].concat(), families: self.families }
    }

    fn add(&mut self, name: String, help: &str, kind: MetricType, fill: impl FnOnce(&mut Metric)) {
        let pair = |(name, value): &(&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.to_string());
            pair.set_value(value.to_string());
            pair
        };
        let mut metric =
            Metric::from_label(self.labels.iter().filter(|(_, value)| !value.is_empty()).map(pair).collect());
        fill(&mut metric);
        let family = self.families.entry(name.clone()).or_default();
        family.set_name(format!("nbd_{name}"));
        family.set_help(help.into());
        family.set_field_type(kind);
        family.mut_metric().push(metric);
    }

    fn gauge(&mut self, name: &str, help: &str, value: f64) {
        let mut gauge = Gauge::default();
        gauge.set_value(value);
        self.add(name.into(), help, MetricType::GAUGE, |metric| metric.set_gauge(gauge));
    }

    fn counter(&mut self, name: &str, help: &str, value: u64) {
        let mut counter = Counter::default();
        counter.set_value(value as f64);
        self.add(format!("{name}_total"), help, MetricType::COUNTER, |metric| metric.set_counter(counter));
    }

    fn histogram(&mut self, name: &str, what: &str, tally: &Tally) {
        let bucket = |micros: u64| {
            let mut bucket = Bucket::default();
            bucket.set_upper_bound(micros as f64 / 1e6);
            bucket.set_cumulative_count(tally.count_within(micros));
            bucket
        };
        let mut histogram = Histogram::default();
        histogram.set_bucket(BOUNDS.map(|power| bucket(1 << power)).collect());
        histogram.set_sample_count(tally.count());
        histogram.set_sample_sum(tally.seconds);
        let (duration, help) = (format!("{name}_duration_seconds"), format!("The latency of {what}."));
        self.add(duration, &help, MetricType::HISTOGRAM, |metric| metric.set_histogram(histogram));
    }

    fn tally(&mut self, name: &str, what: &str, tally: &Tally) {
        self.histogram(name, what, tally);
        self.counter(&format!("{name}_bytes"), &format!("The bytes of {what}."), tally.bytes);
        self.counter(&format!("{name}_errors"), &format!("Failures of {what}."), tally.errors);
        self.gauge(&format!("{name}_in_flight"), &format!("Unanswered {what}."), tally.in_flight as f64);
    }
}
