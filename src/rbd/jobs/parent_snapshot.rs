//! Removes a parent's snapshot that was in the trash for the sake of its clones, once the last has let go of it.
//!
//! We are a guest on the parent. If its lock has an owner, that does the job. A failure is only a warning, as in librbd:
//! `rbd rm` of the parent removes such a snapshot too.

use std::time::Duration;

use nix::errno::Errno;
use tokio::task::spawn_local;
use tokio::time::sleep;
use tracing::warn;

use super::JobContext;
use super::snapshot_remove::{Retired, delete_snapshot, retire_snapshot};
use crate::rados::WatchEvent;
use crate::rbd::format::{
    Answer, Features, HEAD, Header, Job, MapObject, Message, ParentSpec, Peer, RequestId, SnapshotKind, SnapshotRecord,
};
use crate::support::error::{Context, Kind, Result, bail};
use crate::support::limits::WATCH_TIMEOUT;

const LOOK_EVERY: Duration = Duration::from_millis(200);
const LOOKS_MAX: u32 = 50;

impl JobContext {
    /// We have detached from `parent`, if there is one.
    pub(super) async fn tidy_parent(&self, parent: Option<ParentSpec>) {
        let (mut child, mut next) = (self.header().clone(), parent);
        while let Some(spec) = next.take() {
            let removed = async {
                child = child.writable_parent(&spec)?;
                remove_if_unused(&child, spec.snapshot).await
            };
            match removed.await.unless(Kind::NotFound) {
                Ok(grandparent) => next = grandparent.flatten(),
                Err(error) => warn!("a snapshot of the former parent {spec} stays in the trash: {error}"),
            }
        }
    }
}

/// Gives the parent's own parent, if this has detached the two.
async fn remove_if_unused(parent: &Header, id: u64) -> Result<Option<ParentSpec>> {
    let snapshot = parent.snapshot(id).await?;
    if snapshot.name.kind() != SnapshotKind::Trash || snapshot.children > 0 {
        return Ok(None);
    }
    // A client that holds the lock without watching is taken for dead.
    let (watch, mut events) = parent.watch()?;
    let registration = watch.register(&parent.object(), WATCH_TIMEOUT).await?;
    let answers = spawn_local(async move {
        while let Some(WatchEvent::Notified(notification)) = events.recv().await {
            watch.acknowledge(&notification, &[]);
        }
    });
    let me = Peer { instance: parent.instance(), handle: registration.handle() };
    let removed = remove_or_ask(parent, me, &snapshot).await;
    answers.abort();
    registration.unregister().await.and(removed)
}

async fn remove_or_ask(parent: &Header, me: Peer, snapshot: &SnapshotRecord) -> Result<Option<ParentSpec>> {
    for _ in 0..LOOKS_MAX {
        let features = parent.mutable_metadata(snapshot.id).await?.features;
        if !features.has(Features::EXCLUSIVE_LOCK) {
            return remove(parent, snapshot).await;
        }
        match parent.try_lock(me.handle).await {
            Ok(false) => {}
            locked => {
                let removed = async {
                    locked?;
                    remove_as_owner(parent, me, snapshot, features).await
                }
                .await;
                parent.unlock(me.handle).await?;
                drop(parent.notify(Message::ReleasedLock(me)));
                return removed;
            }
        }
        let request = Message::Request(RequestId(me, snapshot.id), Job::RemoveSnapshot(snapshot.name.clone()));
        // The kernel's client does no jobs.
        if parent.notify(request).await?.0.iter().any(|(_, reply)| *reply == Some(Answer::No(Errno::EOPNOTSUPP))) {
            parent.notify(Message::RequestLock(me)).await?;
        }
        sleep(LOOK_EVERY).await;
    }
    bail!(TimedOut, "the owner of its lock has not removed it")
}

async fn remove_as_owner(
    parent: &Header,
    me: Peer,
    snapshot: &SnapshotRecord,
    features: Features,
) -> Result<Option<ParentSpec>> {
    drop(parent.notify(Message::AcquiredLock(me)));
    if !features.has(Features::OBJECT_MAP) {
        return remove(parent, snapshot).await;
    }
    let map = MapObject::new(parent, HEAD)?;
    map.lock().await?;
    let removed = remove(parent, snapshot).await;
    map.unlock().await.and(removed)
}

async fn remove(parent: &Header, snapshot: &SnapshotRecord) -> Result<Option<ParentSpec>> {
    let Retired::Released(grandparent) = retire_snapshot(parent, snapshot).await? else { return Ok(None) };
    delete_snapshot(parent, snapshot.id).await?;
    parent.notify(Message::HeaderUpdate).await.map(|_| grandparent)
}
