//! Keeps the folder's record of what this worker has seen up to date.

use std::time::Duration;

use tokio::time::sleep;

use crate::mapping::state::{LastSeen, MappingDir};
use crate::stack::Stack;
use crate::support::log::RateLimitedLog;

const PERIOD: Duration = Duration::from_secs(1);

pub fn keep_recording(folder: MappingDir, stack: &Stack) -> impl Future<Output = ()> + use<> {
    let observe = stack.observer();
    async move {
        let (mut recorded, warnings) = (folder.last_seen(), RateLimitedLog::default());
        loop {
            let (monitors, watch) = observe();
            // A new worker asks for the monitors only after a while.
            let seen = LastSeen { monitors: monitors.or_else(|| recorded.monitors.clone()), watch };
            if seen != recorded {
                match folder.record_seen(&seen) {
                    Ok(()) => recorded = seen,
                    Err(error) => warnings.warn(format_args!("a late takeover may fail: {error}")),
                }
            }
            sleep(PERIOD).await;
        }
    }
}
