//! What a mapping tells `nbd stats`: its worker's sample or else what its folder shows, and how often it has changed
//! workers.

use serde::{Deserialize, Serialize};

use super::host::{Mapping, ServedBy};
use super::state::MappingDir;
use crate::layers::stats::{self, Sample, StatsSocket};
use crate::support::meter::Wait;

const SOCKET_FILE: &str = "stats";
const RESTARTS_FILE: &str = "restarts.json";

/// How many workers a mapping has had after its first.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Restarts {
    /// After `restart`, `detach` or SIGTERM.
    pub planned: u64,
    /// After a death.
    pub unplanned: u64,
}

impl MappingDir {
    fn restarts(&self) -> Restarts {
        self.read_json(RESTARTS_FILE).ok().flatten().unwrap_or_default()
    }

    /// Adds to the counts. I/O does not depend on them, so a failure is only logged.
    pub fn count_restarts(&self, more: Restarts) {
        let Restarts { planned, unplanned } = self.restarts();
        let sums = Restarts { planned: planned + more.planned, unplanned: unplanned + more.unplanned };
        self.write_json(RESTARTS_FILE, &sums).unwrap_or_else(|error| tracing::warn!("{error}"));
    }

    /// Has the worker answer `nbd stats`, for as long as the result is kept.
    pub fn start_stats_socket(&self, sample: impl Fn() -> Sample + 'static) -> Option<StatsSocket> {
        let started = StatsSocket::start(&self.0, SOCKET_FILE, sample);
        started.inspect_err(|error| tracing::warn!("`nbd stats` will show little: {error}")).ok()
    }
}

impl Mapping {
    /// `None` if it has a server that is not ours, or that has another state folder.
    pub fn health(&self) -> Option<(Sample, Restarts)> {
        let image = self.subject.as_ref()?.spec.to_string();
        let (sample, restarts) = match &self.served_by {
            ServedBy::Ours(folder, record) => (sample(folder, record.is_connected()), folder.restarts()),
            ServedBy::Unknown => (waiting("no-server", NO_SERVER), Restarts::default()),
            ServedBy::Process(_) => return None,
        };
        Some((Sample { image, ..sample }, restarts))
    }
}

const NO_SERVER: &str = "it has no server, and requests fail after --reattach-timeout; use `attach` or `unmap`";

/// The sample of a mapping that is not serving.
pub(super) fn waiting(cause: &'static str, text: impl std::fmt::Display) -> Sample {
    Sample { waiting: Some(Wait::new(cause, text)), ..Sample::default() }
}

fn sample(folder: &MappingDir, is_connected: bool) -> Sample {
    let mut sample = match (stats::fetch(&folder.0, SOCKET_FILE), folder.fatal_error()) {
        (Ok(Some(sample)), _) if sample.server != 0 => return sample,
        (_, Some(fatal_error)) => Sample { failed: Some(fatal_error), ..Sample::default() },
        (Ok(None), None) if !is_connected && !folder.has_process() => Sample {
            failed: Some("it was disconnected with writes that are not stored; `unmap` reports them".into()),
            ..Sample::default()
        },
        (Ok(Some(starting)), None) => starting,
        (Err(error), None) => waiting("silent", error),
        (Ok(None), None) if folder.has_worker() => {
            waiting("silent", "its worker gives no statistics; the log may say why")
        }
        (Ok(None), None) if folder.has_process() => waiting("starting", "its worker is being replaced"),
        (Ok(None), None) => waiting("no-server", NO_SERVER),
    };
    sample.cache.dirty_bytes = folder.dirty_bytes().unwrap_or(0);
    sample
}
