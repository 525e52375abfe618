//! What an image tells `nbd stats`.

use std::cell::Cell;
use std::collections::BTreeMap;

use super::Image;
use crate::disk::total_bytes;
use crate::disk::{Change, IfAbsent};
use crate::support::error::Result;
use crate::support::meter::{Meter, Tally, Wait};

/// Counts the operations on the data objects of an image and of its parents.
#[derive(Default)]
pub struct ObjectMeters {
    pub(super) read: Meter,
    write: Meter,
    clear: Meter,
    extents: Cell<u64>,
}

impl ObjectMeters {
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
        let ObjectMeters { write, clear, extents, .. } = &*self.meters;
        let (running, written) = match &change {
            Change::Write(all) | Change::CopyUp(all) => (write.start(), (all.len() as u64, total_bytes(all))),
            _ => (clear.start(), (0, 0)),
        };
        let result = self.objects.change(object, change, if_absent).await;
        extents.update(|count| count + written.0);
        running.end(written.1, result)
    }

    /// What the store has been asked for.
    pub fn meters(&self) -> &ObjectMeters {
        &self.meters
    }

    /// Why requests are waiting for the store, if they are.
    pub fn stall(&self) -> Option<Wait> {
        self.objects.stall().map(|reason| Wait::new("store", reason))
    }

    /// Why requests are refused, if they are.
    pub fn failure(&self) -> Option<String> {
        self.check_readable().err().or_else(|| self.coordinator.refusal()).map(|error| error.to_string())
    }
}
