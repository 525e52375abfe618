//! The operations that only the lock's owner may perform. Peers ask for them, and the journal records them.

use std::fmt;

use bytes::Bytes;

use super::{Features, SnapshotName};

/// One operation on a whole image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Job {
    /// Change the size.
    Resize {
        /// In bytes.
        size: u64,
        /// Whether it may be less than now.
        may_shrink: bool,
    },
    /// Copy the parent's data, and detach it.
    Flatten,
    /// Free the runs of zeros that are this long and so aligned.
    Sparsify(u64),
    /// Make the object map agree with the objects.
    RebuildMap,
    /// Copy the data of a migration's source.
    Migrate,
    /// Give the image this name.
    Rename(Bytes),
    /// Take a snapshot.
    CreateSnapshot(SnapshotName, SnapshotFlags),
    /// Remove one.
    RemoveSnapshot(SnapshotName),
    /// Rename one.
    RenameSnapshot {
        /// Its id.
        id: u64,
        /// Its new name.
        name: Bytes,
        /// Its old name, which only the journal has. `rbd-mirror` needs it.
        old_name: Bytes,
    },
    /// Protect one.
    Protect(SnapshotName),
    /// Unprotect one.
    Unprotect(SnapshotName),
    /// Make the head what a snapshot is. Only the journal has this.
    RollBack(SnapshotName),
    /// Allow at most this many snapshots. Only the journal has this.
    LimitSnapshots(u64),
    /// Turn features on or off.
    SetFeatures {
        /// Which.
        features: Features,
        /// On.
        enable: bool,
    },
    /// Set a value of `rbd image-meta`, or remove it.
    SetMetadata(Bytes, Option<Bytes>),
}

/// What to leave out of taking a snapshot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SnapshotFlags(pub u64);

impl SnapshotFlags {
    /// It gets no object map.
    pub fn skips_map(self) -> bool {
        self.0 & 1 != 0
    }

    /// No client is asked to quiesce.
    pub fn skips_quiesce(self) -> bool {
        self.0 & 2 != 0
    }

    /// It is taken even if a client fails to quiesce.
    pub fn ignores_quiesce_errors(self) -> bool {
        self.0 & 4 != 0
    }
}

impl fmt::Display for Job {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = String::from_utf8_lossy;
        match self {
            Self::Resize { size, .. } => write!(out, "resize to {size} bytes"),
            Self::Flatten => write!(out, "flatten"),
            Self::Sparsify(_) => write!(out, "sparsify"),
            Self::RebuildMap => write!(out, "object-map rebuild"),
            Self::Migrate => write!(out, "migration execute"),
            Self::Rename(name) => write!(out, "rename to {:?}", text(name)),
            Self::CreateSnapshot(snapshot, _) => write!(out, "snap create {snapshot}"),
            Self::RemoveSnapshot(snapshot) => write!(out, "snap rm {snapshot}"),
            Self::RenameSnapshot { name, .. } => write!(out, "snap rename to {:?}", text(name)),
            Self::Protect(snapshot) => write!(out, "snap protect {snapshot}"),
            Self::Unprotect(snapshot) => write!(out, "snap unprotect {snapshot}"),
            Self::RollBack(snapshot) => write!(out, "snap rollback {snapshot}"),
            Self::LimitSnapshots(count) => write!(out, "snap limit set {count}"),
            Self::SetFeatures { features, enable: true } => {
                write!(out, "feature enable {}", features.names().join(" "))
            }
            Self::SetFeatures { features, .. } => write!(out, "feature disable {}", features.names().join(" ")),
            Self::SetMetadata(key, Some(_)) => write!(out, "image-meta set {:?}", text(key)),
            Self::SetMetadata(key, None) => write!(out, "image-meta remove {:?}", text(key)),
        }
    }
}
