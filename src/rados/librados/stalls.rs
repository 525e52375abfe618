//! Says in the log when operations are waiting, and why. librados waits without a word.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::client::Librados;
use crate::rados::Cluster;

const STALLED_AFTER: Duration = Duration::from_secs(3);

#[derive(Clone)]
struct PendingOp {
    since: Instant,
    pool: i64,
    object: CString,
}

#[derive(Default)]
struct StallState {
    /// Oldest first.
    in_flight: BTreeMap<u64, PendingOp>,
    /// What the log has last said, while it holds.
    reason: Option<String>,
}

/// A client's operations in flight.
#[derive(Default)]
pub struct Stalls(Mutex<StallState>);

/// One of them.
pub struct InFlight<'a>(&'a Stalls, u64);

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.0.state().in_flight.remove(&self.1);
    }
}

impl Stalls {
    fn state(&self) -> MutexGuard<'_, StallState> {
        self.0.lock().expect("a panic aborts")
    }

    pub fn enter(&self, pool: i64, object: &CStr) -> InFlight<'_> {
        let in_flight = &mut self.state().in_flight;
        let number = in_flight.last_key_value().map_or(0, |(last, _)| last + 1);
        in_flight.insert(number, PendingOp { since: Instant::now(), pool, object: object.into() });
        InFlight(self, number)
    }

    /// What the log has last said, while it holds.
    pub fn reason(&self) -> Option<String> {
        self.state().reason.clone()
    }

    fn stalled(&self) -> Option<PendingOp> {
        self.state().in_flight.values().next().filter(|oldest| oldest.since.elapsed() >= STALLED_AFTER).cloned()
    }

    fn announce(&self, reason: Option<String>) {
        match &reason {
            _ if std::mem::replace(&mut self.state().reason, reason.clone()) == reason => {}
            Some(reason) => warn!("I/O is waiting: {reason}"),
            None => info!("I/O is moving again"),
        }
    }
}

impl Librados {
    pub(super) fn report_stalls(&'static self) -> impl Future<Output = ()> {
        let report = async {
            loop {
                let reason = match self.stalls.stalled() {
                    Some(operation) => Some(self.diagnose(operation).await),
                    None => None,
                };
                if self.check(0).is_err() {
                    return drop(self.stalls.state().reason.take());
                }
                // The monitors may have taken longer than the operation.
                self.stalls.announce(reason.filter(|_| self.stalls.stalled().is_some()));
                sleep(STALLED_AFTER * 2 / 3).await;
            }
        };
        tracing::Instrument::in_current_span(report)
    }

    async fn diagnose(&'static self, PendingOp { pool, object, .. }: PendingOp) -> String {
        const SUSPENDED: &str = "nothing is sent until the cluster confirms that the image is still ours";
        if Cluster::is_suspended(self) {
            return format!("{SUSPENDED}; see `ceph status`");
        }
        // The question is not asked again while the monitors are away, as each would keep a thread waiting.
        let mut asked = std::pin::pin!(self.is_full(pool));
        let is_full = match timeout(STALLED_AFTER, &mut asked).await {
            Ok(is_full) => is_full,
            Err(_) => {
                self.stalls.announce(Some("neither the OSDs nor the monitors answer".into()));
                asked.await
            }
        };
        match is_full {
            Ok(true) => "the pool is full or over its quota; discards and `rm` still go through".into(),
            _ => format!("the OSDs do not answer for {}; see `ceph status`", object.to_string_lossy()),
        }
    }
}
