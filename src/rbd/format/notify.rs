//! The messages that an image's clients send each other through its header.

use std::rc::Rc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use nix::errno::Errno;
use tokio::sync::mpsc::UnboundedReceiver;

use super::codec::{Decode, Encoder};
use super::{Features, Header};
use crate::rados::{View, Watch, WatchEvent};
use crate::support::error::{Context, Result};

/// As long as librbd waits.
const ANSWER_TIME_MAX: Duration = Duration::from_secs(5);

const ACQUIRED_LOCK: u32 = 0;
const RELEASED_LOCK: u32 = 1;
const REQUEST_LOCK: u32 = 2;
const HEADER_UPDATE: u32 = 3;
const ASYNC_PROGRESS: u32 = 4;
const ASYNC_COMPLETE: u32 = 5;
const RESIZE: u32 = 7;
const SNAP_CREATE: u32 = 8;
const UPDATE_FEATURES: u32 = 15;
const QUIESCE: u32 = 18;
const UNQUIESCE: u32 = 19;

const SNAP_CREATE_SKIP_QUIESCE: u64 = 2;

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
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestId(pub Peer, pub u64);

impl RequestId {
    fn decode(data: &mut Bytes) -> Result<Self> {
        Ok(Self(Peer::decode(data)?, data.try_get_u64_le()?))
    }
}

/// Something that only the lock's owner may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Job {
    /// Change the size.
    Resize {
        /// In bytes.
        size: u64,
        /// To report the end with.
        request: RequestId,
    },
    /// Take a snapshot.
    Snapshot {
        /// Whether QUIESCE will come first.
        quiesce: bool,
    },
    /// Turn off these features.
    Disable(Features),
    /// Anything else, also what we do not know.
    Other,
}

impl Job {
    fn decode(op: u32, body: &mut Bytes) -> Result<Self> {
        Ok(match op {
            RESIZE => Self::Resize { size: body.try_get_u64_le()?, request: RequestId::decode(body)? },
            SNAP_CREATE => {
                let _name_namespace_and_request =
                    (body.take_bytes()?, body.take_versioned()?, RequestId::decode(body)?);
                Self::Snapshot { quiesce: body.try_get_u64_le()? & SNAP_CREATE_SKIP_QUIESCE == 0 }
            }
            UPDATE_FEATURES => match (body.try_get_u64_le()?, body.try_get_u8()?) {
                (features, 0) => Self::Disable(Features(features)),
                _ => Self::Other,
            },
            _ => Self::Other,
        })
    }
}

/// A message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// The sender has taken the lock.
    AcquiredLock(Peer),
    /// The sender has given it up.
    ReleasedLock(Peer),
    /// The sender wants it.
    RequestLock(Peer),
    /// The header has changed.
    HeaderUpdate,
    /// Progress of a job that somebody else asked for. Every client ignores it, so we send it to learn who is watching.
    Progress,
    /// A snapshot is coming: stop writing.
    Quiesce(RequestId),
    /// It has been taken, or given up.
    Unquiesce(RequestId),
    /// The lock's owner is asked to do this.
    Job(Job),
    /// A job that we agreed to has ended. Those of others are read as `Progress`.
    Complete(RequestId, Answer),
}

impl Message {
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
            ASYNC_PROGRESS | ASYNC_COMPLETE => Self::Progress,
            QUIESCE => Self::Quiesce(RequestId::decode(body)?),
            UNQUIESCE => Self::Unquiesce(RequestId::decode(body)?),
            // An older client sends fewer fields.
            op => Self::Job(Job::decode(op, body).unwrap_or(Job::Other)),
        })
    }

    /// The notification's payload.
    pub fn encode(self) -> Vec<u8> {
        let from = |op: u32, peer: Peer| Encoder::new().u32(op).u64(peer.instance).u64(peer.handle);
        let body = match self {
            Self::AcquiredLock(peer) => from(ACQUIRED_LOCK, peer),
            Self::ReleasedLock(peer) => from(RELEASED_LOCK, peer),
            Self::RequestLock(peer) => from(REQUEST_LOCK, peer).u8(0),
            Self::HeaderUpdate => Encoder::new().u32(HEADER_UPDATE),
            Self::Quiesce(RequestId(peer, number)) => from(QUIESCE, peer).u64(number),
            Self::Unquiesce(RequestId(peer, number)) => from(UNQUIESCE, peer).u64(number),
            Self::Complete(RequestId(peer, number), answer) => {
                from(ASYNC_COMPLETE, peer).u64(number).u32(answer.code())
            }
            // No client has the global id 0, so this is nobody's job.
            Self::Progress | Self::Job(_) => from(ASYNC_PROGRESS, Peer::default()).u64(0).u64(0).u64(0),
        };
        body.versioned(2).0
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

    fn code(self) -> u32 {
        match self {
            Self::Seen | Self::Yes => 0,
            Self::No(errno) => -(errno as i32) as u32,
        }
    }

    fn decode(mut payload: Bytes) -> Result<Self> {
        if payload.is_empty() {
            return Ok(Self::Seen);
        }
        Ok(match payload.take_versioned()?.try_get_i32_le()? {
            0.. => Self::Yes,
            code => Self::No(Errno::from_raw(code.wrapping_neg())),
        })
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
        self.notify_within(Message::Progress, Duration::from_secs(1)).await
    }

    fn notify_within(&self, message: Message, time: Duration) -> impl Future<Output = Result<Replies>> + use<> {
        let replies = self.pool.notify(&self.object(), &message.encode(), time);
        async { replies.await.and_then(Replies::decode).context(|| "cannot notify the image's other clients") }
    }
}
