//! The journal of an image that has one: every change is appended here before it reaches the image's objects.
//!
//! Only the lock's owner has a [`Journal`]. It first replays what earlier owners have left, with a [`JournalReader`].
//! An entry then goes through three stages:
//!
//! - *Appended*: it has its number, and waits in memory. `append` batches those that wait for the same object.
//! - *Safe*: it and all before it are in the journal's objects. Only now may the change be applied.
//! - *Committed*: it and all before it have been applied, and `commit` has recorded that. No owner replays it.
//!
//! With `--commit local`, `local_log` copies entries that are not safe yet to a file when they are flushed. After a
//! crash, `unsent` appends again those that the journal never got. `flush_predictor` lets a commit begin before its flush.
//!
//! This folder may use `format`. It knows nothing of how an event is applied.

mod append;
mod commit;
mod flush_predictor;
mod local_log;
mod migration_source;
mod reader;
mod unsent;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;

use tokio::sync::{Mutex, Notify};
use tokio::task::spawn_local;

pub use append::Appended;
pub use local_log::CommitPlan;
pub use reader::JournalReader;

use self::append::AppendQueue;
use self::flush_predictor::FlushPredictor;
use self::local_log::LocalLog;
use super::format::{EntryPosition, JournalHeader, JournalObjects, LogPosition};
use crate::commit_log::CommitMode;
use crate::support::concurrent::finish_all;
use crate::support::error::Result;
use crate::support::log::RateLimitedLog;

/// A journal that is open for appending, under a tag of its own.
pub struct Journal {
    header: JournalHeader,
    objects: JournalObjects,
    tag: u64,
    queue: RefCell<AppendQueue>,
    /// The first entry of each change that has not been applied.
    unapplied: RefCell<BTreeSet<u64>>,
    /// The first entry whose write the cache still has to write back.
    pub oldest_dirty: Cell<Option<u64>>,
    local: RefCell<LocalLog>,
    /// For the writes that the cache keeps.
    flushes: RefCell<FlushPredictor>,
    /// Fires when entries have begun to gather.
    gathering: Notify,
    /// Fires when entries have become safe, or have failed to.
    progress: Notify,
    /// As the header has it. It is held while that is changed.
    active_set: Mutex<u64>,
    /// As the header has it. It is held while that is changed.
    committed: Mutex<Vec<EntryPosition>>,
    /// The position at which we have last trimmed. It is held during a trim.
    trimmed_at: Mutex<Vec<EntryPosition>>,
    is_closed: Cell<bool>,
    /// For failures that are tried again.
    pub warnings: RateLimitedLog,
}

impl Journal {
    /// Commits what `replayed` has given, which must be all and must have been applied, and begins a tag.
    pub async fn open(replayed: JournalReader, plan: &CommitPlan) -> Result<Rc<Self>> {
        let (local, marker) = plan.create_log().await;
        // Without a log the id is nil, and the tag says only that flushes were answered ahead of the objects.
        let log = marker.as_ref().map(|marker| marker.log).unwrap_or_default();
        let source = (plan.options.mode != CommitMode::Data).then_some(LogPosition { log, position: 0 });
        let journal = Self::begin_tag(replayed, source).await?;
        if let Some(marker) = marker {
            journal.header.image().set_log_marker(&marker).await?;
        }
        journal.local.replace(local);
        spawn_local(journal.clone().keep_sending());
        spawn_local(journal.clone().keep_committing());
        Ok(journal)
    }

    async fn begin_tag(replayed: JournalReader, source: Option<LogPosition>) -> Result<Rc<Self>> {
        let JournalReader { header, objects, active_set, position, client, .. } = replayed;
        if position != client.position {
            header.commit(&position).await?;
        }
        let lengths = finish_all(objects.of_set(active_set).map(|object| objects.length(object))).await?;
        let tag = header.allocate_tag(client.tag_class()?, position.first().map(|last| last.id), source).await?;
        header.announce();
        Ok(Rc::new(Self {
            header,
            objects,
            tag,
            queue: AppendQueue::new(active_set, lengths).into(),
            unapplied: RefCell::default(),
            oldest_dirty: Cell::default(),
            local: RefCell::default(),
            flushes: RefCell::default(),
            gathering: Notify::new(),
            progress: Notify::new(),
            active_set: active_set.into(),
            committed: position.into(),
            trimmed_at: Mutex::default(),
            is_closed: false.into(),
            warnings: RateLimitedLog::default(),
        }))
    }

    /// Leaves the next owner nothing to replay. No change may be in flight.
    pub async fn close(self: &Rc<Self>) -> Result<()> {
        self.append_flush();
        self.commit_all().await?;
        self.end_log().await?;
        self.is_closed.set(true);
        self.gathering.notify_one();
        // A commit or a trim may be under way.
        drop((self.trimmed_at.lock().await, self.committed.lock().await));
        Ok(())
    }
}
