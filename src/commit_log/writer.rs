//! Writes frames, one at a time. The flushes that arrive during a sync share the next.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::task::spawn_local;
use tokio::time::Instant;
use tracing::error;
use uuid::Uuid;

use super::format::{BLOCK_BYTES, FrameHeader, LogHeader, Record, frame_bytes};
use super::storage::{LogFile, in_time};
use crate::support::error::{Error, Kind, Result};
use crate::support::limits::COMMIT_LAG_MAX;

/// A frame with records that are not safe elsewhere yet.
struct LiveFrame {
    /// Counted from the ring's first round.
    offset: u64,
    /// The position after its last record.
    end: u64,
    data_bytes: u64,
    written: Instant,
}

#[derive(Default)]
struct RingState {
    /// The records from `durable_before` or from the frame that is being written on, and the position after the last.
    unwritten: VecDeque<Record>,
    next_position: u64,
    safe_before: u64,
    /// Each record below this is safe or synced.
    durable_before: u64,
    live: VecDeque<LiveFrame>,
    next_number: u64,
    next_offset: u64,
    is_writing: bool,
    /// Whether a reader would take any record for unsent.
    shows_unsent: bool,
    /// After a failed sync nobody knows what the file holds, so it gets no more records.
    failure: Option<Error>,
}

/// A log that is open for writing.
pub struct LogWriter {
    id: Uuid,
    file: Box<dyn LogFile>,
    ring_bytes: u64,
    state: RefCell<RingState>,
    /// Fires when a write has ended.
    written: Notify,
}

impl LogWriter {
    /// `file` has just been created with `header`. The first record has the position 0.
    pub fn new(header: &LogHeader, file: Box<dyn LogFile>) -> Rc<Self> {
        let (state, written) = Default::default();
        Rc::new(Self { id: header.id, file, ring_bytes: header.bytes - BLOCK_BYTES, state, written })
    }

    /// Takes the next record, and keeps it until it is safe or written.
    pub fn push(&self, record: Record) {
        let mut state = self.state.borrow_mut();
        state.next_position += 1;
        state.unwritten.push_back(record);
    }

    /// The records below `position` are safe elsewhere.
    pub fn note_safe(&self, position: u64) {
        let state = &mut *self.state.borrow_mut();
        let safe = state.unwritten.len().saturating_sub((state.next_position - position) as usize);
        state.unwritten.drain(..safe);
        state.live.drain(..state.live.partition_point(|frame| frame.end <= position));
        (state.safe_before, state.durable_before) = (position, state.durable_before.max(position));
    }

    /// Makes the records below `end` durable. False means that they must become safe elsewhere instead: the log has
    /// failed, is full, or is too far ahead.
    pub async fn commit(self: &Rc<Self>, end: u64) -> bool {
        loop {
            match &mut *self.state.borrow_mut() {
                state if state.failure.is_some() || state.lag() >= COMMIT_LAG_MAX => return false,
                state if state.durable_before >= end => return true,
                state if state.is_writing => {}
                state => {
                    if !self.start_frame(state) {
                        return false;
                    }
                }
            }
            self.written.notified().await;
        }
    }

    /// If all records have become safe, tells a later reader so.
    pub fn checkpoint(self: &Rc<Self>) {
        let state = &mut *self.state.borrow_mut();
        if state.shows_unsent && state.safe_before == state.next_position && !state.is_writing {
            self.start_frame(state);
        }
    }

    /// Begins to write all unwritten records, if they fit.
    fn start_frame(self: &Rc<Self>, state: &mut RingState) -> bool {
        let length = frame_bytes(state.unwritten.iter().map(Record::bytes).sum());
        let offset = match state.next_offset {
            offset if offset % self.ring_bytes + length > self.ring_bytes => offset.next_multiple_of(self.ring_bytes),
            offset => offset,
        };
        let oldest = state.live.front().map_or(offset, |oldest| oldest.offset);
        if offset + length - oldest > self.ring_bytes || state.failure.is_some() {
            return false;
        }
        let (end, records) = (state.next_position, std::mem::take(&mut state.unwritten));
        let positions = end - records.len() as u64..end;
        let header = FrameHeader { number: state.next_number, positions, safe_before: state.safe_before };
        if !records.is_empty() {
            let data_bytes = records.iter().map(|record| record.data().len() as u64).sum();
            state.live.push_back(LiveFrame { offset, end, data_bytes, written: Instant::now() });
        }
        (state.next_number, state.next_offset) = (header.number + 1, offset + length);
        (state.is_writing, state.shows_unsent) = (true, !records.is_empty());
        let frame = header.encode(self.id, records.iter());
        spawn_local(self.clone().write(BLOCK_BYTES + offset % self.ring_bytes, frame, end));
        true
    }

    async fn write(self: Rc<Self>, offset: u64, frame: Vec<u8>, end: u64) {
        let written = in_time(self.file.write(offset, frame)).await;
        let mut state = self.state.borrow_mut();
        match written {
            Ok(()) => state.durable_before = state.durable_before.max(end),
            Err(_) if state.failure.is_some() => {}
            Err(failure) => {
                error!("the commit log has failed, so commits wait for the journal: {failure}");
                state.failure = Some(failure);
            }
        }
        state.is_writing = false;
        self.written.notify_waiters();
    }

    /// Why it takes no more commits, once it has failed.
    pub fn failure(&self) -> Option<Error> {
        self.state.borrow().failure.clone()
    }

    /// Whether it holds any record that is not safe elsewhere.
    pub fn is_needed(&self) -> bool {
        !self.state.borrow().live.is_empty()
    }

    /// How much those records write, and the age of the oldest.
    pub fn lag(&self) -> (u64, Duration) {
        let state = self.state.borrow();
        (state.live.iter().map(|frame| frame.data_bytes).sum(), state.lag())
    }

    /// Takes no more commits, and gives the reason.
    pub fn close(&self) -> Error {
        self.state.borrow_mut().failure.get_or_insert(Error::new(Kind::Io, "it is closed")).clone()
    }

    /// Removes the file.
    pub async fn remove(&self) -> Result<()> {
        // A frame that is on its way could overwrite the last.
        while self.state.borrow().is_writing {
            self.written.notified().await;
        }
        remove_log(&*self.file, Some(self.id)).await
    }
}

/// Removes a log that is no longer needed. If it stays, it is made to show that, since a later reader would take its
/// last records for lost commits. That needs its `id`.
pub async fn remove_log(file: &dyn LogFile, id: Option<Uuid>) -> Result<()> {
    let removed = in_time(file.remove()).await;
    if let Some(id) = id.filter(|_| removed.as_ref().is_err_and(|error| error.kind() != Kind::TimedOut)) {
        let last = FrameHeader { number: u64::MAX, positions: u64::MAX..u64::MAX, safe_before: u64::MAX };
        let _ = in_time(file.write(BLOCK_BYTES, last.encode(id, [].iter()))).await;
    }
    removed
}

impl RingState {
    fn lag(&self) -> Duration {
        self.live.front().map_or(Duration::ZERO, |oldest| oldest.written.elapsed())
    }
}
