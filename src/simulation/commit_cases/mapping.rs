//! A mapping whose workers a scenario starts and ends one by one. No request may fail, and every read is checked.

use std::fs::File;
use std::future::pending;
use std::pin::pin;
use std::rc::Rc;

use futures_util::future::join_all;
use tokio::task::LocalSet;
use tokio::time::sleep;

use crate::commit_log::{CommitMode, CommitOptions};
use crate::disk::{Clear, Durability, Extent, RecoveryState, TakeoverCause, split};
use crate::layers::cache::{Mode, Slots};
use crate::layers::crypt::{CipherChain, Keys};
use crate::rbd::{self, Access, Image};
use crate::simulation::SECTOR;
use crate::simulation::cluster::connect;
use crate::simulation::commits::LogRole;
use crate::simulation::device::choose_config;
use crate::simulation::history::content;
use crate::simulation::log_disk::LogAccess;
use crate::simulation::state_folder::{StateFolder, memory_file};
use crate::simulation::world::World;
use crate::stack::{Config, Stack};
use crate::store::Decryption;
use crate::support::error::Result;
use crate::support::limits::WATCH_TIMEOUT;

/// The cipher would give a longer request to a thread, whose timing no seed repeats.
const REQUEST_SECTORS_MAX: u64 = 24;

/// Why a worker is started.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TestRole {
    First,
    Recovery,
    Upgrade,
}

pub struct TestMapping {
    world: Rc<World>,
    pub config: Config,
    pub keys: Option<Keys>,
    pub folder: StateFolder,
}

pub struct TestWorker {
    pub stack: Stack,
    pub image: Rc<Image>,
    dirty_file: File,
}

impl TestMapping {
    pub fn new(world: &Rc<World>, mode: CommitMode, dir: Option<&str>) -> Self {
        let commit = CommitOptions { mode, dir: dir.map(Into::into), log_bytes: 128 << 10, may_discard: false };
        let config = Config { commit, ..choose_config(world, world.choose(&[Mode::Auto, Mode::Auto, Mode::None])) };
        Self { world: world.clone(), config, keys: None, folder: StateFolder::default() }
    }

    pub fn local(world: &Rc<World>) -> Self {
        Self::new(world, CommitMode::Local, Some("/logs"))
    }

    /// Runs a worker's process, unless its `death` comes first.
    pub async fn process<T>(&self, death: impl Future, work: impl AsyncFnOnce(u64) -> T) -> Option<T> {
        let (client, tasks) = (self.world.next_id(), LocalSet::new());
        let mut working = pin!(tasks.run_until(Box::pin(work(client))));
        let ended = tokio::select! {
            biased;
            _ = death => None,
            ended = &mut working => Some(ended),
        };
        self.kill(client);
        ended
    }

    fn kill(&self, client: u64) {
        self.world.kill(client);
        if self.folder.workers.borrow().0.iter().any(|worker| worker.instance == client) {
            self.folder.keep_dirty_pages();
        }
    }

    /// Opens the image as a mapping's worker does.
    pub async fn open(&self, client: u64, role: TestRole) -> Result<TestWorker> {
        let (config, dirty_file) = (&self.config, memory_file());
        let log_role = LogRole::Worker { may_discard: config.commit.may_discard };
        self.world.commits.roles.borrow_mut().insert(client, log_role);
        let decryption =
            self.keys.clone().map(|keys| Decryption { ciphers: CipherChain::start(&keys, None).unwrap(), keys });
        let exclusive = config.exclusive && role != TestRole::Upgrade;
        let access = Access {
            exclusive,
            encryption: decryption.as_ref().map(|decryption| Rc::new(decryption.ciphers.clone()) as _),
            recovery: (role == TestRole::Recovery).then(|| self.recovery(TakeoverCause::Death)),
            lock_record: Some(self.folder.lock_record(client)),
            log_storage: Some(Rc::new(LogAccess { client, is_on_node: true })),
            is_replacement: role != TestRole::First,
            ..config.access()
        };
        let opened = Box::pin(rbd::open(connect(client), &config.spec, access)).await?;
        let (image, file) = (opened.image.clone(), dirty_file.try_clone()?);
        let stack = Stack::over(opened, config, exclusive, |tuning| Slots::in_file(file, tuning.bytes)).await?;
        Ok(TestWorker { stack: stack.with_decryption(decryption), image, dirty_file })
    }

    pub fn recovery(&self, cause: TakeoverCause) -> RecoveryState {
        RecoveryState { cause, ..self.folder.recovery() }
    }

    /// Makes a worker the one that serves, and checks that it finds all that must have survived.
    pub async fn take_on(&self, worker: &TestWorker) {
        let (world, disk) = (&self.world, &worker.stack.top);
        let dirty_file = (self.config.cache_mode != Mode::None).then(|| worker.dirty_file.try_clone().unwrap());
        self.folder.workers.replace((vec![worker.stack.client.clone()], dirty_file));
        world.history.borrow_mut().close_unanswered();
        let began = world.history.borrow_mut().tick();
        for (_, range) in split(&(0..disk.geometry().size), REQUEST_SECTORS_MAX * SECTOR) {
            let data = disk.read(range.clone()).await.unwrap();
            world.history.borrow().check("a read", range.start / SECTOR, &data, began, false);
        }
    }

    pub async fn start(&self, client: u64, role: TestRole) -> Result<TestWorker> {
        let worker = self.open(client, role).await?;
        self.take_on(&worker).await;
        Ok(worker)
    }

    /// Writes to some sectors, and commits that in one of the two ways if it `commits`.
    pub async fn change(&self, worker: &TestWorker, commits: bool) {
        let (world, disk) = (&self.world, &worker.stack.top);
        let sectors = world.sectors(disk.geometry().size / SECTOR);
        let sectors = sectors.start..sectors.end.min(sectors.start + REQUEST_SECTORS_MAX);
        let (is_zero, is_stable) = (world.one_in(12), commits && world.one_in(3));
        let durability = if is_stable { Durability::Now } else { Durability::OnFlush };
        let number = world.history.borrow_mut().begin(sectors.clone(), is_zero, true);
        let extent = Extent { offset: sectors.start * SECTOR, data: content(number, sectors).into() };
        match is_zero {
            true => disk.clear(extent.range(), Clear::Zero, durability).await.unwrap(),
            false => disk.write(vec![extent], durability).await.unwrap(),
        }
        world.history.borrow_mut().end(number, true, is_stable);
        if commits && !is_stable {
            let began = world.history.borrow_mut().tick();
            disk.flush().await.unwrap();
            world.history.borrow_mut().flushed(began);
        }
        // The world cannot read cipher text.
        if commits && self.keys.is_none() {
            world.check_store(false);
        }
    }

    /// Makes changes, some at the same time, until it `is_over`.
    pub async fn work(&self, worker: &TestWorker, is_over: impl Fn() -> bool) {
        let writer = async || {
            while !is_over() {
                self.change(worker, self.world.one_in(2)).await;
                sleep(self.world.pause(&[5, 100])).await;
            }
        };
        join_all((0..self.world.pick(1..3)).map(|_| writer())).await;
    }

    /// Works for a while, and kills the worker just after a commit.
    pub async fn work_until_killed(&self, worker: &TestWorker) {
        let mut working = pin!(self.work(worker, || false));
        let commit = async {
            sleep(self.world.pause(&[20, 200])).await;
            self.change(worker, true).await;
        };
        tokio::select! {
            biased;
            () = commit => self.kill(worker.stack.client.instance),
            () = &mut working => {}
        }
    }

    /// A whole life that ends so. Gives the mode that was in force at its end.
    pub async fn crash(&self, role: TestRole) -> Result<CommitMode> {
        let life = async |client| {
            let worker = self.start(client, role).await?;
            self.work_until_killed(&worker).await;
            Ok(worker.image.commit_status().mode)
        };
        self.process(pending::<()>(), life).await.unwrap()
    }

    /// A life that ends with a commit and an `unmap`.
    pub async fn visit(&self, role: TestRole) -> Result<()> {
        let life = async |client| {
            let worker = self.start(client, role).await?;
            self.change(&worker, true).await;
            worker.stack.close().await?;
            self.folder.workers.take();
            Ok(())
        };
        self.process(pending::<()>(), life).await.unwrap()
    }

    /// Leaves only what is synced, and waits until the image can be mapped again. No worker may be running.
    pub async fn cut_power(&self) {
        self.world.count("power cuts");
        self.folder.clear();
        self.world.history.borrow_mut().excuse_unflushed();
        self.world.log_disk.cut_power(&self.world);
        sleep(WATCH_TIMEOUT).await;
    }

    /// A worker has died, perhaps with its node. Gives the role of the next.
    pub async fn choose_recovery(&self) -> TestRole {
        if self.world.one_in(2) {
            return TestRole::Recovery;
        }
        self.cut_power().await;
        TestRole::First
    }

    /// Maps the image and cuts the power, until the log is left with a commit that the journal lacks.
    pub async fn leave_commits(&self) {
        loop {
            assert_eq!(self.crash(TestRole::First).await.unwrap(), CommitMode::Local);
            self.cut_power().await;
            if self.world.check_local_commits() > 0 {
                return;
            }
        }
    }
}
