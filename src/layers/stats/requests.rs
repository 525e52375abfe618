//! Times what clients ask for: a [`Disk`] over a [`Disk`].

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use async_trait::async_trait;
use bytes::Bytes;

use crate::disk::{Clear, Disk, Durability, Extent, Geometry, RangeSet, Run, total_bytes};
use crate::support::error::{Error, Kind, Result};
use crate::support::meter::{Meter, Tally};

/// A meter for each NBD command.
#[derive(Default)]
pub struct Requests {
    read: Meter,
    write: Meter,
    flush: Meter,
    trim: Meter,
    write_zeroes: Meter,
    block_status: Meter,
    cache: Meter,
    /// Flushes and FUA requests, which their commands count too.
    commits: Meter,
    last_error: RefCell<Option<Error>>,
}

impl Requests {
    /// The counts, by the commands' names.
    pub fn tallies(&self) -> BTreeMap<String, Tally> {
        let meters = [
            ("read", &self.read),
            ("write", &self.write),
            ("flush", &self.flush),
            ("trim", &self.trim),
            ("write_zeroes", &self.write_zeroes),
            ("block_status", &self.block_status),
            ("cache", &self.cache),
        ];
        meters.map(|(name, meter)| (name.into(), meter.tally())).into()
    }

    /// The counts of flushes and FUA requests together.
    pub fn commits(&self) -> Tally {
        self.commits.tally()
    }

    /// The latest error that was sent to a client.
    pub fn last_error(&self) -> Option<Error> {
        self.last_error.borrow().clone()
    }

    async fn time<T>(&self, meter: &Meter, bytes: u64, request: impl Future<Output = Result<T>>) -> Result<T> {
        let running = meter.start();
        match request.await {
            // A refused FAST_ZERO is a normal answer, and does not count as an error.
            Err(error) if error.kind() == Kind::Unsupported && std::ptr::eq(meter, &self.write_zeroes) => Err(error),
            result => {
                running.end(bytes, result).inspect_err(|error| drop(self.last_error.replace(Some(error.clone()))))
            }
        }
    }

    /// The same for a request that may be a commit.
    async fn time_change(
        &self,
        meter: &Meter,
        bytes: u64,
        durability: Durability,
        request: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let commit = (durability == Durability::Now).then(|| self.commits.start());
        match (self.time(meter, bytes, request).await, commit) {
            (result, Some(commit)) => commit.end(0, result),
            (result, None) => result,
        }
    }
}

/// A disk, and where its requests are counted.
pub struct Metered(pub Rc<dyn Disk>, pub Rc<Requests>);

#[async_trait(?Send)]
impl Disk for Metered {
    fn geometry(&self) -> Geometry {
        self.0.geometry()
    }

    async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        self.1.time(&self.1.read, range.end - range.start, self.0.read(range)).await
    }

    async fn write(&self, extents: Vec<Extent>, durability: Durability) -> Result<()> {
        self.1.time_change(&self.1.write, total_bytes(&extents), durability, self.0.write(extents, durability)).await
    }

    async fn clear(&self, range: Range<u64>, how: Clear, durability: Durability) -> Result<()> {
        let meter = if how == Clear::Discard { &self.1.trim } else { &self.1.write_zeroes };
        self.1.time_change(meter, range.end - range.start, durability, self.0.clear(range, how, durability)).await
    }

    async fn flush(&self) -> Result<()> {
        self.1.time_change(&self.1.flush, 0, Durability::Now, self.0.flush()).await
    }

    async fn allocation(&self, range: Range<u64>) -> Result<Vec<Run>> {
        self.1.time(&self.1.block_status, 0, self.0.allocation(range)).await
    }

    async fn changes(&self, range: Range<u64>) -> Result<RangeSet> {
        self.1.time(&self.1.block_status, 0, self.0.changes(range)).await
    }

    async fn prefetch(&self, range: Range<u64>) -> Result<()> {
        self.1.time(&self.1.cache, 0, self.0.prefetch(range)).await
    }
}
