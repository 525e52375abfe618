//! The simulated cluster, its network and its clock.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep_until};

use super::classes::Image;
use super::history::History;
use super::link::Link;
use super::rados::WatchEvent;
use super::{SECTOR, SECTORS};
use crate::rbd::format::Peer;
use crate::support::error::{Error, Kind, Result};

/// How long the OSD keeps a dead client's watch.
pub const WATCH_TIMEOUT: Duration = Duration::from_secs(30);

thread_local! {
    static CURRENT: RefCell<Option<Rc<World>>> = None.into();
}

pub type Action = Box<dyn FnOnce(&World)>;

pub struct World {
    pub began: Instant,
    random: RefCell<fastrand::Rng>,
    /// One in so many operations fails, and one in so many is very late. Zero means none.
    pub failure_rate: Cell<u64>,
    pub stall_rate: Cell<u64>,
    agenda: RefCell<BTreeMap<(Instant, u64), Action>>,
    rescheduled: Notify,
    serial: Cell<u64>,

    pub image: RefCell<Image>,
    pub watches: RefCell<BTreeMap<Peer, UnboundedSender<WatchEvent>>>,
    /// Who has blocklisted whom.
    pub blocklist: RefCell<BTreeMap<u64, u64>>,
    /// Whose locks were broken without that.
    pub robbed: RefCell<Vec<u64>>,
    pub dead: RefCell<BTreeSet<u64>>,
    pub links: RefCell<BTreeMap<u64, Link>>,

    pub history: RefCell<History>,
    /// The server, while it is serving.
    pub server: Cell<Option<u64>>,
    /// The story is ending: there are no more faults, and the peers finish.
    pub calm: Cell<bool>,
    pub tally: RefCell<BTreeMap<&'static str, u64>>,
    pub digest: Cell<u64>,
}

impl World {
    pub fn create(seed: u64) -> Rc<Self> {
        let mut random = fastrand::Rng::with_seed(seed);
        let world = Rc::new(Self {
            began: Instant::now(),
            failure_rate: random.choice([0, 0, 200, 30]).unwrap().into(),
            stall_rate: random.choice([0, 0, 500, 100]).unwrap().into(),
            image: Image::new(random.choice([0, 4, 28, 28]).unwrap(), random.u8(12..=15)).into(),
            random: random.into(),
            agenda: RefCell::default(),
            rescheduled: Notify::new(),
            serial: 0.into(),
            watches: RefCell::default(),
            blocklist: RefCell::default(),
            robbed: RefCell::default(),
            dead: RefCell::default(),
            links: RefCell::default(),
            history: History::new().into(),
            server: None.into(),
            calm: false.into(),
            tally: RefCell::default(),
            digest: 0.into(),
        });
        CURRENT.set(Some(world.clone()));
        world
    }

    pub fn current() -> Rc<Self> {
        CURRENT.with_borrow(|world| world.clone().expect("only the simulation reaches a cluster in unit tests"))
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

    /// Some sectors, most often near the start so that requests meet.
    pub fn sectors(&self) -> Range<u64> {
        let unit = self.choose(&[1, 8]);
        let start = self.pick(0..self.choose(&[16, 64, SECTORS])) / unit * unit;
        start..(start + unit * self.pick(1..self.choose(&[2, 4, 12]))).min(SECTORS)
    }

    pub fn next_id(&self) -> u64 {
        self.serial.update(|last| last + 1);
        self.serial.get()
    }

    pub fn count(&self, what: &'static str) {
        *self.tally.borrow_mut().entry(what).or_default() += 1;
    }

    pub fn after(&self, time: Duration, action: impl FnOnce(&Self) + 'static) {
        self.agenda.borrow_mut().insert((Instant::now() + time, self.next_id()), Box::new(action));
        self.rescheduled.notify_one();
    }

    /// Does something once a message has crossed the network.
    pub fn on_arrival(&self, action: impl FnOnce(&Self) + 'static) {
        let is_stalled = !self.calm.get() && self.one_in(self.stall_rate.get());
        self.after(if is_stalled { self.pause(&[500, 25_000]) } else { self.pause(&[1, 3, 30]) }, action);
    }

    /// Runs the agenda for ever.
    pub async fn turn(&self) {
        loop {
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

    /// Sends an operation now. It lands even if its client dies meanwhile, and may fail before or after taking effect.
    pub fn submit<T: 'static, F>(&self, client: u64, operation: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        F: FnOnce(&Self) -> Result<T> + 'static,
    {
        let (reply, replied) = oneshot::channel();
        if !self.is_dead(client) {
            self.send(client, move |world| {
                let fails = !world.calm.get() && world.one_in(world.failure_rate.get());
                let result = match () {
                    () if world.is_blocklisted(client) || world.link(client, |link| link.is_fenced) => {
                        Err(Error::new(Kind::Fenced, "blocklisted"))
                    }
                    () if !fails => operation(world),
                    () if world.one_in(2) => Err(Error::new(Kind::Io, "injected")),
                    () => operation(world).and(Err(Error::new(Kind::TimedOut, "injected"))),
                };
                world.on_arrival(move |_| drop(reply.send(result)));
            });
        }
        async { if let Ok(result) = replied.await { result } else { std::future::pending().await } }
    }

    pub fn is_dead(&self, client: u64) -> bool {
        self.dead.borrow().contains(&client)
    }

    pub fn kill(&self, client: u64) {
        self.dead.borrow_mut().insert(client);
        self.server.set(self.server.get().filter(|server| *server != client));
        self.after(WATCH_TIMEOUT, move |world| world.drop_watches(client));
    }

    pub fn drop_watches(&self, client: u64) {
        for (_, sink) in self.watches.borrow().iter().filter(|(watch, _)| watch.instance == client) {
            let _ = sink.send(WatchEvent::Lost(nix::errno::Errno::ENOTCONN));
        }
        self.watches.borrow_mut().retain(|watch, _| watch.instance != client);
    }

    /// Whether a client's view of the image still counts.
    pub fn stands(&self, client: u64) -> bool {
        !self.is_dead(client) && !self.blocklist.borrow().contains_key(&client)
    }

    /// What a machine crash would leave now, or with `all` what must be there once the server has closed.
    pub fn check_store(&self, all: bool) {
        let (data, now) = (self.image.borrow().content(None), self.history.borrow_mut().tick());
        self.history.borrow().check("the store", 0, &data, now, !all);
        self.image.borrow().check_snapshots();
        assert_eq!(data.len() as u64, SECTORS * SECTOR);
    }
}
