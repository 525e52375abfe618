//! The fixed newstyle handshake.

use bytes::{Buf, BufMut, Bytes, BytesMut};

use super::option::*;
use super::{Export, MetaContext, Session, Violation};
use crate::support::limits::{OPTION_BYTES_MAX, OPTIONS_MAX, OPTIONS_PER_LISTED_EXPORT, PAYLOAD_BYTES_MAX};

const OPTION_MAGIC: &[u8; 8] = b"IHAVEOPT";
const OPTION_HEADER_BYTES: usize = 16;

const FIXED_NEWSTYLE: u32 = 1 << 0;
const NO_ZEROES: u32 = 1 << 1;

const OPT_EXPORT_NAME: u32 = 1;
const OPT_ABORT: u32 = 2;
const OPT_LIST: u32 = 3;
const OPT_STARTTLS: u32 = 5;
const OPT_INFO: u32 = 6;
const OPT_GO: u32 = 7;
const OPT_STRUCTURED_REPLY: u32 = 8;
const OPT_LIST_META_CONTEXT: u32 = 9;
const OPT_SET_META_CONTEXT: u32 = 10;
const OPT_EXTENDED_HEADERS: u32 = 11;

const INFO_EXPORT: u16 = 0;
const INFO_NAME: u16 = 1;
const INFO_BLOCK_SIZE: u16 = 3;

/// What a handshake needs from the server to go on, or how it ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The exports' names, for [`Handshake::list`].
    List,
    /// The export with this name, for [`Handshake::offer`].
    Find(String),
    /// TLS, as soon as the output has been sent.
    StartTls,
    /// Requests follow, for the export that was found last.
    Transmit(Session),
    /// The client has sent ABORT.
    Abort,
}

/// An export as the handshake describes it.
#[derive(Clone, Debug)]
pub struct Offer {
    /// Its full name.
    pub name: String,
    /// Its shape.
    pub export: Export,
    /// The name of its dirty bitmap, if it has one.
    pub bitmap: Option<String>,
    /// Whether a client's other connections would share its cache.
    pub multi_conn: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum TlsState {
    Off,
    Required,
    On,
}

/// Why an option has no ACK yet.
enum Unanswered {
    Rejected(Rejection),
    /// It is answered again from its start, once the server has provided this.
    Needs(Outcome),
}

impl From<Rejection> for Unanswered {
    fn from(rejection: Rejection) -> Self {
        Self::Rejected(rejection)
    }
}

/// The server's side of one handshake.
pub struct Handshake {
    tls: TlsState,
    client_flags: Option<u32>,
    options_seen: usize,
    options_max: usize,
    /// An option that waits for the server.
    waiting: Option<(u32, Bytes)>,
    names: Option<Result<Vec<String>, String>>,
    /// The name that was last asked for, and the answer.
    found: Option<(String, Result<Offer, String>)>,
    /// The export that the session's contexts were selected for.
    selected_for: String,
    session: Session,
}

impl Handshake {
    /// Starts a handshake, and writes the greeting to `output`.
    pub fn new(requires_tls: bool, output: &mut BytesMut) -> Self {
        output.put_slice(b"NBDMAGIC");
        output.put_slice(OPTION_MAGIC);
        output.put_u16((FIXED_NEWSTYLE | NO_ZEROES) as u16);
        Self {
            tls: if requires_tls { TlsState::Required } else { TlsState::Off },
            client_flags: None,
            options_seen: 0,
            options_max: OPTIONS_MAX,
            waiting: None,
            names: None,
            found: None,
            selected_for: String::new(),
            session: Session::default(),
        }
    }

    /// The answer to [`Outcome::List`]. An error's text goes to the client.
    pub fn list(&mut self, names: Result<Vec<String>, String>) {
        self.names = Some(names);
    }

    /// The answer to [`Outcome::Find`].
    pub fn offer(&mut self, name: String, offer: Result<Offer, String>) {
        self.found = Some((name, offer));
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
        while let Some((option, data)) = self.next_option(input, output)? {
            let mut replies = OptionReplies { option, output };
            match self.answer(data.clone(), &mut replies) {
                Err(Unanswered::Needs(need)) => {
                    self.waiting = Some((option, data));
                    return Ok(Some(need));
                }
                Err(Unanswered::Rejected(Rejection(kind, _))) if option == OPT_EXPORT_NAME => {
                    return Err(Violation(if kind == REP_ERR_TLS_REQD { "no TLS" } else { "unknown export name" }));
                }
                Err(Unanswered::Rejected(rejection)) => replies.reject(rejection),
                Ok(outcome) if option == OPT_EXPORT_NAME => {
                    output.put_bytes(0, if client_flags & NO_ZEROES == 0 { 124 } else { 0 });
                    return Ok(outcome);
                }
                // Anybody on the way could have put those bytes there.
                Ok(Some(Outcome::StartTls)) if !input.is_empty() => return Err(Violation("plain text after STARTTLS")),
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

    fn next_option(&mut self, input: &mut BytesMut, output: &mut BytesMut) -> Result<Option<(u32, Bytes)>, Violation> {
        if self.waiting.is_some() {
            return Ok(self.waiting.take());
        }
        let Some(header) = input.get(..OPTION_HEADER_BYTES) else { return Ok(None) };
        let Some(mut fields) = header.strip_prefix(OPTION_MAGIC) else { return Err(Violation("bad option magic")) };
        let (option, length) = (fields.get_u32(), fields.get_u32());
        if length > OPTION_BYTES_MAX {
            if option != OPT_EXPORT_NAME {
                OptionReplies { option, output }.reject(rejection(REP_ERR_TOO_BIG, "the option is too long"));
            }
            return Err(Violation("an option is too long"));
        }
        if input.len() < OPTION_HEADER_BYTES + length as usize {
            return Ok(None);
        }
        self.options_seen += 1;
        if self.options_seen > self.options_max {
            return Err(Violation("too many options"));
        }
        input.advance(OPTION_HEADER_BYTES);
        Ok(Some((option, input.split_to(length as usize).freeze())))
    }

    /// Writes an option's replies except the last, which follows from the result.
    fn answer(&mut self, data: Bytes, replies: &mut OptionReplies) -> Result<Option<Outcome>, Unanswered> {
        let reject = |kind: u32, text: &'static str| Err(rejection(kind, text).into());
        match (replies.option, self.tls) {
            (OPT_ABORT, _) => return Ok(Some(Outcome::Abort)),
            (OPT_STARTTLS, TlsState::Off) => return reject(REP_ERR_UNSUP, "this server was started without TLS"),
            (OPT_STARTTLS, TlsState::On) => return reject(REP_ERR_INVALID, "TLS has begun already"),
            (OPT_STARTTLS, _) if data.is_empty() => {
                self.tls = TlsState::On;
                return Ok(Some(Outcome::StartTls));
            }
            (option, TlsState::Required) if option != OPT_STARTTLS => {
                return reject(REP_ERR_TLS_REQD, "this server requires TLS");
            }
            (OPT_STARTTLS | OPT_LIST | OPT_STRUCTURED_REPLY | OPT_EXTENDED_HEADERS, _) if !data.is_empty() => {
                return reject(REP_ERR_INVALID, "this option takes no data");
            }
            (OPT_LIST, _) => self.put_names(replies)?,
            (OPT_STRUCTURED_REPLY, _) if self.session.extended => {
                return reject(REP_ERR_EXT_HEADER_REQD, "extended headers were negotiated already");
            }
            (OPT_STRUCTURED_REPLY, _) => self.session.structured = true,
            (OPT_EXTENDED_HEADERS, _) => (self.session.structured, self.session.extended) = (true, true),
            (OPT_LIST_META_CONTEXT | OPT_SET_META_CONTEXT, _) => self.meta_context(data, replies)?,
            (OPT_INFO, _) => drop(self.info(data, replies)?),
            (OPT_GO, _) => return self.info(data, replies).map(|offer| Some(self.transmit(&offer))),
            (OPT_EXPORT_NAME, _) => {
                let offer = self.find(&data)?;
                replies.output.put_u64(offer.export.size);
                replies.output.put_u16(offer.export.flags(self.session, offer.multi_conn));
                return Ok(Some(self.transmit(&offer)));
            }
            _ => return reject(REP_ERR_UNSUP, "this option is not supported"),
        }
        Ok(None)
    }

    /// Contexts hold only for the export that they were selected for.
    fn transmit(&self, offer: &Offer) -> Outcome {
        let plain = Session { allocation: false, changes: false, ..self.session };
        Outcome::Transmit(if offer.name == self.selected_for { self.session } else { plain })
    }

    fn put_names(&mut self, replies: &mut OptionReplies) -> Result<(), Unanswered> {
        let names = self.names.take().ok_or(Unanswered::Needs(Outcome::List))?;
        let names = names.map_err(|text| Rejection(REP_ERR_UNKNOWN, text.into()))?;
        self.options_max =
            self.options_max.max(OPTIONS_MAX + OPTIONS_PER_LISTED_EXPORT * names.len().saturating_sub(1));
        names.iter().for_each(|name| replies.put(REP_SERVER, &[&(name.len() as u32).to_be_bytes(), name.as_bytes()]));
        Ok(())
    }

    fn find(&mut self, name: &[u8]) -> Result<Offer, Unanswered> {
        let name = str::from_utf8(name).map_err(|_| rejection(REP_ERR_UNKNOWN, "an export's name is UTF-8"))?;
        match self.found.take().filter(|(asked, _)| asked == name) {
            None => Err(Unanswered::Needs(Outcome::Find(name.into()))),
            Some((_, Err(text))) => Err(Rejection(REP_ERR_UNKNOWN, text.into()).into()),
            Some((name, Ok(offer))) => {
                self.found = Some((name, Ok(offer.clone())));
                Ok(offer)
            }
        }
    }

    fn info(&mut self, data: Bytes, replies: &mut OptionReplies) -> Result<Offer, Unanswered> {
        let (name, wanted) = parse_info(data)?;
        let offer = self.find(&name)?;
        let flags = offer.export.flags(self.session, offer.multi_conn);
        replies.put(REP_INFO, &[&INFO_EXPORT.to_be_bytes(), &offer.export.size.to_be_bytes(), &flags.to_be_bytes()]);
        // These are the protocol's default limits, so clients that ignore them are safe too.
        let limits = [1, 4096, PAYLOAD_BYTES_MAX].map(u32::to_be_bytes);
        replies.put(REP_INFO, &[&INFO_BLOCK_SIZE.to_be_bytes(), limits.as_flattened()]);
        if wanted.contains(&INFO_NAME) {
            replies.put(REP_INFO, &[&INFO_NAME.to_be_bytes(), offer.name.as_bytes()]);
        }
        Ok(offer)
    }

    fn meta_context(&mut self, data: Bytes, replies: &mut OptionReplies) -> Result<(), Unanswered> {
        let listing = replies.option == OPT_LIST_META_CONTEXT;
        if !listing {
            // Even a selection that fails replaces the one before it.
            (self.session.allocation, self.session.changes) = (false, false);
            if !self.session.structured {
                return Err(rejection(REP_ERR_INVALID, "structured replies must be negotiated first").into());
            }
        }
        let (name, queries) = parse_queries(data)?;
        let offer = self.find(&name)?;
        let mut put = |context: MetaContext, name: &str| {
            let is_prefix = |query: &[u8]| query.ends_with(b":") && name.as_bytes().starts_with(query);
            let matches = |query: &Bytes| query == name || (listing && is_prefix(query));
            let is_wanted = queries.iter().any(matches) || (listing && queries.is_empty());
            if is_wanted {
                let id = if listing { 0 } else { context as u32 };
                replies.put(REP_META_CONTEXT, &[&id.to_be_bytes(), name.as_bytes()]);
            }
            is_wanted
        };
        let allocation = put(MetaContext::Allocation, "base:allocation");
        let changes = offer.bitmap.is_some_and(|name| put(MetaContext::Changes, &format!("qemu:dirty-bitmap:{name}")));
        if !listing {
            (self.session, self.selected_for) = (Session { allocation, changes, ..self.session }, offer.name);
        }
        Ok(())
    }
}
