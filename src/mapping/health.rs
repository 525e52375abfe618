//! What a mapping tells `nbd stats`: its worker's sample or else what its folder shows, how often it has changed
//! workers, and what Kubernetes calls it.

use serde::{Deserialize, Serialize};

use super::host::{Mapping, ServedBy};
use super::state::MappingDir;
use crate::disk::VolumeNames;
use crate::layers::stats::{self, Sample, StatsSocket};
use crate::support::error::Result;
use crate::support::meter::Wait;

const SOCKET_FILE: &str = "stats";
const RESTARTS_FILE: &str = "restarts.json";
const NAMES_FILE: &str = "names.json";

/// How many workers a mapping has had after its first.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Restarts {
    /// After `restart`, `detach` or SIGTERM.
    pub planned: u64,
    /// After a death.
    pub unplanned: u64,
}

/// What is known of a mapping or an export, at one time.
#[derive(Default)]
pub struct Health {
    /// What its server says, or else what its folder shows.
    pub sample: Sample,
    /// An export has none.
    pub restarts: Restarts,
    /// Whether a dead worker would be replaced. `None` for an export.
    pub is_supervised: Option<bool>,
    /// They are empty for an export.
    pub names: VolumeNames,
}

impl MappingDir {
    /// Keeps the names for the time when no worker could tell them.
    pub fn record_names(&self, names: Result<VolumeNames>) {
        let recorded = names.and_then(|names| self.write_json(NAMES_FILE, &names));
        recorded.unwrap_or_else(|error| tracing::debug!("metrics will not name the volume: {error}"));
    }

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
    pub fn health(&self) -> Option<Health> {
        let mut health = match &self.served_by {
            ServedBy::Ours(folder, record) => Health {
                sample: sample(folder, record.is_connected()),
                restarts: folder.restarts(),
                is_supervised: Some(folder.has_supervisor()),
                names: folder.read_json(NAMES_FILE).ok().flatten().unwrap_or_default(),
            },
            ServedBy::Unknown => {
                Health { sample: waiting("no-server", NO_SERVER), is_supervised: Some(false), ..Health::default() }
            }
            ServedBy::Process(_) => return None,
        };
        health.sample.image = self.subject.as_ref()?.spec.to_string();
        Some(health)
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
        (_, Some(fatal_error)) => Sample { failed: Some(fatal_error), fenced: folder.is_fenced(), ..Sample::default() },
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
