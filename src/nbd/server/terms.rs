//! How much memory payloads may take. A small cache has little to give way with, so they get less beside it.

use crate::support::limits::{
    KIB, MIB, PAYLOAD_BYTES_MAX, PIECE_BYTES_MIN, PRIVATE_BYTES_MAX, SERVER_BYTES_MAX, SMALL_CACHE_BELOW,
};

/// In bytes. `docs/usage.md` states these as limits.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    /// Connections are not read while they hold this much together, but for one that has less than an even share.
    pub usual: u64,
    /// What each holds without regard to the others.
    pub private: u64,
    /// For more it waits its turn at a pool of this size. A request that is larger has the pool to itself.
    pub pool: u64,
    /// A longer READ or WRITE is served in pieces.
    pub whole: u32,
}

impl Terms {
    pub fn beside(cache_bytes: u64) -> Self {
        let usual = (2 * MIB + cache_bytes / 8).min(SERVER_BYTES_MAX);
        let private = (cache_bytes / 512).clamp(48 * KIB, PRIVATE_BYTES_MAX);
        let large = (cache_bytes / if cache_bytes < SMALL_CACHE_BELOW { 8 } else { 4 }).min(PAYLOAD_BYTES_MAX.into());
        Self { usual, private, whole: large.max(PIECE_BYTES_MIN) as u32, pool: usual + large }
    }
}
