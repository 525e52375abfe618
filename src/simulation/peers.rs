//! The image's other clients, one after another: a second writer that runs our code too, and a client that takes the
//! lock for a snapshot or a resize, as librbd may. Between them the device's worker is cut off, or loses its watch.

use std::rc::Rc;
use std::time::Duration;

use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::task::{LocalSet, spawn_local};
use tokio::time::sleep;

use super::cluster::connect;
use super::commits::{LogRole, is_refusal};
use super::device::open_stack;
use super::history::content;
use super::image::{HEADER, SECTORS_MIN};
use super::log_disk::LogAccess;
use super::world::World;
use super::{SECTOR, SECTORS};
use crate::commit_log::{CommitMode, CommitOptions};
use crate::disk::{Disk, Durability, Extent};
use crate::layers::cache::{Mode, Slots};
use crate::rados::WatchEvent;
use crate::rbd::format::{Answer, Header, Message, Peer, RequestId};
use crate::rbd::{self, Access};
use crate::support::error::Result;
use crate::support::limits::WATCH_TIMEOUT;

pub async fn run(world: &Rc<World>) {
    let (pause_max, breaks_locks) = (world.choose(&[300, 3000, 30_000]), world.one_in(2));
    let (refuser, discarder) = (LogRole::Peer { may_discard: false }, LogRole::Peer { may_discard: true });
    let roles =
        world.choose(&[[refuser; 3], [refuser, LogRole::Stock, discarder], [discarder; 3], [LogRole::Stock; 3]]);
    let mut turns_alone = 0;
    while !world.calm.get() {
        // Hundreds of turns while the worker is away would take most of the time, and test nothing more.
        let is_served = world.worker.get().is_some_and(|worker| !world.is_cut_off(worker));
        turns_alone = if is_served { 0 } else { turns_alone + 1 };
        sleep(world.pause(&[pause_max + 200 * turns_alone * turns_alone])).await;
        let has_lock = world.image().has_lock();
        if breaks_locks {
            break_dead_lock(world);
        }
        let (client, cut_worker) =
            (world.next_id(), world.worker.get().filter(|_| world.one_in(if has_lock { 6 } else { 2 })));
        if let Some(worker) = cut_worker.filter(|_| has_lock) {
            world.cut(worker, Duration::from_secs(world.choose(&[3, 26, 35, 61, 130, 130])));
        }
        let peer = async {
            match (world.pick(0..10), world.worker.get()) {
                _ if !has_lock && cut_worker.is_some() => cut_without_lock(world, cut_worker.unwrap(), client).await,
                (0..4, _) if has_lock => drop(write(world, client, world.choose(&roles), || true).await),
                (4, Some(worker)) if has_lock => world.watches.borrow_mut().expire(worker),
                // The other two would have to replay the journal, and to write it.
                _ if world.image().has_journal() => {}
                (5 | 6, _) => drop(resize(world, client).await),
                _ => drop(snapshot(world, client).await),
            }
        };
        LocalSet::new().run_until(peer).await;
        dismiss(world, client);
    }
}

/// A peer that has failed is not what is tested, so an operator clears up after it.
pub fn dismiss(world: &World, client: u64) {
    world.kill(client);
    world.blocklist(client, client, Duration::from_secs(24 * 3600));
}

/// Breaks a dead owner's lock as a client does that is set not to blocklist.
fn break_dead_lock(world: &World) {
    let Some(locker) = world.osd.borrow().locker(HEADER, "rbd_lock") else { return };
    let owner = locker.address.parse().unwrap();
    if world.is_dead(owner) && !world.is_watching(owner) {
        world.osd.borrow_mut().head_mut(HEADER).unwrap().attributes.remove("lock.rbd_lock");
        world.displaced.borrow_mut().insert(owner);
    }
}

/// Cuts off the worker of an image without a lock. As in Kubernetes, another node may map it once nobody watches it.
async fn cut_without_lock(world: &World, worker: u64, client: u64) {
    let seconds = world.choose(&[3, 26, 35, 90, 90]);
    // Just after the lock was disabled, a command's watch or the worker's own late unlock looks like another node.
    let locker = world.osd.borrow().locker(HEADER, "rbd_lock");
    let is_unlock_due = locker.is_some_and(|locker| locker.address == worker.to_string());
    if is_unlock_due || world.watches.borrow().clients().any(|other| other != worker) {
        world.displaced.borrow_mut().insert(worker);
    }
    world.cut(worker, Duration::from_secs(seconds));
    sleep(Duration::from_secs(seconds / 2)).await;
    let is_unwatched = world.watches.borrow().clients().next().is_none();
    if is_unwatched && world.worker.get() == Some(worker) && !world.one_in(3) {
        world.is_mapped_elsewhere.set(true);
        world.displaced.borrow_mut().insert(worker);
        // A client that opens the image while the worker is coming back may go unnoticed, which is a stated limit.
        let may_write = || world.is_cut_off(worker) && world.superseded.borrow_mut().insert(worker);
        let _ =
            write(world, client, LogRole::Stock, may_write).await.inspect(|()| world.count("mappings on another node"));
        dismiss(world, client);
        world.is_mapped_elsewhere.set(false);
    }
    // The next peer would be taken for another node too.
    while world.worker.get() == Some(worker) && (world.is_cut_off(worker) || !world.is_watching(worker)) {
        sleep(Duration::from_secs(1)).await;
    }
    sleep(WATCH_TIMEOUT * 2).await;
}

/// Opens the image, writes if it `may_write` by then, flushes, and closes it.
pub async fn write(world: &World, client: u64, role: LogRole, may_write: impl FnOnce() -> bool) -> Result<()> {
    world.commits.roles.borrow_mut().insert(client, role);
    let writes_ahead = world.commits.mode.get() != CommitMode::Data && world.image().has_journal() && world.one_in(2);
    let commit = CommitOptions {
        mode: if writes_ahead { CommitMode::Journal } else { CommitMode::Data },
        may_discard: role == LogRole::Peer { may_discard: true },
        ..CommitOptions::default()
    };
    let log_storage = Some(Rc::new(LogAccess { client, is_on_node: false }) as _);
    let removals = world.counted("removed markers");
    let access = Access { commit, log_storage, ..Access::default() };
    let stack = open_stack(world, client, Mode::Auto, access, Slots::anonymous).await.inspect_err(|error| {
        if is_refusal(error) {
            assert!(
                world.has_marker() || world.counted("removed markers") > removals,
                "refused for no reason: {error}"
            );
            world.count("refused peers");
        }
    })?;
    let mut changes = Vec::new();
    for _ in 0..if may_write() { world.pick(1..5) } else { 0 } {
        let sectors = world.sectors(stack.cache.geometry().size / SECTOR);
        let number = world.history.borrow_mut().begin(sectors.clone(), false, false);
        let extent = Extent { offset: sectors.start * SECTOR, data: content(number, sectors).into() };
        changes.push((number, stack.cache.write(vec![extent], Durability::OnFlush).await.is_ok()));
    }
    // The worker must see these only once they are flushed.
    if stack.cache.flush().await.is_ok() {
        changes.iter().for_each(|(number, succeeded)| world.history.borrow_mut().end(*number, *succeeded, true));
        world.count("handovers");
        match world.commits.mode.get() {
            CommitMode::Journal if world.image().has_journal() => world.count("handovers with --commit journal"),
            CommitMode::Local if world.image().has_journal() => world.count("handovers with --commit local"),
            _ => {}
        }
    }
    stack.close().await
}

/// Watches the header as librbd does, and passes on what it hears.
pub async fn open_as_librbd(client: u64) -> Result<(Header, Peer, UnboundedReceiver<Message>)> {
    let (sender, messages) = unbounded_channel();
    let header = rbd::find(connect(client), &"rbd/disk".parse()?).await?;
    let (watch, mut events) = header.watch()?;
    let me = Peer { instance: client, handle: watch.register(&header.object(), WATCH_TIMEOUT).await?.handle() };
    spawn_local(async move {
        while let Some(WatchEvent::Notified(notification)) = events.recv().await {
            watch.acknowledge(&notification, &[]);
            let _ = sender.send(Message::decode(notification.payload).unwrap());
        }
    });
    Ok((header, me, messages))
}

/// Runs `job` as the lock's owner, if the image has a lock. It gives up if the owner does not let go.
async fn with_lock(world: &World, header: &Header, me: Peer, job: impl Future<Output = Result<()>>) -> Result<()> {
    let mut attempts = 0..10;
    while world.image().has_lock() && !header.try_lock(me.handle).await? {
        header.notify(Message::RequestLock(me)).await?;
        sleep(Duration::from_millis(100)).await;
        let Some(_) = attempts.next() else { return Ok(()) };
    }
    job.await?;
    header.unlock(me.handle).await?;
    header.notify(Message::ReleasedLock(me)).await.map(drop)
}

async fn snapshot(world: &World, client: u64) -> Result<()> {
    let (began, worker) = (world.history.borrow_mut().tick(), world.worker.get());
    let (header, me, _) = open_as_librbd(client).await?;
    let job = async {
        let request = RequestId(me, 1);
        let id = all_agree(&header, Message::Quiesce(request)).await?.then(|| world.snapshot());
        header.notify(Message::Unquiesce(request)).await?;
        if let Some(id) = id
            && all_agree(&header, Message::HeaderUpdate).await?
        {
            world.check_new_snapshot(id, began, worker);
        }
        Ok(())
    };
    with_lock(world, &header, me, job).await
}

/// Without a lock, a shrink would race with writes.
async fn resize(world: &World, client: u64) -> Result<()> {
    let (header, me, _) = open_as_librbd(client).await?;
    let job = async {
        let image = world.image();
        let sectors = world.pick(if image.has_lock() { SECTORS_MIN } else { image.sectors }..SECTORS + 1);
        world.history.borrow_mut().has_shrunk_over_parent |= image.overlap > 0 && sectors < image.sectors;
        world.resize(sectors);
        world.note_done_jobs();
        header.notify(Message::HeaderUpdate).await.map(drop)
    };
    with_lock(world, &header, me, job).await
}

async fn all_agree(header: &Header, message: Message) -> Result<bool> {
    Ok(header.notify(message).await?.0.iter().all(|(_, reply)| matches!(reply, Some(Answer::Seen | Answer::Yes))))
}
