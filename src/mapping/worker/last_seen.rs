//! Keeps the folder's record of what this worker has seen up to date.

use std::time::Duration;

use tokio::time::sleep;

use crate::mapping::state::{LastSeen, MappingDir};
use crate::stack::Stack;

const PERIOD: Duration = Duration::from_secs(1);

pub fn keep_recording(folder: MappingDir, stack: &Stack) -> impl Future<Output = ()> + use<> {
    let observe = stack.observer();
    async move {
        let mut recorded = folder.last_seen();
        loop {
            let (monitors, watch) = observe();
            // A new worker asks for the monitors only after a while.
            let seen = LastSeen { monitors: monitors.or_else(|| recorded.monitors.clone()), watch };
            if seen != recorded && folder.record_seen(&seen).is_ok() {
                recorded = seen;
            }
            sleep(PERIOD).await;
        }
    }
}
