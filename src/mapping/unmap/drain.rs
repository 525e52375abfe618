//! Flushes a device before its server ends, and decides whether ending it would lose writes.

use std::time::Duration;

use super::EXIT_GRACE;
use crate::mapping::host::{Mapping, ServedBy};
use crate::mapping::state::Label;
use crate::mapping::task::Task;
use crate::nbd::kernel::process;
use crate::support::error::{Result, bail};
use crate::support::spec::human_size;

/// How the flush went.
#[derive(Clone, Copy)]
pub enum Drain {
    Done,
    Failed,
    TimedOut,
    NoServer,
}

impl Drain {
    pub fn run(mapping: &Mapping, drain_timeout: Duration) -> Result<Self> {
        if matches!(&mapping.served_by, ServedBy::Ours(folder, _) if !folder.has_process()) {
            return Ok(Self::NoServer);
        }
        // A server that we cannot see may be remote or in another pid namespace, but has most likely died.
        let has_server = mapping.server().is_some() || mapping.device.pid().is_some_and(process::is_alive);
        Ok(match Task::Sync.run(mapping.device, if has_server { drain_timeout } else { EXIT_GRACE })? {
            Some(true) => Self::Done,
            _ if !has_server => Self::NoServer,
            Some(_) => Self::Failed,
            None => Self::TimedOut,
        })
    }

    /// Refuses to go on if that may give up writes. A device that is broken may go only if it is known to hold none.
    pub fn check(self, mapping: &Mapping, drain_timeout: Duration) -> Result<()> {
        let dirty_bytes = match (&mapping.served_by, self) {
            (ServedBy::Ours(folder, _), _) => folder.dirty_bytes().ok(),
            // What a dead rbd-nbd had is gone already.
            (_, Self::NoServer) if Label::read(mapping.device).is_none_or(|label| label.needs.is_none()) => Some(0),
            _ => None,
        };
        let why = match self {
            Self::TimedOut => format!("the store did not take them within {drain_timeout:?}"),
            Self::Failed if dirty_bytes != Some(0) => "they cannot be stored (see the log)".into(),
            Self::NoServer if dirty_bytes != Some(0) => "its worker has died (`attach` may recover them)".into(),
            _ => return Ok(()),
        };
        let holds = dirty_bytes.map_or("may hold".into(), |bytes| format!("holds {} of", human_size(bytes)));
        bail!(Busy, "it {holds} writes, and {why}; `unmap --force` gives them up")
    }
}
