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
    /// What those snapshots held that every client had heard of, as far as that must last.
    pub snapshots: Vec<(u64, Vec<u8>)>,
    /// When the latest flush that has succeeded began.
    pub last_flush: u64,
    /// The image has shrunk while it was a clone, or needed a migration's source.
    pub has_shrunk_over_parent: bool,
}

fn word(value: u64, sector: u64) -> [u8; 8] {
    if value == 0 { [0; 8] } else { (value << 16 | sector).to_le_bytes() }
}

/// The change that a sector comes from.
pub fn value_of(sector: &[u8]) -> u64 {
    u64::from_le_bytes(sector[..8].try_into().unwrap()) >> 16
}

/// The write and the sector that some aligned data would be a part of.
pub fn origin_of(data: &[u8]) -> Option<(u64, u64)> {
    Some((value_of(data), data[0].into())).filter(|(value, _)| *value != 0)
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
            last_flush: 0,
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

    /// The first sector that a shrink which has not succeeded may have dropped.
    pub fn first_forfeit(&self) -> Option<u64> {
        let is_forfeit = |number: &usize| self.changes[*number].forfeits && !self.changes[*number].must_survive;
        self.by_sector.iter().position(|numbers| numbers.iter().any(is_forfeit)).map(|sector| sector as u64)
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
        self.last_flush = self.last_flush.max(began);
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

    /// Excuses the flushed writes that an image with these values lacks, and gives whether there are any.
    pub fn excuse_missing(&mut self, values: &[u64]) -> bool {
        let (now, mut has_any) = (self.tick(), false);
        for (sector, value) in (0..).zip(values) {
            while let Some(number) = self.replacement(sector, *value, now, true) {
                let change = &mut self.changes[number];
                assert!(change.by_worker && change.value != 0, "change {number} is lost, and was never in a log alone");
                (change.must_survive, change.flushed, has_any) = (false, false, true);
            }
        }
        has_any
    }

    /// When the last of these writes began.
    pub fn newest_of(&self, values: &[u64]) -> u64 {
        values.iter().filter_map(|value| self.changes.get(*value as usize)).map(|it| it.began).max().unwrap_or(0)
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
            if let Some(latest) = self.replacement(sector, value, since, only_flushed) {
                panic!("{what} has write {value} in sector {sector}, after change {latest}");
            }
        }
    }

    /// Whether that is so for one sector.
    pub fn allows(&self, sector: u64, value: u64, since: u64, only_flushed: bool) -> bool {
        self.replacement(sector, value, since, only_flushed).is_none()
    }

    /// The change that rules out `value`.
    fn replacement(&self, sector: u64, value: u64, since: u64, only_flushed: bool) -> Option<usize> {
        let changes = || self.by_sector[sector as usize].iter().map(|number| (*number, &self.changes[*number]));
        let counts = |change: &RecordedChange| {
            change.must_survive && (change.flushed || !only_flushed) && change.ended < Some(since.max(1))
        };
        let (latest, change) =
            changes().filter(|(_, change)| counts(change)).max_by_key(|(_, change)| change.began).unwrap();
        let is_possible = |(_, other): (usize, &RecordedChange)| {
            let is_forfeit = other.forfeits && !counts(other) && changes().any(|(_, any)| any.value == value);
            (other.value == value || is_forfeit) && other.ended.is_none_or(|time| time >= change.began)
        };
        (!changes().any(is_possible)).then_some(latest)
    }
}
