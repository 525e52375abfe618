//! Metrics for any layer: how many operations it has done and how fast, and why it is waiting.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Instant;

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use crate::support::error::Result;

/// An hour. Anything slower counts as this.
const MICROS_MAX: u64 = 3_600_000_000;

/// Times one kind of operation. It allocates nothing once it is made.
pub struct Meter {
    /// Sixteen buckets for each doubling.
    micros: RefCell<Histogram<u64>>,
    nanos: Cell<u64>,
    bytes: Cell<u64>,
    errors: Cell<u64>,
    in_flight: Cell<u64>,
}

impl Default for Meter {
    fn default() -> Self {
        let micros = Histogram::new_with_max(MICROS_MAX, 1).expect("the bounds are valid").into();
        Self { micros, nanos: 0.into(), bytes: 0.into(), errors: 0.into(), in_flight: 0.into() }
    }
}

impl Meter {
    /// Begins an operation.
    pub fn start(&self) -> Running<'_> {
        self.in_flight.update(|count| count + 1);
        Running(self, Instant::now())
    }

    /// All that it has counted.
    pub fn tally(&self) -> Tally {
        let micros = self.micros.borrow();
        Tally {
            latencies: micros.iter_recorded().map(|it| (it.value_iterated_to() + 1, it.count_at_value())).collect(),
            seconds: self.nanos.get() as f64 / 1e9,
            bytes: self.bytes.get(),
            errors: self.errors.get(),
            in_flight: self.in_flight.get(),
        }
    }
}

/// An operation in flight.
pub struct Running<'a>(&'a Meter, Instant);

impl Running<'_> {
    /// Counts it, and its bytes if it has succeeded.
    pub fn end<T>(self, bytes: u64, result: Result<T>) -> Result<T> {
        let (meter, nanos) = (self.0, self.1.elapsed().as_nanos() as u64);
        meter.micros.borrow_mut().saturating_record(nanos / 1000);
        meter.nanos.update(|sum| sum.wrapping_add(nanos));
        match result {
            Ok(_) => meter.bytes.update(|sum| sum.wrapping_add(bytes)),
            Err(_) => meter.errors.update(|count| count + 1),
        }
        result
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.in_flight.update(|count| count - 1);
    }
}

/// A meter's counts.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Tally {
    /// How many operations took just under each number of microseconds. No bucket straddles a power of two.
    pub latencies: BTreeMap<u64, u64>,
    /// The sum of their latencies.
    pub seconds: f64,
    /// The bytes of the operations that succeeded.
    pub bytes: u64,
    /// How many failed.
    pub errors: u64,
    /// How many have not ended, and are not counted yet.
    pub in_flight: u64,
}

impl Tally {
    /// How many operations have ended.
    pub fn count(&self) -> u64 {
        self.count_within(u64::MAX)
    }

    /// How many took less than this.
    pub fn count_within(&self, micros: u64) -> u64 {
        self.latencies.range(..=micros).map(|(_, count)| count).sum()
    }

    /// What has been added since an earlier tally of the same meter.
    pub fn since(&self, earlier: &Self) -> Self {
        let added = |(micros, count): (&u64, &u64)| {
            (*micros, count.saturating_sub(earlier.latencies.get(micros).copied().unwrap_or(0)))
        };
        Self {
            latencies: self.latencies.iter().map(added).collect(),
            seconds: self.seconds - earlier.seconds,
            bytes: self.bytes.wrapping_sub(earlier.bytes),
            errors: self.errors.saturating_sub(earlier.errors),
            in_flight: self.in_flight,
        }
    }

    /// The microseconds within which this share of the operations ended, if there were any.
    pub fn quantile(&self, share: f64) -> Option<u64> {
        let wanted = ((self.count() as f64 * share).ceil() as u64).max(1);
        let mut seen = 0;
        self.latencies.iter().find_map(|(micros, count)| {
            seen += count;
            (seen >= wanted).then_some(*micros)
        })
    }
}

/// Why requests are waiting.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wait {
    /// One of the few words in `docs/monitoring.md`.
    pub cause: String,
    /// An explanation for people.
    pub text: String,
}

impl Wait {
    /// For this cause, which `text` explains.
    pub fn new(cause: &'static str, text: impl Display) -> Self {
        Self { cause: cause.into(), text: text.to_string() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_intervals_percentiles_are_at_most_a_sixteenth_too_high() {
        let (meter, mut random) = (Meter::default(), fastrand::Rng::with_seed(1));
        meter.micros.borrow_mut().saturating_record_n(u64::MAX, 500);
        let earlier = meter.tally();
        let mut micros: Vec<u64> = (0..1000).map(|_| random.u64(16..1 << 24) >> random.u8(..20)).collect();
        micros.iter().for_each(|micros| meter.micros.borrow_mut().saturating_record(*micros));
        micros.sort();
        let interval = meter.tally().since(&earlier);
        for (share, exact) in [(0.5, micros[499]), (0.99, micros[989]), (1.0, micros[999])] {
            assert!((exact + 1..=exact + 1 + exact / 16).contains(&interval.quantile(share).unwrap()), "{share}");
        }
        for bound in (0..25).map(|power| 1 << power) {
            assert_eq!(interval.count_within(bound), micros.partition_point(|micros| *micros < bound) as u64);
        }
        assert_eq!(earlier.since(&earlier).quantile(0.5), None);
    }
}
