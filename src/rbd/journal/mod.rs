//! The journal of an image that has one: every change is appended here before it reaches the image's objects.
//!
//! Only the lock's owner has a [`Journal`]. It first replays what earlier owners have left, with a [`JournalReader`].
//! An entry then goes through three stages:
//!
//! - *Appended*: it has its number, and waits in memory. `append` batches those that wait for the same object.
//! - *Safe*: it and all before it are in the journal's objects. Only now may the change be applied.
//! - *Committed*: it and all before it have been applied, and `commit` has recorded that. No owner replays it.
//!
//! This folder may use `format`. It knows nothing of how an event is applied.

mod append;
mod commit;
mod reader;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;

use tokio::sync::{Mutex, Notify};
use tokio::task::spawn_local;

pub use append::Appended;
pub use reader::JournalReader;

use self::append::AppendQueue;
use super::format::{EntryPosition, JournalHeader, JournalObjects};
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
    /// Fires when entries have become safe, or have failed to.
    progress: Notify,
    /// As the header has it. It is held while that is changed.
    active_set: Mutex<u64>,
    /// As the header has it. It is held while that is changed.
    committed: Mutex<Vec<EntryPosition>>,
    /// The position at which we have last trimmed. It is held during a trim.
    trimmed_at: Mutex<Vec<EntryPosition>>,
    is_closed: Cell<bool>,
    warnings: RateLimitedLog,
}

impl Journal {
    /// Commits what `replayed` has given, which must be all and must have been applied, and begins a tag.
    pub async fn open(replayed: JournalReader) -> Result<Rc<Self>> {
        let JournalReader { header, objects, active_set, position, client, .. } = replayed;
        if position != client.position {
            header.commit(&position).await?;
        }
        let lengths = finish_all(objects.of_set(active_set).map(|object| objects.length(object))).await?;
        let tag = header.allocate_tag(client.tag_class()?, position.first().map(|last| last.id)).await?;
        header.announce();
        let journal = Rc::new(Self {
            header,
            objects,
            tag,
            queue: AppendQueue::new(active_set, lengths).into(),
            unapplied: RefCell::default(),
            progress: Notify::new(),
            active_set: active_set.into(),
            committed: position.into(),
            trimmed_at: Mutex::default(),
            is_closed: false.into(),
            warnings: RateLimitedLog::default(),
        });
        spawn_local(journal.clone().keep_committing());
        Ok(journal)
    }

    /// Leaves the next owner nothing to replay. No change may be in flight.
    pub async fn close(self: &Rc<Self>) -> Result<()> {
        self.append_flush();
        self.commit_all().await?;
        self.is_closed.set(true);
        // A commit or a trim may be under way.
        drop((self.trimmed_at.lock().await, self.committed.lock().await));
        Ok(())
    }
}
