//! The NBD wire format, as `doc/proto.md` of NetworkBlockDevice/nbd defines it. No I/O happens here.
//!
//! A connection feeds its input to a [`Handshake`] until that gives a [`Session`], and then to a [`Decoder`]. Both
//! take what they can use from the front of the buffer and leave the rest, so input may be cut at any byte. This folder
//! uses only the types of `disk` and `support`.

mod handshake;
mod option;
mod query;
mod reply;
mod request;
#[cfg(test)]
mod tests;

pub use handshake::{Handshake, Offer, Outcome};
pub use query::{Query, SIMPLE_REPLY_BYTES, decode_simple_reply};
pub use reply::{Code, MetaContext, Refusal, Reply, ReplyTo};
pub use request::{Command, Decoder, Frame, Request};

/// What a client may connect to.
#[derive(Clone, Copy, Debug)]
pub struct Export {
    /// Its size in bytes.
    pub size: u64,
    /// Whether changes are refused.
    pub read_only: bool,
}

/// What a client has agreed to. The default is what the kernel uses, with no handshake.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Session {
    /// Structured replies.
    pub structured: bool,
    /// Extended headers, which imply those.
    pub extended: bool,
    /// The `base:allocation` context.
    pub allocation: bool,
    /// The export's `qemu:dirty-bitmap:` context.
    pub changes: bool,
}

/// A breach of the protocol after which the input cannot be followed. The connection must close.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Violation(&'static str);

mod flag {
    pub const HAS_FLAGS: u16 = 1 << 0;
    pub const READ_ONLY: u16 = 1 << 1;
    pub const SEND_FLUSH: u16 = 1 << 2;
    pub const SEND_FUA: u16 = 1 << 3;
    pub const SEND_TRIM: u16 = 1 << 5;
    pub const SEND_WRITE_ZEROES: u16 = 1 << 6;
    pub const SEND_DF: u16 = 1 << 7;
    pub const CAN_MULTI_CONN: u16 = 1 << 8;
    pub const SEND_CACHE: u16 = 1 << 10;
    pub const SEND_FAST_ZERO: u16 = 1 << 11;
}

impl Export {
    /// The transmission flags that the kernel understands, with or without TRIM and WRITE_ZEROES.
    pub fn kernel_flags(self, trim: bool, zeroes: bool) -> u16 {
        let trim = if trim { flag::SEND_TRIM } else { 0 };
        let zeroes = if zeroes { flag::SEND_WRITE_ZEROES } else { 0 };
        let access = if self.read_only { flag::READ_ONLY } else { flag::SEND_FUA | zeroes | trim };
        flag::HAS_FLAGS | flag::SEND_FLUSH | access
    }

    /// The transmission flags for a client that has done the handshake.
    fn flags(self, session: Session, multi_conn: bool) -> u16 {
        let multi_conn = if multi_conn { flag::CAN_MULTI_CONN } else { 0 };
        let fast_zero = if self.read_only { 0 } else { flag::SEND_FAST_ZERO };
        let unfragmented = if session.structured { flag::SEND_DF } else { 0 };
        self.kernel_flags(true, true) | multi_conn | flag::SEND_CACHE | fast_zero | unfragmented
    }
}
