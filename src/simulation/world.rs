//! The simulation's clock, its dice and its faults, and all that its parts share.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep_until};

use super::cluster::{Link, Osd, OwnedOp, Watches};
use super::commits::CommitLedger;
use super::history::History;
use super::image::{DATA_PREFIX, HEADER};
use super::journal::{JOURNAL_PREFIX, JournalLog};
use super::log_disk::LogDisk;
use super::operator::AskedJob;
use crate::commit_log::CommitMode;
use crate::support::error::{Error, Kind, Result};
use crate::support::limits::WATCH_TIMEOUT;

thread_local! {
    static CURRENT: RefCell<Option<Rc<World>>> = None.into();
}

pub type Killer = Rc<dyn Fn()>;
pub type Action = Box<dyn FnOnce(&World)>;

/// A way in which the cluster can be made to break its promises, to show that the checks notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Defect {
    /// It confirms a write that it has not made.
    DropsWrites,
    /// It reads zeros where there is data.
    ReadsZeros,
    /// It overwrites what a snapshot should keep.
    IgnoresSnapshots,
    /// A suspended client sends its operations all the same.
    SendsWhileSuspended,
}

pub struct World {
    pub began: Instant,
    /// The image's name.
    pub spec: Cell<&'static str>,
    random: RefCell<fastrand::Rng>,
    /// One in so many operations fails, and one in so many is very late. Zero means none.
    failure_rate: u64,
    stall_rate: u64,
    pub defect: Cell<Option<Defect>>,
    /// The run is ending: there are no more faults, and the peers finish.
    pub calm: Cell<bool>,
    agenda: RefCell<BTreeMap<(Instant, u64), Action>>,
    rescheduled: Notify,
    serial: Cell<u64>,

    pub osd: RefCell<Osd>,
    pub watches: RefCell<Watches>,
    pub links: RefCell<BTreeMap<u64, Link>>,
    dead: RefCell<BTreeSet<u64>>,
    /// Each client that has ever been blocklisted, and who did it first.
    pub blocklisters: RefCell<BTreeMap<u64, u64>>,
    /// The clients whose lock was broken without that, or whose image another client has opened after their watch.
    pub displaced: RefCell<BTreeSet<u64>>,
    /// Those of an image without a lock that must never write again, since another client has.
    pub superseded: RefCell<BTreeSet<u64>>,

    pub history: RefCell<History>,
    pub journal: RefCell<JournalLog>,
    pub log_disk: LogDisk,
    pub commits: CommitLedger,
    /// Every job that the lock's owner has been asked for.
    pub asked: RefCell<Vec<AskedJob>>,
    /// The device's worker, while it is serving.
    pub worker: Cell<Option<u64>>,
    /// The latest worker, and what kills it.
    pub killer: RefCell<Option<(u64, Killer)>>,
    /// Another node has the image, which has no lock, so the device gets no new worker.
    pub is_mapped_elsewhere: Cell<bool>,
    /// What has happened how often.
    pub tally: RefCell<BTreeMap<&'static str, u64>>,
    /// Sums up the order and the time of everything that has happened.
    pub digest: Cell<u64>,
}

impl World {
    pub fn create(seed: u64) -> Rc<Self> {
        let mut random = fastrand::Rng::with_seed(seed);
        let (defect, calm, agenda, rescheduled, serial, osd, watches, links, dead) = Default::default();
        let (blocklisters, displaced, superseded, worker, is_mapped_elsewhere, tally, digest) = Default::default();
        Rc::new(Self {
            began: Instant::now(),
            spec: "rbd/disk".into(),
            failure_rate: random.choice([0, 0, 200, 30]).unwrap(),
            stall_rate: random.choice([0, 0, 500, 100]).unwrap(),
            random: random.into(),
            history: History::new().into(),
            journal: RefCell::default(),
            log_disk: LogDisk::default(),
            commits: CommitLedger::default(),
            asked: RefCell::default(),
            killer: RefCell::default(),
            defect,
            calm,
            agenda,
            rescheduled,
            serial,
            osd,
            watches,
            links,
            dead,
            blocklisters,
            displaced,
            superseded,
            worker,
            is_mapped_elsewhere,
            tally,
            digest,
        })
    }

    /// Makes this the current world whenever `work` runs, so that two can share a thread.
    pub async fn enter(self: &Rc<Self>, mut work: LocalBoxFuture<'_, ()>) {
        poll_fn(|context| {
            let outer = CURRENT.replace(Some(self.clone()));
            let polled = work.as_mut().poll(context);
            CURRENT.set(outer);
            polled
        })
        .await
    }

    pub fn current() -> Rc<Self> {
        CURRENT.with_borrow(|world| world.clone().expect("a simulation is running"))
    }

    pub fn pick(&self, range: Range<u64>) -> u64 {
        self.random.borrow_mut().u64(range)
    }

    pub fn choose<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.pick(0..choices.len() as u64) as usize]
    }

    pub fn one_in(&self, count: u64) -> bool {
        count > 0 && self.pick(0..count) == 0
    }

    /// A time of up to one of these many milliseconds.
    pub fn pause(&self, limits: &[u64]) -> Duration {
        Duration::from_millis(self.pick(0..self.choose(limits) + 1))
    }

    /// Whether any operation of this run fails without a cause.
    pub fn injects_failures(&self) -> bool {
        self.failure_rate > 0
    }

    pub fn has_defect_now(&self, defect: Defect) -> bool {
        self.defect.get() == Some(defect) && self.one_in(20)
    }

    pub fn unix_seconds(&self) -> i64 {
        self.began.elapsed().as_secs() as i64
    }

    pub fn next_id(&self) -> u64 {
        self.serial.update(|last| last + 1);
        self.serial.get()
    }

    pub fn count(&self, what: &'static str) {
        *self.tally.borrow_mut().entry(what).or_default() += 1;
    }

    pub fn counted(&self, what: &str) -> u64 {
        self.tally.borrow().get(what).copied().unwrap_or(0)
    }

    pub fn after(&self, time: Duration, action: impl FnOnce(&Self) + 'static) {
        self.agenda.borrow_mut().insert((Instant::now() + time, self.next_id()), Box::new(action));
        self.rescheduled.notify_one();
    }

    /// Does something once a message has crossed the network.
    pub fn on_arrival(&self, action: impl FnOnce(&Self) + 'static) {
        let is_stalled = !self.calm.get() && self.one_in(self.stall_rate);
        self.after(if is_stalled { self.pause(&[500, 25_000]) } else { self.pause(&[1, 3, 30]) }, action);
    }

    /// Runs the agenda until `is_over`.
    pub async fn run_agenda(&self, is_over: impl Fn() -> bool) {
        while !is_over() {
            let next = self.agenda.borrow().keys().next().map(|(time, _)| *time);
            match next {
                Some(time) if time <= Instant::now() => {
                    let ((_, serial), action) = self.agenda.borrow_mut().pop_first().unwrap();
                    self.digest.update(|sum| {
                        sum.rotate_left(7) ^ serial.wrapping_mul(self.began.elapsed().as_millis() as u64)
                    });
                    action(self);
                }
                Some(time) => tokio::select! {
                    biased;
                    () = self.rescheduled.notified() => {}
                    () = sleep_until(time) => {}
                },
                None => self.rescheduled.notified().await,
            }
        }
    }

    /// Sends an operation now. It arrives even if its client dies meanwhile, and may fail before or after taking effect.
    pub fn submit<T: 'static>(
        &self,
        client: u64,
        operation: impl FnOnce(&Self) -> Result<T> + 'static,
    ) -> LocalBoxFuture<'static, Result<T>> {
        let (reply, replied) = oneshot::channel();
        if !self.is_dead(client) {
            self.send(client, move |world| {
                let fails = !world.calm.get() && world.one_in(world.failure_rate);
                let result = match () {
                    () if world.is_fenced(client) => Err(Error::new(Kind::Fenced, "blocklisted")),
                    () if !fails => operation(world),
                    () if world.one_in(2) => Err(Error::new(Kind::Io, "injected")),
                    () => operation(world).and(Err(Error::new(Kind::TimedOut, "injected"))),
                };
                world.on_arrival(move |_| drop(reply.send(result)));
            });
        }
        Box::pin(async { if let Ok(result) = replied.await { result } else { std::future::pending().await } })
    }

    /// Applies a client's write, which has arrived, and checks it.
    pub fn write(&self, object: &str, client: u64, sequence: u64, ops: &[OwnedOp]) -> Result<()> {
        if matches!(ops, [OwnedOp::Write(..)]) && self.has_defect_now(Defect::DropsWrites) {
            return Ok(());
        }
        let sequence = if self.has_defect_now(Defect::IgnoresSnapshots) { 0 } else { sequence };
        let before = self.osd.borrow().data(object, None).map(Vec::from);
        let had_marker = object == HEADER && self.commits.mode.get() == CommitMode::Local && self.has_marker();
        self.osd.borrow_mut().write(object, client, sequence, ops)?;
        if had_marker && !self.has_marker() {
            self.on_marker_removal(client);
        }
        self.osd.borrow_mut().head_mut(object).into_iter().for_each(|head| head.modified = self.unix_seconds());
        if ops[0].unseen_snapshot().is_some() {
            self.on_copy_step(object, client, sequence, &ops[1..]);
        } else if before.as_deref() != self.osd.borrow().data(object, None) {
            self.on_change(object, client, before.as_deref());
        }
        if let [OwnedOp::Call(call)] = ops {
            self.on_call(object, client, call);
        }
        self.kill_within_step(object, client, ops);
        Ok(())
    }

    /// A kill at a random time would seldom fall between two steps of a job, or between two entries of a journal.
    fn kill_within_step(&self, object: &str, client: u64, ops: &[OwnedOp]) {
        let rate = match ops {
            [OwnedOp::Call(call)] if call.class == c"rbd" && !object.starts_with(DATA_PREFIX) => 12,
            _ if object.starts_with(JOURNAL_PREFIX) && self.journal.borrow().ends_within_job() => 5,
            // It is recovering.
            [OwnedOp::Write(..)] if object.starts_with(JOURNAL_PREFIX) && self.worker.get().is_none() => 3,
            [OwnedOp::Write(..)] if object.starts_with(JOURNAL_PREFIX) => 100,
            _ => 0,
        };
        self.kill_one_in(rate, client, "kills between steps");
    }

    /// May kill `client` if that is the latest worker.
    pub fn kill_one_in(&self, rate: u64, client: u64, what: &'static str) {
        let killer = self.killer.borrow().clone().filter(|_| !self.calm.get());
        if let Some((_, kill)) = killer.filter(|(worker, _)| *worker == client && self.one_in(rate)) {
            self.count(what);
            kill();
        }
    }

    pub fn is_dead(&self, client: u64) -> bool {
        self.dead.borrow().contains(&client)
    }

    pub fn kill(&self, client: u64) {
        self.dead.borrow_mut().insert(client);
        self.worker.update(|worker| worker.filter(|worker| *worker != client));
        self.after(WATCH_TIMEOUT, move |world| world.watches.borrow_mut().expire(client));
    }

    pub fn is_watching(&self, client: u64) -> bool {
        self.watches.borrow().clients().any(|watcher| watcher == client)
    }

    /// Whether the image is still this client's to use.
    pub fn has_image(&self, client: u64) -> bool {
        !self.is_dead(client)
            && !self.blocklisters.borrow().contains_key(&client)
            && !self.superseded.borrow().contains(&client)
    }
}
