//! The disk that has the device's commit log. It delays, fails, hangs and fills, and at a power cut it tears or drops
//! what is not synced. It may also have the logs of a neighbour, which is another world's image.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use tokio::sync::oneshot;
use tokio::time::sleep;

use super::SECTOR;
use super::history::origin_of;
use super::world::World;
use crate::commit_log::{LogFile, LogHeader, LogStorage};
use crate::support::error::{Error, Kind, Result, bail};

/// The product waits longer than the first for a step, and less than the second.
const SLOW_TIME: Duration = Duration::from_secs(12);
const HANG_TIME: Duration = Duration::from_secs(40);

struct StoredLog {
    path: PathBuf,
    /// The user has given it that path.
    was_moved: bool,
    creator: u64,
    /// What a power cut is sure to leave, and what a process reads.
    synced: Vec<u8>,
    cached: Vec<u8>,
    /// Where its writes have gone, oldest first, and how many of them are synced.
    writes: Vec<Range<usize>>,
    synced_writes: usize,
    /// The process that has opened it last, and whether that still has it.
    holder: (u64, Weak<()>),
}

type SharedLog = Rc<RefCell<StoredLog>>;

#[derive(Default)]
pub struct LogDisk {
    /// The image's, oldest first. Each has a path of its own.
    logs: RefCell<Vec<SharedLog>>,
    pub neighbour: RefCell<Weak<World>>,
    /// One in so many operations fails or hangs. Zero means none.
    pub fault_rate: Cell<u64>,
    /// It is a tmpfs, on which a sync succeeds and does nothing.
    pub is_in_memory: Cell<bool>,
    /// Its files can be written, but not removed.
    pub refuses_removals: Cell<bool>,
}

fn origins(data: &[u8]) -> BTreeSet<(u64, u64)> {
    // Wherever a sector's data begins, it covers the start of one of these.
    data.chunks(SECTOR as usize).filter_map(origin_of).collect()
}

impl LogDisk {
    /// The image's newest, which is the one that the other methods are about.
    fn log(&self) -> Option<SharedLog> {
        self.logs.borrow().last().cloned()
    }

    fn foreign_logs(&self) -> Vec<SharedLog> {
        self.neighbour.borrow().upgrade().map(|world| world.log_disk.logs.borrow().clone()).unwrap_or_default()
    }

    fn all_logs(&self) -> Vec<SharedLog> {
        [self.logs.borrow().clone(), self.foreign_logs()].concat()
    }

    fn is_foreign(&self, log: &SharedLog) -> bool {
        self.foreign_logs().iter().any(|foreign| Rc::ptr_eq(foreign, log))
    }

    fn find(&self, path: &Path) -> Option<SharedLog> {
        self.all_logs().into_iter().find(|log| log.borrow().path == path)
    }

    fn unlink(&self, log: &SharedLog) {
        assert!(!self.is_foreign(log), "another image's log is removed");
        self.logs.borrow_mut().retain(|other| !Rc::ptr_eq(other, log));
    }

    /// Where all of the image's logs are.
    pub fn paths(&self) -> Vec<PathBuf> {
        self.logs.borrow().iter().map(|log| log.borrow().path.clone()).collect()
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.log().map(|log| log.borrow().cached.clone()).unwrap_or_default()
    }

    pub fn move_log(&self, path: &Path) {
        assert!(self.find(path).is_none(), "{path:?} exists");
        let log = self.log().expect("there is a log");
        let log = &mut *log.borrow_mut();
        (log.path, log.was_moved) = (path.into(), true);
    }

    pub fn has_log(&self) -> bool {
        self.log().is_some()
    }

    pub fn creator(&self) -> Option<u64> {
        self.log().map(|log| log.borrow().creator)
    }

    /// Each write and sector whose data would outlast a power cut. This knows nothing of the log's format.
    pub fn synced_data(&self) -> BTreeSet<(u64, u64)> {
        self.log().map(|log| origins(&log.borrow().synced)).unwrap_or_default()
    }

    /// The same for what can be read now.
    pub fn cached_data(&self) -> BTreeSet<(u64, u64)> {
        self.log().map(|log| origins(&log.borrow().cached)).unwrap_or_default()
    }

    pub fn cut_power(&self, world: &World) {
        if self.is_in_memory.get() {
            self.replace();
        }
        let Some(log) = self.log() else { return };
        let StoredLog { synced, cached, .. } = &mut *log.borrow_mut();
        if synced != cached {
            let keep_rate = world.choose(&[0, 1, 2, 2, 2, 2]);
            world.count(if keep_rate == 2 { "torn log writes" } else { "log writes dropped or kept whole" });
            let sectors = synced.chunks_mut(SECTOR as usize).zip(cached.chunks(SECTOR as usize));
            sectors.filter(|_| world.one_in(keep_rate)).for_each(|(old, new)| old.copy_from_slice(new));
            cached.clone_from(synced);
        }
    }

    /// Changes a byte of the header or of a recent frame, and says whether that frame may be the newest.
    pub fn damage(&self, world: &World) -> Option<bool> {
        let log = self.log()?;
        let log = &mut *log.borrow_mut();
        let frame = log.writes.iter().rev().nth(world.choose(&[0, 1, 1, 1, 2, 2, 3, usize::MAX]));
        // A log of another version is refused whatever the flags say.
        let place = frame.cloned().unwrap_or(16..64);
        let offset = place.start + world.pick(0..world.choose(&[64, 600]).min(place.len() as u64)) as usize;
        log.synced[offset] ^= 1 << world.pick(0..8);
        log.cached[offset] = log.synced[offset];
        Some(log.writes[log.synced_writes.saturating_sub(1)..].iter().any(|write| write.contains(&offset)))
    }

    pub fn replace(&self) {
        self.logs.take();
    }
}

/// The disk as one process sees it. A process on another node finds no log.
#[derive(Clone, Copy)]
pub struct LogAccess {
    pub client: u64,
    pub is_on_node: bool,
}

impl LogAccess {
    /// Takes a step after a while, unless the process has died by then. It is told whether to fail.
    async fn step<T: 'static>(self, step: impl FnOnce(&World, Result<()>) -> Result<T> + 'static) -> Result<T> {
        let (world, (reply, replied)) = (World::current(), oneshot::channel());
        let (mut time, mut health) = (world.pause(&[0, 0, 1, 1, 1, 40]), Ok(()));
        if self.is_on_node && !world.calm.get() && world.one_in(world.log_disk.fault_rate.get()) {
            match world.choose(&[None, Some(Kind::Io), Some(Kind::NoSpace), Some(Kind::TimedOut)]) {
                Some(kind) => health = Err(Error::new(kind, "injected")),
                None => time = SLOW_TIME,
            }
            world.count("log disk faults");
        }
        let hangs = health.as_ref().is_err_and(|error| error.kind() == Kind::TimedOut);
        world.after(time, move |world| {
            if !world.is_dead(self.client) {
                let _ = reply.send(step(world, health));
            }
        });
        if hangs {
            world.count("log disk hangs");
            sleep(HANG_TIME).await;
        }
        if let Ok(result) = replied.await { result } else { std::future::pending().await }
    }

    fn hold(self, log: SharedLog) -> Box<dyn LogFile> {
        let lock = Rc::new(());
        log.borrow_mut().holder = (self.client, Rc::downgrade(&lock));
        Box::new(HeldLog { access: self, log, _lock: lock })
    }
}

#[async_trait(?Send)]
impl LogStorage for LogAccess {
    async fn prepare(&self, _: &Path) -> Result<()> {
        self.step(|world, health| {
            if world.log_disk.is_in_memory.get() {
                bail!(Invalid, "it is in memory");
            }
            health
        })
        .await
    }

    async fn list(&self, dir: &Path) -> Result<Vec<(PathBuf, Option<LogHeader>)>> {
        let listed = |log: &StoredLog| (log.path.clone(), LogHeader::decode(&log.cached).ok());
        let dir = dir.to_owned();
        self.step(move |world, health| {
            let logs = world.log_disk.all_logs().into_iter().filter(|log| log.borrow().path.starts_with(&dir));
            health.map(|()| logs.map(|log| listed(&log.borrow())).collect())
        })
        .await
    }

    async fn open(&self, path: &Path) -> Result<(Box<dyn LogFile>, Bytes)> {
        let (this, path) = (*self, path.to_owned());
        self.step(move |world, health| {
            let Some(log) = world.log_disk.find(&path).filter(|_| this.is_on_node) else {
                bail!(NotFound, "no such file")
            };
            // Its owner would find it in use.
            assert!(!world.log_disk.is_foreign(&log) || log.borrow().was_moved, "another image's log is opened");
            health.inspect_err(|_| world.on_log_fault())?;
            world.count("logs read");
            let ((holder, lock), data) = (log.borrow().holder.clone(), log.borrow().cached.clone());
            assert!(world.is_dead(holder) || lock.strong_count() == 0, "a process finds its own log in use");
            Ok((this.hold(log), data.into()))
        })
        .await
    }

    async fn create(&self, path: &Path, header: &LogHeader) -> Result<Box<dyn LogFile>> {
        let (this, path, mut synced) = (*self, path.to_owned(), header.encode());
        synced.resize(header.bytes as usize, 0);
        self.step(move |world, health| {
            if health.is_err() || (!world.calm.get() && world.one_in(world.log_disk.fault_rate.get() / 2)) {
                world.count("logs that cannot be made");
                bail!(NoSpace, "injected");
            }
            let (cached, (writes, synced_writes, holder)) = (synced.clone(), Default::default());
            world.log_disk.find(&path).inspect(|old| world.log_disk.unlink(old));
            let log = Rc::new(RefCell::new(StoredLog {
                path,
                was_moved: false,
                creator: this.client,
                synced,
                cached,
                writes,
                synced_writes,
                holder,
            }));
            world.on_log_removal(this.client);
            world.log_disk.logs.borrow_mut().push(log.clone());
            Ok(this.hold(log))
        })
        .await
    }
}

struct HeldLog {
    access: LogAccess,
    log: SharedLog,
    _lock: Rc<()>,
}

#[async_trait(?Send)]
impl LogFile for HeldLog {
    async fn write(&self, offset: u64, data: Vec<u8>) -> Result<()> {
        let (log, client) = (self.log.clone(), self.access.client);
        let write = move |world: &World, health: Result<()>| {
            assert!(!world.log_disk.is_foreign(&log), "another image's log is written");
            if !world.log_disk.foreign_logs().is_empty() {
                world.count("writes beside another image's log");
            }
            let (log, start) = (&mut *log.borrow_mut(), offset as usize);
            if log.writes.last().is_some_and(|last| start < last.end) {
                world.count("wrapped logs");
            }
            let length = if health.is_ok() { data.len() } else { world.pick(0..data.len() as u64) as usize };
            log.cached[start..][..length].copy_from_slice(&data[..length]);
            log.writes.push(start..start + data.len());
            world.kill_one_in(8, client, "kills before a sync");
            health
        };
        self.access.step(write).await?;
        let log = self.log.clone();
        let sync = move |world: &World, health: Result<()>| {
            if world.log_disk.is_in_memory.get() {
                return health;
            }
            let log = &mut *log.borrow_mut();
            health.map(|()| (log.synced_writes, ()) = (log.writes.len(), log.synced.clone_from(&log.cached)))
        };
        self.access.step(sync).await
    }

    async fn remove(&self) -> Result<()> {
        let (log, client) = (self.log.clone(), self.access.client);
        let remove = move |world: &World, health: Result<()>| {
            health.inspect_err(|_| world.on_log_fault())?;
            if world.log_disk.refuses_removals.get() {
                world.count("refused removals");
                bail!(Denied, "injected");
            }
            if world.log_disk.all_logs().iter().any(|named| Rc::ptr_eq(named, &log)) {
                world.log_disk.unlink(&log);
                world.on_log_removal(client);
            }
            Ok(())
        };
        self.access.step(remove).await
    }
}
