//! The same device, peers and operator on an image in live migration.
//!
//! It has a `source` with snapshots, the `commands` execute and commit it at any time, and a `reader` that hears of
//! neither opens its revisions. `checks` says what they read as meanwhile, and that they end up without the source.
//!
//! `SEEDS=0..100000 cargo test --release simulation::migration` runs any range.

mod checks;
mod commands;
mod reader;
mod source;

use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::sync::Notify;
use tokio::time::sleep;

pub use checks::{awaits_copy, running_migration, show_source};

use super::checks::revisions;
use super::image::DATA_PREFIX;
use super::world::World;
use super::{device, in_world, operator, peers, seeds_or, tally};
use crate::commit_log::CommitMode;

/// Each takes a third of a second in a debug build.
const DEFAULT_SEEDS: u64 = 20;

/// Some time after a snapshot's removal the OSD forgets the objects that only it had, and with them their copy's progress.
async fn trim_snapshots(world: &World) {
    while !world.calm.get() {
        sleep(world.pause(&[300, 10_000])).await;
        let osd = &mut *world.osd.borrow_mut();
        osd.trim_snapshots(DATA_PREFIX, &Vec::from_iter(revisions(osd)));
    }
}

fn simulate(seed: u64) -> Rc<World> {
    in_world(seed, async |world| {
        world.create_image();
        // Local logs have their own simulation, and their refusals would keep the device away for most of this one.
        world.commits.mode.update(|mode| if mode == CommitMode::Local { CommitMode::Data } else { mode });
        source::prepare(world);
        let (ends_early, is_over) = (!world.one_in(4), Notify::new());
        let migrate = async {
            commands::run(world).await;
            // Most of a run would be spent on an image like any other.
            if ends_early {
                sleep(Duration::from_secs(2)).await;
                is_over.notify_one();
            }
        };
        let clients = [
            device::run(world).boxed_local(),
            peers::run(world).boxed_local(),
            // Jobs meet a copy in more ways than writes do.
            operator::run(world).boxed_local(),
            operator::run(world).boxed_local(),
            migrate.boxed_local(),
            reader::run(world).boxed_local(),
            trim_snapshots(world).boxed_local(),
        ];
        tokio::select! {
            biased;
            _ = join_all(clients) => world.check_store(true),
            () = is_over.notified() => world.check_snapshots(),
        }
    })
}

#[test]
fn every_seed_keeps_the_promises_of_a_migration() {
    let seeds = seeds_or(DEFAULT_SEEDS);
    let totals = tally(seeds.clone(), simulate);
    let often = [
        "first steps",
        "later steps",
        "kills within a copy",
        "changed layouts",
        "clones",
        "migrations by the owner",
        "migrations that outlast a worker",
        "commits under the device",
        "checked snapshots",
        "reads of snapshots",
        "reads of the head",
    ];
    let seldom = [
        "steps that remove",
        "flattened sources",
        "migrations by librbd",
        "commits between workers",
        "reads that outlast the source",
        "snapshots during a migration",
        "snapshot removals during a migration",
        "resizes during a migration",
    ];
    for (kinds, seeds_min, least) in [(&often[..], DEFAULT_SEEDS, 1), (&seldom[..], 300, 6)] {
        for what in kinds.iter().filter(|_| seeds.clone().count() as u64 >= seeds_min) {
            assert!(totals.get(what) >= Some(&least), "too few {what}");
        }
    }
}
