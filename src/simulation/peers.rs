//! The image's other clients: a second writer, which runs our code too, and one that takes snapshots as librbd does.

use std::rc::Rc;
use std::time::Duration;

use tokio::task::{LocalSet, spawn_local};
use tokio::time::sleep;

use super::SECTOR;
use super::classes::HEADER;
use super::history::content;
use super::rados::{Cluster, WatchEvent};
use super::server::config;
use super::world::World;
use crate::disk::{Disk, Durability, Extent};
use crate::layers::cache::{Mode, Slots};
use crate::rbd::format::{Answer, Catalog, Features, Header, Message, Peer, RequestId};
use crate::stack::Stack;
use crate::store::Store;
use crate::support::error::Result;
use crate::support::limits::WATCH_TIMEOUT;

pub async fn run(world: &Rc<World>) {
    let has_lock = world.image.borrow().features.has(Features::EXCLUSIVE_LOCK);
    let (patience, robs) = (world.choose(&[300, 3000, 30_000]), world.one_in(2));
    while !world.calm.get() {
        sleep(world.pause(&[patience])).await;
        if robs {
            rob(world);
        }
        if let Some(server) = world.server.get().filter(|_| has_lock && world.one_in(6)) {
            world.cut(server, Duration::from_secs(world.choose(&[3, 26, 35, 61])));
        }
        let client = world.next_id();
        match (world.pick(0..8), world.server.get()) {
            (0..4, _) if has_lock => drop(LocalSet::new().run_until(write(world, client)).await),
            (4, Some(server)) if has_lock => world.drop_watches(server),
            _ => drop(LocalSet::new().run_until(snapshot(world, client, has_lock)).await),
        }
        world.kill(client);
        // A peer that has failed is not what is tested, so an operator clears up after it.
        world.blocklist.borrow_mut().entry(client).or_insert(client);
        world.drop_watches(client);
    }
}

/// Breaks a dead owner's lock as a client does that is set not to blocklist.
fn rob(world: &World) {
    let Some(locker) = world.image.borrow().locker(HEADER, "rbd_lock") else { return };
    let owner = locker.address.parse().unwrap();
    if world.is_dead(owner) && world.watches.borrow().keys().all(|watch| watch.instance != owner) {
        world.image.borrow_mut().break_lock(HEADER, "rbd_lock", &locker.client, &locker.cookie).unwrap();
        world.robbed.borrow_mut().push(owner);
    }
}

async fn write(world: &World, client: u64) -> Result<()> {
    let config = config(world, client, Mode::Auto);
    let stack = Stack::open(&config, config.access(), |tuning| Slots::anonymous(tuning.bytes)).await?;
    let mut changes = Vec::new();
    for _ in 0..world.pick(1..5) {
        let sectors = world.sectors();
        let number = world.history.borrow_mut().begin(sectors.clone(), false, false);
        let extent = Extent { offset: sectors.start * SECTOR, data: content(number, sectors).into() };
        changes.push((number, stack.cache.write(vec![extent], Durability::OnFlush).await.is_ok()));
    }
    // The server must see these only once they are flushed.
    let is_flushed = stack.cache.flush().await.is_ok();
    if is_flushed {
        changes.iter().for_each(|(number, succeeded)| world.history.borrow_mut().end(*number, *succeeded, true));
        world.count("hand-overs");
    }
    stack.close().await
}

async fn snapshot(world: &World, client: u64, has_lock: bool) -> Result<()> {
    let (began, server) = (world.history.borrow_mut().tick(), world.server.get());
    let Store::Ceph(options) = config(world, client, Mode::None).store else { unreachable!() };
    let header = Catalog::open(Cluster::connect(&options).await?, "pool", "").await?.find("disk").await?;
    let (watch, mut events) = header.watch()?;
    let me = Peer { instance: client, handle: watch.register(&header.object(), WATCH_TIMEOUT).await?.handle() };
    spawn_local(async move {
        while let Some(WatchEvent::Notified(notification)) = events.recv().await {
            watch.acknowledge(&notification, &[]);
        }
    });
    let mut attempts = 0..10;
    while has_lock && !header.try_lock(me.handle).await? {
        header.notify(Message::RequestLock(me)).await?;
        sleep(Duration::from_millis(100)).await;
        let Some(_) = attempts.next() else { return Ok(()) };
    }
    let request = RequestId(me, 1);
    let id = all_agree(&header, Message::Quiesce(request)).await?.then(|| world.image.borrow_mut().snapshot());
    header.notify(Message::Unquiesce(request)).await?;
    if let Some(id) = id
        && all_agree(&header, Message::HeaderUpdate).await?
    {
        let data = world.image.borrow().content(Some(id));
        let has_all = server.is_some_and(|server| world.stands(server));
        world.history.borrow().check("a snapshot", 0, &data, began, !has_all);
        world.image.borrow_mut().frozen.push((id, data));
        world.count("checked snapshots");
    }
    header.unlock(me.handle).await?;
    header.notify(Message::ReleasedLock(me)).await.map(drop)
}

async fn all_agree(header: &Header, message: Message) -> Result<bool> {
    Ok(header.notify(message).await?.0.iter().all(|(_, reply)| matches!(reply, Some(Answer::Seen | Answer::Yes))))
}
