//! How far the cache may go, given what the user asked for and who else uses the image.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::disk::Sharing;

/// The user's choice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
pub enum Mode {
    /// Write back while nobody else can be writing
    Auto,
    /// Also write back on an image without a lock: you vouch that nobody else uses it
    Writeback,
    /// Answer a write only once it is in the store
    Writethrough,
    /// Write through, and keep no data for reads
    None,
}

/// How a cache is set up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuning {
    /// How far it may go.
    pub mode: Mode,
    /// Who or what has chosen that mode.
    pub origin: &'static str,
    /// For dirty and clean data together.
    pub bytes: u64,
    /// A limit on dirty data, if it is below half of `bytes`.
    pub dirty_bytes_max: u64,
    /// How long a write may wait for neighbours.
    pub dirty_age_max: Duration,
    /// Whether only the lock lets `Auto` answer early, since without it such a write might not be recovered.
    pub early_answers_need_lock: bool,
    /// Keep clean data as if we held the lock. Only a benchmark that writes nothing can afford this.
    pub stale_reads: bool,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            mode: Mode::Auto,
            origin: "it is the default",
            bytes: 128 << 20,
            dirty_bytes_max: u64::MAX,
            dirty_age_max: Duration::from_secs(1),
            early_answers_need_lock: false,
            stale_reads: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WriteMode {
    /// Answered at once, and left to gather neighbours for a while.
    Back,
    /// Answered at once, and sent at once.
    Around,
    /// Answered when they are in the store.
    Through,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Policy {
    pub writes: WriteMode,
    /// Whether clean data is kept and read ahead.
    pub keeps_clean: bool,
}

impl Policy {
    pub fn new(Tuning { mode, stale_reads, early_answers_need_lock, .. }: Tuning, sharing: Sharing) -> Self {
        let (writes, keeps_clean) = match (mode, sharing) {
            (Mode::None, _) | (_, Sharing::Unlocked) => (WriteMode::Through, false),
            (Mode::Writethrough, _) => (WriteMode::Through, sharing == Sharing::Exclusive),
            (Mode::Writeback, _) | (Mode::Auto, Sharing::Exclusive) => (WriteMode::Back, true),
            (Mode::Auto, Sharing::Unwatched) if !early_answers_need_lock => (WriteMode::Around, false),
            (Mode::Auto, Sharing::Unwatched | Sharing::Watched) => (WriteMode::Through, false),
        };
        Self { writes, keeps_clean: keeps_clean || (stale_reads && sharing == Sharing::Unlocked && mode != Mode::None) }
    }
}
