//! The device under test, whose workers are killed and take over from each other.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::Notify;
use tokio::task::LocalSet;
use tokio::time::sleep;

use super::application::{self, read_all};
use super::cluster::connect;
use super::commits::{LogRole, is_refusal};
use super::log_disk::LogAccess;
use super::state_folder::{StateFolder, memory_file};
use super::world::{Killer, World};
use crate::commit_log::{CommitMode, CommitOptions};
use crate::disk::RecoveryState;
use crate::layers::cache::{Mode, SlotIndex, Slots};
use crate::rados::Options;
use crate::rbd::{self, Access};
use crate::stack::{Config, Stack};
use crate::store::Store;
use crate::support::error::{Kind, Result};
use crate::support::limits::WATCH_TIMEOUT;

const WORKERS: usize = 5;

/// An index before whose n-th store the worker is killed.
struct FatalIndex {
    index: Box<dyn SlotIndex>,
    stores_left: u64,
    kill: Killer,
}

impl SlotIndex for FatalIndex {
    fn load(&self, start: usize) -> u64 {
        self.index.load(start)
    }

    fn store(&mut self, start: usize, value: u64) {
        if self.stores_left == 1 {
            World::current().count("kills between stores");
            (self.kill)();
        }
        self.stores_left = self.stores_left.saturating_sub(1);
        self.index.store(start, value);
    }
}

/// Its cache is small, so that it fills.
pub fn choose_config(world: &World, cache_mode: Mode) -> Config {
    let (store, spec) = (Store::Ceph(Options::default()), world.spec.get().parse().unwrap());
    let cache_bytes = Some(world.choose(&[96 << 10, 256 << 10]));
    Config { store, spec, read_only: false, exclusive: false, cache_mode, cache_bytes, commit: Default::default() }
}

/// Opens the image and its cache as the product does, on a simulated client.
pub async fn open_stack(
    world: &World,
    client: u64,
    cache_mode: Mode,
    access: Access,
    slots: impl FnOnce(u64) -> Result<Slots>,
) -> Result<Stack> {
    let config = choose_config(world, cache_mode);
    let opened = rbd::open(connect(client), &config.spec, access).await?;
    Stack::over(opened, &config, false, |tuning| slots(tuning.bytes)).await
}

pub async fn run(world: &Rc<World>) {
    let mode =
        world.choose(&[Mode::Auto, Mode::Auto, Mode::Writeback, Mode::Writeback, Mode::Writethrough, Mode::None]);
    let (mut folder, mut commit) = (StateFolder::default(), choose_commit(world));
    let is_local = world.commits.mode.get() == CommitMode::Local;
    for round in 0.. {
        while world.is_mapped_elsewhere.get() {
            sleep(Duration::from_secs(1)).await;
        }
        world.calm.set(round >= WORKERS);
        let (client, had_writes) = (world.next_id(), folder.recovery().writes.is_some());
        let recoveries = world.counted("recovered commits");
        let ended = run_worker(world, client, mode, &commit, &folder).await;
        let was_recovering = world.counted("recovered commits") > recoveries && world.is_recovering(client);
        let has_unsent = world.has_marker() && world.check_local_commits() > 0;
        commit.may_discard = false;
        let clients = folder.workers.borrow().0.clone();
        let is_ours = |id: &u64| clients.iter().any(|client| client.instance == *id);
        let is_lost = match ended {
            Some(Ok(())) if world.calm.get() => return,
            Some(Err(error)) if error.kind() == Kind::Fenced => {
                // Refusing is safe, but must have its reason.
                let was_evicted =
                    world.blocklisters.borrow().iter().any(|(id, by)| (is_ours(id) || *id == client) && !is_ours(by));
                let was_displaced = world.displaced.borrow().iter().any(is_ours);
                let has_lock = world.image().has_lock();
                let is_watched = world.watches.borrow().clients().any(|id| id != client && is_ours(&id));
                assert!(
                    was_evicted || was_displaced || (had_writes && !has_lock && !is_watched),
                    "refused for no reason: {error}"
                );
                true
            }
            Some(Err(error)) if is_refusal(&error) => {
                world.check_refusal(client, &error);
                world.count("refused mappings");
                commit.may_discard = !world.one_in(4);
                // Only a new mapping takes the flag.
                folder.has_served.set(false);
                false
            }
            None if was_recovering || has_unsent => !world.one_in(4),
            _ => !world.calm.get() && world.one_in(if is_local { 2 } else { 8 }),
        };
        if is_lost {
            world.count("lost devices");
            world.history.borrow_mut().excuse_unflushed();
            world.check_store(false);
            match world.pick(0..8) {
                _ if !is_local => {}
                _ if was_recovering => {
                    world.count("power cuts during a recovery");
                    world.cut_power();
                }
                0 | 1 => world.lose_node(),
                // Only the device is gone, so what its worker has not synced stays readable.
                2 => {}
                _ => world.cut_power(),
            }
            (folder, commit) = (StateFolder::default(), choose_commit(world));
            // Whoever maps it next waits for the dead watch, and by then all that was on its way has arrived.
            sleep(WATCH_TIMEOUT + if has_unsent { world.pause(&[0, 200_000]) } else { Duration::ZERO }).await;
        } else {
            sleep(world.pause(&[0, 10, 10, 100, 100, 60_000])).await;
        }
    }
}

/// The flags of a new mapping. Its log is small, so that the ring wraps and fills.
fn choose_commit(world: &World) -> CommitOptions {
    let mode = match world.commits.mode.get() {
        CommitMode::Local if world.one_in(8) => world.choose(&[CommitMode::Data, CommitMode::Journal]),
        mode => mode,
    };
    let dir = (world.commits.mode.get() == CommitMode::Local).then(|| "/logs".into());
    CommitOptions { mode, dir, log_bytes: world.choose(&[24 << 10, 64 << 10, 128 << 10]), may_discard: world.one_in(8) }
}

/// One worker's life. `None` means that it was killed.
async fn run_worker(
    world: &Rc<World>,
    client: u64,
    mode: Mode,
    commit: &CommitOptions,
    folder: &StateFolder,
) -> Option<Result<()>> {
    let killed = Rc::new(Notify::new());
    let kill = {
        let (world, folder, killed) = (world.clone(), folder.clone(), killed.clone());
        Rc::new(move || {
            if !world.is_dead(client) {
                world.kill(client);
                folder.keep_dirty_pages();
                killed.notify_one();
            }
        })
    };
    world.killer.replace(Some((client, kill.clone())));
    let mut stores_left = 0;
    match world.pick(0..5) {
        _ if world.calm.get() => {}
        0 | 1 => stores_left = world.pick(1..400),
        2 | 3 => {
            let kill = kill.clone();
            world.after(world.pause(&[300, 1500, 5000]), move |_| kill());
        }
        _ => {}
    }
    let wrap = |index| Box::new(FatalIndex { index, stores_left, kill: kill.clone() }) as _;
    let (tasks, working) = (LocalSet::new(), work(world, client, mode, commit, folder, wrap));
    let ended = tokio::select! {
        biased;
        () = killed.notified() => None,
        ended = tasks.run_until(working) => Some(ended).filter(|_| !world.is_dead(client)),
    };
    kill();
    world.killer.take();
    ended
}

async fn work(
    world: &World,
    client: u64,
    mode: Mode,
    commit: &CommitOptions,
    folder: &StateFolder,
    wrap: impl FnOnce(Box<dyn SlotIndex>) -> Box<dyn SlotIndex>,
) -> Result<()> {
    let (recovery, file) = (folder.recovery(), memory_file());
    let had_writes = recovery.writes.is_some();
    let is_forced = world.one_in(4);
    let recovery = Some(RecoveryState { may_discard_writes: is_forced, ..recovery });
    let is_replacement = folder.has_served.take() && !is_forced && world.one_in(2);
    let mut commit = commit.clone();
    if !is_replacement && !world.image().has_journal() {
        commit.mode = CommitMode::Data;
    }
    world.commits.roles.borrow_mut().insert(client, LogRole::Worker { may_discard: commit.may_discard });
    let is_stable = commit.mode != CommitMode::Data && matches!(mode, Mode::Writethrough | Mode::None);
    let log_storage = Some(Rc::new(LogAccess { client, is_on_node: true }) as _);
    let lock_record = Some(folder.lock_record(client));
    let access = Access { recovery, lock_record, commit, log_storage, is_replacement, ..Access::default() };
    let slots = |bytes| Slots::with_index(file.try_clone()?, bytes, wrap);
    let stack = open_stack(world, client, mode, access, slots).await;
    let stack = stack.inspect_err(|error| {
        world.count(if error.kind() == Kind::Fenced { "refused takeovers" } else { "failed starts" })
    })?;
    if had_writes {
        world.count("recovered pages");
    }
    // As a mapping does, it keeps no pages that were never answered.
    folder.workers.borrow_mut().1 = Some(file).filter(|_| matches!(mode, Mode::Auto | Mode::Writeback));
    world.history.borrow_mut().close_unanswered();
    world.worker.set(Some(client));
    folder.has_served.set(true);

    let cache = stack.cache.clone();
    let served = async {
        let _ = read_all(world, client, &cache).await;
        join_all((0..world.pick(1..6)).map(|_| application::run(world, client, &cache, is_stable))).await;
        let _ = read_all(world, client, &cache).await;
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
        folder.workers.take();
        world.check_store(true);
    }
    Ok(())
}
