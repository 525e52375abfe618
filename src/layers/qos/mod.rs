//! Ceph's limits on an image's requests and bytes a second: a [`Disk`] over a [`Disk`].
//!
//! As in librbd they count what clients ask for, whether or not the cache can answer.

mod limiter;
mod limits;

use std::ops::Range;
use std::rc::Rc;

use async_trait::async_trait;
use bytes::Bytes;
use tracing::{info, warn};

pub use limits::Limits;

use self::limiter::Limiter;
use self::limits::{Limit, Operation};
use crate::disk::{Clear, Disk, Durability, Extent, Geometry, Run, total_bytes};
use crate::support::error::Result;
use crate::support::meter::Wait;

/// A disk whose requests wait for their share.
pub struct Throttle {
    disk: Rc<dyn Disk>,
    limiter: Limiter,
}

impl Throttle {
    /// With no limits yet.
    pub fn new(disk: Rc<dyn Disk>) -> Self {
        Self { disk, limiter: Limiter::default() }
    }

    /// Whether requests are waiting here.
    pub fn wait_reason(&self) -> Option<Wait> {
        self.limiter.has_queue().then(|| Wait::new("qos", "the image has reached one of its rbd_qos_* limits"))
    }

    /// Lets all requests pass.
    pub fn lift(&self) {
        self.limiter.set(&Limits::default());
    }

    /// Replaces the limits.
    pub fn set(&self, limits: Limits) {
        if self.limiter.set(&limits) {
            limits.faults.iter().for_each(|fault| warn!("ignoring {fault}"));
            let list: Vec<_> = limits.limits.iter().map(|Limit { name, rate, .. }| format!("{name} {rate}")).collect();
            info!("QoS limits: {}", if list.is_empty() { "none".into() } else { list.join(", ") });
        }
    }
}

#[async_trait(?Send)]
impl Disk for Throttle {
    fn geometry(&self) -> Geometry {
        self.disk.geometry()
    }

    async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        self.limiter.admit(Operation::Read, range.end - range.start).await;
        self.disk.read(range).await
    }

    async fn write(&self, extents: Vec<Extent>, durability: Durability) -> Result<()> {
        self.limiter.admit(Operation::Write, total_bytes(&extents)).await;
        self.disk.write(extents, durability).await
    }

    async fn clear(&self, range: Range<u64>, how: Clear, durability: Durability) -> Result<()> {
        let (operation, bytes) = match how {
            Clear::Provision => (Operation::Write, range.end - range.start),
            Clear::Discard | Clear::Zero => (Operation::Discard, range.end - range.start),
            // It is to be quick, or to be refused quickly.
            Clear::FastZero => (Operation::Discard, 0),
        };
        self.limiter.admit(operation, bytes).await;
        self.disk.clear(range, how, durability).await
    }

    async fn flush(&self) -> Result<()> {
        self.disk.flush().await
    }

    async fn allocation(&self, range: Range<u64>) -> Result<Vec<Run>> {
        self.disk.allocation(range).await
    }

    async fn prefetch(&self, range: Range<u64>) -> Result<()> {
        self.limiter.admit(Operation::Read, range.end - range.start).await;
        self.disk.prefetch(range).await
    }
}
