//! Ceph's `rbd_qos_*` options.

use std::ffi::{CStr, CString};

use crate::support::error::{Context, Kind, Result, bail};

/// What a request counts as. The numbers are Ceph's, for `rbd_qos_exclude_ops`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestKind {
    Read = 1,
    Write = 2,
    /// librbd writes zeroes by discarding.
    Discard = 4,
}

/// One rate that must not be exceeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    /// The middle of its options' names, such as `read_iops` in `rbd_qos_read_iops_limit`.
    pub name: &'static str,
    /// The average rate per second.
    pub rate: u64,
    /// The rate allowed for a while after an idle time. It is no less than `rate`.
    pub burst: u64,
    pub burst_seconds: u64,
}

impl Limit {
    /// How many tokens a request takes.
    pub(super) fn cost(&self, kind: RequestKind, bytes: u64) -> u64 {
        let other_direction = if kind == RequestKind::Read { "write" } else { "read" };
        match self.name {
            name if name.starts_with(other_direction) => 0,
            name if name.ends_with("bps") => bytes,
            _ => 1,
        }
    }
}

/// All limits of an image.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    pub(super) limits: Vec<Limit>,
    /// A bit mask of the kinds of request that are not limited.
    pub(super) excluded: u64,
    /// Why each ignored option is invalid.
    pub(super) invalid_options: Vec<String>,
}

impl Limits {
    /// `setting` gives an option's value. As in librbd, an invalid value is ignored.
    pub fn of(setting: impl Fn(&CStr) -> Result<String>) -> Self {
        let mut invalid_options = Vec::new();
        let mut get = |name: String, parse: fn(&str) -> Result<u64>| {
            let option = CString::new(format!("rbd_qos_{name}")).expect("it has no NUL");
            // An older librados does not know them all.
            let parsed = |text: String| parse(text.trim()).context(|| format!("the Ceph option rbd_qos_{name}"));
            let value = setting(&option).and_then(parsed).unless(Kind::NotFound);
            value.inspect_err(|error| invalid_options.push(error.to_string())).ok().flatten().unwrap_or(0)
        };
        let limit = |name: &'static str| {
            let [rate, burst, seconds] =
                ["limit", "burst", "burst_seconds"].map(|end| get(format!("{name}_{end}"), count));
            let burst_seconds = if (1..rate).contains(&burst) { 1 } else { seconds.max(1) };
            (rate > 0).then_some(Limit { name, rate, burst: burst.max(rate), burst_seconds })
        };
        let names = ["iops", "read_iops", "write_iops", "bps", "read_bps", "write_bps"];
        let limits = names.into_iter().filter_map(limit).collect();
        Self { limits, excluded: get("exclude_ops".into(), operations), invalid_options }
    }
}

/// Unlike sizes, Ceph's counts take units of 1000.
fn count(text: &str) -> Result<u64> {
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let power = ["", "K", "M", "G", "T", "P", "E"].iter().position(|known| *known == unit || unit == "B");
    match digits
        .parse::<u64>()
        .ok()
        .zip(power)
        .and_then(|(number, power)| number.checked_mul(1000u64.pow(power as u32)))
    {
        Some(count) => Ok(count),
        None => bail!(Invalid, "{text:?} is not a number such as 500 or 100M"),
    }
}

fn operations(text: &str) -> Result<u64> {
    let bit = |name: &str| match ["read", "write", "discard", "write_same", "compare_and_write"]
        .iter()
        .position(|it| *it == name)
    {
        Some(bit) => Ok(1 << bit),
        None => name.parse().or_else(|_| bail!(Invalid, "{name:?} is not an operation such as read, write or discard")),
    };
    text.split(',').map(str::trim).filter(|name| !name.is_empty()).try_fold(0, |bits, name| Ok(bits | bit(name)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_as_ceph_reads_them() {
        assert_eq!(["0", "7B", "5K", "100M"].map(|text| count(text).unwrap()), [0, 7, 5000, 100_000_000]);
        assert!(["", "-1", "1.5K", "5Mi", "99E"].iter().all(|text| count(text).is_err()));
        assert_eq!(["", "5", "read, discard"].map(|text| operations(text).unwrap()), [0, 5, 5]);
        assert!(operations("trim").is_err());
    }
}
