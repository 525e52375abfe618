//! Appending: entries get their numbers and places at once, and are sent in batches.
//!
//! Each column of objects has one write in flight, and gathers what arrives meanwhile. A write that fails is sent again
//! until it succeeds, since a reader stops at the first missing entry. Entries that nobody waits for gather for a moment.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::sleep;

use super::Journal;
use super::local_log::record_of;
use crate::disk::{Extent, relative};
use crate::rbd::RETRY_AFTER;
use crate::rbd::format::{EntryId, JournalEvent, WRITE_OVERHEAD_BYTES};
use crate::support::error::{Error, Kind, Result};
use crate::support::limits::{KIB, MIB};

/// A batch that has reached this length takes no more entries.
const BATCH_BYTES: usize = 960 * KIB as usize;
/// No change is appended while this much is not safe yet.
const WAITING_BYTES_MAX: usize = 8 * MIB as usize;
/// Entries that nobody waits for are sent after this time, or once they take this much.
const GATHER_TIME: Duration = Duration::from_millis(100);
const GATHERED_BYTES_MAX: usize = 2 * MIB as usize;

/// The entries of one change. The journal is not committed past them until it is told that they have been applied.
#[derive(Clone, PartialEq, Eq)]
pub struct Appended(Range<u64>);

/// Entries that follow each other in one object.
struct EntryBatch {
    set: u64,
    /// The number of the first entry in that set, and in this batch.
    set_begins: u64,
    first: u64,
    offset: u64,
    data: Vec<u8>,
}

/// The objects that have the same place in their sets.
#[derive(Default)]
struct Column {
    /// How long its object in the newest set is going to be.
    length: u64,
    waiting: VecDeque<EntryBatch>,
    has_task: bool,
    /// The first entry of the batch that is being sent.
    sending: Option<u64>,
}

pub(super) struct AppendQueue {
    pub next: u64,
    /// Each set that has entries which are not committed, with its first.
    pub sets: VecDeque<(u64, u64)>,
    columns: Vec<Column>,
    waiting_bytes: usize,
    /// The entries from this one on are gathering, and take this much.
    gathered: (u64, usize),
    /// Whether a write or a discard has been appended since the last flush.
    needs_flush: bool,
    /// How many writes have failed, and the latest cause.
    failures: (u64, Option<Error>),
}

impl AppendQueue {
    pub fn new(set: u64, lengths: Vec<u64>) -> Self {
        let columns = lengths.into_iter().map(|length| Column { length, ..Column::default() }).collect();
        let (next, waiting_bytes, gathered, needs_flush, failures) = Default::default();
        Self { next, sets: [(set, 0)].into(), columns, waiting_bytes, gathered, needs_flush, failures }
    }

    pub fn has_room(&self) -> bool {
        self.waiting_bytes < WAITING_BYTES_MAX
    }

    /// All entries below this one are safe.
    pub fn safe_before(&self) -> u64 {
        let first = |column: &Column| column.sending.or(column.waiting.front().map(|batch| batch.first));
        self.columns.iter().filter_map(first).min().unwrap_or(self.next)
    }
}

impl Journal {
    /// Appends the events of one change, which must be at least one.
    pub fn append(self: &Rc<Self>, events: impl IntoIterator<Item = JournalEvent>) -> Appended {
        let first = self.queue.borrow().next;
        events.into_iter().for_each(|event| self.append_event(&event));
        self.unapplied.borrow_mut().insert(first);
        self.send_now();
        Appended(first..self.queue.borrow().next)
    }

    /// The same for writes, each in as many entries as it needs.
    pub fn append_writes(self: &Rc<Self>, extents: &[Extent]) -> Appended {
        self.append(extents.iter().flat_map(|extent| self.write_events(extent)))
    }

    /// Appends a write that the cache keeps, and gives its entries. They are not sent at once.
    pub fn append_ahead(self: &Rc<Self>, extent: &Extent) -> Range<u64> {
        let first = self.queue.borrow().next;
        self.write_events(extent).for_each(|event| self.append_event(&event));
        let gathered = self.queue.borrow().gathered;
        match gathered {
            (_, bytes) if bytes >= GATHERED_BYTES_MAX => self.send_now(),
            (gathered, _) if gathered == first => self.gathering.notify_one(),
            _ => {}
        }
        if self.flushes.borrow_mut().note_write() {
            // The flush waits for the same entries, and reports what becomes of them.
            let journal = self.clone();
            spawn_local(async move { journal.commit_appended().await });
        }
        first..self.queue.borrow().next
    }

    /// Sends what has gathered for long enough, until the journal is closed.
    pub(super) async fn keep_sending(self: Rc<Self>) {
        while !self.is_closed.get() {
            self.gathering.notified().await;
            sleep(GATHER_TIME).await;
            self.send_now();
        }
    }

    /// Ends the gathering of the entries so far.
    pub fn send_now(self: &Rc<Self>) {
        let queue = &mut *self.queue.borrow_mut();
        queue.gathered = (queue.next, 0);
        for (index, column) in queue.columns.iter_mut().enumerate() {
            if !column.waiting.is_empty() && !std::mem::replace(&mut column.has_task, true) {
                spawn_local(self.clone().send_column(index));
            }
        }
    }

    fn write_events<'a>(&self, extent: &'a Extent) -> impl Iterator<Item = JournalEvent> + use<'a> {
        let bytes_max = self.objects.event_bytes_max().saturating_sub(WRITE_OVERHEAD_BYTES).max(512);
        // A crash between two entries must not tear a sector. A mirror is faster with whole pages.
        let unit = if bytes_max > 4 * KIB { 4 * KIB } else { 512 };
        let bytes_max = bytes_max / unit * unit;
        let Range { start, end } = extent.range();
        (start..end).step_by(bytes_max as usize).map(move |offset| {
            let data = extent.data.slice(relative(&(offset..end.min(offset + bytes_max)), start));
            JournalEvent::Write(Extent { offset, data })
        })
    }

    /// A mirror commits its own position only at a flush, or after half a minute.
    pub(super) fn append_flush(self: &Rc<Self>) {
        if self.queue.borrow().needs_flush {
            self.applied(&self.append([JournalEvent::Flush]));
        }
    }

    /// A number for a job's events that no other job has.
    pub fn job_number(&self) -> u64 {
        (self.tag << 40) + self.queue.borrow().next + 1
    }

    /// Takes note that a change has reached the image's objects.
    pub fn applied(&self, entries: &Appended) {
        self.unapplied.borrow_mut().remove(&entries.0.start);
    }

    fn append_event(&self, event: &JournalEvent) {
        let queue = &mut *self.queue.borrow_mut();
        let (number, index) = (queue.next, (queue.next % self.objects.width()) as usize);
        let (mut set, mut set_begins) = *queue.sets.back().expect("the newest set is kept");
        if queue.columns[index].length >= self.objects.shape.object_bytes() {
            (set, set_begins) = (set + 1, number);
            queue.sets.push_back((set, set_begins));
            queue.columns.iter_mut().for_each(|column| column.length = 0);
        }
        let column = &mut queue.columns[index];
        if column.waiting.back().is_none_or(|last| last.set != set || last.data.len() >= BATCH_BYTES) {
            let (first, offset) = (number, column.length);
            column.waiting.push_back(EntryBatch { set, set_begins, first, offset, data: Vec::new() });
        }
        let batch = column.waiting.back_mut().expect("there is one now");
        let before = batch.data.len();
        if before > BATCH_BYTES / 8 {
            // Doubling would copy it again and again, and end with too much for the heap to reuse.
            batch.data.reserve_exact((MIB as usize).saturating_sub(before));
        }
        event.put_entry(&mut batch.data, EntryId { tag: self.tag, number }, self.objects.now());
        column.length = batch.offset + batch.data.len() as u64;
        queue.waiting_bytes += batch.data.len() - before;
        queue.gathered.1 += batch.data.len() - before;
        queue.next += 1;
        queue.needs_flush = matches!(event, JournalEvent::Write(_) | JournalEvent::Discard(..));
        self.log().inspect(|log| log.push(record_of(event)));
    }

    async fn send_column(self: Rc<Self>, index: usize) {
        while let Some(batch) = self.next_batch(index) {
            while let Err(error) = self.send(index, &batch).await {
                let is_fenced = error.kind() == Kind::Fenced;
                let count = self.queue.borrow().failures.0;
                self.queue.borrow_mut().failures = (count + 1, Some(error));
                self.progress.notify_waiters();
                if is_fenced {
                    return;
                }
                sleep(RETRY_AFTER).await;
            }
            self.queue.borrow_mut().waiting_bytes -= batch.data.len();
            self.progress.notify_waiters();
        }
    }

    /// The column's last batch is safe by now.
    fn next_batch(&self, index: usize) -> Option<EntryBatch> {
        let queue = &mut *self.queue.borrow_mut();
        let column = &mut queue.columns[index];
        let is_due = column.waiting.front().is_some_and(|batch| batch.first < queue.gathered.0);
        let batch = is_due.then(|| column.waiting.pop_front()).flatten();
        (column.has_task, column.sending) = (batch.is_some(), batch.as_ref().map(|batch| batch.first));
        self.log().inspect(|log| log.note_safe(queue.safe_before()));
        batch
    }

    async fn send(&self, index: usize, batch: &EntryBatch) -> Result<()> {
        // A reader leaves a set once it is no longer active, and never looks past the one that is.
        self.wait(|queue| queue.safe_before() >= batch.set_begins).await?;
        let mut active_set = self.active_set.lock().await;
        if *active_set < batch.set {
            self.header.set_active(batch.set).await?;
            *active_set = batch.set;
            self.header.announce();
        }
        drop(active_set);
        self.objects.write(batch.set * self.objects.width() + index as u64, batch.offset, &batch.data).await
    }

    /// Waits until `done`, or until a write to the journal fails.
    pub(super) async fn wait(&self, done: impl Fn(&AppendQueue) -> bool) -> Result<()> {
        let failures = self.queue.borrow().failures.0;
        loop {
            match &*self.queue.borrow() {
                queue if done(queue) => return Ok(()),
                AppendQueue { failures: (count, Some(error)), .. }
                    if *count != failures || error.kind() == Kind::Fenced =>
                {
                    return Err(error.clone());
                }
                _ => {}
            }
            self.progress.notified().await;
        }
    }

    /// Waits until another change may be appended.
    pub async fn wait_for_room(&self) -> Result<()> {
        self.wait(AppendQueue::has_room).await
    }

    /// Whether one may.
    pub fn has_room(&self) -> bool {
        self.queue.borrow().has_room()
    }

    /// Waits until the entries below `end` are safe. It lets them gather first.
    pub async fn wait_for_entries(&self, end: u64) -> Result<()> {
        self.wait(|queue| queue.safe_before() >= end).await
    }

    /// Waits until a change may be applied. After an error its entries are still on their way.
    pub async fn wait_until_safe(&self, entries: &Appended) -> Result<()> {
        self.wait_for_entries(entries.0.end).await
    }
}
