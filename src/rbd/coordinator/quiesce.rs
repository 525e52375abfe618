//! Pauses writes for a snapshot, with a hook that can first freeze what is above us.
//!
//! A hook has to write, so it must run while we may: before we answer QUIESCE and, on an image with a lock, before we
//! hand that over to the client who will take the snapshot.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use nix::errno::Errno;
use tokio::task::spawn_local;
use tokio::time::Instant;
use tracing::{info, warn};

use super::ImageCoordinator;
use super::events::CoordinatorEvent;
use crate::disk::{Event, QuiesceHook};
use crate::rados::Notification;
use crate::rbd::format::{Answer, RequestId};
use crate::support::error::Result;

/// A client that has died in the middle of a snapshot holds up writes for this long, as with librbd.
const PAUSE_TIME_MAX: Duration = Duration::from_secs(10);
/// How long the lock is kept from a client who wants a snapshot, while the hook is running.
const HOOK_TIME_MAX: Duration = Duration::from_secs(60);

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
    /// A client has asked us for a snapshot and will take the lock to make it. We give up on it at this time.
    expected: Option<Instant>,
    /// Not answered yet.
    waiting: Vec<(RequestId, Notification)>,
    /// Answered, and when to give up on each.
    paused: BTreeMap<RequestId, Instant>,
}

impl Quiesce {
    pub fn new(hook: Option<Rc<dyn QuiesceHook>>) -> Self {
        Self { hook, freeze: FreezeState::Thawed, expected: None, waiting: Vec::new(), paused: BTreeMap::new() }
    }

    /// A client has asked for a snapshot.
    pub fn expect(&mut self) {
        self.expected = Some(Instant::now() + if self.is_prepared() { PAUSE_TIME_MAX } else { HOOK_TIME_MAX });
    }

    pub fn expect_none(&mut self) {
        self.expected = None;
    }

    /// QUIESCE has come.
    pub fn begin(&mut self, request: RequestId, notification: Notification) {
        self.waiting.push((request, notification));
    }

    /// UNQUIESCE has come.
    pub fn end(&mut self, request: RequestId) {
        self.expected = None;
        self.waiting.retain(|(waiting, _)| *waiting != request);
        self.paused.remove(&request);
    }

    pub fn hook_ended(&mut self, freeze: FreezeState) {
        self.freeze = freeze;
        self.go_on_expecting();
    }

    /// Time that we have kept the client waiting does not count against it.
    pub fn go_on_expecting(&mut self) {
        if self.expected.is_some() {
            self.expect();
        }
    }

    fn is_prepared(&self) -> bool {
        self.hook.is_none() || matches!(self.freeze, FreezeState::Frozen | FreezeState::Failed)
    }

    /// Whether the hook has yet to run, and so to write.
    pub fn keeps_lock(&self) -> bool {
        self.expected.is_some() && !self.is_prepared()
    }

    pub fn stops_writes(&self) -> bool {
        !self.paused.is_empty()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.paused.values().copied().chain(self.expected).min()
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
                warn!("refusing a snapshot: the hook must write, and the snapshot's client took the lock unannounced");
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
        quiesce.expected.take_if(|deadline| *deadline <= now);
        self.header.must_read |= quiesce.paused.len() < before;

        let Some(hook) = quiesce.hook.clone() else { return };
        let wanted = quiesce.expected.is_some() || !quiesce.waiting.is_empty() || !quiesce.paused.is_empty();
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
