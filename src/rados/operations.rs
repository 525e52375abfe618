//! What operations on RADOS take and give, whatever carries them out.

use std::ffi::CStr;
use std::ops::Range;

use bytes::Bytes;
use nix::errno::Errno;

/// The snapshots that a write must preserve.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SnapContext {
    /// The newest id that was ever used.
    pub sequence: u64,
    /// Newest first.
    pub ids: Vec<u64>,
}

/// Which revision of its objects a pool sees.
#[derive(Clone, Copy)]
pub enum View<'a> {
    /// The head, and writes preserve no snapshot.
    Plain,
    /// The same, and nothing waits for a full pool. It is for watches, which take no flags of their own.
    EvenIfFull,
    /// The head, and writes preserve these snapshots.
    Preserving(&'a SnapContext),
    /// This snapshot, for reading only.
    Snapshot(u64),
    /// All of them, only to list them.
    Revisions,
}

/// Which copy of an object is read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ReadPolicy {
    /// The primary OSD's.
    #[default]
    Primary,
    /// Any.
    Balance,
    /// The nearest, by `crush_location`.
    Localize,
}

impl ReadPolicy {
    /// As Ceph's options name it.
    pub fn named(name: &str) -> Self {
        match name {
            "balance" => Self::Balance,
            "localize" => Self::Localize,
            _ => Self::Primary,
        }
    }
}

/// What an OSD is told to expect of an object's data, by librados's flags.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compression {
    /// Nothing.
    #[default]
    Unknown = 0,
    /// It is worth compressing.
    Compressible = 256,
    /// It is not.
    Incompressible = 512,
}

/// A call of an object class's method.
#[derive(Clone)]
pub struct Call {
    /// Such as `rbd`.
    pub class: &'static CStr,
    /// Such as `get_size`.
    pub method: &'static CStr,
    /// The encoded arguments.
    pub input: Vec<u8>,
}

/// One part of a write operation. The parts apply in order, and all or none.
pub enum WriteOp<'a> {
    /// Fails unless the object exists.
    AssertExists,
    /// Creates the object, and fails if it exists.
    CreateNew,
    /// Changes no data, yet counts as a change, so that snapshots get their own copy. It creates an absent object.
    Hint(Compression),
    /// Writes bytes at an offset.
    Write(u64, &'a [u8]),
    /// Writes zeros without sending them.
    WriteZeros(Range<u64>),
    /// Punches a hole.
    Zero(Range<u64>),
    /// Sets the length.
    Truncate(u64),
    /// Removes the object.
    Remove,
    /// Sets an extended attribute.
    SetAttribute(&'a CStr, &'a [u8]),
    /// Removes one.
    RemoveAttribute(&'a CStr),
    /// Calls a method that modifies the object.
    Call(Call),
}

/// One revision of an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ObjectStat {
    /// Its length.
    pub bytes: u64,
    /// Every change raises it. A snapshot keeps the one that the object had then.
    pub version: u64,
}

/// A holder of a lock.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Locker {
    /// False for a shared lock.
    pub exclusive: bool,
    /// The lock's tag.
    pub tag: String,
    /// Such as `client.4127`.
    pub client: String,
    /// Chosen by the holder.
    pub cookie: String,
    /// In the form that blocklisting takes.
    pub address: String,
}

/// What a watch reports.
pub enum WatchEvent {
    /// Another client waits for our acknowledgement.
    Notified(Notification),
    /// The watch is gone, and notifications may have been missed.
    Lost(Errno),
}

/// One notification, as one watch has received it.
pub struct Notification {
    /// Names it in the acknowledgement.
    pub id: u64,
    /// The watch that has received it.
    pub handle: u64,
    /// The sender's global id.
    pub sender: u64,
    /// What was sent.
    pub payload: Bytes,
}
