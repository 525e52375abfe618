//! `rbd migration execute` and `commit`.

use std::ffi::CStr;

use tokio::time::sleep;

use super::checks::{falsely_marked, running_migration, snapshot_before};
use super::source::{SOURCE_HEADER, SOURCE_PREFIX};
use crate::rbd::format::{Encoder, HEAD, Job, Message};
use crate::simulation::checks::check_all_maps;
use crate::simulation::cluster::{MigrationStage, Osd, OwnedOp, connect};
use crate::simulation::image::{HEADER, call, header_of, read_all, sector_of};
use crate::simulation::operator::{run_mortal, wait_for_owner};
use crate::simulation::world::World;
use crate::simulation::{SECTOR, SECTORS};

/// Sees the migration through, unless the device ends first.
pub async fn run(world: &World) {
    let source = world.osd.borrow().list(SOURCE_PREFIX);
    let is_executed = execute(world).await;
    if is_executed {
        sleep(world.pause(&[0, 100, 2000])).await;
    }
    assert!(world.osd.borrow().list(SOURCE_PREFIX) == source, "the source has changed");
    if is_executed {
        commit(world).await;
    }
}

async fn execute(world: &World) -> bool {
    let has_lock = world.image().has_lock();
    sleep(world.pause(&[0, 1000, 5000, 30_000])).await;
    set_stage(&mut world.osd.borrow_mut(), MigrationStage::Executing);
    if !has_lock {
        copy_as_librbd(world).await;
    } else if !ask_owner(world).await {
        return false;
    }
    // The command takes a while to record it, and the image is in use meanwhile.
    world.check_independent();
    sleep(world.pause(&[0, 30, 1000])).await;
    world.check_independent();
    set_stage(&mut world.osd.borrow_mut(), MigrationStage::Executed);
    check_all_maps(&world.osd.borrow());
    world.check_snapshots();
    notify(world).await;
    true
}

/// Runs the command again and again, until it has succeeded.
async fn ask_owner(world: &World) -> bool {
    while wait_for_owner(world).await {
        let (worker, marked) = (world.worker.get(), falsely_marked(&world.osd.borrow()));
        if run_mortal(world, async |_| Ok((Job::Migrate, "migrations by the owner"))).await {
            // Any others are being copied for a write.
            let left = &marked & &falsely_marked(&world.osd.borrow());
            assert!(left.is_empty(), "the objects {left:?} stay marked and absent over the parent");
            if world.worker.get() != worker {
                world.count("migrations that outlast a worker");
            }
            return true;
        }
        sleep(world.pause(&[100, 1000])).await;
    }
    false
}

/// Without a lock the command copies each object itself, while the device may be copying it too.
async fn copy_as_librbd(world: &World) {
    let (image, record) = (world.image(), running_migration(&world.osd.borrow()).unwrap().clone());
    let revisions = Vec::from_iter(record.snapshots.iter().map(|(_, ours)| *ours).chain([HEAD]));
    let read = |id: &u64| {
        let osd = world.osd.borrow();
        (*id, read_all(&osd, Some(*id)), header_of(&osd).versions[id].overlap.unwrap_or(0) / SECTOR)
    };
    // Where the device has changed the head already, the guard refuses the step.
    let revisions = Vec::from_iter(revisions.iter().map(read));
    for number in 0..image.object_count(SECTORS) {
        let mut previous = None;
        for (id, all, overlap) in &revisions {
            let data = Vec::from_iter(image.sectors_in(number).map(|sector| sector_of(all, sector))).concat();
            let is_over_parent = image.sectors_in(number).any(|sector| sector < *overlap);
            let content = (is_over_parent || data != vec![0; data.len()]).then_some(data);
            if content != std::mem::replace(&mut previous, content.clone()) {
                sleep(world.pause(&[3, 30, 300])).await;
                let (name, before) = (image.object_name(number), snapshot_before(&record, *id));
                let op = content.map_or(OwnedOp::Remove, |data| OwnedOp::Write(0, data));
                let osd = &mut *world.osd.borrow_mut();
                if !osd.has_seen(&name, before) {
                    osd.write(&name, 0, before, &[op]).unwrap_or_default();
                }
            }
        }
    }
    world.count("migrations by librbd");
}

async fn commit(world: &World) {
    change_headers(&mut world.osd.borrow_mut(), &Encoder::new(), c"migration_remove");
    notify(world).await;
    // Its objects read as zeros for a while before its header is missed.
    for prefix in [SOURCE_PREFIX, SOURCE_HEADER] {
        remove_all(&mut world.osd.borrow_mut(), prefix);
        sleep(world.pause(&[0, 100, 5000])).await;
    }
    world.count(if world.worker.get().is_some() { "commits under the device" } else { "commits between workers" });
}

fn remove_all(osd: &mut Osd, prefix: &str) {
    for (name, _) in osd.list(prefix) {
        osd.write(&name, 0, 0, &[OwnedOp::Remove]).unwrap_or_default();
    }
    osd.trim_snapshots(prefix, &[]);
}

fn set_stage(osd: &mut Osd, stage: MigrationStage) {
    change_headers(osd, &Encoder::new().u8(stage as u8).bytes(""), c"migration_set_state");
}

fn change_headers(osd: &mut Osd, arguments: &Encoder, method: &'static CStr) {
    for header in [SOURCE_HEADER, HEADER] {
        call(osd, header, Encoder(arguments.0.clone()), method);
    }
}

/// The command goes on whether or not anybody has heard it.
async fn notify(world: &World) {
    let cluster = connect(world.next_id());
    if !world.one_in(3)
        && let Ok(header) = crate::rbd::find(cluster, &"rbd/disk".parse().unwrap()).await
    {
        let _ = header.notify(Message::HeaderUpdate).await;
    }
}
