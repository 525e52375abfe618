//! The messages between a supervisor and its worker. After `restart` the two are different releases. So a field that is
//! added here must be optional, and no field or variant may change its meaning or its name in JSON.

use std::process::ExitStatus;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::hook::Program;
use super::state::MappingRecord;
use crate::layers::crypt::{Encryption, Key};
use crate::nbd::kernel::Device;
use crate::stack::Config;
use crate::store::{Identity, Lookup};
use crate::support::error::Result;
use crate::support::log;

/// The supervisor's first message.
#[derive(Serialize, Deserialize)]
pub struct WorkerConfig {
    pub config: Config,
    pub log: log::Destination,
    pub hook: Option<Program>,
    /// Whether the state folder may be gone by the time of an `attach`.
    #[serde(rename = "state_is_fleeting")]
    pub state_is_ephemeral: bool,
    /// With a request timeout the kernel drops the socket because the user has asked for that, so it is not replaced.
    #[serde(rename = "mends_socket")]
    pub replaces_broken_socket: bool,
    /// How long the device waits for `attach`. A supervisor of release b501713 does not say.
    pub reattach_timeout: Option<Duration>,
    pub role: Role,
    pub lookup: Lookup,
    /// Unknown to the first worker of a new device.
    pub device: Option<Device>,
    /// It is set exactly if the worker is started with `--encrypted`.
    pub encryption: Option<Encryption>,
}

/// Why a worker is started.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// The folder has had no worker.
    First,
    /// Its last worker has ended, in whatever way.
    #[serde(rename = "Heir")]
    Recovery { force: bool },
    /// Its worker is alive, and will hand the socket over.
    #[serde(rename = "Relief")]
    Upgrade,
}

/// The supervisor's later messages.
#[derive(Serialize, Deserialize)]
pub enum WorkerCommand {
    /// The socket is the worker's now. Until then it must not touch it.
    Serve(Box<MappingRecord>),
    /// Store everything, answer all that has been read, and end. Go on serving if the store takes longer than this.
    #[serde(rename = "MakeWay")]
    Handover(Duration),
}

/// The worker's messages.
#[derive(Serialize, Deserialize)]
pub enum WorkerReport {
    /// The answer to the configuration. During an upgrade it may not be able to open the image yet.
    Opened(Result<Option<OpenedImage>>),
    /// The answer to `Serve`.
    Serving,
    /// The answer to a `Handover` that has failed.
    #[serde(rename = "Staying")]
    HandoverFailed(crate::support::error::Error),
    /// What it has logged before `Opened`.
    Warning(String),
}

/// What a worker has found on opening the image.
#[derive(Serialize, Deserialize)]
pub struct OpenedImage {
    pub size: u64,
    pub read_only: bool,
    pub identity: Identity,
    pub key: Option<Key>,
    /// As in [`Keys`](crate::layers::crypt::Keys). Release b501713 leaves it out, and has one key for a whole chain.
    pub ancestor_keys: Option<Vec<Key>>,
    /// For a device of which nothing is recorded: whether the image has a LUKS header, decrypted or not.
    pub is_luks: bool,
}

/// The exit statuses of a worker that has ended on purpose. All but the last say that it has stored everything.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WorkerExit {
    /// The kernel has let go of the socket.
    Disconnected = 0,
    /// A signal told it to stop.
    Stopped = 3,
    /// It has left the socket between two requests, with none unanswered.
    HandedOver = 4,
    /// It was to end, and could not store its writes.
    FlushFailed = 5,
}

impl WorkerExit {
    pub fn of(status: ExitStatus) -> Option<Self> {
        [Self::Disconnected, Self::Stopped, Self::HandedOver, Self::FlushFailed]
            .into_iter()
            .find(|exit| status.code() == Some(*exit as i32))
    }
}
