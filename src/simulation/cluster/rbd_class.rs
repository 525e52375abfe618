//! The object class `rbd`, as far as an open image and the simulated peers use it.
//!
//! An object map is kept as one byte for each object, in the data of the map's object.

use std::collections::BTreeMap;

use bytes::{Buf, Bytes};

use super::osd::{Head, existing};
use crate::rbd::format::{Decode, Encoder, HEAD, States};
use crate::support::error::{Result, bail};

/// The features without which an image cannot be read: layering, striping and a data pool.
const ESSENTIAL: u64 = 0x83;

/// What differs between the head and each snapshot.
#[derive(Clone, Default)]
pub struct StoredVersion {
    pub size: u64,
    flags: u64,
    pub overlap: Option<u64>,
}

#[derive(Clone, Default)]
pub struct StoredHeader {
    pub order: u8,
    pub features: u64,
    pub prefix: String,
    pub striping: Option<(u64, u64)>,
    /// As `parent_attach` was given it.
    parent: Bytes,
    /// By snapshot id, and `HEAD`.
    pub versions: BTreeMap<u64, StoredVersion>,
}

impl StoredHeader {
    /// Newest first.
    pub fn snapshots(&self) -> impl Iterator<Item = u64> {
        self.versions.keys().rev().copied().filter(|id| *id != HEAD)
    }

    fn version(&mut self, id: u64) -> Result<&mut StoredVersion> {
        existing(self.versions.get_mut(&id))
    }

    fn call(&mut self, method: &str, mut input: Bytes) -> Result<Encoder> {
        let out = Encoder::new();
        match method {
            "get_size" => return Ok(out.u8(self.order).u64(self.version(input.get_u64_le())?.size)),
            "get_features" => return Ok(out.u64(self.features).u64(self.features & ESSENTIAL)),
            "get_flags" => return Ok(out.u64(self.version(input.get_u64_le())?.flags)),
            "get_object_prefix" => return Ok(out.bytes(&self.prefix)),
            "get_data_pool" => return Ok(out.u64(u64::MAX)),
            "get_stripe_unit_count" => {
                let (unit, count) = self.striping.unwrap_or((1 << self.order, 1));
                return Ok(out.u64(unit).u64(count));
            }
            "get_snapcontext" => {
                let counts = out.u64(self.snapshots().next().unwrap_or(0)).u32(self.snapshots().count() as u32);
                return Ok(self.snapshots().fold(counts, Encoder::u64));
            }
            "parent_get" => return Ok(Encoder(self.parent.to_vec()).versioned(1)),
            "parent_overlap_get" => {
                let overlap = self.version(input.get_u64_le())?.overlap;
                return Ok(overlap.into_iter().fold(out.u8(overlap.is_some().into()), Encoder::u64));
            }
            "metadata_list" => return Ok(out.u32(0)),
            "set_size" => {
                let head = self.version(HEAD)?;
                head.size = input.get_u64_le();
                head.overlap = head.overlap.map(|overlap| overlap.min(head.size));
            }
            "set_flags" => {
                let (flags, mask) = (input.get_u64_le(), input.get_u64_le());
                let version = self.version(input.get_u64_le())?;
                version.flags = version.flags & !mask | flags & mask;
            }
            "set_stripe_unit_count" => self.striping = Some((input.get_u64_le(), input.get_u64_le())),
            "parent_attach" => {
                self.parent = input.take_versioned()?;
                self.version(HEAD)?.overlap = Some(input.get_u64_le());
            }
            "snapshot_add" => {
                let (_name, head) = (input.take_bytes()?, self.version(HEAD)?.clone());
                self.versions.insert(input.get_u64_le(), head);
            }
            _ => unreachable!("the simulation has no {method}"),
        }
        Ok(out)
    }
}

fn call_on_map(map: &mut Vec<u8>, method: &str, mut input: Bytes) -> Result<Encoder> {
    match method {
        "load" => {
            let pack = |four: &[u8]| (0..).zip(four).fold(0, |byte, (index, state)| byte | state << (6 - 2 * index));
            let bits: Vec<u8> = map.chunks(4).map(pack).collect();
            return Ok(Encoder::new().bytes(Encoder::new().u64(map.len() as u64).versioned(1).0).raw(&bits));
        }
        "resize" => map.resize(input.get_u64_le() as usize, input.get_u8()),
        "update" => {
            let (start, end, new) = (input.get_u64_le() as usize, input.get_u64_le() as usize, input.get_u8());
            let only_if = (input.get_u8() == 1).then(|| input.get_u8());
            let Some(states) = map.get_mut(start..end) else { bail!(Invalid, "past the map's end") };
            states.iter_mut().filter(|state| only_if.is_none_or(|old| old == **state)).for_each(|state| *state = new);
        }
        "save" => {
            let states = States::decode(input)?;
            *map = (0..states.count()).map(|number| states.get(number).unwrap() as u8).collect();
        }
        _ => unreachable!("the simulation has no object_map_{method}"),
    }
    Ok(Encoder::new())
}

pub fn call(head: &mut Option<Head>, method: &str, mut input: Bytes) -> Result<Bytes> {
    let mut output = Encoder::new();
    match (method, method.strip_prefix("object_map_")) {
        ("create", _) => {
            let (size, order, features, prefix) =
                (input.get_u64_le(), input.get_u8(), input.get_u64_le(), input.take_string()?);
            let versions = [(HEAD, StoredVersion { size, ..StoredVersion::default() })].into();
            let header = StoredHeader { order, features, prefix, versions, ..StoredHeader::default() };
            head.get_or_insert_default().header = Some(header);
        }
        ("set_id", _) => existing(head.as_mut())?.data = input.to_vec(),
        ("get_id", _) => output.0 = existing(head.as_ref())?.data.clone(),
        ("sparse_copyup", _) if head.is_some() => {}
        ("sparse_copyup", _) => {
            let extents = input.take_list(|extent| Ok((extent.get_u64_le(), extent.get_u64_le())))?;
            let (mut data, head) = (input.take_bytes()?, head.insert(Head::default()));
            extents.into_iter().for_each(|(offset, length)| head.write(offset, &data.split_to(length as usize)));
        }
        (_, Some(method @ ("resize" | "save"))) => {
            output = call_on_map(&mut head.get_or_insert_default().data, method, input)?
        }
        (_, Some(method)) => output = call_on_map(&mut existing(head.as_mut())?.data, method, input)?,
        _ => output = existing(existing(head.as_mut())?.header.as_mut())?.call(method, input)?,
    }
    Ok(output.0.into())
}
