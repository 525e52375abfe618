//! A deterministic simulation of the real cache and RBD code, on a virtual clock.
//!
//! The `cluster` delays, reorders and fails operations. The `device` serves an `application`, and its workers are killed
//! at any step. The `peers` take the lock, take snapshots, resize the `image` and cut the worker off, and an `operator`
//! asks the lock's owner for jobs. Every read, every snapshot and the store after every flush must be explained by the
//! `history` of requests. `checks` watches each operation, and `journal` those on a journal, which a `mirror` follows.
//! The device may answer flushes from the journal or from a `log_disk`, and `commits` says what may then be lost.
//! `commit_cases` has what does not fit such a run: other folders and images, `restart` and encryption.
//! It is built only for tests, and reaches the product through the same traits as librados does.
//!
//! `SEEDS=0..100000 cargo test --release simulation::every_seed` runs any range, and a failure names its seed.

mod application;
mod checks;
mod cluster;
mod commit_cases;
mod commits;
mod conformance;
mod device;
mod history;
mod image;
mod journal;
mod journal_entry;
mod journal_reader_tests;
mod log_disk;
mod migration;
mod mirror;
mod operator;
mod peers;
mod state_folder;
mod world;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Once;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, join_all};

use self::world::{Defect, World};

const SECTOR: u64 = 512;
/// The image is never larger.
const SECTORS: u64 = 192;

thread_local! {
    static HAS_PANICKED: Cell<bool> = const { Cell::new(false) };
}

/// Tokio would swallow a panic in a task, which in the product ends the process.
fn note_panics() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let print = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            HAS_PANICKED.set(true);
            print(info);
        }));
    });
    HAS_PANICKED.set(false);
}

/// Runs `test` in a new world.
fn in_world(seed: u64, test: impl AsyncFnOnce(&Rc<World>)) -> Rc<World> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    note_panics();
    runtime.block_on(async {
        let world = World::create(seed);
        drive(&world, test(&world).boxed_local()).await;
        world
    })
}

/// Keeps a world going until `test` has ended.
async fn drive(world: &Rc<World>, test: LocalBoxFuture<'_, ()>) {
    let driven = async {
        tokio::select! {
            biased;
            () = world.run_agenda(|| HAS_PANICKED.get()) => {}
            () = test => {}
            () = tokio::time::sleep(Duration::from_secs(4 * 3600)) => panic!("a request never ends"),
        }
        assert!(!HAS_PANICKED.get(), "a task has panicked");
    };
    world.enter(driven.boxed_local()).await
}

fn simulate(seed: u64, defect: Option<Defect>) -> Rc<World> {
    in_world(seed, async |world| {
        world.defect.set(defect);
        world.create_image();
        // Their states would overflow a test's stack.
        let clients =
            [device::run(world).boxed_local(), peers::run(world).boxed_local(), operator::run(world).boxed_local()];
        mirror::follow(world, join_all(clients).map(drop)).await;
        world.check_store(true);
    })
}

fn seeds() -> Range<u64> {
    seeds_or(300)
}

fn seeds_or(count: u64) -> Range<u64> {
    let range = std::env::var("SEEDS").unwrap_or(format!("0..{count}"));
    let (first, end) = range.split_once("..").expect("SEEDS is a range such as 7..8");
    first.parse().unwrap()..end.parse().unwrap()
}

/// Runs each seed, and sums up what has happened.
fn tally(seeds: Range<u64>, run: impl Fn(u64) -> Rc<World>) -> BTreeMap<&'static str, u64> {
    let mut totals = BTreeMap::<&str, u64>::new();
    for seed in seeds {
        let Ok(world) = catch_unwind(AssertUnwindSafe(|| run(seed))) else {
            panic!("it failed with SEEDS={seed}..{}", seed + 1)
        };
        world.tally.borrow().iter().for_each(|(what, count)| *totals.entry(what).or_default() += count);
    }
    println!("{totals:#?}");
    totals
}

#[test]
fn every_seed_keeps_the_promises() {
    let totals = tally(seeds(), |seed| simulate(seed, None));
    // A simulation in which nothing happens would pass too.
    if seeds().count() >= 300 {
        for what in [
            "recovered pages",
            "refused takeovers",
            "kills between stores",
            "kills between steps",
            "handovers",
            "handovers with --commit journal",
            "handovers with --commit local",
            "resumptions",
            "expired blocklist entries",
            "mappings on another node",
            "checked snapshots",
            "maps stored whole",
            "copy-ups",
            "striped images",
            "shrinks",
            "snapshots by the owner",
            "snapshot removals by the owner",
            "growths by the owner",
            "shrinks by the owner",
            "flattens by the owner",
            "sparsifications by the owner",
            "map rebuilds by the owner",
            "feature changes by the owner",
            "metadata changes by the owner",
            "repeated requests",
            "abandoned jobs",
            "checked commits",
            "replayed changes",
            "replayed jobs",
            "torn tails",
            "trimmed journal objects",
            "compared mirrors",
            "mirrored snapshots",
            "commits in the journal alone",
            "commits in the log alone",
            "discarded logs",
            "kills after a commit",
            "kills before a sync",
            "wrapped logs",
            "log disk faults",
            "log disk hangs",
            "logs that cannot be made",
            "damaged logs",
            "power cuts",
            "recovered commits",
            "refused mappings",
            "refused peers",
        ] {
            assert!(totals.get(what) > Some(&5), "too few {what}");
        }
        for what in [
            "torn log writes",
            "power cuts during a recovery",
            "commits lost with the node",
            "commits overtaken by a peer",
            "commits without a cluster",
        ] {
            assert!(totals.contains_key(what), "no {what}");
        }
    }
}

#[test]
fn a_seed_repeats_exactly() {
    for seed in 0..10 {
        let [first, second] = [(); 2].map(|()| simulate(seed, None).digest.get());
        assert_eq!(first, second, "seed {seed}");
    }
}

/// `scripts/mutants` does the same with faults in the product's own code.
#[test]
fn the_checks_notice_a_cluster_that_breaks_its_promises() {
    for (defect, symptom) in [
        (Defect::DropsWrites, "has write"),
        (Defect::ReadsZeros, "has write 0"),
        (Defect::IgnoresSnapshots, "has changed"),
        (Defect::SendsWhileSuspended, "is changed"),
    ] {
        let failure = |seed| catch_unwind(|| drop(simulate(seed, Some(defect)))).err()?.downcast::<String>().ok();
        assert!((0..1000).filter_map(failure).any(|message| message.contains(symptom)), "{defect:?} was not noticed");
    }
}
