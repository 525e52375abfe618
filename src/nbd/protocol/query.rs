//! The client's side of the protocol, as far as `nbd bench` needs it.

use std::ops::Range;

use bytes::{Buf, BufMut, BytesMut};

use super::request::{FLUSH, MAGIC, READ, WRITE};
use crate::disk::Extent;

/// The length of a simple reply, without the data of a read.
pub const SIMPLE_REPLY_BYTES: usize = 16;

/// A request to send.
pub enum Query {
    /// READ.
    Read(Range<u64>),
    /// WRITE.
    Write(Extent),
    /// FLUSH.
    Flush,
}

impl Query {
    /// Appends it to `output`.
    pub fn encode(&self, cookie: u64, output: &mut BytesMut) {
        let (kind, range, payload) = match self {
            Self::Read(range) => (READ, range.clone(), &[][..]),
            Self::Write(extent) => (WRITE, extent.range(), &extent.data[..]),
            Self::Flush => (FLUSH, 0..0, &[][..]),
        };
        output.put_u32(MAGIC);
        output.put_u16(0);
        output.put_u16(kind);
        output.put_u64(cookie);
        output.put_u64(range.start);
        output.put_u32((range.end - range.start) as u32);
        output.put_slice(payload);
    }

    /// How much data follows its reply, unless that is an error.
    pub fn reply_data_bytes(&self) -> u64 {
        if let Self::Read(range) = self { range.end - range.start } else { 0 }
    }
}

/// The cookie and the error number.
pub fn decode_simple_reply(reply: &[u8; SIMPLE_REPLY_BYTES]) -> (u64, u32) {
    ((&reply[8..]).get_u64(), (&reply[4..]).get_u32())
}
