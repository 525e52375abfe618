//! The object map in use: a copy to consult, and updates that are gathered into few operations.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use futures_util::{StreamExt, stream};
use tokio::sync::oneshot;

use super::Layout;
use crate::disk::Objects;
use crate::rbd::format::{Features, Header, MapObject, MutableMetadata, ObjectState, States};
use crate::support::error::{Context, Kind, Result};

const UPDATES_IN_FLIGHT_MAX: usize = 64;
/// How many objects that need no update one range may span to join two that do.
const BRIDGE_OBJECTS_MAX: u64 = 256;

/// Storing this much of the whole map costs about as much as updating one range.
const BYTES_PER_UPDATE: usize = 16 << 10;

type Waiters = Vec<oneshot::Sender<Result<()>>>;

/// One call's worth of updates.
struct Update {
    objects: Range<u64>,
    state: ObjectState,
    /// The objects that asked for it.
    waiters: Vec<(u64, Waiters)>,
}

pub struct ObjectMap {
    header: Header,
    /// The one that it was loaded for.
    metadata: MutableMetadata,
    stored: MapObject,
    /// Says `Absent` or `Written` only when the stored map does too, with no update to the contrary under way.
    states: RefCell<States>,
    queue: RefCell<BTreeMap<u64, (ObjectState, Waiters)>>,
    sending: Cell<bool>,
}

impl ObjectMap {
    /// `None` if the map is missing, damaged or too short.
    pub async fn load(
        header: &Header,
        snapshot: u64,
        metadata: &MutableMetadata,
        layout: Layout,
    ) -> Result<Option<Rc<Self>>> {
        let stored = MapObject::new(header, snapshot)?;
        let loaded = stored.load().await.unless(Kind::NotFound).unless(Kind::Invalid);
        let states = loaded.context(|| "cannot load the object map")?.flatten();
        Ok(states.filter(|states| states.count() >= layout.object_count(metadata.size)).map(|states| {
            let (header, metadata, (queue, sending)) = (header.clone(), metadata.clone(), Default::default());
            Rc::new(Self { header, metadata, stored, states: states.into(), queue, sending })
        }))
    }

    /// A snapshot's map, if it has one that cannot change. It does, unannounced, as objects are copied in.
    pub async fn of_snapshot(
        header: &Header,
        snapshot: u64,
        metadata: &MutableMetadata,
        layout: Layout,
    ) -> Result<Option<Rc<Self>>> {
        if !metadata.features.has(Features::OBJECT_MAP) || metadata.inherits() {
            return Ok(None);
        }
        Self::load(header, snapshot, metadata, layout).await
    }

    /// How many objects it describes.
    pub fn count(&self) -> u64 {
        self.states.borrow().count()
    }

    /// What it says of an object, whether or not that is to be believed.
    pub fn state(&self, object: u64) -> Option<ObjectState> {
        self.states.borrow().get(object)
    }

    /// The snapshot that `Unchanged` refers to, if the map has that state.
    pub fn diff_base(&self) -> Option<u64> {
        self.metadata.snapshots.ids.first().copied().filter(|_| self.metadata.features.has(Features::FAST_DIFF))
    }

    /// Stores a copy as the map of a snapshot. No update may be under way.
    pub async fn copy_to(&self, snapshot: u64) -> Result<()> {
        let states = self.states.borrow().clone();
        MapObject::new(&self.header, snapshot)?.save(&states).await
    }

    /// Records in the map of every snapshot that the object is about to appear there, by a copy-up. Gives the state that
    /// the copy has in the head.
    pub async fn mark_in_snapshots(&self, object: u64, objects: &dyn Objects) -> Result<ObjectState> {
        let MutableMetadata { features, snapshots, .. } = &self.metadata;
        let mut state = ObjectState::Written;
        for &snapshot in snapshots.ids.iter().rev() {
            // A shrink that was cut short leaves snapshots that have an object of their own, from which the copy differs.
            let is_shared =
                async { Ok(features.has(Features::FAST_DIFF) && !objects.exists_in(object, snapshot).await?) };
            let (marked, is_shared): (_, Result<_>) =
                tokio::join!(self.mark_in_snapshot(snapshot, object, state, Some(ObjectState::Absent)), is_shared);
            state = if marked.and(is_shared)? { ObjectState::Unchanged } else { ObjectState::Written };
        }
        Ok(state)
    }

    /// Gives an object this state in the map of one snapshot.
    pub async fn mark_in_snapshot(
        &self,
        snapshot: u64,
        object: u64,
        state: ObjectState,
        only_if: Option<ObjectState>,
    ) -> Result<()> {
        let map = MapObject::new(&self.header, snapshot)?;
        match map.update(object..object + 1, state, only_if).await {
            Err(error) if matches!(error.kind(), Kind::NotFound | Kind::Invalid) => {
                self.header.invalidate_map(snapshot, self.metadata.features).await.unless(Kind::NotFound).map(drop)
            }
            result => result,
        }
    }

    /// Whether the object exists, or `None` if the map cannot tell. `true` means that it may.
    pub fn exists(&self, object: u64) -> Option<bool> {
        // One that is flagged as invalid is kept up to date, but not believed.
        self.states
            .borrow()
            .get(object)
            .filter(|_| !self.metadata.map_invalid)
            .map(|state| state != ObjectState::Absent)
    }

    /// Whether it says that the object is absent, or was about to come or go.
    pub fn may_lack(&self, object: u64) -> bool {
        let state = self.states.borrow().get(object);
        !self.metadata.map_invalid && matches!(state, Some(ObjectState::Absent | ObjectState::Pending))
    }

    /// Stores a new state. Callers never ask for two different states of one object at the same time.
    pub async fn set(self: &Rc<Self>, object: u64, state: ObjectState) -> Result<()> {
        if state == ObjectState::Written && self.states.borrow().get(object) == Some(state) {
            return Ok(());
        }
        // An update that fails may have been stored, so the next write must mark the object again.
        if state != ObjectState::Written {
            self.states.borrow_mut().set(object..object + 1, ObjectState::Pending);
        }
        let (waiter, stored) = oneshot::channel();
        self.queue.borrow_mut().entry(object).or_insert((state, Vec::new())).1.push(waiter);
        if !self.sending.replace(true) {
            tokio::task::spawn_local(self.clone().send());
        }
        stored.await.expect("every update is answered")
    }

    /// Sends the queue in rounds, so that what arrives during one is gathered for the next.
    async fn send(self: Rc<Self>) {
        while !self.queue.borrow().is_empty() {
            let updates = self.gather();
            if updates.len() > 1 + self.states.borrow().bytes() / BYTES_PER_UPDATE {
                self.replace(updates).await;
                continue;
            }
            let round = stream::iter(updates).for_each_concurrent(UPDATES_IN_FLIGHT_MAX, async |update: Update| {
                let only_if = (update.state == ObjectState::Absent).then_some(ObjectState::Pending);
                let result = self.stored.update(update.objects.clone(), update.state, only_if).await;
                self.finish(update, &result);
            });
            round.await;
        }
        self.sending.set(false);
    }

    /// Makes any number of updates in one operation. We hold the lock, so the copy lacks nothing that matters: where it
    /// differs from the stored map an update has failed, and the change that waited for that was not made.
    async fn replace(&self, updates: Vec<Update>) {
        let mut states = self.states.borrow().clone();
        updates.iter().for_each(|update| states.set(update.objects.clone(), update.state));
        let result = self.stored.save(&states).await;
        updates.into_iter().for_each(|update| self.finish(update, &result));
    }

    /// The copy follows at once, since the next round may store it.
    fn finish(&self, update: Update, result: &Result<()>) {
        for (object, waiters) in update.waiters {
            if result.is_ok() {
                self.states.borrow_mut().set(object..object + 1, update.state);
            }
            waiters.into_iter().for_each(|waiter| drop(waiter.send(result.clone())));
        }
    }

    fn gather(&self) -> Vec<Update> {
        let states = self.states.borrow();
        let mut updates: Vec<Update> = Vec::new();
        for (object, (state, waiters)) in self.queue.take() {
            // Nothing is marked ahead of its write: only objects that are marked already may lie in between.
            let can_bridge = |mut gap: Range<u64>| {
                gap.is_empty()
                    || (state == ObjectState::Written
                        && gap.end - gap.start <= BRIDGE_OBJECTS_MAX
                        && gap.all(|between| states.get(between) == Some(state)))
            };
            match updates.last_mut() {
                Some(last) if last.state == state && can_bridge(last.objects.end..object) => {
                    last.objects.end = object + 1;
                    last.waiters.push((object, waiters));
                }
                _ => updates.push(Update { objects: object..object + 1, state, waiters: vec![(object, waiters)] }),
            }
        }
        updates
    }
}
