//! The methods of the class `rbd` on an image's header. No simulated client protects or renames anything.

use std::collections::{BTreeMap, BTreeSet};

use bytes::{Buf, Bytes};
use nix::errno::Errno;

use super::migration_record::{MigrationRecord, MigrationStage};
use super::osd::existing;
use crate::rbd::format::{Decode, Encoder, Features, HEAD};
use crate::support::error::{Result, bail};

/// The features without which an image cannot be read: layering, striping and a data pool.
const ESSENTIAL: u64 = 0x83;
/// Among the operation features: it is a clone of the second format.
pub const CLONE_CHILD: u64 = 2;

/// What differs between the head and each snapshot.
#[derive(Clone, Default)]
pub struct StoredVersion {
    pub size: u64,
    pub flags: u64,
    pub overlap: Option<u64>,
    pub name: Bytes,
    pub is_trashed: bool,
    /// Its clones, each still encoded.
    children: BTreeSet<Bytes>,
}

#[derive(Clone, Default)]
pub struct StoredHeader {
    pub order: u8,
    pub features: u64,
    op_features: u64,
    prefix: String,
    pub striping: Option<(u64, u64)>,
    /// As `parent_attach` was given it.
    parent: Bytes,
    /// The id of the last snapshot that was added.
    pub sequence: u64,
    /// By snapshot id, and `HEAD`.
    pub versions: BTreeMap<u64, StoredVersion>,
    pub metadata: BTreeMap<Bytes, Bytes>,
    pub migration: Option<MigrationRecord>,
}

impl StoredHeader {
    pub fn create(mut input: Bytes) -> Result<Self> {
        let (size, order, features, prefix) =
            (input.get_u64_le(), input.get_u8(), input.get_u64_le(), input.take_string()?);
        let versions = [(HEAD, StoredVersion { size, ..StoredVersion::default() })].into();
        Ok(Self { order, features, prefix, versions, ..Self::default() })
    }

    /// Newest first.
    pub fn snapshots(&self) -> impl Iterator<Item = u64> {
        self.versions.keys().rev().copied().filter(|id| *id != HEAD)
    }

    /// The id of the user's snapshot with this name.
    pub fn snapshot_named(&self, name: &[u8]) -> Option<u64> {
        self.snapshots().find(|id| self.versions[id].name == name)
    }

    fn version(&mut self, id: u64) -> Result<&mut StoredVersion> {
        existing(self.versions.get_mut(&id))
    }

    fn migration(&mut self) -> Result<&mut MigrationRecord> {
        self.migration.as_mut().map_or_else(|| bail!(Invalid, "it is not migrating"), Ok)
    }

    pub fn call(&mut self, method: &str, mut input: Bytes) -> Result<Encoder> {
        let out = Encoder::new();
        Ok(match method {
            "get_size" => out.u8(self.order).u64(self.version(input.get_u64_le())?.size),
            "get_features" => out.u64(self.features).u64(self.features & ESSENTIAL),
            "op_features_get" => out.u64(self.op_features),
            "get_flags" => out.u64(self.version(input.get_u64_le())?.flags),
            "get_object_prefix" => out.bytes(&self.prefix),
            "get_data_pool" | "snapshot_get_limit" => out.u64(u64::MAX),
            "get_stripe_unit_count" => {
                let (unit, count) = self.striping.unwrap_or((1 << self.order, 1));
                out.u64(unit).u64(count)
            }
            "get_snapcontext" => out.u64(self.sequence).list(&Vec::from_iter(self.snapshots()), |out, id| out.u64(*id)),
            "parent_get" => Encoder(self.parent.to_vec()).versioned(1),
            "parent_overlap_get" => {
                let overlap = self.version(input.get_u64_le())?.overlap;
                overlap.into_iter().fold(out.u8(overlap.is_some().into()), Encoder::u64)
            }
            "metadata_list" => {
                let after = input.take_bytes()?;
                let page = self.metadata.iter().filter(|(name, _)| **name > after).take(input.get_u64_le() as usize);
                out.list(&Vec::from_iter(page), |out, (name, value)| out.bytes(name).bytes(value))
            }
            "metadata_get" => out.bytes(existing(self.metadata.get(&input.take_bytes()?))?),
            "snapshot_get" => {
                let id = input.get_u64_le();
                let snapshot = self.version(id)?;
                let namespace = match snapshot.is_trashed {
                    true => Encoder::new().u32(2).bytes("").u32(0),
                    false => Encoder::new().u32(0),
                };
                let info = out.u64(id).raw(&namespace.versioned(1).0).bytes(&snapshot.name).u64(snapshot.size);
                info.u64(0).u32(snapshot.children.len() as u32).versioned(1)
            }
            "get_protection_status" => self.version(input.get_u64_le()).map(|_| out.u8(0))?,
            "children_list" => {
                let children = &self.version(input.get_u64_le())?.children;
                existing(children.first())?;
                out.list(&Vec::from_iter(children), |out, child| out.raw(child))
            }
            "migration_get" => self.migration()?.encode(),
            _ => self.change(method, input).map(|()| out)?,
        })
    }

    fn change(&mut self, method: &str, mut input: Bytes) -> Result<()> {
        let masked = |old: u64, (new, mask): (u64, u64)| old & !mask | new & mask;
        match method {
            "set_size" => {
                let head = self.version(HEAD)?;
                head.size = input.get_u64_le();
                head.overlap = head.overlap.map(|overlap| overlap.min(head.size));
            }
            "set_flags" => {
                let change = (input.get_u64_le(), input.get_u64_le());
                let version = self.version(input.get_u64_le())?;
                version.flags = masked(version.flags, change);
            }
            "set_features" => self.features = masked(self.features, (input.get_u64_le(), input.get_u64_le())),
            "op_features_set" => self.op_features = masked(self.op_features, (input.get_u64_le(), input.get_u64_le())),
            "set_stripe_unit_count" => self.striping = Some((input.get_u64_le(), input.get_u64_le())),
            "metadata_set" => self.metadata.extend(input.take_list(|it| Ok((it.take_bytes()?, it.take_bytes()?)))?),
            "metadata_remove" => drop(self.metadata.remove(&input.take_bytes()?)),
            "parent_attach" => {
                self.parent = input.take_versioned()?;
                self.version(HEAD)?.overlap = Some(input.get_u64_le());
            }
            "parent_detach" => {
                existing(self.version(HEAD)?.overlap.take())?;
                if Features(self.features).has(Features::DEEP_FLATTEN) {
                    self.versions.values_mut().for_each(|version| version.overlap = None);
                }
                self.forget_unused_parent();
            }
            "child_attach" => drop(self.version(input.get_u64_le())?.children.insert(input)),
            "child_detach" => drop(existing(self.version(input.get_u64_le())?.children.take(&input))?),
            "snapshot_add" => self.add_snapshot(input.take_bytes()?, input.get_u64_le())?,
            "snapshot_trash_add" => {
                let id = input.get_u64_le();
                match self.version(id)? {
                    snapshot if snapshot.is_trashed => bail!(Exists, "it is in the trash"),
                    snapshot => (snapshot.is_trashed, snapshot.name) = (true, format!("trash-{id}").into()),
                }
            }
            "snapshot_remove" => {
                let id = input.get_u64_le();
                if !self.version(id)?.children.is_empty() {
                    bail!(Busy, "it has clones");
                }
                self.versions.remove(&id);
                self.forget_unused_parent();
            }
            "migration_set" => {
                self.migration = Some(MigrationRecord::decode(input)?);
                self.features |= Features::MIGRATING.0;
            }
            "migration_set_state" => self.migration()?.stage = MigrationStage::decode(input.get_u8()),
            "migration_remove" => {
                self.migration = None;
                self.features &= !Features::MIGRATING.0;
            }
            _ => unreachable!("the simulation has no {method}"),
        }
        Ok(())
    }

    fn add_snapshot(&mut self, name: Bytes, id: u64) -> Result<()> {
        if id < self.sequence {
            return Err(Errno::ESTALE.into());
        }
        if self.versions.contains_key(&id) || self.snapshot_named(&name).is_some() {
            bail!(Exists, "the name or the id is taken");
        }
        self.versions.insert(id, StoredVersion { name, ..self.versions[&HEAD].clone() });
        self.sequence = id;
        Ok(())
    }

    fn forget_unused_parent(&mut self) {
        if self.versions.values().all(|version| version.overlap.is_none()) {
            self.parent.clear();
            self.op_features &= !CLONE_CHILD;
        }
    }
}
