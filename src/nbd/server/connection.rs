//! The state of one connection in the transmission phase.
//!
//! Each poll starts the requests that have arrived, as far as memory allows, then queues the replies of those that have
//! finished, sends, and reads more input. Requests run concurrently and are answered in any order.

use std::future::poll_fn;
use std::io::ErrorKind;
use std::pin::pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{BufMut, BytesMut};
use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::time::timeout;
use tracing::{debug, warn};

use super::budget::{Budget, BudgetShare};
use super::busy_poll::BusyPoll;
use super::execute::{Finished, memory_needed};
use super::exports::export;
use super::memory_limits::MemoryLimits;
use super::reservation::Reservation;
use super::send_queue::SendQueue;
use super::split_request::{ReplyAction, SplitRequest};
use super::stop::CloseReason;
use crate::disk::Disk;
use crate::nbd::protocol::{Command, Decoder, Frame, Reply, ReplyTo, Request, Session};
use crate::support::limits::{CONNECTION_REQUESTS_MAX, KIB};

/// How long a client that has stopped reading can hold up our exit, once its requests are done.
const LAST_REPLIES_TIME_MAX: Duration = Duration::from_secs(5);
/// An estimate of the memory that a connection or a running request needs beside its payload.
const BOOKKEEPING_BYTES: u64 = 8 * KIB;

/// Why no more requests could be started.
enum AdmitStatus {
    /// No further request has arrived completely.
    Empty,
    /// The connection is at its limit of requests or memory.
    Full,
    /// The next request waits for the pool, or for the running ones. It is tried again when these two figures change.
    Queued { in_flight: u64, running: usize },
}

/// One client on the socket `S`. `F` is the future that runs a request.
pub(super) struct Connection<'a, S, F> {
    socket: S,
    disk: &'a dyn Disk,
    session: Session,
    decoder: Decoder,
    split_request: SplitRequest,
    input: BytesMut,
    /// The size of the input buffer's allocation.
    input_bytes: usize,
    running: FuturesUnordered<F>,
    running_bytes: u64,
    /// A write may be running, which keeps the whole input buffer allocated.
    pins_input: bool,
    send_queue: SendQueue,
    limits: MemoryLimits,
    share: BudgetShare<'a>,
    reservation: Reservation<'a>,
    busy_poll: BusyPoll,
    /// Requests that were started since the input last ran out.
    started: usize,
    reading: bool,
    /// Only the request that has begun is still read.
    stopping: bool,
    close_reason: CloseReason,
    /// A reply could not be sent. No more requests are started, and input is read only to find DISC in it.
    send_failed: bool,
    /// Input has been left waiting for lack of memory.
    input_delayed: bool,
    is_superseded: &'a dyn Fn() -> bool,
}

impl<'a, S: AsyncRead + AsyncWrite + Unpin, F: Future<Output = Finished> + 'a> Connection<'a, S, F> {
    pub fn new(
        socket: S,
        input: BytesMut,
        session: Session,
        disk: &'a dyn Disk,
        budget: &'a Budget,
        is_superseded: &'a dyn Fn() -> bool,
    ) -> Self {
        Self {
            socket,
            disk,
            session,
            decoder: Decoder::new(session).cutting_above(budget.limits.unsplit_max),
            split_request: SplitRequest::default(),
            input,
            input_bytes: 0,
            running: FuturesUnordered::new(),
            running_bytes: 0,
            pins_input: false,
            send_queue: SendQueue::default(),
            limits: budget.limits,
            share: budget.share(),
            reservation: Reservation::new(budget),
            busy_poll: BusyPoll::default(),
            started: 0,
            reading: true,
            stopping: false,
            close_reason: CloseReason::Broken,
            send_failed: false,
            input_delayed: false,
            is_superseded,
        }
    }

    /// Reads no more input.
    pub fn stop_now(&mut self) {
        self.reading = false;
    }

    /// Reads only the rest of the request that has begun to arrive.
    pub fn stop_between_requests(&mut self) {
        self.stopping = true;
    }

    /// Sends the replies that are still queued once `poll` is ready, and returns how the connection has ended.
    pub async fn send_last_replies(&mut self) -> CloseReason {
        let sent = timeout(LAST_REPLIES_TIME_MAX, poll_fn(|cx| self.send_queue.poll_send(&mut self.socket, cx))).await;
        match self.close_reason {
            CloseReason::Stopped if self.send_failed || !matches!(sent, Ok(Ok(()))) => CloseReason::Broken,
            close_reason => close_reason,
        }
    }

    /// Drops all but the running requests. Returns the bytes that they hold, and the future that runs them to their
    /// end.
    pub fn abandon(self) -> (u64, LocalBoxFuture<'a, ()>) {
        let Self { mut running, mut running_bytes, mut share, mut reservation, .. } = self;
        let pinned = if self.pins_input { self.limits.private.max(self.input_bytes as u64) } else { 0 };
        let bytes = running_bytes.max(pinned) + (running.len() as u64 + 1) * BOOKKEEPING_BYTES;
        reservation.cancel_wait();
        let requests = async move {
            loop {
                share.set(running_bytes.max(pinned), running_bytes);
                reservation.shrink_to(running_bytes);
                let Some((_, bytes, _)) = running.next().await else { break };
                running_bytes -= bytes;
            }
        };
        (bytes, requests.boxed_local())
    }

    /// Moves requests along as far as they go. It is ready when none is left and no more will come.
    pub fn poll(&mut self, cx: &mut Context<'_>, start: impl Fn(Request) -> F) -> Poll<()> {
        loop {
            let status = self.admit(cx, &start);
            self.update_share();
            while let Poll::Ready(Some((to, bytes, reply))) = self.running.poll_next_unpin(cx) {
                self.running_bytes -= bytes;
                self.answer(to, reply);
            }
            self.send(cx);
            self.trim_input();
            self.update_share();
            self.reservation.shrink_to(self.in_flight_bytes());
            let waits_for_client = self.send_queue.bytes() > 0 || self.decoder.pending_payload().is_some();
            if self.reading && waits_for_client && self.reservation.poll_stalled(cx).is_ready() {
                warn!("dropping a client that has stalled, and holds memory which another waits for");
                self.reading = false;
            }
            if !self.reading {
                self.reservation.cancel_wait();
                return if self.running.is_empty() { Poll::Ready(()) } else { Poll::Pending };
            }
            match status {
                AdmitStatus::Queued { in_flight, running }
                    if (in_flight, running) == (self.in_flight_bytes(), self.running.len()) =>
                {
                    return Poll::Pending;
                }
                _ if !self.has_room() => return Poll::Pending,
                AdmitStatus::Queued { .. } | AdmitStatus::Full => {}
                AdmitStatus::Empty if self.poll_input(cx).is_ready() => {}
                AdmitStatus::Empty => {
                    let all_answered = self.running.is_empty() && self.send_queue.bytes() == 0;
                    self.busy_poll.wait(cx, std::mem::take(&mut self.started), all_answered);
                    return Poll::Pending;
                }
            }
        }
    }

    fn answer(&mut self, to: ReplyTo, reply: Reply) {
        match self.split_request.finish(reply) {
            ReplyAction::Send(reply) => self.send_queue.push(to, reply, self.session),
            ReplyAction::SendAndSkip(reply) => {
                self.decoder.skip_pieces();
                self.send_queue.push(to, reply, self.session);
            }
            ReplyAction::Wait => {}
            ReplyAction::Disconnect => {
                warn!("dropping a client, since a long read has failed after its reply had begun");
                self.reading = false;
            }
        }
    }

    fn send(&mut self, cx: &mut Context<'_>) {
        let unsent = self.send_queue.bytes();
        if let Poll::Ready(Err(error)) = self.send_queue.poll_send(&mut self.socket, cx) {
            debug!("cannot answer a client: {error}");
            self.send_queue = SendQueue::default();
            self.send_failed = true;
            // The kernel closes its end right after DISC, whatever is unanswered.
            self.reading &= error.kind() == ErrorKind::BrokenPipe;
        }
        self.reservation.made_progress |= self.send_queue.bytes() < unsent;
    }

    /// The memory for the admitted requests: those that are arriving, running or being answered.
    fn in_flight_bytes(&self) -> u64 {
        self.running_bytes + self.send_queue.held_bytes() + self.decoder.pending_payload().unwrap_or(0) as u64
    }

    fn update_share(&mut self) {
        let in_flight = self.in_flight_bytes();
        // Writes that are running lie in the input buffer, or in an earlier one.
        self.share.set(in_flight.max(self.input_bytes as u64 + self.send_queue.held_bytes()), in_flight);
    }

    fn has_room(&self) -> bool {
        self.decoder.pending_payload().is_some()
            || (self.running.len() + self.send_queue.payloads() < CONNECTION_REQUESTS_MAX
                && self.share.has_room(self.in_flight_bytes()))
    }

    /// Starts the requests that have arrived, while there is room.
    fn admit(&mut self, cx: &mut Context<'_>, start: impl Fn(Request) -> F) -> AdmitStatus {
        let export = export(self.disk);
        while self.reading && self.has_room() {
            let next = self.decoder.peek(&self.input, export);
            let bytes =
                next.as_ref().map_or(0, |next| memory_needed(&next.command, self.limits) + next.payload_bytes as u64);
            let is_read = next.as_ref().is_some_and(|next| matches!(next.command, Command::Read(_)));
            let (in_flight, running) = (self.in_flight_bytes(), self.running.len());
            let must_run_alone = self.split_request.is_busy()
                || next.is_some_and(|next| next.is_piece || (bytes > 0 && in_flight + bytes > self.limits.pool));
            let is_blocked = must_run_alone && running > 0;
            if is_blocked {
                self.reservation.cancel_wait();
            }
            if is_blocked || self.reservation.poll_take(cx, in_flight, bytes).is_pending() {
                self.input_delayed = true;
                return AdmitStatus::Queued { in_flight, running };
            }
            if !is_read && std::mem::take(&mut self.input_delayed) && (self.is_superseded)() {
                warn!("dropping the unread requests of a client that has gone");
                self.reading = false;
                break;
            }
            match self.decoder.decode(&mut self.input, export) {
                Ok(None) => return AdmitStatus::Empty,
                Ok(Some(Frame::Request(_) | Frame::Piece { .. })) if self.send_failed => {}
                Ok(Some(Frame::Request(request))) => self.run(request, &start),
                Ok(Some(Frame::Piece { request, rest })) => {
                    self.split_request.start(is_read, request.may_fragment, rest);
                    self.run(request, &start);
                }
                Ok(Some(Frame::Disconnect)) => (self.reading, self.close_reason) = (false, CloseReason::Disconnected),
                Err(violation) => {
                    warn!("dropping a client: {violation}");
                    self.reading = false;
                }
            }
        }
        self.input_delayed = true;
        self.reservation.cancel_wait();
        AdmitStatus::Full
    }

    fn run(&mut self, request: Request, start: impl Fn(Request) -> F) {
        self.running_bytes += request.command.as_ref().map_or(0, |command| memory_needed(command, self.limits));
        self.pins_input &= !self.running.is_empty();
        self.pins_input |= matches!(request.command, Ok(Command::Write(..)));
        self.running.push(start(request));
        self.started += 1;
    }

    /// Frees an input buffer that has grown larger than it needs to be, or than other connections leave room for.
    fn trim_input(&mut self) {
        let MemoryLimits { soft_total, private, .. } = self.limits;
        let kept_max = if self.share.others() > soft_total / 3 { private } else { soft_total * 5 / 12 } as usize;
        let needed = self.decoder.bytes_needed().max(self.input.len());
        if self.input_bytes > kept_max.max(2 * needed) {
            self.input = BytesMut::from(&self.input[..]);
            self.input_bytes = self.input.capacity();
        }
    }

    fn poll_input(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let missing = self.decoder.bytes_needed().saturating_sub(self.input.len());
        let (spare, least) = (self.input.capacity() - self.input.len(), self.limits.private as usize);
        // Starting over at the buffer's front keeps it in the processor's cache, and is free when nothing uses it.
        if !(self.input.is_empty() && self.input.try_reclaim(least)) && spare < missing {
            self.input.reserve(least.max(missing + 4096));
            self.input_bytes = self.input.capacity();
            self.update_share();
        }
        let wanted = if self.stopping { self.decoder.bytes_to_boundary(self.input.len()) } else { usize::MAX };
        if wanted == 0 {
            (self.reading, self.close_reason) = (false, CloseReason::Stopped);
            return Poll::Ready(());
        }
        let read = ready!(pin!(self.socket.read_buf(&mut (&mut self.input).limit(wanted))).poll(cx));
        self.reading = matches!(read, Ok(1..));
        self.reservation.made_progress = true;
        Poll::Ready(())
    }
}
