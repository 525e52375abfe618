//! The object map as it is stored: two bits for each object.

use std::ffi::CString;
use std::ops::Range;

use bytes::{Buf, Bytes};

use super::codec::{Decode, Encoder, object_name};
use super::lock::{self, LockEntry, is_held};
use super::{HEAD, Header};
use crate::rados::{Call, WriteOp};
use crate::support::error::{Context, Kind, Result, bail};

/// The head's map has a lock of its own, which the owner of the image's lock takes.
const MAP_LOCK: LockEntry = LockEntry { cookie: String::new(), tag: "" };

/// What the map says of an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ObjectState {
    /// It does not exist. Every other state means only that it may.
    Absent = 0,
    /// It was written since the last snapshot.
    Written = 1,
    /// It is being removed, or copied up from a parent.
    Pending = 2,
    /// It has not changed since the last snapshot.
    Unchanged = 3,
}

/// A copy of a map.
#[derive(Clone, Default)]
pub struct States {
    bits: Vec<u8>,
    count: u64,
}

impl States {
    /// Reads the output of `object_map_load`.
    pub fn decode(mut data: Bytes) -> Result<Self> {
        let count = data.take_bytes()?.take_versioned()?.try_get_u64_le()?;
        match usize::try_from(count.div_ceil(4)).ok().and_then(|length| data.get(..length)) {
            Some(bits) => Ok(Self { bits: bits.to_vec(), count }),
            None => bail!(Invalid, "the object map is shorter than it says"),
        }
    }

    /// The input of `object_map_save`: what `decode` reads, and an empty list of checksums.
    fn encode(&self) -> Encoder {
        Encoder::new().bytes(Encoder::new().u64(self.count).versioned(1).0).raw(&self.bits).u32(0)
    }

    /// How much storing all of it takes.
    pub fn bytes(&self) -> usize {
        self.bits.len()
    }

    /// How many objects it describes.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// `None` past the end.
    pub fn get(&self, object: u64) -> Option<ObjectState> {
        use ObjectState::*;
        let bits = (object < self.count).then(|| self.bits[object as usize / 4] >> shift(object) & 3)?;
        Some([Absent, Written, Pending, Unchanged][usize::from(bits)])
    }

    /// Changes the copy. Objects past the end are ignored.
    pub fn set(&mut self, objects: Range<u64>, state: ObjectState) {
        for object in objects.start..objects.end.min(self.count) {
            let byte = &mut self.bits[object as usize / 4];
            *byte = *byte & !(3 << shift(object)) | (state as u8) << shift(object);
        }
    }

    /// Makes `Unchanged` reach one snapshot further back, past the one that has the map `older`.
    pub fn absorb(&mut self, older: &Self) {
        for object in 0..self.count {
            if self.get(object) == Some(ObjectState::Unchanged) && older.get(object) != Some(ObjectState::Unchanged) {
                self.set(object..object + 1, ObjectState::Written);
            }
        }
    }
}

/// A byte's first object is in its top bits.
fn shift(object: u64) -> u64 {
    6 - 2 * (object % 4)
}

/// The object that holds the map of the head or of a snapshot.
pub struct MapObject {
    header: Header,
    is_head: bool,
    object: CString,
}

impl MapObject {
    /// The map of the head or of a snapshot.
    pub fn new(header: &Header, snapshot: u64) -> Result<Self> {
        let suffix = if snapshot == HEAD { String::new() } else { format!(".{snapshot:016x}") };
        Ok(Self {
            header: header.clone(),
            is_head: snapshot == HEAD,
            object: object_name(format!("rbd_object_map.{}{suffix}", header.id))?,
        })
    }

    async fn write(&self, ops: &[WriteOp<'_>]) -> Result<()> {
        self.header.pool.write_even_if_full(&self.object, ops).await
    }

    /// Creates the map, or changes its length. The objects that it gains are absent, and those that it loses must be.
    pub async fn resize(&self, count: u64) -> Result<()> {
        let resize = Encoder::new().u64(count).u8(ObjectState::Absent as u8).rbd(c"object_map_resize");
        self.header.leased(self.write(&[WriteOp::Call(resize)])).await
    }

    /// Removes it, with its lock.
    pub async fn remove(&self) -> Result<()> {
        self.header.leased(self.write(&[WriteOp::Remove])).await.unless(Kind::NotFound).map(drop)
    }

    /// Reads all of it.
    pub async fn load(&self) -> Result<States> {
        let [data] = self.header.pool.call(&self.object, [Encoder::new().rbd(c"object_map_load")]).await?;
        States::decode(data)
    }

    /// Takes the map's lock, from a dead owner of the image if need be. Only the image's owner may call this.
    pub async fn lock(&self) -> Result<()> {
        let write = async |op: WriteOp<'_>| self.header.leased(self.write(&[op])).await;
        while !is_held(write(WriteOp::Call(MAP_LOCK.lock())).await)? {
            let Some(locker) = self.header.pool.locker(&self.object, lock::NAME).await? else {
                bail!(Busy, "the object map's lock is changing hands");
            };
            write(lock::break_lock(&locker)?).await.unless(Kind::NotFound)?;
        }
        Ok(())
    }

    /// Gives up the map's lock, if we have it.
    pub async fn unlock(&self) -> Result<()> {
        self.write(&[WriteOp::Call(MAP_LOCK.unlock())]).await.unless(Kind::NotFound).map(drop)
    }

    /// Sets the state of `objects`, or of those among them that are in the state `only_if`.
    ///
    /// An operation must never have two updates: the second would not see the first, and would undo it.
    pub async fn update(&self, objects: Range<u64>, state: ObjectState, only_if: Option<ObjectState>) -> Result<()> {
        let arguments = Encoder::new().u64(objects.start).u64(objects.end).u8(state as u8);
        let arguments = match only_if {
            Some(current) => arguments.u8(1).u8(current as u8),
            None => arguments.u8(0),
        };
        self.change(arguments.rbd(c"object_map_update")).await
    }

    /// Replaces all of it, its length included. Nothing else may be changing it.
    pub async fn save(&self, states: &States) -> Result<()> {
        self.change(states.encode().rbd(c"object_map_save")).await
    }

    /// Makes every `Written` object `Unchanged`, after a snapshot.
    pub async fn follow_snapshot(&self) -> Result<()> {
        self.change(Encoder::new().rbd(c"object_map_snap_add")).await
    }

    /// Makes `Written` what had changed in the snapshot before this one, which has the map `removed` and is going.
    pub async fn absorb(&self, removed: &States) -> Result<()> {
        // The OSD looks only for `Written`, but an object that was left `Pending` may have changed too.
        let mut removed = removed.clone();
        for four in &mut removed.bits {
            let pending = *four >> 1 & !*four & 0b0101_0101;
            *four ^= pending << 1 | pending;
        }
        self.change(removed.encode().rbd(c"object_map_snap_remove")).await
    }

    async fn change(&self, call: Call) -> Result<()> {
        let ops = [WriteOp::Call(MAP_LOCK.assert()), WriteOp::Call(call)];
        // The maps of snapshots have no lock.
        let ops = if self.is_head { &ops[..] } else { &ops[1..] };
        match self.header.leased(self.write(ops)).await.unless(Kind::Busy) {
            Ok(None) => bail!(Fenced, "another client has taken over the image's object map"),
            result => result.map(drop).context(|| "cannot update the object map"),
        }
    }
}
