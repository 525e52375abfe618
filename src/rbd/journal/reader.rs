//! Reads the entries that have not been committed, in order.
//!
//! An owner that dies may leave some of its last entries and not others. Its tag ends at the first that is missing: no
//! later one was applied, or reported as stored.

use bytes::Bytes;

use crate::disk::concat;
use crate::rbd::format::{
    EntryId, EntryPosition, Header, JournalClient, JournalEvent, JournalHeader, JournalObjects, NextEntry, take_entry,
};
use crate::support::error::{Context, Result, bail};
use crate::support::limits::MIB;

const READ_BYTES: u64 = MIB;

/// A place in one column of objects.
#[derive(Default)]
struct Cursor {
    object: u64,
    /// The object's length once that is known, and how much of it has been read.
    length: Option<u64>,
    read: u64,
    undecoded: Bytes,
    /// The next entry, once it has been decoded.
    front: Option<(EntryId, Bytes)>,
}

/// A journal that has to be replayed.
pub struct JournalReader {
    pub(super) header: JournalHeader,
    pub(super) objects: JournalObjects,
    pub(super) client: JournalClient,
    pub(super) active_set: u64,
    /// Of the last event that was given.
    pub(super) position: Vec<EntryPosition>,
    next: EntryId,
    cursors: Vec<Cursor>,
}

/// Makes `entry` the newest of a client's position, which has one for each column.
pub(super) fn advance(position: &mut Vec<EntryPosition>, entry: EntryPosition, width: u64) {
    position.retain(|other| other.object % width != entry.object % width);
    position.insert(0, entry);
}

impl Cursor {
    /// The column's first entry from `from` on.
    async fn seek(&mut self, objects: &JournalObjects, active_set: u64, from: EntryId) -> Result<Option<EntryId>> {
        while self.front.as_ref().is_none_or(|(id, _)| *id < from) {
            self.front = None;
            let damaged = || format!("the object {:?} is damaged", objects.name(self.object).unwrap_or_default());
            let needed = match take_entry(&mut self.undecoded).context(damaged)? {
                NextEntry::Entry(id, event) => {
                    self.front = Some((id, event));
                    continue;
                }
                NextEntry::Partial(bytes) => bytes as u64,
                NextEntry::Nothing => 0,
            };
            let length = match self.length {
                Some(length) => length,
                None => *self.length.insert(objects.length(self.object).await?),
            };
            if self.read < length {
                let range = self.read..length.min(self.read + needed.max(READ_BYTES));
                self.undecoded = concat(vec![self.undecoded.clone(), objects.read(self.object, range.clone()).await?]);
                self.read = range.end;
            } else if needed > 0 {
                bail!(Invalid, "{}: it ends within an entry", damaged());
            } else if self.object / objects.width() < active_set {
                *self = Self { object: self.object + objects.width(), ..Self::default() };
            } else {
                return Ok(None);
            }
        }
        Ok(self.front.as_ref().map(|(id, _)| *id))
    }
}

impl JournalReader {
    /// It begins after the last entry that the image has committed. Only the lock's owner may use it.
    pub async fn open(image: &Header) -> Result<Self> {
        let header = JournalHeader::new(image)?;
        let (objects, client, (minimum_set, active_set)) =
            tokio::try_join!(header.objects(), header.image_client(), header.sets())?;
        let position = client.position.clone();
        let cursors = objects.of_set(minimum_set).map(|first| {
            let last = position.iter().find(|last| last.object % objects.width() == first % objects.width());
            Cursor { object: last.map_or(first, |last| last.object.max(first)), ..Cursor::default() }
        });
        let next = position.first().map(|last| EntryId { number: last.id.number.saturating_add(1), ..last.id });
        let cursors = cursors.collect();
        Ok(Self { header, objects, client, active_set, position, next: next.unwrap_or_default(), cursors })
    }

    /// The next event, with its tag.
    pub async fn next(&mut self) -> Result<Option<(u64, JournalEvent)>> {
        loop {
            let (next, width) = (self.next, self.objects.width());
            let cursor = &mut self.cursors[(next.number % width) as usize];
            match cursor.seek(&self.objects, self.active_set, next).await? {
                Some(id) if id == next => {
                    let (_, event) = cursor.front.take().expect("it has just been found");
                    advance(&mut self.position, EntryPosition { object: cursor.object, id }, width);
                    self.next.number += 1;
                    return Ok(Some((id.tag, JournalEvent::decode(event)?)));
                }
                Some(id) if id.tag == next.tag => bail!(Invalid, "entry {} of tag {} is missing", next.number, id.tag),
                // The first column has the first entry of every tag.
                Some(id) if next.number == 0 => self.next = EntryId { tag: id.tag, number: 0 },
                None if next.number == 0 => return Ok(None),
                _ => self.next = EntryId { tag: next.tag.saturating_add(1), number: 0 },
            }
        }
    }
}
