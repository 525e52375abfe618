//! What an image tells `nbd stats`.

use std::cell::Cell;
use std::collections::BTreeMap;

use super::Image;
use crate::disk::total_bytes;
use crate::disk::{Change, IfAbsent};
use crate::support::error::Result;
use crate::support::meter::{Meter, Tally, Wait};

/// The operations on the data objects of an image and of its parents.
#[derive(Default)]
pub struct Operations {
    pub(super) read: Meter,
    write: Meter,
    clear: Meter,
    extents: Cell<u64>,
}

impl Operations {
    /// By name.
    pub fn tallies(&self) -> BTreeMap<String, Tally> {
        let meters = [("read", &self.read), ("write", &self.write), ("clear", &self.clear)];
        meters.map(|(name, meter)| (name.into(), meter.tally())).into()
    }

    /// How many all writes have had together.
    pub fn extents(&self) -> u64 {
        self.extents.get()
    }
}

impl Image {
    /// Changes an object, and counts that.
    pub(super) async fn commit(&self, object: u64, change: Change, if_absent: IfAbsent) -> Result<bool> {
        let Operations { write, clear, extents, .. } = &*self.operations;
        let (running, written) = match &change {
            Change::Write(all) | Change::CopyUp(all) => (write.start(), (all.len() as u64, total_bytes(all))),
            _ => (clear.start(), (0, 0)),
        };
        let result = self.objects.change(object, change, if_absent).await;
        extents.update(|count| count + written.0);
        running.end(written.1, result)
    }

    /// What the store has been asked for.
    pub fn operations(&self) -> &Operations {
        &self.operations
    }

    /// The state of its lock, as a word.
    pub fn lock_state(&self) -> &'static str {
        match &self.steward {
            Some(steward) => steward.lock_state(),
            None if self.read_only => "none",
            None => "held",
        }
    }

    /// Why requests are waiting for the store, if they are.
    pub fn stall(&self) -> Option<Wait> {
        self.objects.stall().map(|reason| Wait::new("store", reason))
    }

    /// Why writes are waiting for other clients or for news of them, if they are.
    pub fn wait_reason(&self) -> Option<Wait> {
        self.steward.as_ref()?.wait_reason()
    }

    /// Why requests are refused, if they are.
    pub fn failure(&self) -> Option<String> {
        self.check_readable().err().or_else(|| self.steward.as_ref()?.refusal()).map(|error| error.to_string())
    }
}
