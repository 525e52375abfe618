//! The feature bits of an image, and which of them we can honour.

use std::str::FromStr;

use crate::support::error::{Error, Result, bail};

/// A set of features.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features(pub u64);

/// By bit, as `rbd info` prints them.
const NAMES: [&str; 12] = [
    "layering",
    "striping",
    "exclusive-lock",
    "object-map",
    "fast-diff",
    "deep-flatten",
    "journaling",
    "data-pool",
    "operations",
    "migrating",
    "non-primary",
    "dirty-cache",
];

impl Features {
    /// It can be a clone, or have some.
    pub const LAYERING: Self = Self(1);
    /// The stripe unit and count are in the header.
    pub const STRIPING: Self = Self(1 << 1);
    /// Writers take turns.
    pub const EXCLUSIVE_LOCK: Self = Self(1 << 2);
    /// A map tells which objects exist.
    pub const OBJECT_MAP: Self = Self(1 << 3);
    /// The map also tells which objects have changed since the last snapshot.
    pub const FAST_DIFF: Self = Self(1 << 4);
    /// A flatten detaches the snapshots too.
    pub const DEEP_FLATTEN: Self = Self(1 << 5);
    /// Every change is appended to a journal first.
    pub const JOURNALING: Self = Self(1 << 6);
    /// The data is in another pool.
    pub const DATA_POOL: Self = Self(1 << 7);
    const MIGRATING: Self = Self(1 << 9);
    /// It is a copy that `rbd-mirror` keeps up to date.
    pub const NON_PRIMARY: Self = Self(1 << 10);
    const DIRTY_CACHE: Self = Self(1 << 11);
    /// All that a new image of ours can have.
    const CREATABLE: Self = Self(0xff);
    /// Those that follow from others, or from what is done to the image.
    pub(super) const IMPLICIT: Self = Self(0xf92);

    /// These and `other`.
    pub fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// These but for `other`.
    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// Those of them that a new image of ours can have.
    pub fn creatable(self) -> Self {
        Self(self.0 & Self::CREATABLE.0)
    }

    /// What a new image gets if these are asked for, as with `rbd create`, but for its data pool's feature.
    pub fn for_new_image(self, shared: bool, striped: bool) -> Result<Self> {
        let map = Self::OBJECT_MAP.with(Self::FAST_DIFF);
        let mut features = self.without(Self::STRIPING).without(Self::DATA_POOL);
        if shared {
            features = features.without(map).without(Self::EXCLUSIVE_LOCK).without(Self::JOURNALING);
        }
        let refused = features.without(Self::CREATABLE).names().join(", ");
        if !refused.is_empty() {
            bail!(Unsupported, "nbd cannot create an image with {refused}; use `rbd create`");
        }
        if features.has(Self::FAST_DIFF) && !features.has(Self::OBJECT_MAP) {
            bail!(Invalid, "fast-diff needs object-map");
        }
        if features.has(Self::OBJECT_MAP) && !features.has(Self::EXCLUSIVE_LOCK) {
            bail!(Invalid, "object-map needs exclusive-lock");
        }
        if features.has(Self::JOURNALING) && !features.has(Self::EXCLUSIVE_LOCK) {
            bail!(Invalid, "journaling needs exclusive-lock");
        }
        let implied = [(features.has(Self::OBJECT_MAP), map), (striped, Self::STRIPING)];
        Ok(implied.into_iter().filter(|(applies, _)| *applies).fold(features, |all, (_, more)| all.with(more)))
    }

    /// Whether it has all of `other`.
    pub fn has(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// Those that are in `other` too.
    pub fn among(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    /// The names of its features.
    pub fn names(self) -> Vec<String> {
        let name = |bit: usize| NAMES.get(bit).map_or_else(|| format!("unknown-bit-{bit}"), |name| (*name).into());
        (0..64).filter(|bit| self.0 >> bit & 1 == 1).map(name).collect()
    }

    fn unknown(self) -> Self {
        Self(self.0 >> NAMES.len() << NAMES.len())
    }

    /// Refuses an image that we would misread. `essential` are those of its features that the OSD says a reader needs.
    pub fn check_readable(self, essential: Self) -> Result<()> {
        if self.has(Self::MIGRATING) {
            bail!(Unsupported, "the image has the migrating feature; finish with `rbd migration execute` and `commit`");
        }
        if self.has(Self::DIRTY_CACHE) {
            bail!(
                Unsupported,
                "the image has the dirty-cache feature: its newest data is in some host's persistent cache; \
                 run `rbd persistent-cache flush` there"
            );
        }
        essential.unknown().check_none("read")
    }

    /// Refuses an image that we would harm by writing.
    pub fn check_writable(self) -> Result<()> {
        if self.has(Self::NON_PRIMARY) {
            bail!(
                ReadOnly,
                "the image is a non-primary mirror; promote it with `rbd mirror image promote`, or use --read-only"
            );
        }
        self.unknown().check_none("write")
    }

    fn check_none(self, verb: &str) -> Result<()> {
        if self.0 != 0 {
            let names = self.names().join(", ");
            bail!(
                Unsupported,
                "the image has features that this nbd cannot {verb} ({names}); use a newer nbd, or rbd-nbd"
            );
        }
        Ok(())
    }
}

impl FromStr for Features {
    type Err = Error;

    /// Reads names with commas between them, or the sum of their bits.
    fn from_str(text: &str) -> Result<Self> {
        if let Ok(bits) = text.parse() {
            return Ok(Self(bits));
        }
        text.split(',').map(str::trim).filter(|name| !name.is_empty()).try_fold(Self(0), |all, name| {
            match NAMES.iter().position(|known| *known == name) {
                Some(bit) => Ok(all.with(Self(1 << bit))),
                None => bail!(Invalid, "{name:?} is not one of {}", Self::CREATABLE.names().join(", ")),
            }
        })
    }
}
