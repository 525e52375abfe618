//! Readers that run our code with no watch and no lock, as a clone does on its parent. Nobody tells them of the commit.

use std::ops::Range;

use tokio::time::sleep;

use super::checks::running_migration;
use crate::disk::Disk;
use crate::rbd::format::HEAD;
use crate::rbd::{self, open_unwatched};
use crate::simulation::SECTOR;
use crate::simulation::checks::revisions;
use crate::simulation::cluster::connect;
use crate::simulation::image::{SECTORS_MIN, header_of};
use crate::simulation::world::World;
use crate::support::error::Result;

/// Opens one revision after another.
pub async fn run(world: &World) {
    // A journal may be ahead of the head's objects, and a flatten would go unnoticed.
    let reads_head = !world.image().has_journal() && world.image().overlap == 0;
    for _ in 0..4 {
        let snapshots = Vec::from_iter(world.history.borrow().snapshots.iter().map(|(id, _)| *id));
        let choices = [snapshots, vec![HEAD; if reads_head { 2 } else { 0 }]].concat();
        if !choices.is_empty() {
            let revision = world.choose(&choices);
            if let Err(error) = read_for_a_while(world, revision).await {
                let is_excused = world.injects_failures() || is_removed(world, revision);
                assert!(is_excused, "revision {revision} cannot be read: {error}");
            }
        }
        sleep(world.pause(&[100, 3000])).await;
    }
}

fn is_removed(world: &World, revision: u64) -> bool {
    revisions(&world.osd.borrow()).all(|other| other != revision)
}

async fn read_for_a_while(world: &World, revision: u64) -> Result<()> {
    let header = rbd::find(connect(world.next_id()), &"rbd/disk".parse()?).await?;
    let image = open_unwatched(&header, revision).await?;
    let had_source = running_migration(&world.osd.borrow()).is_some();
    // The head may shrink.
    let end = if revision == HEAD { SECTORS_MIN } else { image.geometry().size / SECTOR };
    for _ in 0..world.pick(2..12) {
        let start = world.pick(0..end);
        let sectors = start..(start + world.pick(1..40)).min(end);
        let last_flush = world.history.borrow().last_flush;
        let data = image.read(sectors.start * SECTOR..sectors.end * SECTOR).await?;
        check(world, revision, sectors, &data, last_flush);
        if had_source && header_of(&world.osd.borrow()).migration.is_none() {
            world.count("reads that outlast the source");
        }
        sleep(world.pause(&[0, 100, 3000])).await;
    }
    Ok(())
}

fn check(world: &World, revision: u64, sectors: Range<u64>, data: &[u8], last_flush: u64) {
    let history = world.history.borrow();
    if revision == HEAD {
        history.check("a reader", sectors.start, data, last_flush, true);
        world.count("reads of the head");
    } else if !is_removed(world, revision) {
        let (_, all) = history.snapshots.iter().find(|(id, _)| *id == revision).unwrap();
        let is_right = all.iter().skip((sectors.start * SECTOR) as usize).zip(data).all(|(due, read)| due == read);
        assert!(is_right, "a reader finds other data in the sectors {sectors:?} of snapshot {revision}");
        world.count("reads of snapshots");
    }
}
