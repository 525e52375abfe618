//! Seeded scenarios of the commit modes, for what the main run cannot reach.
//!
//! Each steers a `mapping` through its steps. The cluster and the disk delay operations, and fail none. The world's
//! checks hold as in any run, and each scenario names what must have happened in it.

mod encryption;
mod folders;
mod mapping;
mod neighbours;
mod refusals;
mod restart;

use std::rc::Rc;

use super::history::History;
use super::world::World;
use super::{in_world, seeds_or, tally};
use crate::commit_log::CommitMode;

const MODES: [CommitMode; 3] = [CommitMode::Data, CommitMode::Journal, CommitMode::Local];

/// Turns the faults off, and makes an image that has a journal and no parent.
fn prepare(world: &World) {
    world.calm.set(true);
    loop {
        world.create_image();
        if world.image().has_journal() && world.image().overlap == 0 {
            return world.commits.mode.set(CommitMode::Local);
        }
        world.osd.take();
        world.tally.take();
        world.history.replace(History::new());
    }
}

/// Each gets its turn, which dice would not ensure with so few seeds.
fn in_turn<T: Copy>(choices: &[T], seed: u64) -> T {
    choices[seed as usize % choices.len()]
}

/// Runs a scenario with `count` seeds, unless `SEEDS` names others. Each of `expected` must happen.
fn run(count: u64, expected: &[&str], scenario: impl AsyncFn(&Rc<World>, u64)) {
    let totals = tally(seeds_or(count), |seed| {
        in_world(seed, async |world| {
            prepare(world);
            scenario(world, seed).await;
        })
    });
    for what in expected.iter().filter(|_| seeds_or(count).count() as u64 >= count) {
        assert!(totals.contains_key(what), "no {what}");
    }
}
