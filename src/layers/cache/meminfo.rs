//! Whether the machine can spare memory for the cache to grow.
//!
//! The kernel's dirty pages may be waiting for us, so it cannot free them for us. If the cache took what little else
//! there is, none would be left for the buffers that carry those pages to the store.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::support::limits::{KIB, MIB};

/// More than all buffers of a busy server take.
const SPARE_BYTES_MIN: u64 = 96 * MIB;
/// How long a shortage is assumed to last.
const RECHECK_AFTER: Duration = Duration::from_millis(100);

thread_local! {
    static FOUND_SHORT: Cell<Option<Instant>> = const { Cell::new(None) };
}

pub fn is_short() -> bool {
    if FOUND_SHORT.get().is_none_or(|time| time.elapsed() >= RECHECK_AFTER) {
        let spare = std::fs::read_to_string("/proc/meminfo").ok().and_then(|text| spare_bytes(&text));
        FOUND_SHORT.set(spare.is_some_and(|spare| spare < SPARE_BYTES_MIN).then(Instant::now));
    }
    FOUND_SHORT.get().is_some()
}

/// What can be had without any write-back.
fn spare_bytes(meminfo: &str) -> Option<u64> {
    let kib = |name: &str| -> Option<u64> {
        meminfo.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
    };
    Some(kib("MemAvailable:")?.saturating_sub(kib("Dirty:")? + kib("Writeback:")?) * KIB)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dirty_pages_are_not_spare() {
        let text = "MemAvailable:   300 kB\nWritebackTmp:  9 kB\nDirty:   200 kB\nWriteback:   60 kB\n";
        assert_eq!(spare_bytes(text), Some(40 * KIB));
        assert!(spare_bytes(&std::fs::read_to_string("/proc/meminfo").unwrap()).is_some());
    }
}
