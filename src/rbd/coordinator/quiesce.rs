//! Pauses writes for a snapshot, with a hook that can first freeze what is above us.
//!
//! A hook has to write, so it must run while we may: before we answer another client's QUIESCE, and before a job of ours
//! drains the cache.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use nix::errno::Errno;
use tokio::task::spawn_local;
use tokio::time::Instant;
use tracing::{info, warn};

use super::ImageCoordinator;
use super::events::{CoordinatorEvent, Waiter};
use crate::disk::{Event, QuiesceHook};
use crate::rados::Notification;
use crate::rbd::format::{Answer, RequestId};
use crate::support::error::{Error, Kind, Result};

/// A client that has died in the middle of a snapshot holds up writes for this long, as with librbd.
const PAUSE_TIME_MAX: Duration = Duration::from_secs(10);

/// What the hook has done to the file system or the application above us.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FreezeState {
    Thawed,
    Changing,
    Frozen,
    Failed,
}

pub struct Quiesce {
    hook: Option<Rc<dyn QuiesceHook>>,
    freeze: FreezeState,
    /// How many jobs of ours want things frozen, and those among them that wait for that.
    own: usize,
    own_waiting: Vec<Waiter>,
    /// Not answered yet.
    waiting: Vec<(RequestId, Notification)>,
    /// Answered, and when to give up on each.
    paused: BTreeMap<RequestId, Instant>,
}

impl Quiesce {
    pub fn new(hook: Option<Rc<dyn QuiesceHook>>) -> Self {
        Self {
            hook,
            freeze: FreezeState::Thawed,
            own: 0,
            own_waiting: Vec::new(),
            waiting: Vec::new(),
            paused: BTreeMap::new(),
        }
    }

    /// A job of ours is about to take a snapshot.
    pub fn begin_own(&mut self, waiter: Waiter) {
        self.own += 1;
        self.own_waiting.push(waiter);
    }

    /// It has done so, or has given up.
    pub fn end_own(&mut self) {
        self.own -= 1;
    }

    /// QUIESCE has come.
    pub fn begin(&mut self, request: RequestId, notification: Notification) {
        self.waiting.push((request, notification));
    }

    /// UNQUIESCE has come.
    pub fn end(&mut self, request: RequestId) {
        self.waiting.retain(|(waiting, _)| *waiting != request);
        self.paused.remove(&request);
    }

    pub fn hook_ended(&mut self, freeze: FreezeState) {
        self.freeze = freeze;
    }

    fn is_prepared(&self) -> bool {
        self.hook.is_none() || matches!(self.freeze, FreezeState::Frozen | FreezeState::Failed)
    }

    pub fn stops_writes(&self) -> bool {
        !self.paused.is_empty()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.paused.values().copied().min()
    }
}

impl ImageCoordinator {
    /// Makes everything that was answered stable before a snapshot.
    pub(super) async fn quiesce_for_snapshots(&mut self) -> Result<()> {
        self.run_hook_if_due();
        if self.quiesce.waiting.is_empty() {
            return Ok(());
        }
        if !self.quiesce.is_prepared() {
            if self.needs_lock() && !self.session.is_owner.get() && !self.writers.is_empty() {
                warn!("refusing a snapshot: the hook must write, and the snapshot's client has the lock");
                self.refuse_snapshots();
            }
            return Ok(());
        }
        self.cache.send(Event::Drain).await?;
        let answer = if self.quiesce.freeze == FreezeState::Failed { Answer::No(Errno::EIO) } else { Answer::Yes };
        for (request, notification) in self.quiesce.waiting.drain(..) {
            self.quiesce.paused.insert(request, Instant::now() + PAUSE_TIME_MAX);
            self.session.watch.acknowledge(&notification, &answer.encode());
        }
        Ok(())
    }

    /// Fails the snapshots that are waiting for us.
    pub(super) fn refuse_snapshots(&mut self) {
        for (_, notification) in self.quiesce.waiting.drain(..) {
            self.session.watch.acknowledge(&notification, &Answer::No(Errno::EIO).encode());
        }
        self.run_hook_if_due();
    }

    /// Lets go of snapshots that never end, and starts the hook if it is in the wrong state for those that remain.
    fn run_hook_if_due(&mut self) {
        let (quiesce, now) = (&mut self.quiesce, Instant::now());
        let before = quiesce.paused.len();
        quiesce.paused.retain(|_, deadline| *deadline > now);
        self.header.must_read |= quiesce.paused.len() < before;
        if quiesce.is_prepared() {
            let has_failed = quiesce.freeze == FreezeState::Failed;
            let answer = if has_failed { Err(Error::new(Kind::Io, "the quiesce hook has failed")) } else { Ok(()) };
            quiesce.own_waiting.drain(..).for_each(|waiter| drop(waiter.send(answer.clone())));
        }

        let Some(hook) = quiesce.hook.clone() else { return };
        let wanted = quiesce.own > 0 || !quiesce.waiting.is_empty() || !quiesce.paused.is_empty();
        match (quiesce.freeze, wanted) {
            (FreezeState::Thawed, true) | (FreezeState::Frozen, false) => quiesce.freeze = FreezeState::Changing,
            (FreezeState::Failed, false) => return quiesce.freeze = FreezeState::Thawed,
            _ => return,
        }
        let sender = self.sender.clone();
        spawn_local(async move {
            let freeze = if !wanted {
                hook.thaw().await;
                info!("the quiesce hook has run to thaw the device");
                FreezeState::Thawed
            } else if let Err(error) = hook.freeze().await {
                warn!("refusing a snapshot: {error}");
                FreezeState::Failed
            } else {
                info!("the quiesce hook has frozen the device for a snapshot");
                FreezeState::Frozen
            };
            let _ = sender.send(CoordinatorEvent::HookEnded(freeze));
        });
    }
}
