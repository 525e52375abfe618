//! What a holder and its worker say to each other. After `restart` they are different releases, so a field that is
//! added here needs a default, and none may change its meaning.

use std::process::ExitStatus;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::folder::Record;
use super::hook::Program;
use crate::layers::crypt::{Encryption, Key};
use crate::nbd::kernel::Device;
use crate::stack::Config;
use crate::store::{Identity, Lookup};
use crate::support::error::Result;
use crate::support::log;

/// The holder's first message.
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub config: Config,
    pub log: log::Destination,
    pub hook: Option<Program>,
    pub state_is_fleeting: bool,
    /// With a request timeout the kernel drops the socket because the user has asked for that, so it is not replaced.
    #[serde(default)]
    pub mends_socket: bool,
    /// How long the device waits for `attach`. A holder of the first release does not say.
    #[serde(default)]
    pub reattach_timeout: Option<Duration>,
    pub role: Role,
    pub lookup: Lookup,
    /// For an heir.
    pub device: Option<Device>,
    /// A release that would overlook this does not know `worker --encrypted`, and so never starts.
    #[serde(default)]
    pub encryption: Option<Encryption>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// The folder has had no worker.
    First,
    /// Its last worker has ended, in whatever way.
    Heir { force: bool },
    /// Its worker is alive, and will make way.
    Relief,
}

/// The holder's later messages.
#[derive(Serialize, Deserialize)]
pub enum Command {
    /// The socket is the worker's now. Until then it must not touch it.
    Serve(Box<Record>),
    /// Store everything, answer all that has been read, and end. Go on serving if the store takes longer than this.
    MakeWay(Duration),
}

/// The worker's messages.
#[derive(Serialize, Deserialize)]
pub enum Report {
    /// The answer to the order. A relief may not be able to open the image yet.
    Opened(Result<Option<Ready>>),
    /// The answer to `Serve`.
    Serving,
    /// The answer to a `MakeWay` that has failed.
    Staying(crate::support::error::Error),
    /// What it has logged before `Opened`.
    Warning(String),
}

#[derive(Serialize, Deserialize)]
pub struct Ready {
    pub size: u64,
    pub read_only: bool,
    pub identity: Identity,
    #[serde(default)]
    pub key: Option<Key>,
    /// For a device of which nothing is recorded: whether the image has a LUKS header, decrypted or not.
    #[serde(default)]
    pub is_luks: bool,
}

/// The exit statuses of a worker that has ended on purpose. All but the last say that it has stored everything.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// The kernel has let go of the socket.
    Disconnected = 0,
    /// A signal told it to stop.
    Stopped = 3,
    /// It has left the socket between two requests, with none unanswered.
    MadeWay = 4,
    /// It was to end, and could not store its writes.
    Stranded = 5,
}

impl Ending {
    pub fn of(status: ExitStatus) -> Option<Self> {
        [Self::Disconnected, Self::Stopped, Self::MadeWay, Self::Stranded]
            .into_iter()
            .find(|ending| status.code() == Some(*ending as i32))
    }
}
