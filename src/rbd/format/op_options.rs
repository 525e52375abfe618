//! The `rbd_*` options that steer single operations: hints, replica reads, blocklisting and journal entries.

use std::ffi::CStr;

use super::Settings;
use crate::rados::{Cluster, Compression, ReadPolicy};
use crate::support::error::Result;
use crate::support::spec::parse_size;

/// What they say. The default is Ceph's.
#[derive(Clone, Copy, Default)]
pub struct OpOptions {
    /// For changes of data.
    pub compression: Compression,
    /// For reads of the head, of a snapshot, and of a clone's parents.
    pub head_reads: ReadPolicy,
    pub snapshot_reads: ReadPolicy,
    pub parent_reads: ReadPolicy,
    /// A dead owner's lock is broken without blocklisting it.
    pub skips_blocklist: bool,
    /// How long a blocklist entry of ours lasts. 0 is the cluster's default.
    pub blocklist_seconds: u32,
    /// The most that one entry of the journal holds. 0 is no limit.
    pub journal_entry_bytes: u64,
    /// A mirror that is more sets of journal objects behind than this is disconnected. 0 is no limit.
    pub journal_lag_sets: u64,
}

impl OpOptions {
    pub fn of(settings: &Settings, cluster: &dyn Cluster) -> Result<Self> {
        let head_reads = match ReadPolicy::named(&settings.get(c"rbd_read_from_replica_policy")?) {
            _ if !cluster.has_current_replicas() => ReadPolicy::Primary,
            ReadPolicy::Primary => cluster.read_policy(),
            policy => policy,
        };
        let flagged = |balance: &CStr, localize: &CStr, otherwise: ReadPolicy| -> Result<ReadPolicy> {
            Ok(match (settings.flag(balance)?, settings.flag(localize)?) {
                (true, _) => ReadPolicy::Balance,
                (_, true) => ReadPolicy::Localize,
                _ => otherwise,
            })
        };
        let snapshot_reads = flagged(c"rbd_balance_snap_reads", c"rbd_localize_snap_reads", head_reads)?;
        let seconds = settings.parsed(c"rbd_blocklist_expire_seconds", |text| parse_size(text, 1))?;
        Ok(Self {
            compression: match &*settings.get(c"rbd_compression_hint")? {
                "compressible" => Compression::Compressible,
                "incompressible" => Compression::Incompressible,
                _ => Compression::Unknown,
            },
            head_reads,
            snapshot_reads,
            parent_reads: flagged(c"rbd_balance_parent_reads", c"rbd_localize_parent_reads", snapshot_reads)?,
            skips_blocklist: !settings.flag(c"rbd_blocklist_on_break_lock")?,
            blocklist_seconds: seconds.try_into().unwrap_or(u32::MAX),
            journal_entry_bytes: settings.parsed(c"rbd_journal_max_payload_bytes", |text| parse_size(text, 1))?,
            journal_lag_sets: settings.get(c"rbd_journal_max_concurrent_object_sets")?.trim().parse().unwrap_or(0),
        })
    }
}
