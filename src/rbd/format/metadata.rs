//! What a header says of an image.

use std::fmt;

use bytes::{Buf, Bytes};

use super::Features;
use super::codec::Decode;
use super::migration::{MigrationPlan, MigrationState};
use crate::rados::SnapContext;
use crate::support::error::{Result, bail};
use crate::support::limits::IMAGE_BYTES_MAX;

pub(super) const FLAG_MAP_INVALID: u64 = 1;
pub(super) const FLAG_FAST_DIFF_INVALID: u64 = 2;

/// What is fixed when an image is created.
pub struct ImmutableMetadata {
    /// What each data object's name begins with.
    pub prefix: String,
    /// How many hexadecimal digits follow it.
    pub digits: usize,
    /// The id of the pool that has the data.
    pub data_pool: i64,
    /// The stripe unit and count, unless they are the default.
    pub striping: Option<(u64, u64)>,
}

/// The snapshot that a clone was made from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParentSpec {
    pub(super) pool: i64,
    pub(super) namespace: String,
    pub(super) id: String,
    /// The snapshot's id.
    pub snapshot: u64,
}

impl fmt::Display for ParentSpec {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "(image id {} in pool {})", self.id, self.pool)
    }
}

/// The head or a snapshot, as of one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MutableMetadata {
    /// Objects hold `1 << order` bytes.
    pub order: u8,
    /// In bytes.
    pub size: u64,
    /// All of the image's.
    pub features: Features,
    /// Those that a reader must understand.
    pub essential: Features,
    /// Whether the object map is known to be wrong.
    pub map_invalid: bool,
    /// Whether it may be wrong about what has changed since the snapshot before.
    pub fast_diff_invalid: bool,
    /// The image's snapshots, of every kind.
    pub snapshots: SnapContext,
    /// Its parent, and how many bytes from the start that shows through.
    pub parent: Option<(ParentSpec, u64)>,
    /// Present with the migrating feature.
    pub migration: Option<MigrationState>,
}

impl MutableMetadata {
    /// Decodes the outputs of the methods that `Header::mutable_metadata` calls.
    pub fn decode(
        [mut size, mut features, mut flags, mut snapshots, mut overlap, mut parent]: [Bytes; 6],
    ) -> Result<Self> {
        // After a flatten the header may still name a parent, for the sake of older snapshots.
        let parent = if overlap.try_get_u8()? == 0 {
            None
        } else {
            let mut spec = parent.take_versioned()?;
            let (pool, namespace, id) = (spec.try_get_i64_le()?, spec.take_string()?, spec.take_string()?);
            Some((ParentSpec { pool, namespace, id, snapshot: spec.try_get_u64_le()? }, overlap.try_get_u64_le()?))
        };
        let (features, essential) = (Features(features.try_get_u64_le()?), Features(features.try_get_u64_le()?));
        let flags = flags.try_get_u64_le()?;
        Ok(Self {
            order: size.try_get_u8()?,
            size: size.try_get_u64_le()?,
            features,
            essential,
            map_invalid: flags & FLAG_MAP_INVALID != 0,
            fast_diff_invalid: flags & FLAG_FAST_DIFF_INVALID != 0,
            snapshots: SnapContext {
                sequence: snapshots.try_get_u64_le()?,
                ids: snapshots.take_list(|ids| Ok(ids.try_get_u64_le()?))?,
            },
            parent,
            migration: features.has(Features::MIGRATING).then_some(MigrationState::Unknown),
        })
    }

    /// What is being copied, while some of the image's data may be only in a migration's source.
    pub fn migration_plan(&self) -> Option<&MigrationPlan> {
        self.migration.as_ref()?.plan()
    }

    /// Whether it differs from `old` only in that a migration has been executed or committed.
    pub fn only_ends_migration(&self, old: &Self) -> bool {
        let rest = |it: &Self| Self {
            features: it.features.without(Features::MIGRATING),
            essential: it.essential.without(Features::MIGRATING),
            migration: None,
            ..it.clone()
        };
        old.migration.is_some()
            && matches!(self.migration, None | Some(MigrationState::Executed))
            && rest(self) == rest(old)
    }

    /// Whether objects may yet appear in its snapshots, copied from a parent or a migration's source.
    pub fn inherits(&self) -> bool {
        self.parent.is_some() || self.migration_plan().is_some()
    }

    /// Refuses what we would misread as a parent. That may be a migration's source, as after an abort has begun.
    pub fn check_ancestor(&self) -> Result<()> {
        let migration = self.migration.clone().filter(|state| *state != MigrationState::Source);
        Self { migration, ..self.clone() }.check_supported(true)
    }

    /// Refuses, by name, what we would misread or harm.
    pub fn check_supported(&self, read_only: bool) -> Result<()> {
        self.features.check_readable(self.essential)?;
        check_size(self.size)?;
        self.migration.iter().try_for_each(|state| state.check_supported(read_only))?;
        if read_only { Ok(()) } else { self.features.check_writable() }
    }
}

/// Refuses a size that the kernel and NBD clients cannot count.
pub fn check_size(size: u64) -> Result<()> {
    if size > IMAGE_BYTES_MAX {
        bail!(Unsupported, "an image must be smaller than 8 EiB");
    }
    Ok(())
}
