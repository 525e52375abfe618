//! Ceph's `rbd_qos_*` limits on an image's requests and bytes per second, as a [`Disk`] over a [`Disk`].
//!
//! `limits` parses the options, and `limiter` delays requests with token buckets. As in librbd, the limits count what
//! clients ask for, whether or not the cache can answer. This folder may use `disk` and `support`.

mod limiter;
mod limits;

use std::ops::Range;
use std::rc::Rc;

use async_trait::async_trait;
use bytes::Bytes;
use tracing::{info, warn};

pub use limits::Limits;

use self::limiter::Limiter;
use self::limits::{Limit, RequestKind};
use crate::disk::{Clear, Disk, Durability, Extent, Geometry, RangeSet, Run, total_bytes};
use crate::support::error::Result;
use crate::support::meter::Wait;

/// A disk that delays the requests which exceed its limits.
pub struct Throttle {
    disk: Rc<dyn Disk>,
    limiter: Limiter,
}

impl Throttle {
    /// Wraps `disk`, with no limits yet.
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
            limits.invalid_options.iter().for_each(|invalid| warn!("ignoring {invalid}"));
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
        self.limiter.admit(RequestKind::Read, range.end - range.start).await;
        self.disk.read(range).await
    }

    async fn write(&self, extents: Vec<Extent>, durability: Durability) -> Result<()> {
        self.limiter.admit(RequestKind::Write, total_bytes(&extents)).await;
        self.disk.write(extents, durability).await
    }

    async fn clear(&self, range: Range<u64>, how: Clear, durability: Durability) -> Result<()> {
        let (kind, bytes) = match how {
            Clear::Provision => (RequestKind::Write, range.end - range.start),
            Clear::Discard | Clear::Zero => (RequestKind::Discard, range.end - range.start),
            // A fast zero must succeed or be refused quickly, so its bytes are not counted.
            Clear::FastZero => (RequestKind::Discard, 0),
        };
        self.limiter.admit(kind, bytes).await;
        self.disk.clear(range, how, durability).await
    }

    async fn flush(&self) -> Result<()> {
        self.disk.flush().await
    }

    async fn allocation(&self, range: Range<u64>) -> Result<Vec<Run>> {
        self.disk.allocation(range).await
    }

    async fn changes(&self, range: Range<u64>) -> Result<RangeSet> {
        self.disk.changes(range).await
    }

    async fn prefetch(&self, range: Range<u64>) -> Result<()> {
        self.limiter.admit(RequestKind::Read, range.end - range.start).await;
        self.disk.prefetch(range).await
    }
}
