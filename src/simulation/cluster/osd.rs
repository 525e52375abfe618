//! Objects, their snapshots, and the operations on them.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::{Buf, Bytes};
use nix::errno::Errno;

use super::header::StoredHeader;
use super::journal_class::StoredJournal;
use crate::rados::{Call, Locker, WriteOp};
use crate::support::error::{Result, bail};

/// An object as it is now, or as a snapshot has kept it.
#[derive(Clone, Default)]
pub struct Head {
    pub data: Vec<u8>,
    pub attributes: BTreeMap<String, Vec<u8>>,
    /// What the class `rbd` keeps in a header.
    pub header: Option<StoredHeader>,
    pub journal: Option<StoredJournal>,
    pub modified: i64,
    pub version: u64,
}

impl Head {
    pub fn write(&mut self, offset: u64, data: &[u8]) {
        let end = offset as usize + data.len();
        self.data.resize(self.data.len().max(end), 0);
        self.data[offset as usize..end].copy_from_slice(data);
    }
}

#[derive(Default)]
struct StoredObject {
    head: Option<Head>,
    /// The newest snapshot that a writer has known of.
    sequence: u64,
    /// What it is in the snapshots up to each of these, oldest first.
    clones: Vec<(u64, Option<Head>)>,
}

impl StoredObject {
    /// The OSD forgets such an object, and which snapshots it had seen.
    fn is_gone(&self) -> bool {
        self.head.is_none() && self.clones.iter().all(|(_, kept)| kept.is_none())
    }
}

/// A [`WriteOp`] on its way, with its own copy of the data.
pub enum OwnedOp {
    AssertExists,
    CreateNew,
    Write(u64, Vec<u8>),
    Zero(Range<u64>),
    Truncate(u64),
    Remove,
    SetAttribute(String, Option<Vec<u8>>),
    Call(Call),
    RollBack(u64),
}

impl From<&WriteOp<'_>> for OwnedOp {
    fn from(op: &WriteOp) -> Self {
        match op {
            WriteOp::AssertExists => Self::AssertExists,
            WriteOp::CreateNew => Self::CreateNew,
            WriteOp::Hint(_) => Self::Write(0, Vec::new()),
            WriteOp::Write(offset, data) => Self::Write(*offset, data.to_vec()),
            WriteOp::WriteZeros(range) => Self::Write(range.start, vec![0; (range.end - range.start) as usize]),
            WriteOp::Zero(range) => Self::Zero(range.clone()),
            WriteOp::Truncate(length) => Self::Truncate(*length),
            WriteOp::Remove => Self::Remove,
            WriteOp::SetAttribute(name, value) => {
                Self::SetAttribute(name.to_string_lossy().into(), Some(value.to_vec()))
            }
            WriteOp::RemoveAttribute(name) => Self::SetAttribute(name.to_string_lossy().into(), None),
            WriteOp::Call(call) => Self::Call(call.clone()),
        }
    }
}

impl OwnedOp {
    /// The snapshot that the object must not have seen, if this is such a guard.
    pub fn unseen_snapshot(&self) -> Option<u64> {
        let Self::Call(call) = self else { return None };
        (call.method == c"assert_snapc_seq").then(|| (&call.input[..]).get_u64_le())
    }
}

pub fn existing<T>(object: Option<T>) -> Result<T> {
    object.map_or_else(|| bail!(NotFound, "no such object"), Ok)
}

fn call(head: &mut Option<Head>, client: u64, call: &Call) -> Result<Bytes> {
    let (method, input) = (call.method.to_str().unwrap(), Bytes::from(call.input.clone()));
    match call.class.to_bytes() {
        b"lock" => super::lock_class::call(head, client, method, input).map(|()| Bytes::new()),
        b"journal" => super::journal_class::call(head, method, input),
        _ => super::rbd_class::call(head, method, input),
    }
}

/// Gives whether that counts as a change.
fn apply(head: &mut Option<Head>, client: u64, op: &OwnedOp) -> Result<bool> {
    match op {
        OwnedOp::AssertExists => return existing(head.as_ref()).map(|_| false),
        _ if op.unseen_snapshot().is_some() => return Ok(false),
        OwnedOp::Call(call) if call.method == c"sparsify" => {
            return super::rbd_class::sparsify(head, call.input.clone().into());
        }
        OwnedOp::CreateNew if head.is_some() => bail!(Exists, "the object exists"),
        OwnedOp::CreateNew => *head = Some(Head::default()),
        OwnedOp::Write(offset, data) => head.get_or_insert_default().write(*offset, data),
        OwnedOp::Zero(range) => {
            let data = head.iter_mut().flat_map(|head| &mut head.data);
            data.take(range.end as usize).skip(range.start as usize).for_each(|byte| *byte = 0);
        }
        OwnedOp::Truncate(length) => head.iter_mut().for_each(|head| head.data.resize(*length as usize, 0)),
        OwnedOp::Remove => drop(existing(head.take())?),
        OwnedOp::SetAttribute(name, Some(value)) => {
            head.get_or_insert_default().attributes.insert(name.clone(), value.clone());
        }
        OwnedOp::SetAttribute(name, None) => drop(existing(head.as_mut())?.attributes.remove(name)),
        OwnedOp::Call(method) => drop(call(head, client, method)?),
        OwnedOp::RollBack(_) => unreachable!("it is an operation by itself"),
    }
    Ok(true)
}

/// All objects.
#[derive(Default)]
pub struct Osd {
    objects: BTreeMap<String, StoredObject>,
    last_version: u64,
    /// The image is, or has been, a migration's destination.
    pub has_migration: bool,
}

impl Osd {
    pub fn head(&self, name: &str) -> Option<&Head> {
        self.revision(name, None)
    }

    pub fn head_mut(&mut self, name: &str) -> Option<&mut Head> {
        self.objects.get_mut(name)?.head.as_mut()
    }

    /// The object, now or in a snapshot.
    pub fn revision(&self, name: &str, snapshot: Option<u64>) -> Option<&Head> {
        let object = self.objects.get(name)?;
        let clone = snapshot.and_then(|id| object.clones.iter().find(|(last, _)| id <= *last));
        clone.map_or(&object.head, |(_, kept)| kept).as_ref()
    }

    pub fn data(&self, name: &str, snapshot: Option<u64>) -> Option<&[u8]> {
        Some(&self.revision(name, snapshot)?.data)
    }

    /// Whether it exists in any revision, and a writer that knew of `snapshot` has changed it.
    pub fn has_seen(&self, name: &str, snapshot: u64) -> bool {
        self.objects.get(name).is_some_and(|object| object.sequence >= snapshot)
    }

    /// The version of the head of each object whose name begins so.
    pub fn list(&self, prefix: &str) -> Vec<(String, Option<u64>)> {
        let objects = self.objects.iter().filter(|(name, _)| name.starts_with(prefix));
        objects.map(|(name, object)| (name.clone(), object.head.as_ref().map(|head| head.version))).collect()
    }

    /// Drops what those objects keep for any snapshots but these.
    pub fn trim_snapshots(&mut self, prefix: &str, snapshots: &[u64]) {
        for (_, object) in self.objects.iter_mut().filter(|(name, _)| name.starts_with(prefix)) {
            let mut first = 0;
            for (last, kept) in &mut object.clones {
                kept.take_if(|_| !snapshots.iter().any(|id| (first..=*last).contains(id)));
                first = *last + 1;
            }
        }
        self.objects.retain(|_, object| !object.is_gone());
    }

    /// Applies all of `ops` or none. The old data is kept for the snapshots up to `sequence`.
    pub fn write(&mut self, name: &str, client: u64, sequence: u64, ops: &[OwnedOp]) -> Result<()> {
        if ops.iter().filter_map(OwnedOp::unseen_snapshot).any(|snapshot| self.has_seen(name, snapshot)) {
            return Err(Errno::ERANGE.into());
        }
        let mut head = self.head(name).cloned();
        let has_changed = if let [OwnedOp::RollBack(snapshot)] = ops {
            let old = std::mem::replace(&mut head, self.revision(name, Some(*snapshot)).cloned());
            old.is_some() || head.is_some()
        } else {
            ops.iter().try_fold(false, |any, op| apply(&mut head, client, op).map(|has_changed| any | has_changed))?
        };
        if !has_changed {
            return Ok(());
        }
        self.last_version += 1;
        head.iter_mut().for_each(|head| head.version = self.last_version);
        let object = self.objects.entry(name.into()).or_default();
        let old = std::mem::replace(&mut object.head, head);
        if sequence > object.sequence {
            object.clones.push((sequence, old));
            object.sequence = sequence;
        }
        if object.is_gone() {
            self.objects.remove(name);
        }
        Ok(())
    }

    /// Calls methods that only read.
    pub fn query(&self, name: &str, client: u64, calls: &[Call]) -> Result<Vec<Bytes>> {
        let mut head = Some(existing(self.head(name))?.clone());
        calls.iter().map(|method| call(&mut head, client, method)).collect()
    }

    pub fn locker(&self, object: &str, name: &str) -> Option<Locker> {
        super::lock_class::locker(self.head(object)?, name)
    }
}
