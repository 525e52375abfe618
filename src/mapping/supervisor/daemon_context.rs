//! What differs for a supervisor that the daemon has started.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::mapping::container;
use crate::mapping::request::{MapRequest, Place};
use crate::mapping::state::{MappingDir, StateDir};
use crate::support::error::{Result, bail};
use crate::support::log::{self, Destination};

/// Enough for a new container, whose image may have to be pulled. ceph-csi asks for the same.
const CONTAINER_REATTACH_TIMEOUT: Duration = Duration::from_secs(300);

/// What the daemon tells a supervisor, which has the same binary.
#[derive(Serialize, Deserialize)]
pub struct DaemonContext {
    /// The state folder, by the daemon's name for it.
    pub state: StateDir,
    /// The folder of a mapping whose saved request is to be resumed. Otherwise a caller sends one.
    pub resume: Option<PathBuf>,
}

impl DaemonContext {
    /// The saved request, if the supervisor is to resume one.
    pub(super) fn saved_request(&self) -> Result<Option<MapRequest>> {
        let Some(folder) = self.resume.clone().map(MappingDir) else { return Ok(None) };
        let Some(record) = folder.record()? else { bail!(NotFound, "{} is gone", folder.0.display()) };
        Ok(Some(self.adopt(MapRequest { place: Place::Resume(record.device), ..folder.saved_request()? })))
    }

    /// Fits a request to the place where the daemon runs.
    pub(super) fn adopt(&self, mut request: MapRequest) -> MapRequest {
        request.log = request.log.usable(log::forward_warning);
        if container::is_inside() {
            if let Destination::System = request.log {
                request.log = Destination::Stderr;
            }
            if !request.names_reattach_timeout {
                request.timeouts.reattach = CONTAINER_REATTACH_TIMEOUT;
            }
        }
        MapRequest { state: self.state.clone(), state_is_ephemeral: false, is_resumable: true, ..request }
    }
}
