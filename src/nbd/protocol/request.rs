//! Turns the transmission phase's input into requests that are safe to hand to a disk.

use std::ops::Range;

use bytes::{Buf, Bytes, BytesMut};

use super::{Code, Export, Refusal, ReplyTo, Session, Violation};
use crate::disk::{Clear, Durability, Extent};
use crate::support::limits::{PAYLOAD_BYTES_MAX, PIECE_BYTES_MAX, PIECE_BYTES_MIN};

pub(super) const MAGIC: u32 = 0x2560_9513;
const EXTENDED_MAGIC: u32 = 0x21e4_1c71;

pub(super) const READ: u16 = 0;
pub(super) const WRITE: u16 = 1;
const DISC: u16 = 2;
pub(super) const FLUSH: u16 = 3;
const TRIM: u16 = 4;
const CACHE: u16 = 5;
const WRITE_ZEROES: u16 = 6;
const BLOCK_STATUS: u16 = 7;

const FUA: u16 = 1 << 0;
const NO_HOLE: u16 = 1 << 1;
const DF: u16 = 1 << 2;
const REQ_ONE: u16 = 1 << 3;
const FAST_ZERO: u16 = 1 << 4;
const PAYLOAD_LEN: u16 = 1 << 5;

/// What to do. Every range is non-empty and inside the export.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command {
    /// READ.
    Read(Range<u64>),
    /// WRITE.
    Write(Extent, Durability),
    /// TRIM or WRITE_ZEROES.
    Clear(Range<u64>, Clear, Durability),
    /// FLUSH.
    Flush,
    /// CACHE.
    Prefetch(Range<u64>),
    /// BLOCK_STATUS.
    Status {
        /// The bytes asked about.
        range: Range<u64>,
        /// Whether only the first run is wanted.
        one: bool,
    },
}

/// A message that needs a reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    /// What its reply must repeat.
    pub reply_to: ReplyTo,
    /// Whether the reply may come in several chunks.
    pub may_fragment: bool,
    /// What to do, or why not.
    pub command: Result<Command, Refusal>,
}

/// A message from the client.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Frame {
    /// A request.
    Request(Request),
    /// Part of a READ or a WRITE.
    Piece {
        /// This part.
        request: Request,
        /// How many bytes follow in further pieces.
        rest: usize,
    },
    /// DISC: answer what is outstanding, then close.
    Disconnect,
}

/// A frame that is about to begin.
pub struct Next {
    /// The command, without its payload.
    pub command: Command,
    /// The length of its payload.
    pub payload_bytes: usize,
    /// Whether it will be a [`Frame::Piece`].
    pub is_piece: bool,
}

#[derive(Clone, Copy)]
struct RequestHeader {
    flags: u16,
    kind: u16,
    reply_to: ReplyTo,
    offset: u64,
    length: u64,
    has_payload: bool,
}

impl RequestHeader {
    fn bytes(session: Session) -> usize {
        if session.extended { 32 } else { 28 }
    }

    /// `None` if it has not all arrived.
    fn parse(input: &[u8], session: Session) -> Result<Option<Self>, Violation> {
        let Some(mut bytes) = input.get(..Self::bytes(session)) else { return Ok(None) };
        if bytes.get_u32() != if session.extended { EXTENDED_MAGIC } else { MAGIC } {
            return Err(Violation("bad request magic"));
        }
        let (flags, kind) = (bytes.get_u16(), bytes.get_u16());
        let reply_to = ReplyTo { cookie: bytes.get_u64(), offset: bytes.get_u64() };
        let length = if session.extended { bytes.get_u64() } else { bytes.get_u32().into() };
        let has_payload = kind == WRITE || (session.extended && flags & PAYLOAD_LEN != 0);
        if has_payload && length > u32::MAX.into() {
            return Err(Violation("a payload of 4 GiB or more"));
        }
        Ok(Some(Self { flags, kind, reply_to, offset: reply_to.offset, length, has_payload }))
    }

    fn payload_bytes(&self) -> usize {
        if self.has_payload { self.length as usize } else { 0 }
    }
}

/// Splits one connection's input into frames.
pub struct Decoder {
    session: Session,
    /// A longer READ or WRITE comes in pieces.
    whole_bytes_max: u32,
    /// A WRITE whose payload has not all arrived, and how much of it is still to be taken from the input.
    partial: Option<(Request, usize)>,
    /// The part of a split request after the current piece. Its length is zero while the last piece's payload arrives.
    rest: Option<RequestHeader>,
}

impl Decoder {
    /// A decoder for a connection that agreed on `session`.
    pub fn new(session: Session) -> Self {
        Self { session, whole_bytes_max: u32::MAX, partial: None, rest: None }
    }

    /// Makes the decoder return a READ or a WRITE of more than `bytes` in pieces.
    pub fn cutting_above(self, bytes: u32) -> Self {
        Self { whole_bytes_max: bytes, ..self }
    }

    /// Drops the remaining pieces of a READ.
    pub fn skip_pieces(&mut self) {
        self.rest = None;
    }

    /// The length of the payload that has not all arrived yet, if there is one.
    pub fn pending_payload(&self) -> Option<usize> {
        self.partial.as_ref().filter(|(request, _)| request.command.is_ok()).map(|(_, length)| *length)
    }

    /// How long the input must grow for the next frame to be complete, as far as is known.
    pub fn bytes_needed(&self) -> usize {
        self.pending_payload().unwrap_or(RequestHeader::bytes(self.session))
    }

    /// The request or piece that `decode` would begin next, if its header is there and it is valid.
    pub fn peek(&self, input: &[u8], export: Export) -> Option<Next> {
        let header = self.rest.or_else(|| RequestHeader::parse(input, self.session).ok()?);
        let (command, payload_bytes, rest) = self.next_piece(header.filter(|_| self.partial.is_none())?, export);
        Some(Next { command: command.ok()?, payload_bytes, is_piece: rest.is_some() })
    }

    /// Returns the command for a request or for its next piece, that command's payload length, and the remainder if the
    /// request is split.
    fn next_piece(
        &self,
        header: RequestHeader,
        export: Export,
    ) -> (Result<Command, Refusal>, usize, Option<RequestHeader>) {
        let command = self.validate(&header, export);
        let is_long = matches!(header.kind, READ | WRITE) && header.length > self.whole_bytes_max.into();
        let length = match command {
            Ok(_) if is_long || self.rest.is_some() => {
                let unit = 1 << u64::from(self.whole_bytes_max).clamp(PIECE_BYTES_MIN, PIECE_BYTES_MAX).ilog2();
                header.length.min(unit - header.offset % unit)
            }
            _ => return (command, header.payload_bytes(), self.rest.map(|_| RequestHeader { length: 0, ..header })),
        };
        let piece = RequestHeader { length, ..header };
        let rest = RequestHeader { offset: header.offset + length, length: header.length - length, ..header };
        (self.validate(&piece, export), piece.payload_bytes(), Some(rest))
    }

    /// How many more bytes complete the header or payload that has begun to arrive. `decode` has left `buffered` bytes
    /// in the input.
    pub fn bytes_to_boundary(&self, buffered: usize) -> usize {
        match &self.partial {
            Some((_, length)) => length - buffered,
            None if buffered == 0 => 0,
            None => RequestHeader::bytes(self.session) - buffered,
        }
    }

    /// Takes the next frame from `input`. `None` asks for more input.
    pub fn decode(&mut self, input: &mut BytesMut, export: Export) -> Result<Option<Frame>, Violation> {
        let (mut request, mut payload) = match self.partial.take() {
            Some(partial) => partial,
            None => {
                let header = match self.rest {
                    Some(rest) => rest,
                    None => {
                        let Some(header) = RequestHeader::parse(input, self.session)? else { return Ok(None) };
                        input.advance(RequestHeader::bytes(self.session));
                        header
                    }
                };
                if header.kind == DISC {
                    return Ok(Some(Frame::Disconnect));
                }
                let (command, payload, rest) = self.next_piece(header, export);
                self.rest = rest;
                let may_fragment = self.session.structured && header.flags & DF == 0;
                (Request { reply_to: header.reply_to, may_fragment, command }, payload)
            }
        };
        match &mut request.command {
            Ok(Command::Write(extent, _)) if input.len() >= payload => {
                extent.data = input.split_to(payload).freeze();
                payload = 0;
            }
            Ok(_) => {}
            // A refused write's payload is dropped as it comes, so its length costs no memory.
            Err(_) => {
                let dropped = payload.min(input.len());
                input.advance(dropped);
                payload -= dropped;
            }
        }
        if payload > 0 {
            self.partial = Some((request, payload));
            return Ok(None);
        }
        let Some(RequestHeader { length, .. }) = self.rest else { return Ok(Some(Frame::Request(request))) };
        self.rest.take_if(|_| length == 0);
        Ok(Some(Frame::Piece { request, rest: length as usize }))
    }

    fn validate(&self, header: &RequestHeader, export: Export) -> Result<Command, Refusal> {
        let &RequestHeader { flags, kind, offset, length, .. } = header;
        let refuse = |code: Code, text: &'static str| Err(Refusal { code, text });
        let known_flags = match kind {
            READ if self.session.structured => DF,
            WRITE if self.session.extended => PAYLOAD_LEN,
            READ | WRITE | FLUSH | TRIM | CACHE => 0,
            WRITE_ZEROES => NO_HOLE | FAST_ZERO,
            BLOCK_STATUS if self.session.allocation || self.session.changes => REQ_ONE,
            BLOCK_STATUS => return refuse(Code::Invalid, "no metadata context was selected"),
            _ => return refuse(Code::Invalid, "unknown command"),
        };
        if flags & !(known_flags | FUA) != 0 {
            return refuse(Code::Invalid, "a flag does not apply to this command");
        }
        if kind == FLUSH {
            let reserved_clear = offset == 0 && length == 0;
            return if reserved_clear { Ok(Command::Flush) } else { refuse(Code::Invalid, "a flush has no range") };
        }
        if export.read_only && matches!(kind, WRITE | TRIM | WRITE_ZEROES) {
            return refuse(Code::NotPermitted, "the export is read-only");
        }
        let Some(end) = offset.checked_add(length).filter(|end| *end <= export.size) else {
            let code = if matches!(kind, WRITE | WRITE_ZEROES) { Code::NoSpace } else { Code::Invalid };
            return refuse(code, "past the end of the export");
        };
        if length == 0 {
            return refuse(Code::Invalid, "the length is zero");
        }
        let range = offset..end;
        let durability = if flags & FUA != 0 { Durability::Now } else { Durability::OnFlush };
        Ok(match kind {
            READ | WRITE if length > PAYLOAD_BYTES_MAX.into() => {
                let code = if kind == READ && self.session.structured { Code::Overflow } else { Code::Invalid };
                return refuse(code, "longer than 32 MiB");
            }
            READ => Command::Read(range),
            WRITE => Command::Write(Extent { offset, data: Bytes::new() }, durability),
            TRIM => Command::Clear(range, Clear::Discard, durability),
            WRITE_ZEROES if flags & (NO_HOLE | FAST_ZERO) == 0 => Command::Clear(range, Clear::Zero, durability),
            WRITE_ZEROES if flags & NO_HOLE == 0 => Command::Clear(range, Clear::FastZero, durability),
            WRITE_ZEROES if flags & FAST_ZERO == 0 => Command::Clear(range, Clear::Provision, durability),
            WRITE_ZEROES => return refuse(Code::NotSupported, "allocated zeros are no faster than a write"),
            CACHE => Command::Prefetch(range),
            _ => Command::Status { range, one: flags & REQ_ONE != 0 },
        })
    }
}
