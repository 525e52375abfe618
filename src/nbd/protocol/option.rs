//! The data of the handshake's options, and their replies.

use std::borrow::Cow;

use bytes::{Buf, BufMut, Bytes, BytesMut, TryGetError};

const REPLY_MAGIC: u64 = 0x0003_e889_0455_65a9;
const STRING_BYTES_MAX: usize = 4096;

pub const REP_ACK: u32 = 1;
pub const REP_SERVER: u32 = 2;
pub const REP_INFO: u32 = 3;
pub const REP_META_CONTEXT: u32 = 4;
pub const REP_ERR_UNSUP: u32 = 1 << 31 | 1;
pub const REP_ERR_INVALID: u32 = 1 << 31 | 3;
pub const REP_ERR_TLS_REQD: u32 = 1 << 31 | 5;
pub const REP_ERR_UNKNOWN: u32 = 1 << 31 | 6;
pub const REP_ERR_TOO_BIG: u32 = 1 << 31 | 9;
pub const REP_ERR_EXT_HEADER_REQD: u32 = 1 << 31 | 10;

/// An option's error reply and its text. The handshake goes on after it.
pub struct Rejection(pub u32, pub Cow<'static, str>);

pub const fn rejection(kind: u32, text: &'static str) -> Rejection {
    Rejection(kind, Cow::Borrowed(text))
}

const MALFORMED: Rejection = rejection(REP_ERR_INVALID, "the option's lengths do not add up");

impl From<TryGetError> for Rejection {
    fn from(_: TryGetError) -> Self {
        MALFORMED
    }
}

/// Writes the replies to one option.
pub struct OptionReplies<'a> {
    pub option: u32,
    pub output: &'a mut BytesMut,
}

impl OptionReplies<'_> {
    pub fn put(&mut self, kind: u32, parts: &[&[u8]]) {
        let body = parts.concat();
        self.output.put_u64(REPLY_MAGIC);
        self.output.put_u32(self.option);
        self.output.put_u32(kind);
        self.output.put_u32(body.len() as u32);
        self.output.put_slice(&body);
    }

    pub fn reject(&mut self, Rejection(kind, text): Rejection) {
        let end = (0..=text.len().min(STRING_BYTES_MAX)).rfind(|end| text.is_char_boundary(*end)).unwrap_or(0);
        self.put(kind, &[&text.as_bytes()[..end]]);
    }
}

/// The data of INFO and GO: the export's name, and what else is wanted.
pub fn parse_info(mut data: Bytes) -> Result<(Bytes, Vec<u16>), Rejection> {
    let name = take_string(&mut data)?;
    let wanted = (0..data.try_get_u16()?).map(|_| data.try_get_u16()).collect::<Result<_, _>>()?;
    if data.is_empty() { Ok((name, wanted)) } else { Err(MALFORMED) }
}

/// The data of LIST_META_CONTEXT and SET_META_CONTEXT: the export's name, and the queries.
pub fn parse_queries(mut data: Bytes) -> Result<(Bytes, Vec<Bytes>), Rejection> {
    let name = take_string(&mut data)?;
    let queries = (0..data.try_get_u32()?).map(|_| take_string(&mut data)).collect::<Result<_, _>>()?;
    if data.is_empty() { Ok((name, queries)) } else { Err(MALFORMED) }
}

fn take_string(data: &mut Bytes) -> Result<Bytes, Rejection> {
    match data.try_get_u32()? as usize {
        length if length > data.len() => Err(MALFORMED),
        length if length > STRING_BYTES_MAX => Err(rejection(REP_ERR_TOO_BIG, "a string is longer than 4096 bytes")),
        length => Ok(data.split_to(length)),
    }
}
