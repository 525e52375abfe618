//! Every change that anybody has asked for, and which contents of a sector that allows.

use std::ops::Range;

use super::{SECTOR, SECTORS};

/// A write, or with the value 0 a zero. Times count events.
struct Change {
    value: u64,
    by_server: bool,
    began: u64,
    /// After this it can no longer land on top of a change that begins later.
    ended: Option<u64>,
    /// It was answered, and nothing has excused its loss.
    owed: bool,
    flushed: bool,
}

pub struct History {
    clock: u64,
    changes: Vec<Change>,
    by_sector: Vec<Vec<usize>>,
}

fn word(value: u64, sector: u64) -> [u8; 8] {
    if value == 0 { [0; 8] } else { (value << 16 | sector).to_le_bytes() }
}

/// The bytes that a change puts in these sectors. Each says where it belongs.
pub fn content(value: u64, sectors: Range<u64>) -> Vec<u8> {
    sectors.map(|sector| word(value, sector).repeat(SECTOR as usize / 8)).collect::<Vec<_>>().concat()
}

impl History {
    pub fn new() -> Self {
        let blank = Change { value: 0, by_server: false, began: 0, ended: Some(0), owed: true, flushed: true };
        Self { clock: 0, changes: vec![blank], by_sector: vec![vec![0]; SECTORS as usize] }
    }

    pub fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// Gives the change's number, which is also a write's value.
    pub fn begin(&mut self, sectors: Range<u64>, is_zero: bool, by_server: bool) -> u64 {
        let (number, began) = (self.changes.len(), self.tick());
        let value = if is_zero { 0 } else { number as u64 };
        self.changes.push(Change { value, by_server, began, ended: None, owed: false, flushed: false });
        sectors.for_each(|sector| self.by_sector[sector as usize].push(number));
        number as u64
    }

    /// A change that has failed may or may not have taken effect.
    pub fn end(&mut self, number: u64, succeeded: bool, is_stable: bool) {
        let ended = Some(self.tick());
        let change = &mut self.changes[number as usize];
        (change.ended, change.owed, change.flushed) = (ended, succeeded, succeeded && is_stable);
    }

    /// A flush that began at this time has succeeded.
    pub fn flushed(&mut self, began: u64) {
        let covered = self.changes.iter_mut().filter(|change| change.owed && change.ended < Some(began));
        covered.for_each(|change| change.flushed = true);
    }

    /// What dead servers never answered can no longer land.
    pub fn close_unanswered(&mut self) {
        let now = self.tick();
        self.changes
            .iter_mut()
            .filter(|change| change.by_server)
            .for_each(|change| _ = change.ended.get_or_insert(now));
    }

    /// The machine has failed, or the device has failed loudly.
    pub fn excuse_unflushed(&mut self) {
        self.changes.iter_mut().for_each(|change| change.owed = change.flushed);
    }

    /// Panics unless each sector of `data` is some change's that no other had replaced by the time `since`.
    pub fn check(&self, what: &str, first: u64, data: &[u8], since: u64, only_flushed: bool) {
        for (sector, data) in (first..).zip(data.chunks(SECTOR as usize)) {
            let value = u64::from_le_bytes(data[..8].try_into().unwrap()) >> 16;
            assert!(
                data[..8] == word(value, sector) && data[8..] == data[..data.len() - 8],
                "{what} has a torn or misplaced sector {sector}"
            );
            let changes = || self.by_sector[sector as usize].iter().map(|number| (*number, &self.changes[*number]));
            let counts =
                |change: &Change| change.owed && (change.flushed || !only_flushed) && change.ended < Some(since);
            let (latest, change) =
                changes().filter(|(_, change)| counts(change)).max_by_key(|(_, change)| change.began).unwrap();
            let is_possible = |(_, other): (usize, &Change)| {
                other.value == value && other.ended.is_none_or(|time| time >= change.began)
            };
            assert!(changes().any(is_possible), "{what} has write {value} in sector {sector}, after change {latest}");
        }
    }
}
