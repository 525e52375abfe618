//! What the cache tells `nbd stats`.

use serde::{Deserialize, Serialize};

use super::Cache;
use super::page::PAGE_BYTES;
use super::policy::{Mode, WriteMode};
use crate::disk::Sharing;
use crate::support::meter::Wait;

/// Its state, and its counts since it started. It is part of a [`Sample`](crate::layers::stats::Sample).
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    /// The one in force: `writeback`, `writearound`, `writethrough` or `none`.
    pub mode: String,
    /// Why.
    pub reason: String,
    /// The most that it takes now.
    pub size_bytes: u64,
    /// Copies of what the store has.
    pub clean_bytes: u64,
    /// In whole pages.
    pub dirty_bytes: u64,
    /// That of the oldest write that the store does not have.
    pub dirty_age_seconds: f64,
    /// Reads that were answered from memory, or by a read ahead.
    pub hits: u64,
    /// The others.
    pub misses: u64,
}

impl Cache {
    /// As of now.
    pub fn status(&self) -> Status {
        let (state, mode, origin) = (self.state(), self.tuning.mode, self.tuning.origin);
        let reason = match (mode, state.sharing) {
            _ if state.fenced.is_some() => "the image is no longer ours",
            _ if state.is_writethrough_forced => "the worker is handing over to another",
            (Mode::None, _) => origin,
            (_, Sharing::Unlocked) if self.disk.geometry().read_only => "a reader takes no lock, so others may write",
            (_, Sharing::Unlocked) => "the lock is not ours",
            (Mode::Writethrough | Mode::Writeback, _) => origin,
            (Mode::Auto, Sharing::Exclusive) => "nobody else can write",
            (Mode::Auto, Sharing::Unwatched) if self.tuning.early_answers_need_lock => {
                "the image has no exclusive-lock feature, which a late `attach` needs to recover writes"
            }
            (Mode::Auto, Sharing::Unwatched) => "the image has no exclusive-lock feature",
            (Mode::Auto, Sharing::Watched) => "the image has no exclusive-lock feature, and another client has it open",
        };
        let mode = match state.policy.writes {
            _ if state.fenced.is_some() => "none",
            WriteMode::Back if !state.is_writethrough_forced => "writeback",
            WriteMode::Around if !state.is_writethrough_forced => "writearound",
            _ if state.policy.keeps_clean => "writethrough",
            _ => "none",
        };
        Status {
            mode: mode.into(),
            reason: reason.into(),
            size_bytes: self.limit(),
            clean_bytes: state.clean.pages() * PAGE_BYTES,
            dirty_bytes: state.dirty.slots.used() * PAGE_BYTES,
            dirty_age_seconds: state.dirty.oldest().map_or(0.0, |opened| opened.elapsed().as_secs_f64()),
            hits: state.hits,
            misses: state.misses,
        }
    }

    /// Whether the user has left the mode to us.
    pub fn is_automatic(&self) -> bool {
        self.tuning.mode == Mode::Auto
    }

    /// Why writes are waiting here, if they are.
    pub fn wait_reason(&self) -> Option<Wait> {
        let state = self.state();
        let (cause, text) = match () {
            () if state.draining => ("drain", "all writes are being stored, for a snapshot, a hand-over or the end"),
            () if state.awaits_room => ("cache-full", "writes arrive faster than the store takes them"),
            () => return None,
        };
        Some(Wait::new(cause, text))
    }

    /// Whether all I/O fails for good.
    pub fn is_fenced(&self) -> bool {
        self.state().fenced.is_some()
    }

    /// Why requests are failing here, if they are.
    pub fn failure(&self) -> Option<String> {
        let state = self.state();
        let refusal = state.failures.as_ref().filter(|_| !state.queue.refused.is_empty());
        let refusal = refusal.map(|(_, error)| format!("the store refuses writes, which stay dirty: {error}"));
        state.fenced.as_ref().map(ToString::to_string).or(refusal)
    }
}
