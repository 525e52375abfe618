//! `mapping.json`, which says what a device shows and who serves it.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::commit_log::CommitMode;
use crate::nbd::kernel::{Device, Interface};
use crate::store::Identity;
use crate::support::spec::Spec;

/// What a device shows.
#[derive(Clone, Serialize, Deserialize)]
pub struct Subject {
    /// With its pool filled in.
    #[serde(flatten)]
    pub spec: Spec,
    /// The directory store that has the image, or `None` for Ceph.
    pub store: Option<PathBuf>,
    /// Unknown for rbd-nbd's mappings.
    pub identity: Option<Identity>,
    /// Set if the device shows the plain text of an encrypted image.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key_fingerprint: Option<String>,
    /// Whether it was mapped read-only. Unknown for the mappings of rbd-nbd and of release b501713.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub read_only: Option<bool>,
    /// Whether it is known to keep the lock from other writers.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub exclusive: bool,
}

/// What a mapping is. It is written whenever the device has got a worker.
#[derive(Clone, Serialize, Deserialize)]
pub struct MappingRecord {
    #[serde(flatten)]
    pub subject: Subject,
    /// The device.
    pub device: Device,
    /// How it was set up.
    pub interface: Interface,
    /// What the kernel was given as its backend identifier.
    pub cookie: String,
    /// Set if flushed writes may still be dirty.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit: Option<CommitMode>,
    /// The device's `pid` in sysfs: its first server, as the host numbers it.
    pub pid: u32,
    /// The supervisor, as it numbers itself.
    #[serde(rename = "holder_pid")]
    pub supervisor_pid: u32,
    /// The worker, as its supervisor numbers it.
    pub worker_pid: u32,
}

impl MappingRecord {
    /// Whether the device is still this mapping's.
    pub fn is_connected(&self) -> bool {
        self.device.pid() == Some(self.pid) && self.device.cookie().is_none_or(|cookie| cookie == self.cookie)
    }
}
