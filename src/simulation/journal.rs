//! Keeps track of what the image's journal holds, and checks each append, commit, tag and trim against that.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::ops::Bound::{Excluded, Unbounded};

use bytes::Buf;

use super::SECTOR;
use super::cluster::{Osd, OwnedOp, StoredJournal};
use super::history::content;
use super::image::{read_all, values};
use super::journal_entry::{EntryKey, LoggedEvent, LoggedJob, parse_entries};
use super::world::World;
use crate::rbd::format::Encoder;

pub const JOURNAL: &str = "journal.id";
pub const JOURNAL_PREFIX: &str = "journal_data.1.id.";
/// The image's id as a client of its journal.
const IMAGE: &[u8] = b"";

pub struct LoggedEntry {
    pub object: u64,
    writer: u64,
    pub event: LoggedEvent,
}

#[derive(Default)]
pub struct JournalLog {
    /// Those that are in an object now.
    entries: BTreeMap<EntryKey, LoggedEntry>,
    /// For each tag, how many entries have arrived with none missing before them.
    safe_counts: BTreeMap<u64, u64>,
    /// The image's position when that was last checked.
    committed: Option<EntryKey>,
}

impl JournalLog {
    fn is_safe(&self, (tag, number): EntryKey) -> bool {
        self.safe_counts.get(&tag).is_some_and(|count| number < *count)
    }

    /// What a reader at this position has yet to apply, in order.
    pub fn after(&self, position: Option<EntryKey>) -> impl Iterator<Item = (EntryKey, &LoggedEntry)> {
        let later = self.entries.range((position.map_or(Unbounded, Excluded), Unbounded));
        later.filter(|(key, _)| self.is_safe(**key)).map(|(key, entry)| (*key, entry))
    }

    fn uncommitted(&self) -> impl Iterator<Item = &LoggedEntry> {
        self.after(self.committed).map(|(_, entry)| entry)
    }

    pub fn ends_within_job(&self) -> bool {
        self.entries.last_key_value().is_some_and(|(_, entry)| matches!(entry.event, LoggedEvent::Begin(..)))
    }

    pub fn is_committed(&self) -> bool {
        self.uncommitted().next().is_none()
    }
}

pub fn journal_of(osd: &Osd) -> &StoredJournal {
    osd.head(JOURNAL).unwrap().journal.as_ref().unwrap()
}

/// The last entry that a client at this position has applied.
pub fn newest(position: &[[u64; 3]]) -> Option<EntryKey> {
    position.first().map(|[_, tag, number]| (*tag, *number))
}

pub fn call_journal(osd: &mut Osd, arguments: Encoder, method: &'static CStr) {
    osd.write(JOURNAL, 0, 0, &[OwnedOp::Call(arguments.journal(method))]).unwrap();
}

pub fn create_journal(osd: &mut Osd, order: u8, width: u8) {
    call_journal(osd, Encoder::new().u8(order).u8(width).u64(u64::MAX), c"create");
    let tag = Encoder::new().bytes("").bytes("").u8(0).u64(0).u64(0);
    call_journal(osd, Encoder::new().u64(0).u64(u64::MAX).bytes(tag.0), c"tag_create");
    let image = Encoder::new().u32(0).u64(0).u8(0).versioned(2);
    call_journal(osd, Encoder::new().bytes(IMAGE).bytes(image.0), c"client_register");
}

/// Stores a client's position.
pub fn commit(osd: &mut Osd, client: &str, position: &[[u64; 3]]) {
    let position = Encoder::new().list(position, |out, [object, tag, number]| {
        out.raw(&Encoder::new().u64(*object).u64(*tag).u64(*number).versioned(1).0)
    });
    call_journal(osd, Encoder::new().bytes(client).raw(&position.versioned(1).0), c"client_commit");
}

impl World {
    /// One of the objects with the entries has changed, from `before`.
    pub fn on_journal_change(&self, object: u64, writer: u64, before: &[u8]) {
        let osd = self.osd.borrow();
        let Some(data) = osd.data(&format!("{JOURNAL_PREFIX}{object}"), None) else {
            let log = &mut *self.journal.borrow_mut();
            if self.image().has_journal() {
                self.check_trim(log, object);
            }
            return log.entries.retain(|_, entry| entry.object != object);
        };
        let (journal, width) = (journal_of(&osd), u64::from(journal_of(&osd).width));
        assert!(object / width == journal.active_set, "journal object {object} is not in the active set");
        let appended = data.strip_prefix(before).expect("entries are overwritten");
        for (key @ (tag, number), event) in parse_entries(appended) {
            assert!(tag + 1 == journal.tags.len() as u64, "entry {key:?} does not have the newest tag");
            assert!(number % width == object % width, "entry {key:?} is in the wrong object");
            if number == 0 {
                self.on_going_on(writer);
                if self.is_recovering(writer) {
                    self.count("recovered commits");
                    self.kill_one_in(2, writer, "kills between steps");
                }
            }
            event.sectors().for_each(|sector| self.check_not_overtaken(event.value_in(sector).unwrap(), sector));
            let log = &mut *self.journal.borrow_mut();
            assert!(log.entries.insert(key, LoggedEntry { object, writer, event }).is_none(), "{key:?} comes twice");
            let count = log.safe_counts.entry(tag).or_default();
            while log.entries.contains_key(&(tag, *count)) {
                *count += 1;
            }
        }
    }

    fn check_trim(&self, log: &JournalLog, object: u64) {
        for (id, client) in journal_of(&self.osd.borrow()).clients.iter().filter(|(_, it)| !it.is_disconnected) {
            let is_needed = log.after(newest(&client.position)).any(|(_, entry)| entry.object == object);
            assert!(!is_needed, "journal object {object} is trimmed although the client {id:?} needs it");
        }
        self.count("trimmed journal objects");
    }

    /// `client` has put `value` in a sector of the image.
    pub fn check_journaled(&self, sector: u64, value: u64, client: u64) {
        // A shrink uncovers the parent for a moment.
        let explains = |entry: &&LoggedEntry| match entry.event {
            LoggedEvent::Begin(_, LoggedJob::Resize(end)) => sector >= end,
            _ => entry.event.value_in(sector) == Some(value),
        };
        match self.journal.borrow().uncommitted().find(explains) {
            None => panic!("write {value} reaches sector {sector} while a replay would not make it"),
            Some(entry) if entry.writer != client => self.count("replayed changes"),
            Some(_) => {}
        }
    }

    /// `client` has changed the header.
    pub fn count_if_replayed(&self, client: u64) {
        if self.image().has_journal() && self.journal.borrow().uncommitted().any(|entry| entry.writer != client) {
            self.count("replayed jobs");
        }
    }

    /// The image's position has been stored.
    pub fn check_commit(&self) {
        let (osd, log) = (self.osd.borrow(), &mut *self.journal.borrow_mut());
        let position = &journal_of(&osd).clients[IMAGE].position;
        let (old, new) = (log.committed, newest(position));
        assert!(new >= old && new.is_some_and(|key| log.is_safe(key)), "{new:?} is committed after {old:?}");
        for [object, tag, number] in position {
            let is_there = log.entries.get(&(*tag, *number)).is_some_and(|entry| entry.object == *object);
            assert!(is_there, "the position names an entry that is not in journal object {object}");
        }
        log.committed = new;
        let mut expected = BTreeMap::new();
        for (key, entry) in log.after(old).take_while(|(key, _)| Some(*key) <= new) {
            expected.extend(entry.event.sectors().map(|sector| (sector, (key, entry.event.value_in(sector)))));
        }
        let stored = if expected.is_empty() { Vec::new() } else { values(&read_all(&osd, None)) };
        for (sector, (key, value)) in expected {
            let is_replaced = || log.uncommitted().any(|later| later.event.sectors().contains(&sector));
            assert!(value == Some(stored[sector as usize]) || is_replaced(), "{key:?} is committed and not applied");
        }
        self.count("checked commits");
    }

    /// An owner has begun its tag, which must follow the last entry that a mirror may have seen.
    pub fn check_tag(&self) {
        let (osd, log) = (self.osd.borrow(), self.journal.borrow());
        let mut data = &journal_of(&osd).tags.last().unwrap().1[8..];
        let predecessor = (data.get_u8() == 1).then(|| (data.get_u64_le(), data.get_u64_le()));
        assert!(log.is_committed() && predecessor == log.committed, "a tag begins before the replay has ended");
        if log.entries.last_key_value().is_some_and(|(key, _)| !log.is_safe(*key)) {
            self.count("torn tails");
        }
    }

    /// Whether an owner has left entries to the next.
    pub fn is_replay_due(&self) -> bool {
        self.journal.borrow().uncommitted().any(|entry| !self.has_image(entry.writer))
    }

    /// What a replay would make of the image's content, if there is anything to replay.
    pub fn after_replay(&self, mut data: Vec<u8>) -> Option<Vec<u8>> {
        let log = self.journal.borrow();
        for LoggedEntry { event, .. } in log.uncommitted() {
            for sector in event.sectors() {
                let new = content(event.value_in(sector).unwrap(), sector..sector + 1);
                data[(sector * SECTOR) as usize..][..new.len()].copy_from_slice(&new);
            }
        }
        (!log.is_committed() && self.image().has_journal()).then_some(data)
    }
}
