//! Parsers for the values of flags.

use std::net::{SocketAddr, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use crate::mapping;
use crate::nbd::kernel::{self, BLOCK_BYTES, Device};
use crate::support::error::{Result, bail};
use crate::support::limits::{
    CACHE_BYTES_MAX, CACHE_BYTES_MIN, CACHE_SHARE_BYTES_MIN, COMMIT_LOG_BYTES_MAX, COMMIT_LOG_BYTES_MIN, KIB,
    MEMORY_BUDGET_BYTES_MAX, PAYLOAD_BYTES_MAX,
};
use crate::support::spec::{human_size, parse_size};

fn size_within(text: &str, allowed: RangeInclusive<u64>, advice: &str) -> Result<u64> {
    let bytes = parse_size(text, 1)?;
    if !allowed.contains(&bytes) {
        let [bytes, least, most] = [bytes, *allowed.start(), *allowed.end()].map(human_size);
        bail!(Invalid, "{bytes} is not between {least} and {most}{advice}");
    }
    Ok(bytes)
}

pub fn cache_size(text: &str) -> Result<u64> {
    size_within(text, CACHE_BYTES_MIN..=CACHE_BYTES_MAX, "; `--cache none` turns the cache off")
}

pub fn memory_budget(text: &str) -> Result<u64> {
    size_within(text, CACHE_SHARE_BYTES_MIN..=MEMORY_BUDGET_BYTES_MAX, "")
}

pub fn host_and_port(text: &str) -> Result<SocketAddr> {
    let address = text.trim().to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
    address.map_or_else(|| bail!(Invalid, "expected an address such as 127.0.0.1:9809, or 0.0.0.0:9809 for all"), Ok)
}

pub fn commit_log_size(text: &str) -> Result<u64> {
    size_within(text, COMMIT_LOG_BYTES_MIN..=COMMIT_LOG_BYTES_MAX, "").map(|bytes| bytes.next_multiple_of(4 * KIB))
}

pub fn seconds(text: &str) -> Result<Duration> {
    match text.trim().trim_end_matches('s').parse::<u32>() {
        Ok(seconds) => Ok(Duration::from_secs(seconds.into())),
        Err(_) => bail!(Invalid, "expected a whole number of seconds"),
    }
}

pub fn block_size(text: &str) -> Result<u64> {
    match parse_size(text, 1)? {
        bytes @ 1.. if bytes.is_multiple_of(BLOCK_BYTES) && bytes <= PAYLOAD_BYTES_MAX.into() => Ok(bytes),
        bytes => bail!(Invalid, "{bytes} bytes are not a multiple of 512 up to 32M, such as 4K"),
    }
}

pub fn duration(text: &str) -> Result<Duration> {
    match text.trim().trim_end_matches('s').parse() {
        Ok(seconds @ 0.01..=86_400.0) => Ok(Duration::from_secs_f64(seconds)),
        _ => bail!(Invalid, "expected a number of seconds, from 0.01 to a day"),
    }
}

pub fn interval(text: &str) -> Result<Duration> {
    if text.trim_end_matches('s').parse() == Ok(0.0) { Ok(Duration::ZERO) } else { duration(text) }
}

/// Finds a device by the path of its node, or of a link to that.
pub fn device_named(path: &str) -> Result<Device> {
    let linked = || std::fs::canonicalize(path).ok()?.to_str()?.parse::<Device>().ok();
    if !path.starts_with(mapping::LINKS) {
        return path.parse().or_else(|malformed| linked().ok_or(malformed));
    }
    kernel::require_privilege()?;
    mapping::device_of(Path::new(path))?
        .map_or_else(|| bail!(NotFound, "{path} is not mapped; see `nbd list-mapped`"), Ok)
}
