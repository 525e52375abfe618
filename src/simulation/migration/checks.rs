//! What the destination of a migration reads as, and what must hold at each step of a copy and after the last.

use std::collections::BTreeSet;

use super::source::read_source;
use crate::rbd::format::{HEAD, ObjectState};
use crate::simulation::checks::{check_maps, revisions};
use crate::simulation::cluster::{MigrationRecord, MigrationStage, Osd, OwnedOp};
use crate::simulation::image::{DATA_PREFIX, ImageView, MAP, header_of, read_all, read_own, sector_of, values_in};
use crate::simulation::world::World;
use crate::simulation::{SECTOR, SECTORS};

/// The image's migration, until it has been executed.
pub fn running_migration(osd: &Osd) -> Option<&MigrationRecord> {
    header_of(osd).migration.as_ref().filter(|record| record.stage != MigrationStage::Executed)
}

/// The snapshot that the step for a revision is written after, or 0. Later snapshots share the head's step.
pub fn snapshot_before(record: &MigrationRecord, revision: u64) -> u64 {
    record.snapshots.iter().map(|(_, ours)| *ours).rfind(|ours| *ours < revision).unwrap_or(0)
}

/// Whether an object may still have an earlier revision's data in this one. Nobody may believe it or its map then.
pub fn awaits_copy(osd: &Osd, object: &str, revision: u64) -> bool {
    running_migration(osd).is_some_and(|record| !osd.has_seen(object, snapshot_before(record, revision)))
}

/// Puts the source's data into a revision's, wherever the object is absent or awaits its copy.
pub fn show_source(osd: &Osd, revision: u64, all: &mut [u8]) {
    let Some(record) = running_migration(osd) else { return };
    let theirs = record.snapshots.iter().find(|(_, ours)| *ours == revision).map_or(HEAD, |(theirs, _)| *theirs);
    let (image, mut source) = (ImageView::of(osd), read_source(osd, theirs));
    let size = header_of(osd).versions[&revision].size as usize;
    source.splice(size.., vec![0; all.len() - size]);
    for number in 0..image.object_count(SECTORS) {
        let name = image.object_name(number);
        if awaits_copy(osd, &name, revision) || osd.revision(&name, Some(revision)).is_none() {
            for start in image.sectors_in(number).map(|sector| (sector * SECTOR) as usize) {
                all[start..][..SECTOR as usize].copy_from_slice(&source[start..][..SECTOR as usize]);
            }
        }
    }
}

/// The absent objects with data behind them that the head's map calls present. librbd's flatten would pass over them.
pub fn falsely_marked(osd: &Osd) -> BTreeSet<u64> {
    let image = ImageView::of(osd);
    let Some(states) = osd.data(MAP, None).filter(|_| image.has_map() && header_of(osd).versions[&HEAD].flags == 0)
    else {
        return BTreeSet::new();
    };
    let is_false = |number: &u64| {
        [ObjectState::Written as u8, ObjectState::Unchanged as u8].contains(&states[*number as usize])
            && osd.head(&image.object_name(*number)).is_none()
            && values_in(osd, *number, None).iter().any(|value| *value != 0)
    };
    (0..image.object_count(image.sectors)).filter(is_false).collect()
}

impl World {
    /// As under librbd, the source shows through the objects that an unfinished shrink has removed. So a snapshot that is
    /// taken now may lose its data from this sector on at the commit.
    pub fn first_uncovered(&self) -> Option<u64> {
        running_migration(&self.osd.borrow()).and(self.history.borrow().first_forfeit())
    }

    /// Every revision must read the same without the source.
    pub fn check_independent(&self) {
        let (osd, history) = (self.osd.borrow(), self.history.borrow());
        let snapshots = history.snapshots.iter().map(|(id, data)| (*id, data.len() as u64 / SECTOR));
        let ends = snapshots.chain([(HEAD, history.first_forfeit().unwrap_or(SECTORS))]);
        for (id, end) in ends.filter(|(id, _)| revisions(&osd).any(|other| other == *id)) {
            let overlap = header_of(&osd).versions[&id].overlap.unwrap_or(0) / SECTOR;
            let (own, all) = (read_own(&osd, self.image(), Some(id), overlap), read_all(&osd, Some(id)));
            for sector in 0..end {
                let is_same = sector_of(&own, sector) == sector_of(&all, sector);
                assert!(is_same, "revision {id} needs the source, in sector {sector}");
            }
        }
    }

    /// An object has passed a client's guard, and has got these changes after the snapshot `sequence`.
    pub fn on_copy_step(&self, object: &str, client: u64, sequence: u64, changes: &[OwnedOp]) {
        let Some(number) = object.strip_prefix(DATA_PREFIX).filter(|_| !changes.is_empty()) else { return };
        self.check_owner(object, client);
        assert!(!self.osd.borrow().has_seen(object, sequence + 1), "{object} is taken back to an earlier revision");
        check_maps(&self.osd.borrow(), [u64::from_str_radix(&number[1..], 16).unwrap()].into_iter());
        self.count(match changes {
            [OwnedOp::Remove] => "steps that remove",
            _ if sequence > 0 => "later steps",
            _ => "first steps",
        });
        if awaits_copy(&self.osd.borrow(), object, HEAD) {
            self.kill_one_in(15, client, "kills within a copy");
        }
    }
}
