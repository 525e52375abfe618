//! Every change that anybody has asked for, and which contents of a sector that allows.

use std::ops::Range;

use super::{SECTOR, SECTORS};

/// A write, or with the value 0 a zero. Times count events.
struct RecordedChange {
    value: u64,
    by_worker: bool,
    began: u64,
    /// After this it can no longer overwrite a change that begins later.
    ended: Option<u64>,
    /// It was answered, and nothing has excused its loss.
    must_survive: bool,
    flushed: bool,
    has_failed: bool,
    /// It is a shrink. Until that has succeeded, its sectors may hold whatever they once did.
    forfeits: bool,
}

pub struct History {
    clock: u64,
    changes: Vec<RecordedChange>,
    by_sector: Vec<Vec<usize>>,
    /// What those snapshots held that every client had heard of.
    pub snapshots: Vec<(u64, Vec<u8>)>,
    /// The image has shrunk while it was a clone.
    pub has_shrunk_over_parent: bool,
}

fn word(value: u64, sector: u64) -> [u8; 8] {
    if value == 0 { [0; 8] } else { (value << 16 | sector).to_le_bytes() }
}

/// The change that a sector comes from.
pub fn value_of(sector: &[u8]) -> u64 {
    u64::from_le_bytes(sector[..8].try_into().unwrap()) >> 16
}

/// The bytes that a change puts in these sectors. Each says where it belongs.
pub fn content(value: u64, sectors: Range<u64>) -> Vec<u8> {
    sectors.map(|sector| word(value, sector).repeat(SECTOR as usize / 8)).collect::<Vec<_>>().concat()
}

impl History {
    pub fn new() -> Self {
        let blank = RecordedChange {
            value: 0,
            by_worker: false,
            began: 0,
            ended: Some(0),
            must_survive: true,
            flushed: true,
            has_failed: false,
            forfeits: false,
        };
        Self {
            clock: 0,
            changes: vec![blank],
            by_sector: vec![vec![0]; SECTORS as usize],
            snapshots: Vec::new(),
            has_shrunk_over_parent: false,
        }
    }

    pub fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// Gives the change's number, which is also a write's value.
    pub fn begin(&mut self, sectors: Range<u64>, is_zero: bool, by_worker: bool) -> u64 {
        let (number, began) = (self.changes.len(), self.tick());
        let value = if is_zero { 0 } else { number as u64 };
        self.changes.push(RecordedChange {
            value,
            by_worker,
            began,
            ended: None,
            must_survive: false,
            flushed: false,
            has_failed: false,
            forfeits: false,
        });
        sectors.for_each(|sector| self.by_sector[sector as usize].push(number));
        number as u64
    }

    /// The same for a job that may drop all sectors from `end` on.
    pub fn begin_shrink(&mut self, end: u64) -> u64 {
        let number = self.begin(end..SECTORS, true, false);
        self.changes[number as usize].forfeits = true;
        number
    }

    /// A change that has failed may or may not have taken effect.
    pub fn end(&mut self, number: u64, succeeded: bool, is_stable: bool) {
        let ended = Some(self.tick());
        let change = &mut self.changes[number as usize];
        (change.ended, change.must_survive, change.flushed) = (ended, succeeded, succeeded && is_stable);
        change.has_failed = !succeeded;
    }

    /// A flush that began at this time has succeeded.
    pub fn flushed(&mut self, began: u64) {
        let covered = self.changes.iter_mut().filter(|change| change.must_survive && change.ended < Some(began));
        covered.for_each(|change| change.flushed = true);
    }

    /// What dead workers never answered can no longer reach the store.
    pub fn close_unanswered(&mut self) {
        let now = self.tick();
        self.changes
            .iter_mut()
            .filter(|change| change.by_worker)
            .for_each(|change| _ = change.ended.get_or_insert(now));
    }

    /// The machine has failed, or the device has failed loudly.
    pub fn excuse_unflushed(&mut self) {
        self.changes.iter_mut().for_each(|change| change.must_survive = change.flushed);
    }

    /// Panics if a sector that is being sent belongs to a write that has been reported as failed.
    pub fn check_sent(&self, sector: &[u8]) {
        let value = value_of(sector);
        assert!(
            self.changes.get(value as usize).is_none_or(|change| !change.has_failed),
            "write {value} is sent after it has failed"
        );
    }

    /// Panics unless each sector of `data` is some change's that no other had replaced by the time `since`.
    pub fn check(&self, what: &str, first: u64, data: &[u8], since: u64, only_flushed: bool) {
        for (sector, data) in (first..).zip(data.chunks(SECTOR as usize)) {
            let value = value_of(data);
            assert!(
                data[..8] == word(value, sector) && data[8..] == data[..data.len() - 8],
                "{what} has a torn or misplaced sector {sector}"
            );
            let changes = || self.by_sector[sector as usize].iter().map(|number| (*number, &self.changes[*number]));
            let counts = |change: &RecordedChange| {
                change.must_survive && (change.flushed || !only_flushed) && change.ended < Some(since)
            };
            let (latest, change) =
                changes().filter(|(_, change)| counts(change)).max_by_key(|(_, change)| change.began).unwrap();
            let is_possible = |(_, other): (usize, &RecordedChange)| {
                let is_forfeit = other.forfeits && !counts(other) && changes().any(|(_, any)| any.value == value);
                (other.value == value || is_forfeit) && other.ended.is_none_or(|time| time >= change.began)
            };
            assert!(changes().any(is_possible), "{what} has write {value} in sector {sector}, after change {latest}");
        }
    }
}
