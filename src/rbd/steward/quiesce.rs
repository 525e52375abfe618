//! Holding still for a snapshot, with a hook that can first freeze what is above us.
//!
//! A hook has to write, so it must run while we may: before we answer QUIESCE and, on an image with a lock, before we
//! hand that over to the client who will take the snapshot.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use nix::errno::Errno;
use tokio::task::spawn_local;
use tokio::time::Instant;
use tracing::warn;

use super::{News, Steward};
use crate::disk::{Event, QuiesceHook};
use crate::rados::Notification;
use crate::rbd::format::{Answer, RequestId};
use crate::support::error::Result;

/// A client that has died in the middle of a snapshot holds up writes for this long, as with librbd.
const STILL_TIME_MAX: Duration = Duration::from_secs(10);
/// How long the lock is kept from a client who wants a snapshot, while the hook is running.
const HOOK_TIME_MAX: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Frost {
    Thawed,
    Changing,
    Frozen,
    Failed,
}

pub struct Quiesce {
    hook: Option<Rc<dyn QuiesceHook>>,
    frost: Frost,
    /// A client has asked us for a snapshot and will take the lock to make it. We give up on it at this time.
    expected: Option<Instant>,
    /// Not answered yet.
    waiting: Vec<(RequestId, Notification)>,
    /// Answered, and when to give up on each.
    still: BTreeMap<RequestId, Instant>,
}

impl Quiesce {
    pub fn new(hook: Option<Rc<dyn QuiesceHook>>) -> Self {
        Self { hook, frost: Frost::Thawed, expected: None, waiting: Vec::new(), still: BTreeMap::new() }
    }

    pub fn has_hook(&self) -> bool {
        self.hook.is_some()
    }

    pub fn expect(&mut self) {
        self.expected = Some(Instant::now() + if self.is_prepared() { STILL_TIME_MAX } else { HOOK_TIME_MAX });
    }

    pub fn expect_none(&mut self) {
        self.expected = None;
    }

    pub fn begin(&mut self, request: RequestId, notification: Notification) {
        self.waiting.push((request, notification));
    }

    pub fn end(&mut self, request: RequestId) {
        self.expected = None;
        self.waiting.retain(|(waiting, _)| *waiting != request);
        self.still.remove(&request);
    }

    pub fn hook_ended(&mut self, frost: Frost) {
        self.frost = frost;
        self.go_on_expecting();
    }

    /// Time that we have kept the client waiting does not count against it.
    pub fn go_on_expecting(&mut self) {
        if self.expected.is_some() {
            self.expect();
        }
    }

    fn is_prepared(&self) -> bool {
        self.hook.is_none() || matches!(self.frost, Frost::Frozen | Frost::Failed)
    }

    pub fn keeps_lock(&self) -> bool {
        self.expected.is_some() && !self.is_prepared()
    }

    pub fn stops_writes(&self) -> bool {
        !self.still.is_empty()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.still.values().copied().chain(self.expected).min()
    }
}

impl Steward {
    /// Makes everything that was answered stable before a snapshot.
    pub(super) async fn hold_still(&mut self) -> Result<()> {
        self.steer_hook();
        if self.quiesce.waiting.is_empty() {
            return Ok(());
        }
        if !self.quiesce.is_prepared() {
            if self.needs_lock() && !self.presence.owns_lock.get() && !self.claims.is_empty() {
                warn!("refusing a snapshot: the hook must write, and the snapshot's client took the lock unannounced");
                self.refuse_snapshots();
            }
            return Ok(());
        }
        self.upstream.send(Event::Drain).await?;
        let answer = if self.quiesce.frost == Frost::Failed { Answer::No(Errno::EIO) } else { Answer::Yes };
        for (request, notification) in self.quiesce.waiting.drain(..) {
            self.quiesce.still.insert(request, Instant::now() + STILL_TIME_MAX);
            self.presence.watch.acknowledge(&notification, &answer.encode());
        }
        Ok(())
    }

    /// Fails the snapshots that are waiting for us.
    pub(super) fn refuse_snapshots(&mut self) {
        for (_, notification) in self.quiesce.waiting.drain(..) {
            self.presence.watch.acknowledge(&notification, &Answer::No(Errno::EIO).encode());
        }
        self.steer_hook();
    }

    /// Lets go of snapshots that never end, and starts the hook if it is in the wrong state for those that remain.
    fn steer_hook(&mut self) {
        let (quiesce, now) = (&mut self.quiesce, Instant::now());
        let before = quiesce.still.len();
        quiesce.still.retain(|_, deadline| *deadline > now);
        quiesce.expected.take_if(|deadline| *deadline <= now);
        self.stale |= quiesce.still.len() < before;

        let Some(hook) = quiesce.hook.clone() else { return };
        let wanted = quiesce.expected.is_some() || !quiesce.waiting.is_empty() || !quiesce.still.is_empty();
        match (quiesce.frost, wanted) {
            (Frost::Thawed, true) | (Frost::Frozen, false) => quiesce.frost = Frost::Changing,
            (Frost::Failed, false) => return quiesce.frost = Frost::Thawed,
            _ => return,
        }
        let steward = self.presence.steward.clone();
        spawn_local(async move {
            let frost = if !wanted {
                hook.thaw().await;
                Frost::Thawed
            } else if let Err(error) = hook.freeze().await {
                warn!("refusing a snapshot: {error}");
                Frost::Failed
            } else {
                Frost::Frozen
            };
            let _ = steward.send(News::Hook(frost));
        });
    }
}
