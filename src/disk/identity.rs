//! Which image a name stands for.

use serde::{Deserialize, Serialize};

use crate::support::error::{Result, bail};
use crate::support::spec::Spec;

/// An image or a snapshot, whatever it is called. No other has the same, not even a later one of the same name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// The cluster's fsid. For a directory store, its real path.
    pub cluster: String,
    /// The pool's id.
    pub pool: i64,
    /// The namespace in it.
    pub namespace: String,
    /// The image's id, or for format 1 its objects' prefix.
    pub image: String,
    /// The snapshot's id, or Ceph's number for the head.
    pub snapshot: u64,
}

/// How an image is found.
#[derive(Clone, Default, Serialize, Deserialize)]
pub enum Lookup {
    /// By its name.
    #[default]
    ByName,
    /// By its name, and it must be this one, which was last known by that spec.
    Expecting(Identity, Box<Spec>),
    /// Whatever it is called by now.
    ByIdentity(Identity),
}

impl Lookup {
    /// Refuses an image that is not the one that is meant.
    pub fn check(&self, found: &Identity, spec: &Spec) -> Result<()> {
        match self {
            Self::Expecting(wanted, known) if wanted != found && **known != *spec => {
                bail!(Invalid, "the device belongs to {known}")
            }
            Self::Expecting(wanted, _) | Self::ByIdentity(wanted) if wanted != found => {
                bail!(Invalid, "the device belongs to another image of that name")
            }
            _ => Ok(()),
        }
    }
}
