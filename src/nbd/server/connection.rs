//! One client: its handshake, then its requests, served out of order.

use std::future::poll_fn;
use std::io::ErrorKind;
use std::os::fd::{AsFd, AsRawFd};
use std::pin::pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{BufMut, BytesMut};
use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{UnixAddr, getsockname, setsockopt, sockopt};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tracing::{debug, warn};

use super::budget::{Budget, Share};
use super::outbox::Outbox;
use super::pool::Claim;
use super::relay::{Relay, Step};
use super::terms::Terms;
use crate::disk::{Clear, Disk};
use crate::nbd::protocol::{
    Code, Command, Decoder, Export, Frame, Handshake, Outcome, Refusal, Reply, Request, Session,
};
use crate::support::error::{Error, Kind, Result};
use crate::support::limits::{CONNECTION_REQUESTS_MAX, KIB, MIB};

/// How long a client that has stopped reading can hold up our exit, once its requests are done.
const LAST_REPLIES_TIME_MAX: Duration = Duration::from_secs(5);
/// What a connection, or a request on its way through all layers, is taken to need beside its payload.
const BOOKKEEPING_BYTES: u64 = 8 * KIB;

/// Lets a Unix socket hold a large reply whole, which spares both sides many wake-ups.
pub fn widen_socket(socket: &impl AsFd) {
    const BYTES: usize = 4 << 20;
    // Only root may exceed `net.core.wmem_max`. Any size works, so failure is no error.
    let _ = setsockopt(socket, sockopt::SndBufForce, &BYTES).or_else(|_| setsockopt(socket, sockopt::SndBuf, &BYTES));
}

/// Whether the peer has closed its end, even if some of what it sent is still unread.
pub fn has_hung_up(socket: &impl AsFd) -> bool {
    let mut polled = [PollFd::new(socket.as_fd(), PollFlags::from_bits_retain(nix::libc::POLLRDHUP))];
    poll(&mut polled, PollTimeout::ZERO) == Ok(1)
}

/// Whether the peer can no longer be waiting for replies. TCP does not tell that from one that has only finished sending.
pub(super) fn has_gone(socket: &impl AsFd) -> bool {
    if getsockname::<UnixAddr>(socket.as_fd().as_raw_fd()).is_err() {
        return has_hung_up(socket);
    }
    poll(&mut [PollFd::new(socket.as_fd(), PollFlags::empty())], PollTimeout::ZERO) == Ok(1)
}

fn export(disk: &dyn Disk) -> Export {
    let geometry = disk.geometry();
    Export { size: geometry.size, read_only: geometry.read_only }
}

/// Shakes hands. `None` means that the client left. What it sent after the handshake stays in `input`.
pub async fn negotiate(
    socket: &mut (impl AsyncRead + AsyncWrite + Unpin),
    input: &mut BytesMut,
    name: &str,
    disk: &dyn Disk,
) -> Result<Option<Session>> {
    let mut output = BytesMut::new();
    let mut handshake = Handshake::new(name, export(disk), &mut output);
    loop {
        let outcome = handshake.advance(input, &mut output);
        let sent = socket.write_all_buf(&mut output).await;
        match outcome.map_err(|violation| Error::new(Kind::Invalid, violation))? {
            Some(Outcome::Transmit(session)) => return Ok(sent.is_ok().then_some(session)),
            None if matches!(socket.read_buf(input).await, Ok(1..)) => {}
            _ => return Ok(None),
        }
    }
}

/// How to stop reading.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Halt {
    /// At once.
    Now,
    /// After the request that has begun to arrive, which only the kernel can be trusted to finish.
    BetweenRequests,
    /// At once, and the socket is closed with no more replies, since the client has hung up.
    Abandon,
}

/// How a connection has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CloseReason {
    /// It has halted between requests and answered all, so that another server can go on with the socket.
    Halted,
    /// The client has sent DISC.
    Goodbye,
    /// In any other way.
    Broken,
}

/// Serves requests until the client leaves or `stop` ends. What has been started on the disk always runs to its end,
/// but no further piece of a long request is begun.
///
/// Input that had to wait for room is dropped if the connection `is_superseded` by then: its old writes must not land
/// on top of those that the client has sent since, on another.
pub async fn transmit(
    socket: impl AsyncRead + AsyncWrite + Unpin,
    input: BytesMut,
    session: Session,
    disk: &dyn Disk,
    budget: &Budget,
    stop: impl Future<Output = Halt>,
    is_superseded: &dyn Fn() -> bool,
) -> CloseReason {
    match transmit_or_abandon(socket, input, session, disk, budget, stop, is_superseded).await {
        Ok(close_reason) => close_reason,
        Err((_, requests)) => requests.map(|()| CloseReason::Broken).await,
    }
}

/// The same, but after [`Halt::Abandon`] it closes the socket and returns. The caller must then wait for the requests
/// that are still running, and is told how many bytes they hold.
pub(super) async fn transmit_or_abandon<'a>(
    socket: impl AsyncRead + AsyncWrite + Unpin,
    input: BytesMut,
    session: Session,
    disk: &'a dyn Disk,
    budget: &'a Budget,
    stop: impl Future<Output = Halt>,
    is_superseded: &'a dyn Fn() -> bool,
) -> Result<CloseReason, (u64, LocalBoxFuture<'a, ()>)> {
    let mut connection = Connection {
        socket,
        disk,
        session,
        decoder: Decoder::new(session).cutting_above(budget.terms.whole),
        relay: Relay::default(),
        input,
        input_bytes: 0,
        running: FuturesUnordered::new(),
        running_bytes: 0,
        pins_input: false,
        outbox: Outbox::default(),
        terms: budget.terms,
        share: budget.share(),
        claim: Claim::new(budget),
        reading: true,
        halting: false,
        close_reason: CloseReason::Broken,
        unheard: false,
        backed_up: false,
        is_superseded,
    };
    let mut stop = pin!(stop.fuse());
    let is_abandoned = poll_fn(|cx| {
        match stop.as_mut().poll(cx) {
            Poll::Ready(Halt::Now) => connection.reading = false,
            Poll::Ready(Halt::BetweenRequests) => connection.halting = true,
            Poll::Ready(Halt::Abandon) => return Poll::Ready(true),
            Poll::Pending => {}
        }
        connection.poll(cx, |request| execute(disk, request, budget.terms)).map(|()| false)
    })
    .await;
    if is_abandoned {
        return Err(connection.abandon());
    }
    let Connection { mut socket, mut outbox, close_reason, unheard, .. } = connection;
    let sent = tokio::time::timeout(LAST_REPLIES_TIME_MAX, poll_fn(|cx| outbox.poll_send(&mut socket, cx))).await;
    Ok(match close_reason {
        CloseReason::Halted if unheard || !matches!(sent, Ok(Ok(()))) => CloseReason::Broken,
        close_reason => close_reason,
    })
}

/// A finished request: its cookie, the bytes that were set aside for it, and its reply.
type Finished = (u64, u64, Reply);

/// Why no more requests could be started.
enum Intake {
    /// No other has arrived whole.
    Empty,
    /// The connection has as many as it may.
    Full,
    /// The next one waits for the pool, or for those that run. Either may end when these two figures change.
    Queued { owed: u64, running: usize },
}

struct Connection<'a, S, F> {
    socket: S,
    disk: &'a dyn Disk,
    session: Session,
    decoder: Decoder,
    relay: Relay,
    input: BytesMut,
    /// The size of its allocation.
    input_bytes: usize,
    running: FuturesUnordered<F>,
    running_bytes: u64,
    /// A write may be running, which keeps the whole input buffer.
    pins_input: bool,
    outbox: Outbox,
    terms: Terms,
    share: Share<'a>,
    claim: Claim<'a>,
    reading: bool,
    /// Only the request that has begun is still read.
    halting: bool,
    close_reason: CloseReason,
    /// A reply could not be sent. No more requests are started, and input is read only to find DISC in it.
    unheard: bool,
    /// Input has been left waiting for lack of room.
    backed_up: bool,
    is_superseded: &'a dyn Fn() -> bool,
}

impl<'a, S: AsyncRead + AsyncWrite + Unpin, F: Future<Output = Finished> + 'a> Connection<'a, S, F> {
    /// Drops all but the running requests. Gives the bytes that they hold, and the future that runs them to their end.
    fn abandon(self) -> (u64, LocalBoxFuture<'a, ()>) {
        let Self { mut running, mut running_bytes, mut share, mut claim, .. } = self;
        let pinned = if self.pins_input { self.terms.private.max(self.input_bytes as u64) } else { 0 };
        let bytes = running_bytes.max(pinned) + (running.len() as u64 + 1) * BOOKKEEPING_BYTES;
        claim.withdraw();
        let requests = async move {
            loop {
                share.set(running_bytes.max(pinned));
                claim.shrink_to(running_bytes);
                let Some((_, bytes, _)) = running.next().await else { break };
                running_bytes -= bytes;
            }
        };
        (bytes, requests.boxed_local())
    }

    /// Moves requests along as far as they go. It is ready when none is left and no more will come.
    fn poll(&mut self, cx: &mut Context<'_>, start: impl Fn(Request) -> F) -> Poll<()> {
        loop {
            let intake = self.admit(cx, &start);
            self.share.set(self.held_bytes());
            while let Poll::Ready(Some((cookie, bytes, reply))) = self.running.poll_next_unpin(cx) {
                self.running_bytes -= bytes;
                self.answer(cookie, reply);
            }
            self.send(cx);
            self.trim_input();
            self.share.set(self.held_bytes());
            self.claim.shrink_to(self.owed_bytes());
            let is_clients_turn = self.outbox.bytes() > 0 || self.decoder.gathering().is_some();
            if self.reading && is_clients_turn && self.claim.poll_stalled(cx).is_ready() {
                warn!("dropping a client that has stalled, and holds memory which another waits for");
                self.reading = false;
            }
            if !self.reading {
                self.claim.withdraw();
                return if self.running.is_empty() { Poll::Ready(()) } else { Poll::Pending };
            }
            match intake {
                Intake::Queued { owed, running } if (owed, running) == (self.owed_bytes(), self.running.len()) => {
                    return Poll::Pending;
                }
                _ if !self.has_room() => return Poll::Pending,
                Intake::Queued { .. } | Intake::Full => {}
                Intake::Empty => ready!(self.poll_input(cx)),
            }
        }
    }

    fn answer(&mut self, cookie: u64, reply: Reply) {
        match self.relay.finish(reply) {
            Step::Send(reply) => self.outbox.push(cookie, reply, self.session),
            Step::Abandon(reply) => {
                self.decoder.skip_pieces();
                self.outbox.push(cookie, reply, self.session);
            }
            Step::Wait => {}
            Step::HangUp => {
                warn!("dropping a client, since a long read has failed after its reply had begun");
                self.reading = false;
            }
        }
    }

    fn send(&mut self, cx: &mut Context<'_>) {
        let unsent = self.outbox.bytes();
        if let Poll::Ready(Err(error)) = self.outbox.poll_send(&mut self.socket, cx) {
            debug!("cannot answer a client: {error}");
            self.outbox = Outbox::default();
            self.unheard = true;
            // The kernel closes its end right after DISC, whatever is unanswered.
            self.reading &= error.kind() == ErrorKind::BrokenPipe;
        }
        self.claim.has_moved |= self.outbox.bytes() < unsent;
    }

    /// What the requests that have been let in still need.
    fn owed_bytes(&self) -> u64 {
        self.running_bytes + self.outbox.held_bytes() + self.decoder.gathering().unwrap_or(0) as u64
    }

    fn held_bytes(&self) -> u64 {
        // Writes that are running lie in the input buffer, or in an earlier one.
        self.owed_bytes().max(self.input_bytes as u64 + self.outbox.held_bytes())
    }

    fn has_room(&self) -> bool {
        self.decoder.gathering().is_some()
            || (self.running.len() + self.outbox.payloads() < CONNECTION_REQUESTS_MAX
                && self.share.has_room(self.owed_bytes()))
    }

    /// Starts the requests that have arrived, while there is room.
    fn admit(&mut self, cx: &mut Context<'_>, start: impl Fn(Request) -> F) -> Intake {
        let export = export(self.disk);
        while self.reading && self.has_room() {
            let next = self.decoder.peek(&self.input, export);
            let bytes = next.as_ref().map_or(0, |next| weight(&next.command, self.terms) + next.payload_bytes as u64);
            let is_read = next.as_ref().is_some_and(|next| matches!(next.command, Command::Read(_)));
            let (owed, running) = (self.owed_bytes(), self.running.len());
            let must_run_alone = self.relay.is_busy()
                || next.is_some_and(|next| next.is_piece || (bytes > 0 && owed + bytes > self.terms.pool));
            let is_blocked = must_run_alone && running > 0;
            if is_blocked {
                self.claim.withdraw();
            }
            if is_blocked || self.claim.poll_take(cx, owed, bytes).is_pending() {
                self.backed_up = true;
                return Intake::Queued { owed, running };
            }
            if !is_read && std::mem::take(&mut self.backed_up) && (self.is_superseded)() {
                warn!("dropping the unread requests of a client that has gone");
                self.reading = false;
                break;
            }
            match self.decoder.decode(&mut self.input, export) {
                Ok(None) => return Intake::Empty,
                Ok(Some(Frame::Request(_) | Frame::Piece { .. })) if self.unheard => {}
                Ok(Some(Frame::Request(request))) => self.run(request, &start),
                Ok(Some(Frame::Piece { request, rest, may_fragment })) => {
                    self.relay.start(is_read, may_fragment, rest);
                    self.run(request, &start);
                }
                Ok(Some(Frame::Disconnect)) => (self.reading, self.close_reason) = (false, CloseReason::Goodbye),
                Err(violation) => {
                    warn!("dropping a client: {violation}");
                    self.reading = false;
                }
            }
        }
        self.backed_up = true;
        self.claim.withdraw();
        Intake::Full
    }

    fn run(&mut self, request: Request, start: impl Fn(Request) -> F) {
        self.running_bytes += request.command.as_ref().map_or(0, |command| weight(command, self.terms));
        self.pins_input &= !self.running.is_empty();
        self.pins_input |= matches!(request.command, Ok(Command::Write(..)));
        self.running.push(start(request));
    }

    /// Lets go of an input buffer that has grown larger than it needs to be, or than other connections leave room for.
    fn trim_input(&mut self) {
        let Terms { usual, private, .. } = self.terms;
        let kept_max = if self.share.others() > usual / 3 { private } else { usual * 5 / 12 } as usize;
        let needed = self.decoder.bytes_needed().max(self.input.len());
        if self.input_bytes > kept_max.max(2 * needed) {
            self.input = BytesMut::from(&self.input[..]);
            self.input_bytes = self.input.capacity();
        }
    }

    fn poll_input(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let missing = self.decoder.bytes_needed().saturating_sub(self.input.len());
        let (spare, least) = (self.input.capacity() - self.input.len(), self.terms.private as usize);
        // Starting over at the buffer's front keeps it in the processor's cache, and is free when nothing uses it.
        if !(self.input.is_empty() && self.input.try_reclaim(least)) && spare < missing {
            self.input.reserve(least.max(missing + 4096));
            self.input_bytes = self.input.capacity();
            self.share.set(self.held_bytes());
        }
        let wanted = if self.halting { self.decoder.bytes_to_boundary(self.input.len()) } else { usize::MAX };
        if wanted == 0 {
            (self.reading, self.close_reason) = (false, CloseReason::Halted);
            return Poll::Ready(());
        }
        let read = ready!(pin!(self.socket.read_buf(&mut (&mut self.input).limit(wanted))).poll(cx));
        self.reading = matches!(read, Ok(1..));
        self.claim.has_moved = true;
        Poll::Ready(())
    }
}

/// The memory that a request needs while it runs.
fn weight(command: &Command, terms: Terms) -> u64 {
    let least = terms.private.min(terms.usual / 64);
    match command {
        Command::Read(range) => range.end - range.start,
        Command::Write(extent, _) => extent.data.len() as u64,
        // It reads a mebibyte at a time.
        Command::Prefetch(range) => (range.end - range.start).clamp(least, MIB),
        // These have no payload, but may keep many operations in flight below.
        Command::Clear(..) | Command::Status { .. } => least,
        Command::Flush => 0,
    }
}

async fn execute(disk: &dyn Disk, request: Request, terms: Terms) -> Finished {
    let (cookie, bytes) = (request.cookie, request.command.as_ref().map_or(0, |command| weight(command, terms)));
    let result = match request.command {
        Err(refusal) => Ok(Reply::Refused(refusal)),
        Ok(Command::Read(range)) => disk.read(range.clone()).await.map(|data| Reply::Data(range.start, data)),
        Ok(Command::Write(extent, durability)) => disk.write(vec![extent], durability).await.map(|()| Reply::Done),
        Ok(Command::Clear(range, how, durability)) => match disk.clear(range, how, durability).await {
            Err(error) if how == Clear::FastZero && error.kind() == Kind::Unsupported => {
                Ok(Reply::Refused(Refusal { code: Code::NotSupported, text: "zeros are no faster than a write here" }))
            }
            cleared => cleared.map(|()| Reply::Done),
        },
        Ok(Command::Flush) => disk.flush().await.map(|()| Reply::Done),
        Ok(Command::Prefetch(range)) => disk.prefetch(range).await.map(|()| Reply::Done),
        Ok(Command::Status { range, one }) => disk.allocation(range).await.map(|mut runs| {
            runs.truncate(if one { 1 } else { runs.len() });
            Reply::Status(runs)
        }),
    };
    (cookie, bytes, result.unwrap_or_else(|error| Reply::Refused(error.into())))
}
