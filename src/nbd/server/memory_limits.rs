//! How much memory payloads may take. Little can be reclaimed from a small cache, so they get less beside it.

use crate::support::limits::{
    KIB, MIB, PAYLOAD_BYTES_MAX, PIECE_BYTES_MIN, PRIVATE_BYTES_MAX, SERVER_BYTES_MAX, SMALL_CACHE_BELOW,
};

/// All limits are in bytes. `docs/server.md` states them.
#[derive(Clone, Copy)]
pub(super) struct MemoryLimits {
    /// Connections are not read while they hold this much together, except one that has less than an even share.
    pub soft_total: u64,
    /// Each connection may hold this much, whatever the others hold.
    pub private: u64,
    /// For more, it queues at a pool of this size. A request that is larger has the pool to itself.
    pub pool: u64,
    /// A longer READ or WRITE is served in pieces.
    pub unsplit_max: u32,
}

impl MemoryLimits {
    pub fn for_cache(cache_bytes: u64) -> Self {
        let soft_total = (2 * MIB + cache_bytes / 8).min(SERVER_BYTES_MAX);
        let private = (cache_bytes / 512).clamp(48 * KIB, PRIVATE_BYTES_MAX);
        let large = (cache_bytes / if cache_bytes < SMALL_CACHE_BELOW { 8 } else { 4 }).min(PAYLOAD_BYTES_MAX.into());
        Self { soft_total, private, unsplit_max: large.max(PIECE_BYTES_MIN) as u32, pool: soft_total + large }
    }

    /// Leaves no more than `bytes` to large requests.
    pub fn with_large_max(self, bytes: u64) -> Self {
        Self { unsplit_max: self.unsplit_max.min(bytes as u32), pool: self.pool.min(self.soft_total + bytes), ..self }
    }
}
