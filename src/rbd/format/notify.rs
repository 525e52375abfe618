//! The messages that an image's clients send each other through its header.

use std::rc::Rc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use nix::errno::Errno;
use tokio::sync::mpsc::UnboundedReceiver;

use super::codec::{Decode, Encoder};
use super::{Features, Header, Job, SnapshotFlags, SnapshotName};
use crate::rados::{View, Watch, WatchEvent};
use crate::support::error::{Context, Result};

/// As long as librbd waits.
pub const ANSWER_TIME_MAX: Duration = Duration::from_secs(5);

const ACQUIRED_LOCK: u32 = 0;
const RELEASED_LOCK: u32 = 1;
const REQUEST_LOCK: u32 = 2;
const HEADER_UPDATE: u32 = 3;
const ASYNC_PROGRESS: u32 = 4;
const ASYNC_COMPLETE: u32 = 5;
const FLATTEN: u32 = 6;
const RESIZE: u32 = 7;
const SNAP_CREATE: u32 = 8;
const SNAP_REMOVE: u32 = 9;
const REBUILD_OBJECT_MAP: u32 = 10;
const SNAP_RENAME: u32 = 11;
const SNAP_PROTECT: u32 = 12;
const SNAP_UNPROTECT: u32 = 13;
const RENAME: u32 = 14;
const UPDATE_FEATURES: u32 = 15;
const MIGRATE: u32 = 16;
const SPARSIFY: u32 = 17;
const QUIESCE: u32 = 18;
const UNQUIESCE: u32 = 19;
const METADATA_UPDATE: u32 = 20;
/// No release has this one.
const UNKNOWN: u32 = u32::MAX;

/// One client's watch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Peer {
    /// The client's global id.
    pub instance: u64,
    /// The watch's handle.
    pub handle: u64,
}

impl Peer {
    fn decode(data: &mut Bytes) -> Result<Self> {
        Ok(Self { instance: data.try_get_u64_le()?, handle: data.try_get_u64_le()? })
    }
}

/// Names a request across its repeats.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestId(pub Peer, pub u64);

impl RequestId {
    fn decode(data: &mut Bytes) -> Result<Self> {
        Ok(Self(Peer::decode(data)?, data.try_get_u64_le()?))
    }

    fn encode(self, out: Encoder) -> Encoder {
        out.u64(self.0.instance).u64(self.0.handle).u64(self.1)
    }
}

/// `None` for a job that we do not know.
fn decode_request(op: u32, body: &mut Bytes) -> Result<Option<(RequestId, Job)>> {
    let id = RequestId::decode;
    let (job, request) = match op {
        FLATTEN => (Job::Flatten, id(body)?),
        REBUILD_OBJECT_MAP => (Job::RebuildMap, id(body)?),
        MIGRATE => (Job::Migrate, id(body)?),
        RENAME => (Job::Rename(body.take_bytes()?), id(body)?),
        SNAP_REMOVE => (Job::RemoveSnapshot(SnapshotName::decode(body)?), id(body)?),
        SNAP_PROTECT => (Job::Protect(SnapshotName::decode(body)?), id(body)?),
        SNAP_UNPROTECT => (Job::Unprotect(SnapshotName::decode(body)?), id(body)?),
        SNAP_RENAME => {
            let (snapshot, name) = (body.try_get_u64_le()?, SnapshotName::decode(body)?.name);
            (Job::RenameSnapshot { id: snapshot, name, old_name: Bytes::new() }, id(body)?)
        }
        SNAP_CREATE => {
            let (name, request) = (SnapshotName::decode(body)?, id(body)?);
            (Job::CreateSnapshot(name, SnapshotFlags(body.try_get_u64_le()?)), request)
        }
        RESIZE => {
            let (size, request) = (body.try_get_u64_le()?, id(body)?);
            (Job::Resize { size, may_shrink: body.try_get_u8()? != 0 }, request)
        }
        SPARSIFY => {
            let request = id(body)?;
            (Job::Sparsify(body.try_get_u64_le()?), request)
        }
        UPDATE_FEATURES => (
            Job::SetFeatures { features: Features(body.try_get_u64_le()?), enable: body.try_get_u8()? != 0 },
            id(body)?,
        ),
        METADATA_UPDATE => {
            let key = body.take_bytes()?;
            let value = (body.try_get_u8()? != 0).then(|| body.take_bytes()).transpose()?;
            (Job::SetMetadata(key, value), id(body)?)
        }
        _ => return Ok(None),
    };
    Ok(Some((request, job)))
}

fn encode_request(request: RequestId, job: &Job) -> Encoder {
    let (op, id) = (|op: u32| Encoder::new().u32(op), |out: Encoder| request.encode(out));
    match job {
        Job::Flatten => id(op(FLATTEN)),
        Job::RebuildMap => id(op(REBUILD_OBJECT_MAP)),
        Job::Migrate => id(op(MIGRATE)),
        Job::Rename(name) => id(op(RENAME).bytes(name)),
        Job::RemoveSnapshot(name) => id(name.encode(op(SNAP_REMOVE))),
        Job::Protect(name) => id(name.encode(op(SNAP_PROTECT))),
        Job::Unprotect(name) => id(name.encode(op(SNAP_UNPROTECT))),
        Job::RenameSnapshot { id: snapshot, name, .. } => {
            id(SnapshotName::of_user(name.clone()).encode(op(SNAP_RENAME).u64(*snapshot)))
        }
        Job::CreateSnapshot(name, flags) => id(name.encode(op(SNAP_CREATE))).u64(flags.0),
        Job::Resize { size, may_shrink } => id(op(RESIZE).u64(*size)).u8((*may_shrink).into()),
        Job::Sparsify(bytes) => id(op(SPARSIFY)).u64(*bytes),
        Job::SetFeatures { features, enable } => id(op(UPDATE_FEATURES).u64(features.0).u8((*enable).into())),
        Job::SetMetadata(key, value) => id(op(METADATA_UPDATE).bytes(key).optional(value.as_ref())),
        Job::RollBack(_) | Job::LimitSnapshots(_) => op(UNKNOWN),
    }
}

/// A message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    /// The sender has taken the lock.
    AcquiredLock(Peer),
    /// The sender has given it up.
    ReleasedLock(Peer),
    /// The sender wants it.
    RequestLock(Peer),
    /// The header has changed.
    HeaderUpdate,
    /// A snapshot is coming: stop writing.
    Quiesce(RequestId),
    /// It has been taken, or given up.
    Unquiesce(RequestId),
    /// The lock's owner is asked to do a job.
    Request(RequestId, Job),
    /// The same for a job that we do not know, or from a client before Ceph 16, whose requests have no id.
    UnknownRequest,
    /// So many steps of a job are done, of so many.
    Progress(RequestId, u64, u64),
    /// A job has ended.
    Complete(RequestId, Answer),
}

impl Message {
    /// Progress of nobody's job, since no client has the global id 0. All ignore it, so it shows who is watching.
    pub const PING: Self = Self::Progress(RequestId(Peer { instance: 0, handle: 0 }, 0), 0, 0);

    /// Reads a notification's payload.
    pub fn decode(mut payload: Bytes) -> Result<Self> {
        if payload.is_empty() {
            return Ok(Self::HeaderUpdate);
        }
        let body = &mut payload.take_versioned()?;
        Ok(match body.try_get_u32_le()? {
            ACQUIRED_LOCK => Self::AcquiredLock(Peer::decode(body)?),
            RELEASED_LOCK => Self::ReleasedLock(Peer::decode(body)?),
            REQUEST_LOCK => Self::RequestLock(Peer::decode(body)?),
            HEADER_UPDATE => Self::HeaderUpdate,
            ASYNC_PROGRESS => Self::Progress(RequestId::decode(body)?, body.try_get_u64_le()?, body.try_get_u64_le()?),
            ASYNC_COMPLETE => Self::Complete(RequestId::decode(body)?, Answer::of_code(body.try_get_i32_le()?)),
            QUIESCE => Self::Quiesce(RequestId::decode(body)?),
            UNQUIESCE => Self::Unquiesce(RequestId::decode(body)?),
            op => match decode_request(op, body) {
                Ok(Some((request, job))) => Self::Request(request, job),
                Ok(None) | Err(_) => Self::UnknownRequest,
            },
        })
    }

    /// The notification's payload.
    pub fn encode(&self) -> Vec<u8> {
        let op = |op: u32| Encoder::new().u32(op);
        let from = |code: u32, peer: &Peer| op(code).u64(peer.instance).u64(peer.handle);
        let body = match self {
            Self::AcquiredLock(peer) => from(ACQUIRED_LOCK, peer),
            Self::ReleasedLock(peer) => from(RELEASED_LOCK, peer),
            Self::RequestLock(peer) => from(REQUEST_LOCK, peer).u8(0),
            Self::HeaderUpdate => op(HEADER_UPDATE),
            Self::Quiesce(request) => request.encode(op(QUIESCE)),
            Self::Unquiesce(request) => request.encode(op(UNQUIESCE)),
            Self::Request(request, job) => encode_request(*request, job),
            Self::UnknownRequest => op(UNKNOWN),
            Self::Progress(request, done, total) => request.encode(op(ASYNC_PROGRESS)).u64(*done).u64(*total),
            Self::Complete(request, answer) => request.encode(op(ASYNC_COMPLETE)).u32(answer.code()),
        };
        body.versioned(7).0
    }
}

/// A watcher's answer to a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    /// Seen, with nothing to say. Only the lock's owner may answer a request otherwise.
    Seen,
    /// Agreed, or done.
    Yes,
    /// Refused, or failed.
    No(Errno),
}

impl Answer {
    /// The acknowledgement's payload.
    pub fn encode(self) -> Vec<u8> {
        if self == Self::Seen { Vec::new() } else { Encoder::new().u32(self.code()).versioned(1).0 }
    }

    pub(super) fn code(self) -> u32 {
        match self {
            Self::Seen | Self::Yes => 0,
            // A number that we do not know must not turn into a success.
            Self::No(Errno::UnknownErrno) => i32::MIN as u32,
            Self::No(errno) => -(errno as i32) as u32,
        }
    }

    fn decode(mut payload: Bytes) -> Result<Self> {
        if payload.is_empty() {
            return Ok(Self::Seen);
        }
        Ok(Self::of_code(payload.take_versioned()?.try_get_i32_le()?))
    }

    pub(super) fn of_code(code: i32) -> Self {
        if code >= 0 { Self::Yes } else { Self::No(Errno::from_raw(code.wrapping_neg())) }
    }
}

impl<T> From<&Result<T>> for Answer {
    fn from(result: &Result<T>) -> Self {
        result.as_ref().map_or_else(|error| Self::No(error.errno()), |_| Self::Yes)
    }
}

/// What came back from one watcher: its answer, or `None` if it is registered but did not answer in time.
pub type WatcherReply = Option<Answer>;

/// Every watcher of the header. The C interface has no other way to list them.
#[derive(Debug)]
pub struct Replies(pub Vec<(Peer, WatcherReply)>);

impl Replies {
    /// Reads the reply to a notification.
    pub fn decode(mut data: Bytes) -> Result<Self> {
        let answer = |payload: Bytes| Answer::decode(payload).unwrap_or(Answer::Seen);
        let mut replies = data.take_list(|data| Ok((Peer::decode(data)?, Some(answer(data.take_bytes()?)))))?;
        replies.extend(data.take_list(|data| Ok((Peer::decode(data)?, None)))?);
        Ok(Self(replies))
    }

    /// `None` if `peer` is not watching.
    pub fn from(&self, peer: Peer) -> Option<WatcherReply> {
        self.0.iter().find(|(watcher, _)| *watcher == peer).map(|(_, reply)| *reply)
    }

    /// A watching client other than `instance`, if there is one.
    pub fn other_than(&self, instance: u64) -> Option<u64> {
        self.watchers().find(|watcher| *watcher != instance)
    }

    /// The global id behind each watch.
    pub fn watchers(&self) -> impl Iterator<Item = u64> {
        self.0.iter().map(|(watcher, _)| watcher.instance)
    }
}

impl Header {
    /// A watch on the header, not yet registered.
    pub fn watch(&self) -> Result<(Rc<dyn Watch>, UnboundedReceiver<WatchEvent>)> {
        self.open_pool(self.pool_id, View::EvenIfFull).map(|pool| pool.watch())
    }

    /// Sends a message now, to our own watch too. The future may be dropped if the replies do not matter.
    pub fn notify(&self, message: Message) -> impl Future<Output = Result<Replies>> + use<> {
        self.notify_within(message, ANSWER_TIME_MAX)
    }

    /// Learns who is watching, and waits for the dead as briefly as the OSD allows.
    pub async fn list_watchers(&self) -> Result<Replies> {
        self.notify_within(Message::PING, Duration::from_secs(1)).await
    }

    /// The same, with a time limit of its own for the watchers' answers.
    pub fn notify_within(&self, message: Message, time: Duration) -> impl Future<Output = Result<Replies>> + use<> {
        let replies = self.pool.notify(&self.object(), &message.encode(), time);
        async { replies.await.and_then(Replies::decode).context(|| "cannot notify the image's other clients") }
    }
}
