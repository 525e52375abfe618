//! Makes one reply of those to the pieces of a request that is too large to hold whole.
//!
//! A connection runs such pieces one at a time and nothing beside them, so their replies are neighbours.

use crate::nbd::protocol::{Refusal, Reply};

/// What to do about a finished request.
pub(super) enum Step {
    Send(Reply),
    /// Send it, and skip the pieces that are left.
    Abandon(Reply),
    /// The next piece will tell.
    Wait,
    /// A read has failed in the middle of a reply that is not in chunks, and the protocol has no other way to say so.
    HangUp,
}

#[derive(Default)]
pub(super) struct Relay(Option<Piece>);

/// The one that runs, or has run last.
struct Piece {
    is_read: bool,
    may_fragment: bool,
    is_first: bool,
    /// The request's bytes after it.
    rest: usize,
    /// Of an earlier piece.
    failure: Option<Refusal>,
}

impl Relay {
    /// Whether a request in pieces is unanswered.
    pub fn is_busy(&self) -> bool {
        self.0.is_some()
    }

    pub fn start(&mut self, is_read: bool, may_fragment: bool, rest: usize) {
        self.0 = Some(match self.0.take() {
            Some(earlier) => Piece { is_first: false, rest, ..earlier },
            None => Piece { is_read, may_fragment, is_first: true, rest, failure: None },
        });
    }

    pub fn finish(&mut self, reply: Reply) -> Step {
        let Some(mut piece) = self.0.take() else { return Step::Send(reply) };
        let step = match reply {
            Reply::Data(offset, data) if piece.may_fragment && piece.rest > 0 => {
                Step::Send(Reply::Fragment(offset, data))
            }
            Reply::Data(..) if piece.may_fragment => Step::Send(reply),
            Reply::Data(offset, data) if piece.is_first => Step::Send(Reply::Head { offset, data, rest: piece.rest }),
            Reply::Data(_, data) => Step::Send(Reply::Tail(data)),
            _ if piece.is_read && (piece.is_first || piece.may_fragment) => return Step::Abandon(reply),
            _ if piece.is_read => return Step::HangUp,
            _ if piece.rest == 0 => Step::Send(piece.failure.map_or(reply, Reply::Refused)),
            Reply::Refused(refusal) => {
                piece.failure.get_or_insert(refusal);
                Step::Wait
            }
            _ => Step::Wait,
        };
        self.0 = (piece.rest > 0).then_some(piece);
        step
    }
}
