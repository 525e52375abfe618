//! Kubernetes' procedure for an RBD volume, in the four stages of its in-tree plugin.
//!
//! *Provision* creates the image, *Attach* maps it, *MountDevice* formats it and mounts it once for the whole node, and
//! *SetUp* binds that mount where it is wanted. Each can be repeated, and undoes its own work when it fails. A record
//! in the state folder lets `umount` undo a `mount` that was cut short. This code maps through `mapping` or `rbd device
//! map`, and runs the system's `blkid`, `mkfs`, `fsck`, `mount` and `dmsetup`. It never talks to Kubernetes.

mod attach;
mod claim;
mod class;
mod file_system;
mod krbd;
mod manifest;
mod mount;
mod mount_record;
mod mount_table;
mod ownership;
mod persistent_volume;
mod provision;
mod quantity;
mod replay;
mod secret;
mod source;
mod umount;

use std::time::Duration;

pub use attach::{Attach, Driver};
pub use manifest::Manifests;
pub use mount::mount;
pub use persistent_volume::Flavor;
pub use provision::provision;
pub use source::Volume;
pub use umount::umount;

use crate::mapping::Host;

/// ceph-csi's name for its RBD driver. Rook puts a namespace in front.
pub const CSI_DRIVER: &str = "rbd.csi.ceph.com";

/// The machine that volumes are mounted on.
pub struct Node<'a> {
    /// Its mappings, and the state folder.
    pub host: Host,
    /// Tells the user what is going on.
    pub note: &'a dyn Fn(&str),
    /// How long an unmapping may wait for the store.
    pub drain_time: Duration,
}
