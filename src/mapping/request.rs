//! What `map` and `attach` ask of a supervisor.

use std::sync::{Mutex, MutexGuard};

use serde::{Deserialize, Serialize};

use super::hook::Program;
use super::state::StateDir;
use crate::layers::crypt::Encryption;
use crate::nbd::kernel::{Choice, Device, Timeouts};
use crate::stack::Config;
use crate::support::log;

/// What a supervisor is asked for. It may hold a key, so it has no `Debug`.
///
/// The daemon's supervisors get it from other releases, and save it for later ones. So a field that is added here needs
/// a default, and none may change its meaning.
#[derive(Serialize, Deserialize)]
pub struct MapRequest {
    /// The image and its cache.
    pub config: Config,
    /// If the image is to be decrypted. The keys replace the passphrases as soon as a worker has found them.
    pub encryption: Mutex<Option<Encryption>>,
    /// Which device.
    pub place: Place,
    /// The cookie for a new device, or else a random one.
    pub cookie: Option<String>,
    /// How long the kernel waits for us.
    pub timeouts: Timeouts,
    /// Whether the user has chosen how long it waits for `attach`.
    pub names_reattach_timeout: bool,
    /// Whether a new device offers discard.
    pub trim: bool,
    /// What to run around snapshots.
    pub hook: Option<Program>,
    /// Where to keep the mapping's state.
    pub state: StateDir,
    /// Whether the state folder may be gone by the time of an `attach`.
    pub state_is_ephemeral: bool,
    /// Where both processes log.
    pub log: log::Destination,
    /// Whether the daemon has started the supervisor, which then saves this request.
    pub is_resumable: bool,
}

impl MapRequest {
    pub(super) fn encryption(&self) -> MutexGuard<'_, Option<Encryption>> {
        self.encryption.lock().expect("a panic aborts")
    }

    /// For any free device, with the defaults of `map`.
    pub fn with_defaults(
        config: Config,
        encryption: Option<Encryption>,
        state: StateDir,
        log: log::Destination,
    ) -> Self {
        let (place, timeouts) = (Place::New(Choice::Any), Timeouts::default());
        Self {
            config,
            encryption: encryption.into(),
            place,
            cookie: None,
            timeouts,
            names_reattach_timeout: false,
            trim: true,
            hook: None,
            state,
            state_is_ephemeral: false,
            log,
            is_resumable: false,
        }
    }
}

/// The device that a supervisor is to serve.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Place {
    /// A free one.
    New(Choice),
    /// One that has lost its server.
    Attach {
        /// Which.
        device: Device,
        /// Go on even if writes may have been lost.
        force: bool,
    },
    /// One of the daemon's, whose processes have all died.
    Resume(Device),
}
