//! Combines the replies to the pieces of a request that is too large to hold whole.
//!
//! A connection runs such pieces one at a time and nothing beside them, so no other reply comes between theirs.

use crate::nbd::protocol::{Refusal, Reply};

/// What to do about a finished request.
pub(super) enum ReplyAction {
    Send(Reply),
    /// Send the reply, and skip the pieces that are left.
    SendAndSkip(Reply),
    /// Send nothing until a later piece has finished.
    Wait,
    /// A read has failed in the middle of a reply that is not in chunks, and the protocol has no other way to say so.
    Disconnect,
}

/// The state of a connection's split request, if it has one.
#[derive(Default)]
pub(super) struct SplitRequest(Option<CurrentPiece>);

/// The piece that is running, or has run last.
struct CurrentPiece {
    is_read: bool,
    may_fragment: bool,
    is_first: bool,
    /// The request's bytes after it.
    rest: usize,
    /// The first error of an earlier piece.
    failure: Option<Refusal>,
}

impl SplitRequest {
    /// Whether a request in pieces is unanswered.
    pub fn is_busy(&self) -> bool {
        self.0.is_some()
    }

    pub fn start(&mut self, is_read: bool, may_fragment: bool, rest: usize) {
        self.0 = Some(match self.0.take() {
            Some(earlier) => CurrentPiece { is_first: false, rest, ..earlier },
            None => CurrentPiece { is_read, may_fragment, is_first: true, rest, failure: None },
        });
    }

    pub fn finish(&mut self, reply: Reply) -> ReplyAction {
        let Some(mut piece) = self.0.take() else { return ReplyAction::Send(reply) };
        let action = match reply {
            Reply::Chunks { offset, data, .. } => {
                ReplyAction::Send(Reply::Chunks { offset, data, is_last: piece.rest == 0 })
            }
            Reply::Data { offset, data, .. } if piece.is_first => {
                ReplyAction::Send(Reply::Data { offset, data, rest: piece.rest })
            }
            Reply::Data { data, .. } => ReplyAction::Send(Reply::Tail(data)),
            _ if piece.is_read && (piece.is_first || piece.may_fragment) => return ReplyAction::SendAndSkip(reply),
            _ if piece.is_read => return ReplyAction::Disconnect,
            _ if piece.rest == 0 => ReplyAction::Send(piece.failure.map_or(reply, Reply::Refused)),
            Reply::Refused(refusal) => {
                piece.failure.get_or_insert(refusal);
                ReplyAction::Wait
            }
            _ => ReplyAction::Wait,
        };
        self.0 = (piece.rest > 0).then_some(piece);
        action
    }
}
