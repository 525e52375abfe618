//! Says in the log when I/O is waiting, and why. librados waits without a word.

use std::cell::Cell;
use std::rc::{Rc, Weak};
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::store::rados::Cluster;

const PERIOD: Duration = Duration::from_secs(3);

/// Counts the operations in flight that began in this period and in the one before.
#[derive(Default)]
pub struct Stalls {
    period: Cell<usize>,
    in_flight: [Cell<usize>; 2],
    /// What the log has last said, while it holds.
    pub reason: Cell<Option<&'static str>>,
}

/// An operation in flight.
pub struct Entered<'a>(&'a Cell<usize>);

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        self.0.update(|count| count - 1);
    }
}

impl Stalls {
    pub fn start(cluster: &'static Cluster, pool: i64) -> Rc<Self> {
        let stalls = Rc::default();
        tokio::task::spawn_local(report(Rc::downgrade(&stalls), cluster, pool));
        stalls
    }

    pub fn enter(&self) -> Entered<'_> {
        let count = &self.in_flight[self.period.get()];
        count.update(|count| count + 1);
        Entered(count)
    }

    fn announce(&self, reason: Option<&'static str>) {
        match reason {
            _ if self.reason.replace(reason) == reason => {}
            Some(reason) => warn!("I/O is waiting: {reason}"),
            None => info!("I/O is moving again"),
        }
    }

    /// Starts a new period, unless an operation has outlasted the whole of this one.
    fn is_stalled(&self) -> bool {
        let previous = 1 - self.period.get();
        let stalled = self.in_flight[previous].get() > 0;
        if !stalled {
            self.period.set(previous);
        }
        stalled
    }
}

async fn report(stalls: Weak<Stalls>, cluster: &'static Cluster, pool: i64) {
    while let Some(stalls) = stalls.upgrade() {
        let mut reason = None;
        if stalls.is_stalled() {
            // The question is not asked again while the monitors are away, as each would keep a thread waiting.
            let mut full = std::pin::pin!(cluster.is_full(pool));
            reason = Some(match timeout(PERIOD, &mut full).await {
                Ok(Ok(true)) => "the pool is full or over its quota; discards still go through",
                Ok(_) => "the OSDs do not answer; see `ceph status`",
                Err(_) => {
                    stalls.announce(Some("neither the OSDs nor the monitors answer"));
                    let _ = full.await;
                    continue;
                }
            });
        }
        stalls.announce(reason);
        sleep(PERIOD).await;
    }
}
