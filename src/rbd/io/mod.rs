//! An image as a [`Disk`]: striping, the object map, parents, copy-up and live migration.
//!
//! [`Image`] cuts each request at object boundaries and runs the parts on an [`Objects`]. It updates the object map
//! before it changes an object, and reads a clone's absent objects from the parent. The directory store's images use it
//! too. This folder may use `journal` and `format`. It reaches the lock only through the [`Coordinator`] trait.

mod allocation;
mod ancestor;
mod changes;
mod coordinator;
mod copy_up;
mod exclusion;
mod journaled;
mod layout;
mod lookup;
mod meters;
mod migration;
mod mirrored;
mod object_map;
mod object_set;
mod open;
mod parent;
mod read;
mod write;
mod write_ahead;

use std::cell::{Cell, OnceCell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use async_trait::async_trait;
use bytes::Bytes;
use tokio::sync::{Notify, RwLock};

pub use coordinator::{Coordinator, Unshared};
pub use exclusion::Blocked;
pub use journaled::DataChange;
pub use layout::Layout;
pub use migration::CopyScope;
pub use object_map::ObjectMap;
pub use open::{open_objects, open_unwatched};

use self::allocation::Precision;
use self::ancestor::Ancestor;
use self::changes::Comparison;
use self::copy_up::CopyUps;
use self::exclusion::ObjectLocks;
use self::journaled::FailedChanges;
use self::meters::ObjectMeters;
use self::migration::Migration;
use self::mirrored::MirrorSnapshots;
use self::parent::Parent;
use super::journal::Journal;
use crate::commit_log::CommitMode;
use crate::disk::{Clear, Disk, Durability, Extent, Geometry, ImageEncryption, Objects, RangeSet, Run, WriteAheadLog};
use crate::support::error::{Context, Error, Kind, Result, bail};

/// The head or a snapshot of an image, in either store.
pub struct Image {
    objects: Rc<dyn Objects>,
    coordinator: Box<dyn Coordinator>,
    pub(super) layout: Layout,
    pub(super) read_only: bool,
    /// As the header has it.
    pub(super) size: Cell<u64>,
    /// The size that a shrink is making room for.
    pub(super) shrinking_to: Cell<Option<u64>>,
    journal: RefCell<Option<Rc<Journal>>>,
    /// The one that was asked for.
    commit_mode: CommitMode,
    /// The image has a journal that we are yet to replay, so its objects may be behind.
    pub(super) awaits_replay: Cell<bool>,
    /// Whether a client of ours has changed anything since we took the lock.
    pub(super) has_changed: Cell<bool>,
    failed: FailedChanges,
    mirror_snapshots: MirrorSnapshots,
    /// Every change shares it, and a job that blocks them takes it.
    gate: RwLock<()>,
    object_locks: ObjectLocks,
    /// Present while we own the lock of an image that has one, and for a snapshot.
    pub(super) map: RefCell<Option<Rc<ObjectMap>>>,
    parent: RefCell<Option<Rc<Parent>>>,
    /// Present if it is open as a clone's parent.
    as_ancestor: Option<Ancestor>,
    migration: RefCell<Option<Rc<Migration>>>,
    pub(super) encryption: Option<Rc<dyn ImageEncryption>>,
    /// Why the objects cannot be believed for now.
    pub(super) unreadable: RefCell<Option<Error>>,
    /// Fires after the header has been read again.
    pub(super) refreshed: Notify,
    copy_ups: CopyUps,
    /// Present if it is a snapshot whose changes since an earlier one are asked for.
    comparison: OnceCell<Comparison>,
    /// A parent shares its child's.
    meters: Rc<ObjectMeters>,
}

impl Image {
    /// An image with no object map and no parent yet.
    pub fn new(
        objects: Rc<dyn Objects>,
        layout: Layout,
        size: u64,
        read_only: bool,
        coordinator: Box<dyn Coordinator>,
    ) -> Self {
        Self {
            objects,
            coordinator,
            layout,
            read_only,
            size: size.into(),
            shrinking_to: Cell::default(),
            journal: RefCell::default(),
            commit_mode: CommitMode::Data,
            awaits_replay: Cell::default(),
            has_changed: Cell::default(),
            failed: FailedChanges::default(),
            mirror_snapshots: MirrorSnapshots::default(),
            gate: RwLock::default(),
            object_locks: ObjectLocks::default(),
            map: RefCell::default(),
            parent: RefCell::default(),
            as_ancestor: None,
            migration: RefCell::default(),
            encryption: None,
            unreadable: RefCell::default(),
            refreshed: Notify::new(),
            copy_ups: CopyUps::new(layout),
            comparison: OnceCell::new(),
            meters: Rc::default(),
        }
    }

    /// The same image, under this encryption.
    pub fn with_encryption(self, encryption: Option<Rc<dyn ImageEncryption>>) -> Self {
        Self { encryption, ..self }
    }

    /// The same image, with flushes answered in this way while it has a journal.
    pub fn with_commit_mode(self, commit_mode: CommitMode) -> Self {
        Self { commit_mode, ..self }
    }

    /// Gives up the lock and the watch. Nothing may be dirty or in flight. It fails if we turn out to be fenced.
    pub async fn close(&self) -> Result<()> {
        self.coordinator.close().await
    }

    /// What deals with its other clients.
    pub fn coordinator(&self) -> &dyn Coordinator {
        &*self.coordinator
    }

    /// Its data objects. A change to them bypasses the object map.
    pub fn objects(&self) -> Rc<dyn Objects> {
        self.objects.clone()
    }

    /// Where its bytes are in them.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// The parents whose data may show through, nearest first. A migration's source stands for the image itself.
    pub fn ancestors(&self) -> Vec<Rc<dyn Disk>> {
        std::iter::successors(self.ancestor(), |image| image.ancestor()).map(|image| image as Rc<dyn Disk>).collect()
    }

    fn ancestor(&self) -> Option<Rc<Self>> {
        match self.migration() {
            Some(migration) => migration.behind.image.ancestor(),
            None => self.parent.borrow().as_ref().map(|parent| parent.image.clone()),
        }
    }

    /// Ends when another client may have changed the header since the last call.
    pub async fn refreshed(&self) {
        self.refreshed.notified().await;
    }

    pub(super) fn map(&self) -> Option<Rc<ObjectMap>> {
        self.map.borrow().clone()
    }

    /// What the object map says, if there is one to believe.
    pub(super) fn exists(&self, object: u64) -> Option<bool> {
        self.map.borrow().as_ref().filter(|_| self.has_lease())?.exists(object)
    }

    /// Exactly the bytes of `range` in the objects, whatever a journal may have yet to put there.
    pub(super) async fn read_stored(&self, range: &Range<u64>) -> Result<Bytes> {
        self.with_parent(async |parent| self.read_through(range, parent).await).await
    }

    /// An owner that refuses us the lock has replayed the journal itself.
    async fn wait_for_replay(&self, range: &Range<u64>) -> Result<()> {
        // The lock may be given up meanwhile, which leaves the failed changes to a replay.
        self.catch_up(std::slice::from_ref(range)).await?;
        if self.awaits_replay.get() {
            self.coordinator.wait_until_writable().await.unless(Kind::ReadOnly)?;
        }
        Ok(())
    }

    pub(super) fn check_readable(&self) -> Result<()> {
        self.unreadable.borrow().clone().map_or(Ok(()), Err)
    }
}

#[async_trait(?Send)]
impl Disk for Image {
    fn geometry(&self) -> Geometry {
        let size = self.shrinking_to.get().unwrap_or(self.size.get());
        Geometry { size, read_only: self.read_only, batch_bytes: self.layout.object_bytes() }
    }

    fn has_lease(&self) -> bool {
        self.coordinator.has_lease()
    }

    async fn wait_for_lease(&self) -> Result<()> {
        if self.read_only {
            bail!(ReadOnly, "the image is open read-only");
        }
        self.coordinator.wait_for_lease().await
    }

    async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        self.wait_for_replay(&range).await?;
        self.read_stored(&range).await
    }

    async fn write(&self, extents: Vec<Extent>, durability: Durability) -> Result<()> {
        self.make(DataChange::Write(extents)).await?;
        self.sync_if(durability).await
    }

    /// A discard is exact, like a zero: all of the range reads as zeros afterwards.
    async fn clear(&self, range: Range<u64>, how: Clear, durability: Durability) -> Result<()> {
        self.make(DataChange::Clear(range, how)).await?;
        self.sync_if(durability).await
    }

    async fn flush(&self) -> Result<()> {
        // They were not answered as stored, so a flush does not fail with them.
        let _ = self.catch_up(journaled::EVERYTHING).await;
        self.objects.sync().await
    }

    async fn allocation(&self, range: Range<u64>) -> Result<Vec<Run>> {
        self.allocation_with(&range, self.precision_for(&range)).await
    }

    async fn rough_allocation(&self, range: Range<u64>) -> Result<Vec<Run>> {
        self.allocation_with(&range, Precision::Objects).await
    }

    async fn changes(&self, range: Range<u64>) -> Result<RangeSet> {
        let Some(comparison) = self.comparison.get() else {
            bail!(Unsupported, "there is no snapshot to compare with")
        };
        self.changes_in(comparison, &range).await
    }

    fn write_ahead_log(&self) -> Option<&dyn WriteAheadLog> {
        self.writes_ahead().then_some(self)
    }

    async fn wait_until_writable(&self) -> Result<()> {
        if self.read_only { self.wait_for_lease().await } else { self.coordinator.wait_until_writable().await }
    }
}
