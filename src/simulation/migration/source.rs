//! A migration's source with a random past, and the destination as `rbd migration prepare` leaves it.

use std::ops::Range;

use crate::rbd::format::{Encoder, Features};
use crate::simulation::cluster::{MigrationRecord, MigrationStage, Osd, OwnedOp, StoredHeader};
use crate::simulation::history::content;
use crate::simulation::image::{
    HEADER, ImageView, SECTORS_MIN, attach_parent, call, create_header, header_of, read_own, sector_of, set_size,
};
use crate::simulation::world::World;
use crate::simulation::{SECTOR, SECTORS};

pub const SOURCE_HEADER: &str = "rbd_header.source";
pub const SOURCE_PREFIX: &str = "rbd_data.source";

fn source_header(osd: &Osd) -> &StoredHeader {
    osd.head(SOURCE_HEADER).unwrap().header.as_ref().unwrap()
}

fn source_view(osd: &Osd) -> ImageView {
    ImageView::new(source_header(osd), SOURCE_PREFIX)
}

/// All sectors of the source's head or of one of its snapshots.
pub fn read_source(osd: &Osd, revision: u64) -> Vec<u8> {
    let overlap = source_header(osd).versions[&revision].overlap.unwrap_or(0);
    read_own(osd, source_view(osd), Some(revision), overlap / SECTOR)
}

/// Makes the image, which is new, the destination of a migration. It gets the source's sizes and snapshots, and no data.
pub fn prepare(world: &World) {
    let flattens = create_source(world);
    let mut snapshots = Vec::new();
    for _ in 0..world.choose(&[0, 1, 2, 3, 4]) {
        change_source(world);
        let theirs = world.next_id();
        let add = Encoder::new().bytes(theirs.to_string()).u64(theirs);
        call(&mut world.osd.borrow_mut(), SOURCE_HEADER, add, c"snapshot_add");
        let ours = world.snapshot();
        world.history.borrow_mut().snapshots.push((ours, read_source(&world.osd.borrow(), theirs)));
        snapshots.push((theirs, ours));
    }
    change_source(world);
    let (overlap, osd) = (world.image().sectors * SECTOR, &mut *world.osd.borrow_mut());
    osd.has_migration = true;
    let (other, stage) = ("source".into(), MigrationStage::Prepared);
    let record = MigrationRecord { is_source: false, pool: 1, other, snapshots, overlap, flattens, stage };
    call(osd, HEADER, record.encode(), c"migration_set");
    let record = MigrationRecord { is_source: true, other: "id".into(), snapshots: Vec::new(), ..record };
    call(osd, SOURCE_HEADER, record.encode(), c"migration_set");
    let history = &mut *world.history.borrow_mut();
    history.last_flush = history.tick();
}

/// The source of a clone is a clone too. Gives whether the destination is to do without the parent.
fn create_source(world: &World) -> bool {
    let (image, osd) = (world.image(), &mut *world.osd.borrow_mut());
    let ours = (header_of(osd).order, header_of(osd).striping);
    let (order, striping) = if world.one_in(2) { ours } else { (world.pick(12..16) as u8, world.choose_striping()) };
    if (order, striping) != ours {
        world.count("changed layouts");
    }
    let features = Features::LAYERING.0 | striping.map_or(0, |_| Features::STRIPING.0);
    create_header(osd, "source", image.sectors, order, features);
    if let Some((unit, count)) = striping {
        call(osd, SOURCE_HEADER, Encoder::new().u64(unit).u64(count), c"set_stripe_unit_count");
    }
    if image.overlap > 0 {
        attach_parent(osd, SOURCE_HEADER);
    }
    let flattens = image.overlap > 0 && world.one_in(3);
    if flattens {
        world.count("flattened sources");
        call(osd, HEADER, Encoder::new(), c"parent_detach");
    }
    flattens
}

/// What happens to the source between two snapshots.
fn change_source(world: &World) {
    let osd = &mut *world.osd.borrow_mut();
    for _ in 0..world.choose(&[0, 2, 5, 10]) {
        let source = source_view(osd);
        let start = world.pick(0..source.sectors);
        let sectors = start..(start + world.pick(1..world.choose(&[4, 20, 80]))).min(source.sectors);
        match world.pick(0..12) {
            0 => {
                let end = world.pick(SECTORS_MIN..SECTORS + 1);
                world.cut_off(osd, source, end);
                call(osd, SOURCE_HEADER, Encoder::new().u64(end * SECTOR), c"set_size");
                set_size(osd, end);
            }
            kind => store(world, osd, sectors, kind < 4),
        }
    }
}

/// Writes or discards some sectors of the source.
fn store(world: &World, osd: &mut Osd, sectors: Range<u64>, is_zero: bool) {
    let (source, change) = (source_view(osd), world.history.borrow_mut().begin(sectors.clone(), is_zero, false));
    let old = read_own(osd, source, None, source.overlap);
    for number in 0..source.object_count(source.sectors) {
        let own = Vec::from_iter(source.sectors_in(number).filter(|sector| *sector < source.sectors));
        let Some(first) = own.iter().position(|sector| sectors.contains(sector)) else { continue };
        let changed = Vec::from_iter(own.iter().filter(|sector| sectors.contains(sector)));
        let (name, start) = (source.object_name(number), first as u64 * SECTOR);
        let is_over_parent = own[0] < source.overlap;
        if is_over_parent && osd.head(&name).is_none() {
            let data = Vec::from_iter(own.iter().map(|sector| sector_of(&old, *sector))).concat();
            osd.write(&name, 0, 0, &[OwnedOp::Write(0, data)]).unwrap();
        }
        let op = match changed.len() {
            _ if !is_zero => {
                let data = Vec::from_iter(changed.iter().map(|sector| content(change, **sector..**sector + 1)));
                OwnedOp::Write(start, data.concat())
            }
            _ if osd.head(&name).is_none() => continue,
            count if count == own.len() && !is_over_parent => OwnedOp::Remove,
            count if first + count == own.len() => OwnedOp::Truncate(start),
            count => OwnedOp::Zero(start..start + count as u64 * SECTOR),
        };
        osd.write(&name, 0, source.sequence, &[op]).unwrap();
    }
    world.history.borrow_mut().end(change, true, true);
}
