//! Simple, structured and extended replies.

use std::ops::Range;

use bytes::{BufMut, Bytes, BytesMut};

use super::Session;
use crate::disk::{RangeSet, Run, relative, split};
use crate::support::error::{Error, Kind};

const SIMPLE_MAGIC: u32 = 0x6744_6698;
const STRUCTURED_MAGIC: u32 = 0x668e_33ef;
const EXTENDED_MAGIC: u32 = 0x6e8a_278c;
const FLAG_DONE: u16 = 1;

const CHUNK_NONE: u16 = 0;
const CHUNK_OFFSET_DATA: u16 = 1;
const CHUNK_OFFSET_HOLE: u16 = 2;
const CHUNK_BLOCK_STATUS: u16 = 5;
const CHUNK_BLOCK_STATUS_EXT: u16 = 6;
const CHUNK_ERROR: u16 = 1 << 15 | 1;

const STATE_HOLE: u32 = 1 << 0;
const STATE_ZERO: u32 = 1 << 1;
const STATE_DIRTY: u32 = 1 << 0;

/// Zeros are sent as holes in aligned blocks of this size.
static ZERO_BLOCK: [u8; 4096] = [0; _];

/// What BLOCK_STATUS can report, with the id under which it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MetaContext {
    /// `base:allocation`.
    Allocation = 1,
    /// `qemu:dirty-bitmap:`. Its runs are holes where nothing has changed.
    Changes = 2,
}

/// What a reply repeats of its request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReplyTo {
    /// The client's id for it.
    pub cookie: u64,
    /// Its offset, for extended headers.
    pub offset: u64,
}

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
    /// What was read, in one run. `rest` more bytes follow as [`Reply::Tail`], with no other reply in between.
    Data {
        /// Where the data begins.
        offset: u64,
        /// All of it, or its first piece.
        data: Bytes,
        /// The length of the remaining pieces.
        rest: usize,
    },
    /// A later piece.
    Tail(Bytes),
    /// What was read, in chunks of data and of holes.
    Chunks {
        /// Where the data begins.
        offset: u64,
        /// With the holes' zeros.
        data: Bytes,
        /// Whether no other piece follows.
        is_last: bool,
    },
    /// For each context at least one run, covering no more than was asked about.
    Status(Vec<(MetaContext, Vec<Run>)>),
    /// Failure.
    Refused(Refusal),
}

impl Reply {
    /// Appends the reply to `output`. Read data goes to `send` instead, which must send it next, and so needs no copy.
    pub fn encode(
        self,
        to: ReplyTo,
        session: Session,
        output: &mut BytesMut,
        mut send: impl FnMut(&mut BytesMut, Bytes),
    ) {
        let put_chunk = |output: &mut BytesMut, is_last: bool, kind: u16, length: usize| {
            output.put_u32(if session.extended { EXTENDED_MAGIC } else { STRUCTURED_MAGIC });
            output.put_u16(if is_last { FLAG_DONE } else { 0 });
            output.put_u16(kind);
            output.put_u64(to.cookie);
            if session.extended {
                output.put_u64(to.offset);
                output.put_u64(length as u64);
            } else {
                output.put_u32(length as u32);
            }
        };
        match self {
            Self::Done if session.extended => put_chunk(output, true, CHUNK_NONE, 0),
            Self::Done => put_simple(output, to, 0),
            Self::Data { offset, data, rest } if session.structured => {
                put_chunk(output, true, CHUNK_OFFSET_DATA, 8 + data.len() + rest);
                output.put_u64(offset);
                send(output, data);
            }
            Self::Data { data, .. } => {
                put_simple(output, to, 0);
                send(output, data);
            }
            Self::Tail(data) => send(output, data),
            // Most reads have no holes, and this spares them the list of runs.
            Self::Chunks { offset, data, is_last } if blocks_of(offset, &data).all(|(_, is_zero)| !is_zero) => {
                put_chunk(output, is_last, CHUNK_OFFSET_DATA, 8 + data.len());
                output.put_u64(offset);
                send(output, data);
            }
            Self::Chunks { offset, data, is_last } => {
                let used = blocks_of(offset, &data).filter(|(_, is_zero)| !is_zero).map(|(block, _)| block);
                let (mut start, end) = (offset, offset + data.len() as u64);
                for Run { length, hole } in RangeSet::new(offset..end, used).runs() {
                    let (kind, bytes) =
                        if hole { (CHUNK_OFFSET_HOLE, 4) } else { (CHUNK_OFFSET_DATA, length as usize) };
                    put_chunk(output, is_last && start + length == end, kind, 8 + bytes);
                    output.put_u64(start);
                    match hole {
                        true => output.put_u32(length as u32),
                        false => send(output, data.slice(relative(&(start..start + length), offset))),
                    }
                    start += length;
                }
            }
            Self::Status(contexts) => {
                let (kind, width) =
                    if session.extended { (CHUNK_BLOCK_STATUS_EXT, 8) } else { (CHUNK_BLOCK_STATUS, 4) };
                for (index, (context, runs)) in contexts.iter().enumerate() {
                    put_chunk(output, index + 1 == contexts.len(), kind, width * (1 + 2 * runs.len()));
                    output.put_u32(*context as u32);
                    if session.extended {
                        output.put_u32(runs.len() as u32);
                    }
                    for run in runs {
                        output.put_uint(run.length, width);
                        output.put_uint(state(*context, run.hole).into(), width);
                    }
                }
            }
            Self::Refused(Refusal { code, text }) if session.structured => {
                put_chunk(output, true, CHUNK_ERROR, 6 + text.len());
                output.put_u32(code as u32);
                output.put_u16(text.len() as u16);
                output.put_slice(text.as_bytes());
            }
            Self::Refused(refusal) => put_simple(output, to, refusal.code as u32),
        }
    }

    /// The size of the buffer that its read data keeps allocated.
    pub fn data_bytes(&self) -> usize {
        match self {
            Self::Data { data, .. } | Self::Tail(data) | Self::Chunks { data, .. } => data.len(),
            _ => 0,
        }
    }
}

fn state(context: MetaContext, hole: bool) -> u32 {
    match (context, hole) {
        (MetaContext::Allocation, true) => STATE_HOLE | STATE_ZERO,
        (MetaContext::Changes, false) => STATE_DIRTY,
        _ => 0,
    }
}

/// The blocks of `data`, which was read at `offset`, each with whether it is all zeros.
fn blocks_of(offset: u64, data: &[u8]) -> impl Iterator<Item = (Range<u64>, bool)> {
    let blocks = split(&(offset..offset + data.len() as u64), ZERO_BLOCK.len() as u64);
    blocks.map(move |(_, block)| (block.clone(), ZERO_BLOCK.starts_with(&data[relative(&block, offset)])))
}

fn put_simple(output: &mut BytesMut, to: ReplyTo, error: u32) {
    output.put_u32(SIMPLE_MAGIC);
    output.put_u32(error);
    output.put_u64(to.cookie);
}
