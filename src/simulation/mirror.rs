//! A copy of a journaled image that is made from its journal alone, as `rbd-mirror` makes one. It lags, and must end
//! up the same as the image.

use std::collections::BTreeMap;

use bytes::Bytes;
use tokio::task::LocalSet;
use tokio::time::sleep;

use super::SECTOR;
use super::cluster::Osd;
use super::commits::{LogRole, MARKER};
use super::image::{header_of, read_all, values};
use super::journal::{call_journal, commit, journal_of, newest};
use super::journal_entry::{LoggedEvent, LoggedJob};
use super::peers;
use super::world::World;
use crate::rbd::format::{Encoder, HEAD};

const CLIENT: &str = "mirror";

/// The head or a snapshot, in sectors.
#[derive(Clone, Debug, PartialEq)]
struct MirroredRevision {
    size: u64,
    values: Vec<u64>,
}

/// All that must be the same on both sides.
#[derive(Debug, PartialEq)]
struct MirroredImage {
    head: MirroredRevision,
    snapshots: BTreeMap<Bytes, MirroredRevision>,
    features: u64,
    has_parent: bool,
    metadata: BTreeMap<Bytes, Bytes>,
}

impl MirroredImage {
    fn of(osd: &Osd) -> Self {
        let header = header_of(osd);
        let revision = |id: u64| MirroredRevision {
            size: header.versions[&id].size / SECTOR,
            values: values(&read_all(osd, Some(id))),
        };
        let snapshots = header.snapshots().filter(|id| !header.versions[id].is_trashed);
        Self {
            head: revision(HEAD),
            snapshots: snapshots.map(|id| (header.versions[&id].name.clone(), revision(id))).collect(),
            features: header.features,
            has_parent: header.versions[&HEAD].overlap.is_some(),
            metadata: header.metadata.clone().into_iter().filter(|(key, _)| key != MARKER).collect(),
        }
    }

    fn run(&mut self, job: LoggedJob) {
        match job {
            LoggedJob::CreateSnapshot(name) => drop(self.snapshots.entry(name).or_insert(self.head.clone())),
            LoggedJob::RemoveSnapshot(name) => drop(self.snapshots.remove(&name)),
            LoggedJob::Resize(size) => {
                self.head.size = size;
                self.head.values[size as usize..].fill(0);
            }
            LoggedJob::Flatten => self.has_parent = false,
            LoggedJob::SetFeatures(features, true) => self.features |= features,
            LoggedJob::SetFeatures(features, false) => self.features &= !features,
            LoggedJob::SetMetadata(key, Some(value)) => drop(self.metadata.insert(key, value)),
            LoggedJob::SetMetadata(key, None) => drop(self.metadata.remove(&key)),
        }
    }
}

struct Mirror {
    copy: MirroredImage,
    /// An object, a tag and an entry for each column, newest first.
    position: Vec<[u64; 3]>,
    /// The jobs that have begun, by their numbers. Each runs at its end, or at the end of its tag.
    jobs: BTreeMap<u64, LoggedJob>,
}

impl Mirror {
    fn end_tag(&mut self) {
        std::mem::take(&mut self.jobs).into_values().for_each(|job| self.copy.run(job));
    }

    fn apply(&mut self, event: LoggedEvent) {
        match event {
            LoggedEvent::Change(first, values) => {
                let blocks = |job: &&LoggedJob| matches!(job, LoggedJob::Resize(_) | LoggedJob::CreateSnapshot(_));
                if let Some(job) = self.jobs.values().find(blocks) {
                    panic!("the journal has a write within {job:?}");
                }
                assert!(first + values.len() as u64 <= self.copy.head.size, "the journal has a write past the end");
                self.copy.head.values[first as usize..][..values.len()].copy_from_slice(&values);
            }
            LoggedEvent::Flush => {}
            LoggedEvent::Begin(number, job) => assert!(self.jobs.insert(number, job).is_none()),
            LoggedEvent::End(number, result) => {
                let job = self.jobs.remove(&number).expect("a job ends that has not begun");
                assert!(result == 0, "a mirror stops at {job:?}, which has failed with {result}");
                self.copy.run(job);
            }
        }
    }

    /// Applies up to `most` entries, and commits them.
    fn advance(&mut self, world: &World, most: usize) {
        let osd = &mut *world.osd.borrow_mut();
        let width = u64::from(journal_of(osd).width);
        for ((tag, number), entry) in world.journal.borrow().after(newest(&self.position)).take(most) {
            if number == 0 {
                self.end_tag();
            }
            assert!(number == 0 || newest(&self.position) == Some((tag, number - 1)), "the mirror misses an entry");
            self.apply(entry.event.clone());
            self.position.retain(|[object, ..]| object % width != entry.object % width);
            self.position.insert(0, [entry.object, tag, number]);
        }
        commit(osd, CLIENT, &self.position);
    }

    /// Ends if the journal is disabled.
    async fn keep_up(&mut self, world: &World) {
        let pause_max = world.choose(&[1000, 10_000]);
        while world.image().has_journal() {
            self.advance(world, world.choose(&[5, 50, usize::MAX]));
            sleep(world.pause(&[pause_max])).await;
        }
    }
}

/// Runs `clients`, and meanwhile mirrors the image if it has a journal.
pub async fn follow(world: &World, clients: impl Future<Output = ()>) {
    if !world.image().has_journal() {
        return clients.await;
    }
    let data = Encoder::new().u32(1).bytes("copy").u32(0).u64(0).u32(0).versioned(2);
    call_journal(&mut world.osd.borrow_mut(), Encoder::new().bytes(CLIENT).bytes(data.0), c"client_register");
    let copy = MirroredImage::of(&world.osd.borrow());
    let mut mirror = Mirror { copy, position: Vec::new(), jobs: BTreeMap::new() };
    let mut clients = std::pin::pin!(clients);
    tokio::select! {
        biased;
        () = &mut clients => {}
        () = mirror.keep_up(world) => clients.await,
    }
    if !world.image().has_journal() {
        return world.count("disabled journals");
    }
    // The last owner may have been a peer that has failed.
    if !world.journal.borrow().is_committed() {
        LocalSet::new()
            .run_until(Box::pin(peers::write(world, world.next_id(), LogRole::Stock, || true)))
            .await
            .unwrap();
    }
    assert!(world.journal.borrow().is_committed(), "an owner has closed the image and left entries to replay");
    mirror.advance(world, usize::MAX);
    mirror.end_tag();
    assert_eq!(mirror.copy, MirroredImage::of(&world.osd.borrow()), "the mirror differs from the image");
    mirror.copy.snapshots.keys().for_each(|_| world.count("mirrored snapshots"));
    world.count("compared mirrors");
}
