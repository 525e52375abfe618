//! A deterministic simulation of the real cache, image and RBD code over a cluster that delays, reorders and fails
//! operations, among peers that take the lock and snapshots, with the server cut off or killed at any step.
//!
//! `SEEDS=0..100000 cargo test --release simulation::every_seed` runs any range, and a failure names its seed.

mod classes;
mod history;
mod link;
mod peers;
pub mod rados;
mod server;
mod world;

use std::ops::Range;
use std::panic::catch_unwind;
use std::rc::Rc;
use std::time::Duration;

use self::world::World;
use crate::layers::cache::probe::{Bug, PLANTED};
use crate::rados::{Cluster, Options};
use crate::rbd::format::Catalog;

const SECTOR: u64 = 512;
const SECTORS: u64 = 192;

/// The simulated time.
pub fn now() -> Duration {
    World::current().began.elapsed()
}

/// The simulated machine is never suspended.
pub fn time_asleep() -> Duration {
    Duration::ZERO
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

fn simulate(seed: u64) -> Rc<World> {
    runtime().block_on(async {
        let world = World::create(seed);

        let story = async {
            tokio::join!(server::run(&world), peers::run(&world));
            world.check_store(true);
        };
        tokio::select! {
            biased;
            () = world.turn() => {}
            () = story => {}
            () = tokio::time::sleep(Duration::from_secs(4 * 3600)) => panic!("a request never ends"),
        }
        world
    })
}

fn seeds() -> Range<u64> {
    let range = std::env::var("SEEDS").unwrap_or("0..300".into());
    let (first, end) = range.split_once("..").expect("SEEDS is a range such as 7..8");
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn every_seed_keeps_the_promises() {
    let mut totals = std::collections::BTreeMap::<&str, u64>::new();
    for seed in seeds() {
        let Ok(world) = catch_unwind(|| simulate(seed)) else { panic!("it failed with SEEDS={seed}..{}", seed + 1) };
        world.tally.borrow().iter().for_each(|(what, count)| *totals.entry(what).or_default() += count);
    }
    println!("{totals:#?}");
    // A simulation in which nothing happens would pass too.
    if seeds().count() >= 300 {
        for what in [
            "inherited pages",
            "refused successions",
            "kills between stores",
            "hand-overs",
            "resumptions",
            "expired blocklist entries",
            "checked snapshots",
            "maps stored whole",
        ] {
            assert!(totals.get(what) > Some(&10), "too few {what}");
        }
    }
}

#[test]
fn a_lock_is_kept_after_a_renewal_that_landed_unknown_to_us() {
    runtime().block_on(async {
        let world = World::create(0);
        world.calm.set(true);
        let story = async {
            let options = Options { name: Some("1".into()), ..Options::default() };
            let header = Catalog::open(Cluster::connect(&options).await?, "pool", "").await?.find("disk").await?;
            assert!(header.try_lock(1).await? && header.keep_lock(1, 2).await?);
            // Had that timed out, we would still take the cookie for the first watch's.
            header.keep_lock(1, 3).await
        };
        tokio::select! {
            () = world.turn() => unreachable!(),
            kept = story => assert!(kept.unwrap()),
        }
    });
}

#[test]
fn a_seed_repeats_exactly() {
    for seed in 0..10 {
        let [first, second] = [(); 2].map(|()| simulate(seed).digest.get());
        assert_eq!(first, second, "seed {seed}");
    }
}

#[test]
fn planted_bugs_are_found() {
    for (bug, symptom) in [
        (Bug::FlushSkipsWritesInFlight, "the store has"),
        (Bug::LandingCleansNewerVersions, "has write"),
        (Bug::StaleFill, "a read has"),
        (Bug::SlotFreedTooEarly, "has write"),
    ] {
        PLANTED.set(Some(bug));
        let found = (0..3000).find_map(|seed| Some((seed, catch_unwind(|| drop(simulate(seed))).err()?)));
        let (seed, panic) = found.unwrap_or_else(|| panic!("{bug:?} was not found"));
        let message = panic.downcast::<String>().unwrap();
        assert!(message.contains(symptom), "{bug:?}: {message}");
        println!("{bug:?} is found by seed {seed}");
    }
}
