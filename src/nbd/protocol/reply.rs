//! Simple and structured replies.

use bytes::{BufMut, Bytes, BytesMut};

use super::{ALLOCATION_CONTEXT_ID, Session};
use crate::disk::Run;
use crate::support::error::{Error, Kind};

const SIMPLE_MAGIC: u32 = 0x6744_6698;
const STRUCTURED_MAGIC: u32 = 0x668e_33ef;
const FLAG_DONE: u16 = 1;

const CHUNK_OFFSET_DATA: u16 = 1;
const CHUNK_BLOCK_STATUS: u16 = 5;
const CHUNK_ERROR: u16 = 1 << 15 | 1;

const STATE_HOLE: u32 = 1 << 0;
const STATE_ZERO: u32 = 1 << 1;

/// The protocol's error values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    /// EPERM.
    NotPermitted = 1,
    /// EIO.
    Io = 5,
    /// EINVAL.
    Invalid = 22,
    /// ENOSPC.
    NoSpace = 28,
    /// EOVERFLOW.
    Overflow = 75,
    /// ENOTSUP.
    NotSupported = 95,
}

/// An error reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// The error number.
    pub code: Code,
    /// A message for the client's user. Only structured replies carry it.
    pub text: &'static str,
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let (code, text) = match error.kind() {
            Kind::ReadOnly | Kind::Denied => (Code::NotPermitted, "the image may not be written now"),
            Kind::NoSpace => (Code::NoSpace, "no space for this write"),
            Kind::Fenced => (Code::Io, "the server has lost the image"),
            _ => (Code::Io, "the store failed; see the server's log"),
        };
        Self { code, text }
    }
}

/// The answer to a request.
#[derive(Debug)]
pub enum Reply {
    /// Success, with nothing to add.
    Done,
    /// What was read, and from which offset.
    Data(u64, Bytes),
    /// The same, as a structured chunk that others follow.
    Fragment(u64, Bytes),
    /// The start of a read reply. `rest` more bytes follow as [`Reply::Tail`], with no other reply in between.
    Head {
        /// Where the data begins.
        offset: u64,
        /// Its first piece.
        data: Bytes,
        /// The length of the remaining pieces.
        rest: usize,
    },
    /// A later piece.
    Tail(Bytes),
    /// At least one run, covering no more than was asked about.
    Status(Vec<Run>),
    /// Failure.
    Refused(Refusal),
}

impl Reply {
    /// Appends the reply to `output`. Read data is returned instead, so that it can be sent next without a copy.
    pub fn encode(self, cookie: u64, session: Session, output: &mut BytesMut) -> Option<Bytes> {
        match self {
            Self::Done => put_simple(output, cookie, 0),
            Self::Data(offset, data) => return Self::Head { offset, data, rest: 0 }.encode(cookie, session, output),
            Self::Fragment(offset, data) => {
                put_chunk(output, cookie, 0, CHUNK_OFFSET_DATA, 8 + data.len());
                output.put_u64(offset);
                return Some(data);
            }
            Self::Tail(data) => return Some(data),
            Self::Head { offset, data, rest } => {
                if session.structured {
                    put_chunk(output, cookie, FLAG_DONE, CHUNK_OFFSET_DATA, 8 + data.len() + rest);
                    output.put_u64(offset);
                } else {
                    put_simple(output, cookie, 0);
                }
                return Some(data);
            }
            Self::Status(runs) => {
                put_chunk(output, cookie, FLAG_DONE, CHUNK_BLOCK_STATUS, 4 + 8 * runs.len());
                output.put_u32(ALLOCATION_CONTEXT_ID);
                for run in runs {
                    output.put_u32(run.length as u32);
                    output.put_u32(if run.hole { STATE_HOLE | STATE_ZERO } else { 0 });
                }
            }
            Self::Refused(Refusal { code, text }) if session.structured => {
                put_chunk(output, cookie, FLAG_DONE, CHUNK_ERROR, 6 + text.len());
                output.put_u32(code as u32);
                output.put_u16(text.len() as u16);
                output.put_slice(text.as_bytes());
            }
            Self::Refused(refusal) => put_simple(output, cookie, refusal.code as u32),
        }
        None
    }
}

fn put_simple(output: &mut BytesMut, cookie: u64, error: u32) {
    output.put_u32(SIMPLE_MAGIC);
    output.put_u32(error);
    output.put_u64(cookie);
}

fn put_chunk(output: &mut BytesMut, cookie: u64, flags: u16, kind: u16, length: usize) {
    output.put_u32(STRUCTURED_MAGIC);
    output.put_u16(flags);
    output.put_u16(kind);
    output.put_u64(cookie);
    output.put_u32(length as u32);
}
