//! The server under test: one device, whose workers are killed and succeed each other.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::{Seek, Write};
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use futures_util::future::join_all;
use nix::sys::memfd::{MFdFlags, memfd_create};
use tokio::sync::Notify;
use tokio::task::LocalSet;
use tokio::time::sleep;

use super::history::content;
use super::world::{WATCH_TIMEOUT, World};
use super::{SECTOR, SECTORS};
use crate::disk::{Clear, Disk, Durability, Extent};
use crate::disk::{ClientId, RecoveryLog, RecoveryState, TakeoverCause};
use crate::layers::cache::probe::BEFORE_STORE;
use crate::layers::cache::{Cache, DirtyFileReader, Mode, Slots};
use crate::rados::Options;
use crate::rbd::format::Features;
use crate::stack::{Config, Stack};
use crate::store::Access;
use crate::store::Store;
use crate::support::error::{Error, Kind, Result};

const WORKERS: usize = 5;

/// What the state folder would hold: the line of workers, their dirty pages, and which has the lock.
#[derive(Clone, Default)]
struct Folder(Rc<RefCell<(Vec<ClientId>, Option<File>)>>, Rc<Cell<Option<u64>>>);

impl RecoveryLog for Folder {
    fn add(&self, heir: &ClientId) -> Result<()> {
        self.0.borrow_mut().0.push(heir.clone());
        Ok(())
    }

    fn discard_unreplayed(&self) -> Result<()> {
        self.0.borrow_mut().1 = None;
        self.1.set(None);
        World::current().history.borrow_mut().excuse_unflushed();
        World::current().count("forced successions");
        Ok(())
    }

    fn complete(&self, heir: &ClientId) -> Result<()> {
        self.0.replace((vec![heir.clone()], None));
        Ok(())
    }
}

fn memory_file() -> File {
    memfd_create("simulated", MFdFlags::MFD_CLOEXEC).unwrap().into()
}

impl Folder {
    fn recovery(&self) -> RecoveryState {
        let (predecessors, file) = &*self.0.borrow();
        let leftovers = file.as_ref().map(|file| DirtyFileReader::open(file.try_clone().unwrap()).unwrap());
        let writes =
            leftovers.filter(|leftovers| leftovers.bytes() > 0).map(|leftovers| Box::new(leftovers.into_writes()) as _);
        RecoveryState {
            predecessors: predecessors.clone(),
            writes,
            lock_owner: self.1.get(),
            cause: TakeoverCause::Attach,
            is_sole_user: false,
            may_discard_writes: false,
            log: Box::new(self.clone()),
        }
    }

    /// Keeps the dirty pages as they are now, although their worker runs on until it next waits.
    fn freeze(&self) {
        if let Some(file) = &mut self.0.borrow_mut().1 {
            let mut data = vec![0; file.metadata().unwrap().len() as usize];
            file.read_exact_at(&mut data, 0).unwrap();
            *file = memory_file();
            file.write_all(&data).and_then(|()| file.rewind()).unwrap();
        }
    }
}

pub fn config(world: &World, client: u64, cache_mode: Mode) -> Config {
    let store = Store::Ceph(Options { name: Some(client.to_string()), ..Options::default() });
    let cache_bytes = Some(world.choose(&[96 << 10, 256 << 10]));
    Config { store, spec: "pool/disk".parse().unwrap(), read_only: false, exclusive: false, cache_mode, cache_bytes }
}

pub async fn run(world: &Rc<World>) {
    let mode =
        world.choose(&[Mode::Auto, Mode::Auto, Mode::Writeback, Mode::Writeback, Mode::Writethrough, Mode::None]);
    let mut folder = Folder::default();
    for life in 0.. {
        world.calm.set(life >= WORKERS);
        let (client, had_writes) = (world.next_id(), folder.recovery().writes.is_some());
        let ended = live(world, client, mode, &folder).await;
        let line = folder.0.borrow().0.clone();
        let is_ours = |id: &u64| line.iter().any(|client| client.instance == *id);
        let is_lost = match ended {
            Some(Ok(())) if world.calm.get() => return,
            Some(Err(error)) if error.kind() == Kind::Fenced => {
                // Refusing is safe, but must have its reason.
                let was_evicted =
                    world.blocklist.borrow().iter().any(|(id, by)| (is_ours(id) || *id == client) && !is_ours(by));
                let was_robbed = world.robbed.borrow().iter().any(is_ours);
                let has_lock = world.image.borrow().features.has(Features::EXCLUSIVE_LOCK);
                let is_watched =
                    world.watches.borrow().keys().any(|watch| watch.instance != client && is_ours(&watch.instance));
                assert!(
                    was_evicted || was_robbed || (had_writes && !has_lock && !is_watched),
                    "refused for no reason: {error}"
                );
                true
            }
            _ => !world.calm.get() && world.one_in(8),
        };
        if is_lost {
            world.count("lost devices");
            world.history.borrow_mut().excuse_unflushed();
            world.check_store(false);
            folder = Folder::default();
            // Whoever maps it next waits for the dead watch, and by then all that was on its way has landed.
            sleep(WATCH_TIMEOUT).await;
        } else {
            sleep(world.pause(&[0, 10, 10, 100, 100, 60_000])).await;
        }
    }
}

/// One worker's life. `None` means that it was killed.
async fn live(world: &Rc<World>, client: u64, mode: Mode, folder: &Folder) -> Option<Result<()>> {
    let killed = Rc::new(Notify::new());
    let kill = {
        let (world, folder, killed) = (world.clone(), folder.clone(), killed.clone());
        Rc::new(move || {
            if !world.is_dead(client) {
                world.kill(client);
                folder.freeze();
                killed.notify_one();
            }
        })
    };
    match world.pick(0..5) {
        _ if world.calm.get() => {}
        0 | 1 => {
            let (left, kill, world) = (Cell::new(world.pick(1..400)), kill.clone(), world.clone());
            BEFORE_STORE.set(Some(Box::new(move || {
                if left.replace(left.get().saturating_sub(1)) == 1 {
                    world.count("kills between stores");
                    kill();
                }
            })));
        }
        2 | 3 => {
            let kill = kill.clone();
            world.after(world.pause(&[300, 1500, 5000]), move |_| kill());
        }
        _ => {}
    }
    let tasks = LocalSet::new();
    let ended = tokio::select! {
        biased;
        () = killed.notified() => None,
        ended = tasks.run_until(work(world, client, mode, folder)) => Some(ended).filter(|_| !world.is_dead(client)),
    };
    BEFORE_STORE.set(None);
    kill();
    ended
}

async fn work(world: &World, client: u64, mode: Mode, folder: &Folder) -> Result<()> {
    let (config, recovery, file) = (config(world, client, mode), folder.recovery(), memory_file());
    let had_writes = recovery.writes.is_some();
    let recorded = folder.1.clone();
    let record = move |holder| {
        recorded.update(|last| if World::current().is_dead(client) { last } else { holder });
        Ok(())
    };
    let recovery = Some(RecoveryState { may_discard_writes: world.one_in(4), ..recovery });
    let access = Access { recovery, lock_record: Some(Box::new(record)), ..Access::default() };
    let stack = Stack::open(&config, access, |tuning| Slots::in_file(file.try_clone()?, tuning.bytes)).await;
    let stack = stack.inspect_err(|error| {
        world.count(if error.kind() == Kind::Fenced { "refused successions" } else { "failed starts" })
    })?;
    if had_writes {
        world.count("inherited pages");
    }
    // As a mapping does, it keeps no pages that were never answered.
    folder.0.borrow_mut().1 = Some(file).filter(|_| matches!(mode, Mode::Auto | Mode::Writeback));
    world.history.borrow_mut().close_unanswered();
    world.server.set(Some(client));

    let cache = stack.cache.clone();
    let served = async {
        let _ = read(world, client, &cache, 0..SECTORS).await;
        join_all((0..world.pick(1..6)).map(|_| application(world, client, &cache))).await;
        let _ = read(world, client, &cache, 0..SECTORS).await;
        stack.close().await
    };
    let ended = tokio::select! {
        biased;
        fence = cache.fenced() => Err(fence),
        ended = served => ended,
    };
    ended?;
    if let Some(fence) = futures_util::FutureExt::now_or_never(cache.fenced()) {
        return Err(fence);
    }
    if !world.is_dead(client) {
        folder.0.take();
        world.check_store(true);
    }
    Ok(())
}

async fn read(world: &World, client: u64, cache: &Cache, sectors: std::ops::Range<u64>) -> Result<()> {
    let began = world.history.borrow_mut().tick();
    let data = cache.read(sectors.start * SECTOR..sectors.end * SECTOR).await?;
    if world.stands(client) {
        world.history.borrow().check("a read", sectors.start, &data, began, false);
        world.count("checked reads");
    }
    Ok(())
}

async fn application(world: &World, client: u64, cache: &Cache) {
    for _ in 0..world.pick(5..30) {
        sleep(world.pause(&[0, 0, 2, 20, 300])).await;
        let (sectors, was_calm) = (world.sectors(), world.calm.get());
        let bytes = sectors.start * SECTOR..sectors.end * SECTOR;
        let result: Result<(), Error> = match world.pick(0..20) {
            0..7 => read(world, client, cache, sectors).await,
            7 => {
                let began = world.history.borrow_mut().tick();
                cache.flush().await.inspect(|()| {
                    if !world.is_dead(client) {
                        world.history.borrow_mut().flushed(began);
                        world.check_store(false);
                        world.count("checked flushes");
                    }
                })
            }
            kind => {
                let durability = if world.one_in(8) { Durability::Now } else { Durability::OnFlush };
                let number = world.history.borrow_mut().begin(sectors.clone(), kind < 10, true);
                let result = match kind {
                    8 | 9 => {
                        cache
                            .clear(bytes, world.choose(&[Clear::Discard, Clear::Zero, Clear::Provision]), durability)
                            .await
                    }
                    _ => {
                        cache
                            .write(
                                vec![Extent { offset: bytes.start, data: content(number, sectors).into() }],
                                durability,
                            )
                            .await
                    }
                };
                if !world.is_dead(client) {
                    world.history.borrow_mut().end(number, result.is_ok(), durability == Durability::Now);
                    world.count("changes");
                }
                result
            }
        };
        if let Err(error) = result {
            assert!(!was_calm || !world.stands(client), "a request fails although the faults have stopped: {error}");
        }
    }
}
