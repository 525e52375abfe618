//! What a running job has to work with, and the steps that all jobs share.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use async_trait::async_trait;
use futures_util::future::{LocalBoxFuture, Shared};
use nix::errno::Errno;
use tokio::sync::Mutex;
use tokio::time::sleep;

use crate::rbd::RETRY_AFTER;
use crate::rbd::format::{Header, MutableMetadata};
use crate::rbd::io::{Blocked, Image};
use crate::rbd::lock::HeaderSession;
use crate::support::concurrent::for_each_bounded;
use crate::support::error::{Error, Kind, Result};

/// How many objects a job works on at a time, as librbd does by default.
pub(super) const OBJECTS_AT_ONCE: usize = 10;

/// Ends when the device has followed the latest resize.
pub type DeviceResized = Shared<LocalBoxFuture<'static, ()>>;

/// Keeps something as it is until it is dropped.
pub type Hold = Box<dyn std::any::Any>;

/// What a job needs of the layers above the image. It must not wait for any of this while it blocks changes.
#[async_trait(?Send)]
pub trait JobHost {
    /// Runs the quiesce hook, if there is one.
    async fn freeze(&self) -> Result<Hold>;

    /// Stores the writes that have been answered so far.
    async fn write_back(&self) -> Result<()>;

    /// Stops admitting writes, and stores all that were answered.
    async fn drain(&self) -> Result<Hold>;

    /// Has the cache forget what it has read.
    async fn invalidate(&self);

    /// Returns once the cache knows the header as it is now.
    async fn refresh(&self) -> Result<DeviceResized>;
}

/// The jobs of one image take turns here.
#[derive(Default)]
pub struct JobQueues {
    /// For those that visit every object.
    pub(super) long: Mutex<()>,
    /// For changes of the header. A long job takes it for its last step.
    header: Mutex<()>,
    /// Since a flatten or a migration began. That has skipped objects, or has lost them again, which stay in the image after all.
    pub(super) has_shrink_failed: Cell<bool>,
}

/// One job of the lock's owner.
pub struct JobContext {
    pub(super) session: Rc<HeaderSession>,
    pub(super) image: Rc<Image>,
    /// A replay has none, since no write is admitted yet.
    pub(super) host: Option<Box<dyn JobHost>>,
    pub(super) queues: Rc<JobQueues>,
    /// Kept until the job has been reported.
    pub(super) pause: RefCell<Option<Hold>>,
    /// How many objects are done, and of how many.
    pub progress: Cell<(u64, u64)>,
    /// The lock is wanted elsewhere, so a long job stops at the next object.
    pub is_cancelled: Cell<bool>,
    /// Set once it has changed the header.
    pub device_resized: RefCell<Option<DeviceResized>>,
}

/// Whether the step that failed so may have been taken, or may succeed the next time.
fn is_transient(error: &Error) -> bool {
    error.kind() == Kind::TimedOut || (error.kind() == Kind::Io && error.errno() == Errno::EIO && !error.is_eio())
}

impl JobContext {
    /// It has not begun.
    pub fn new(
        session: Rc<HeaderSession>,
        image: Rc<Image>,
        host: Option<Box<dyn JobHost>>,
        queues: Rc<JobQueues>,
    ) -> Self {
        let (pause, progress, is_cancelled, device_resized) = Default::default();
        Self { session, image, host, queues, pause, progress, is_cancelled, device_resized }
    }

    /// Whether the image is no longer ours.
    pub fn is_fenced(&self) -> bool {
        self.session.lease.fence_error().is_some()
    }

    pub(super) fn header(&self) -> &Header {
        &self.session.header
    }

    pub(super) fn metadata(&self) -> MutableMetadata {
        self.session.metadata.borrow().clone()
    }

    /// Whether the image begins with `magic` although we have no key. The asking client may have one.
    pub(super) async fn lacks_key_for(&self, magic: &[u8]) -> Result<bool> {
        Ok(self.image.encryption.is_none() && self.image.read_stored(&(0..magic.len() as u64)).await? == magic)
    }

    /// Runs the only change of the header. The next begins only once the cache has seen this one, or it could miss a
    /// shrink that a growth has undone.
    pub(super) async fn with_header(&self, change: impl Future<Output = Result<()>>) -> Result<()> {
        let _turn = self.queues.header.lock().await;
        let result = change.await;
        if let Some(host) = &self.host {
            self.device_resized.replace(Some(host.refresh().await?));
        }
        // A failure here costs no more than a replay of the job.
        if let Some(journal) = self.image.journal() {
            let written = match &self.host {
                Some(host) if self.image.writes_ahead() => host.write_back().await,
                _ => Ok(()),
            };
            if let Err(error) = written.and(journal.commit_all().await) {
                self.session.warnings.warn(format_args!("cannot commit the journal after a job: {error}"));
            }
        }
        result
    }

    async fn retry<T>(&self, may_retry: fn(&Error) -> bool, step: impl AsyncFn() -> Result<T>) -> Result<T> {
        loop {
            match step().await {
                Err(error) if may_retry(&error) => self.session.warnings.warn(format_args!("a job waits: {error}")),
                result => return result,
            }
            sleep(RETRY_AFTER).await;
        }
    }

    /// Takes a step again until it has succeeded or is refused. One that has timed out might otherwise arrive later.
    pub(super) async fn until_answered<T>(&self, step: impl AsyncFn() -> Result<T>) -> Result<T> {
        self.retry(is_transient, step).await
    }

    /// Takes a step that writes cannot do without, until it has succeeded or we are fenced.
    pub(super) async fn until_done<T>(&self, step: impl AsyncFn() -> Result<T>) -> Result<T> {
        self.retry(|error| error.kind() != Kind::Fenced, step).await
    }

    /// Blocks changes, with none left that could still take effect.
    pub(super) async fn block(&self) -> Result<Blocked<'_>> {
        let blocked = self.image.block_changes().await;
        self.image.settle(&blocked).await.map(|()| blocked)
    }

    /// The same at a moment when nothing is dirty. Most is stored before writes pause.
    pub(super) async fn block_drained(&self) -> Result<Blocked<'_>> {
        let Some(host) = &self.host else { return self.block().await };
        host.write_back().await?;
        let _paused = host.drain().await?;
        self.block().await
    }

    /// Runs `change`, and lets changes go on once they follow the header and the object map as it has left them.
    pub(super) async fn unblock_after(
        &self,
        blocked: Blocked<'_>,
        change: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let result = change.await;
        let follow = async || {
            self.session.read_header().await?;
            self.session.load_map(&blocked).await
        };
        self.until_done(follow).await.and(result)
    }

    /// Runs `step` for each of `total` items, for `at_once` at a time, and keeps the progress.
    pub(super) async fn for_each<T>(
        &self,
        items: impl Iterator<Item = T>,
        total: u64,
        at_once: usize,
        step: impl AsyncFn(T) -> Result<()>,
    ) -> Result<()> {
        self.progress.set((0, total));
        let counted = async |item: T| {
            // Objects that need nothing would otherwise keep the event loop to themselves.
            tokio::task::coop::consume_budget().await;
            step(item).await?;
            self.progress.update(|(done, total)| (done + 1, total));
            Ok(())
        };
        for_each_bounded(items, at_once, counted).await
    }

    /// Runs `step` on each of the first `count` objects while it is held, unless a shrink has taken it away.
    pub(super) async fn for_each_object(
        &self,
        count: u64,
        at_once: usize,
        step: impl AsyncFn(u64) -> Result<()>,
    ) -> Result<()> {
        let held = async |object: u64| {
            self.check_cancelled()?;
            let _held = self.image.hold_object(object).await;
            if object < self.image.layout.object_count(self.image.size.get()) { step(object).await } else { Ok(()) }
        };
        self.for_each(0..count, count, at_once, held).await
    }

    pub(super) fn check_cancelled(&self) -> Result<()> {
        if self.is_cancelled.get() { Err(Errno::ERESTART.into()) } else { Ok(()) }
    }
}
