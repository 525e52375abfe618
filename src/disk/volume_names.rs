//! What Kubernetes calls an image.

use serde::{Deserialize, Serialize};

/// The names that an image's metadata has. One that it lacks is empty.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct VolumeNames {
    /// The PersistentVolume.
    pub volume: String,
    /// The PersistentVolumeClaim.
    pub claim: String,
    /// The claim's namespace.
    pub namespace: String,
}

impl VolumeNames {
    /// The keys under which ceph-csi records the three, in this order.
    pub const KEYS: [&str; 3] =
        ["csi.storage.k8s.io/pv/name", "csi.storage.k8s.io/pvc/name", "csi.storage.k8s.io/pvc/namespace"];
}
