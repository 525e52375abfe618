//! The label on a device's node: what `attach` must know when the state folder is gone, as it is after ceph-csi's
//! container has been replaced. It is an extended attribute, and lasts as long as the host's `/dev`.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Subject;
use crate::disk::ClientId;
use crate::nbd::kernel::Device;
use crate::support::error::{Context, Result};

const ATTRIBUTE: &str = "trusted.rados-nbd";

#[derive(Serialize, Deserialize)]
pub struct Label {
    #[serde(flatten)]
    pub subject: Subject,
    /// The mapping's folder, while it may hold something that forbids going on without it: dirty pages, or a fence.
    pub needs: Option<PathBuf>,
    /// A copy of the folder's client history.
    pub clients: Vec<ClientId>,
    /// These two tell the device's present connection from earlier ones.
    pid: Option<u32>,
    cookie: Option<String>,
}

impl Label {
    /// The label of the device's present connection.
    pub fn read(device: Device) -> Option<Self> {
        let label: Self = serde_json::from_slice(&xattr::get(device.path(), ATTRIBUTE).ok()??).ok()?;
        (label.pid.is_some() && label.pid == device.pid() && label.cookie == device.cookie()).then_some(label)
    }

    pub fn write(device: Device, subject: Subject, needs: Option<PathBuf>, clients: Vec<ClientId>) -> Result<()> {
        let label = serde_json::to_vec(&Self { subject, needs, clients, pid: device.pid(), cookie: device.cookie() })?;
        xattr::set(device.path(), ATTRIBUTE, &label).context(|| format!("cannot label {device}"))
    }

    /// For a device that has been disconnected. It looks connected until its last close, so the label would still
    /// count.
    pub fn remove(device: Device) {
        // There may be none.
        let _ = xattr::remove(device.path(), ATTRIBUTE);
    }
}
