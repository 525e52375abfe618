//! The fixed newstyle handshake.

use bytes::{Buf, BufMut, Bytes, BytesMut, TryGetError};

use super::{ALLOCATION_CONTEXT_ID, Export, Session, Violation};
use crate::support::limits::{OPTION_BYTES_MAX, OPTIONS_MAX, PAYLOAD_BYTES_MAX};

const OPTION_MAGIC: &[u8; 8] = b"IHAVEOPT";
const REPLY_MAGIC: u64 = 0x0003_e889_0455_65a9;
const OPTION_HEADER_BYTES: usize = 16;
const STRING_BYTES_MAX: usize = 4096;
const ALLOCATION_CONTEXT: &[u8] = b"base:allocation";

const FIXED_NEWSTYLE: u32 = 1 << 0;
const NO_ZEROES: u32 = 1 << 1;

const OPT_EXPORT_NAME: u32 = 1;
const OPT_ABORT: u32 = 2;
const OPT_LIST: u32 = 3;
const OPT_INFO: u32 = 6;
const OPT_GO: u32 = 7;
const OPT_STRUCTURED_REPLY: u32 = 8;
const OPT_LIST_META_CONTEXT: u32 = 9;
const OPT_SET_META_CONTEXT: u32 = 10;

const REP_ACK: u32 = 1;
const REP_SERVER: u32 = 2;
const REP_INFO: u32 = 3;
const REP_META_CONTEXT: u32 = 4;
const REP_ERR_UNSUP: u32 = 1 << 31 | 1;
const REP_ERR_INVALID: u32 = 1 << 31 | 3;
const REP_ERR_UNKNOWN: u32 = 1 << 31 | 6;
const REP_ERR_TOO_BIG: u32 = 1 << 31 | 9;

const INFO_EXPORT: u16 = 0;
const INFO_NAME: u16 = 1;
const INFO_BLOCK_SIZE: u16 = 3;

/// How a handshake ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Requests follow.
    Transmit(Session),
    /// The client has sent ABORT.
    Abort,
}

/// The server's side of one handshake. It offers one export, under its name and as the default.
pub struct Handshake<'a> {
    name: &'a str,
    export: Export,
    client_flags: Option<u32>,
    options_seen: u32,
    session: Session,
}

/// An option's error reply and its text. The handshake goes on after it.
struct Rejection(u32, &'static str);

const MALFORMED: Rejection = Rejection(REP_ERR_INVALID, "the option's lengths do not add up");

impl From<TryGetError> for Rejection {
    fn from(_: TryGetError) -> Self {
        MALFORMED
    }
}

/// Writes the replies to one option.
struct OptionReplies<'a> {
    option: u32,
    output: &'a mut BytesMut,
}

impl OptionReplies<'_> {
    fn put(&mut self, kind: u32, parts: &[&[u8]]) {
        let body = parts.concat();
        self.output.put_u64(REPLY_MAGIC);
        self.output.put_u32(self.option);
        self.output.put_u32(kind);
        self.output.put_u32(body.len() as u32);
        self.output.put_slice(&body);
    }
}

impl<'a> Handshake<'a> {
    /// Starts a handshake, and writes the greeting to `output`.
    pub fn new(name: &'a str, export: Export, output: &mut BytesMut) -> Self {
        output.put_slice(b"NBDMAGIC");
        output.put_slice(OPTION_MAGIC);
        output.put_u16((FIXED_NEWSTYLE | NO_ZEROES) as u16);
        Self { name, export, client_flags: None, options_seen: 0, session: Session::default() }
    }

    /// Answers every whole option in `input`. `None` asks for more input. `output` should be sent even after an error.
    pub fn advance(&mut self, input: &mut BytesMut, output: &mut BytesMut) -> Result<Option<Outcome>, Violation> {
        let client_flags = match self.client_flags {
            Some(flags) => flags,
            None if input.len() < 4 => return Ok(None),
            None => *self.client_flags.insert(input.get_u32()),
        };
        if client_flags & !(FIXED_NEWSTYLE | NO_ZEROES) != 0 {
            return Err(Violation("unknown client flags"));
        }
        while let Some(header) = input.get(..OPTION_HEADER_BYTES) {
            let Some(mut fields) = header.strip_prefix(OPTION_MAGIC) else {
                return Err(Violation("bad option magic"));
            };
            let (option, length) = (fields.get_u32(), fields.get_u32());
            let mut replies = OptionReplies { option, output };
            if length > OPTION_BYTES_MAX {
                if option != OPT_EXPORT_NAME {
                    replies.put(REP_ERR_TOO_BIG, &[b"the option is too long"]);
                }
                return Err(Violation("an option is too long"));
            }
            if input.len() < OPTION_HEADER_BYTES + length as usize {
                break;
            }
            self.options_seen += 1;
            if self.options_seen > OPTIONS_MAX {
                return Err(Violation("too many options"));
            }
            input.advance(OPTION_HEADER_BYTES);
            let data = input.split_to(length as usize).freeze();
            if option == OPT_EXPORT_NAME {
                return self.export_name(&data, client_flags, output).map(Some);
            }
            match self.answer(data, &mut replies) {
                Err(Rejection(kind, text)) => replies.put(kind, &[text.as_bytes()]),
                Ok(outcome) => {
                    replies.put(REP_ACK, &[]);
                    if outcome.is_some() {
                        return Ok(outcome);
                    }
                }
            }
        }
        Ok(None)
    }

    fn export_name(&self, name: &[u8], client_flags: u32, output: &mut BytesMut) -> Result<Outcome, Violation> {
        if !self.offers(name) {
            return Err(Violation("unknown export name"));
        }
        output.put_u64(self.export.size);
        output.put_u16(self.export.flags(self.session));
        if client_flags & NO_ZEROES == 0 {
            output.put_bytes(0, 124);
        }
        Ok(Outcome::Transmit(self.session))
    }

    /// Writes an option's replies except the last, which follows from the result.
    fn answer(&mut self, data: Bytes, replies: &mut OptionReplies) -> Result<Option<Outcome>, Rejection> {
        match replies.option {
            OPT_ABORT => return Ok(Some(Outcome::Abort)),
            OPT_LIST | OPT_STRUCTURED_REPLY if !data.is_empty() => {
                return Err(Rejection(REP_ERR_INVALID, "this option takes no data"));
            }
            OPT_LIST => replies.put(REP_SERVER, &[&(self.name.len() as u32).to_be_bytes(), self.name.as_bytes()]),
            OPT_STRUCTURED_REPLY => self.session.structured = true,
            OPT_INFO | OPT_GO => self.info(data, replies)?,
            OPT_LIST_META_CONTEXT | OPT_SET_META_CONTEXT => self.meta_context(data, replies)?,
            _ => return Err(Rejection(REP_ERR_UNSUP, "this option is not supported")),
        }
        Ok((replies.option == OPT_GO).then_some(Outcome::Transmit(self.session)))
    }

    fn info(&self, mut data: Bytes, replies: &mut OptionReplies) -> Result<(), Rejection> {
        let name = take_string(&mut data)?;
        if usize::from(data.try_get_u16()?) * 2 != data.len() {
            return Err(MALFORMED);
        }
        self.require(&name)?;
        let (size, flags) = (self.export.size.to_be_bytes(), self.export.flags(self.session).to_be_bytes());
        replies.put(REP_INFO, &[&INFO_EXPORT.to_be_bytes(), &size, &flags]);
        // These are the protocol's default limits, so clients that ignore them are safe too.
        let limits = [1, 4096, PAYLOAD_BYTES_MAX].map(u32::to_be_bytes);
        replies.put(REP_INFO, &[&INFO_BLOCK_SIZE.to_be_bytes(), limits.as_flattened()]);
        if data.chunks(2).any(|wanted| wanted == INFO_NAME.to_be_bytes()) {
            replies.put(REP_INFO, &[&INFO_NAME.to_be_bytes(), self.name.as_bytes()]);
        }
        Ok(())
    }

    fn meta_context(&mut self, mut data: Bytes, replies: &mut OptionReplies) -> Result<(), Rejection> {
        let listing = replies.option == OPT_LIST_META_CONTEXT;
        if !listing {
            // Even a selection that fails replaces the one before it.
            self.session.allocation = false;
            if !self.session.structured {
                return Err(Rejection(REP_ERR_INVALID, "structured replies must be negotiated first"));
            }
        }
        let name = take_string(&mut data)?;
        let queries = data.try_get_u32()?;
        let mut matched = listing && queries == 0;
        for _ in 0..queries {
            let query = take_string(&mut data)?;
            matched |= query == ALLOCATION_CONTEXT || (listing && query == "base:");
        }
        if !data.is_empty() {
            return Err(MALFORMED);
        }
        self.require(&name)?;
        if matched {
            let id = if listing { 0 } else { ALLOCATION_CONTEXT_ID };
            replies.put(REP_META_CONTEXT, &[&id.to_be_bytes(), ALLOCATION_CONTEXT]);
            self.session.allocation |= !listing;
        }
        Ok(())
    }

    fn offers(&self, name: &[u8]) -> bool {
        name.is_empty() || name == self.name.as_bytes()
    }

    fn require(&self, name: &[u8]) -> Result<(), Rejection> {
        if self.offers(name) { Ok(()) } else { Err(Rejection(REP_ERR_UNKNOWN, "no export has that name")) }
    }
}

fn take_string(data: &mut Bytes) -> Result<Bytes, Rejection> {
    match data.try_get_u32()? as usize {
        length if length > data.len() => Err(MALFORMED),
        length if length > STRING_BYTES_MAX => Err(Rejection(REP_ERR_TOO_BIG, "a string is longer than 4096 bytes")),
        length => Ok(data.split_to(length)),
    }
}
