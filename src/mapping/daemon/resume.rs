//! Starts a new supervisor for each of the daemon's mappings whose processes have all died.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use tracing::info;

use super::{DaemonOptions, is_running_child};
use crate::mapping::state::{MappingDir, MappingRecord};
use crate::support::error::{Context, Error, Result};

/// A supervisor waits for the cluster by itself. One that fails needs an operator, so the pauses double up to this.
const PAUSE_MAX: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_secs(1);

struct ResumeAttempt {
    pid: u32,
    time: Instant,
    /// Until the next.
    pause: Duration,
}

/// The recent attempts, by folder.
#[derive(Default)]
pub struct Resumer(HashMap<PathBuf, ResumeAttempt>);

impl Resumer {
    /// Starts what is due among these mappings, which have no process, and gives the errors.
    pub fn resume(&mut self, options: &DaemonOptions, dead: &[(MappingDir, MappingRecord)]) -> Vec<Error> {
        self.0.retain(|_, last| last.time.elapsed() < 2 * PAUSE_MAX);
        let waiting = dead.iter().filter(|(folder, record)| folder.may_resume(record));
        waiting.filter_map(|(folder, record)| self.attempt(options, folder, record).err()).collect()
    }

    fn attempt(&mut self, options: &DaemonOptions, folder: &MappingDir, record: &MappingRecord) -> Result<()> {
        let pause = match self.0.get(&folder.0) {
            // It may not have locked the folder yet.
            Some(last) if is_running_child(last.pid) || last.time.elapsed() < last.pause => return Ok(()),
            Some(last) => PAUSE_MAX.min(2 * last.pause),
            None => FIRST_PAUSE,
        };
        let (device, spec) = (record.device, &record.subject.spec);
        info!("resuming {spec} on {device}");
        // By this command line, `list-mapped` shows the device as served from now on.
        let words = ["nbd", "attach", "--device", &device.to_string(), "--", &spec.to_string()].map(OsString::from);
        let supervisor = options.supervisor(&words, Some(folder)).and_then(|mut command| Ok(command.spawn()?));
        let pid = supervisor.context(|| format!("cannot resume {device}"))?.id();
        self.0.insert(folder.0.clone(), ResumeAttempt { pid, time: Instant::now(), pause });
        Ok(())
    }
}
