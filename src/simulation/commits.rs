//! What `--commit local` promises: which flushed writes may be missing from the journal, when they may be lost, and who
//! is refused the image meanwhile. It holds while the image's metadata has a marker, which names a log.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use std::time::Duration;
use tokio::time::Instant;

use super::image::{header_of, read_all, values};
use super::world::World;
use crate::commit_log::CommitMode;
use crate::support::error::Error;
use crate::support::limits::COMMIT_LAG_MAX;

pub const MARKER: &[u8] = b".rbd_nbd_commit_log";

/// How a client treats the device's log.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LogRole {
    Worker {
        may_discard: bool,
    },
    /// It runs our code on another node.
    Peer {
        may_discard: bool,
    },
    /// Like librbd, it does not see the marker.
    Stock,
}

/// What has happened to the last log. All of it ends with that log.
#[derive(Default)]
struct LogFate {
    /// Its commits may be missing, for all that the product can know.
    is_doubtful: bool,
    /// They are, and the user has not been told.
    needs_refusal: bool,
    is_damaged: bool,
    /// Damage in the newest frame looks like a write that was never synced.
    may_lose_silently: bool,
}

#[derive(Default)]
pub struct CommitLedger {
    /// The device's, except for a mapping now and then.
    pub mode: Cell<CommitMode>,
    pub roles: RefCell<BTreeMap<u64, LogRole>>,
    fate: RefCell<LogFate>,
    /// The worker that has put an end to a doubtful log. Its requests may have been refused until then.
    cleared_by: Cell<Option<u64>>,
    /// Each write and sector that was in a log when another client went on.
    overtaken: RefCell<BTreeSet<(u64, u64)>>,
    /// When each recent commit was answered, and the history's time when it began.
    recent: RefCell<VecDeque<(Instant, u64)>>,
    /// What was flushed before this time of the history is past the stated lag.
    due_before: Cell<u64>,
}

/// Whether the image is refused because of a log.
pub fn is_refusal(error: &Error) -> bool {
    error.to_string().contains("--discard-commits")
}

impl World {
    pub fn has_marker(&self) -> bool {
        header_of(&self.osd.borrow()).metadata.contains_key(MARKER)
    }

    pub fn role_of(&self, client: u64) -> Option<LogRole> {
        self.commits.roles.borrow().get(&client).copied()
    }

    fn is_worker(&self, client: u64) -> bool {
        matches!(self.role_of(client), Some(LogRole::Worker { .. }))
    }

    /// Whether what this client appends to the journal comes from an earlier worker's log.
    pub fn is_recovering(&self, client: u64) -> bool {
        self.is_worker(client) && self.has_marker() && self.log_disk.creator().is_some_and(|other| other != client)
    }

    /// Whether a worker's flush can mean anything. One whose watch is taken away learns only later that it is replaced.
    pub fn can_commit(&self, client: u64) -> bool {
        !self.is_dead(client) && (self.has_image(client) || !self.commits.fate.borrow().is_doubtful)
    }

    /// A flush or a write with FUA has succeeded that began then, by the clock and by the history.
    pub fn on_commit(&self, client: u64, (began, tick): (Instant, u64)) {
        let recent = &mut *self.commits.recent.borrow_mut();
        while let Some((_, due)) = recent.pop_front_if(|(answered, _)| *answered + COMMIT_LAG_MAX < began) {
            self.commits.due_before.update(|before| before.max(due));
        }
        recent.push_back((Instant::now(), tick));
        if !self.has_marker() {
            self.check_store(false);
        } else if self.check_local_commits() > 0 {
            self.count("commits in the log alone");
            if self.is_cut_off(client) {
                self.count("commits without a cluster");
            } else if !self.calm.get() && self.one_in(8) {
                self.cut(client, Duration::from_secs(self.choose(&[3, 20, 70])));
            } else {
                self.kill_one_in(5, client, "kills after a commit");
            }
        }
    }

    /// What another node would find, which must be all commits up to one moment within the stated lag.
    fn check_without_log(&self) -> Vec<u64> {
        let stored = read_all(&self.osd.borrow(), None);
        let (data, history) = (self.after_replay(stored.clone()).unwrap_or(stored), self.history.borrow());
        let found = values(&data);
        history.check("the image without the log", 0, &data, history.newest_of(&found), true);
        history.check("the image past the stated lag", 0, &data, self.commits.due_before.get(), true);
        found
    }

    /// Checks what the loss of the node would leave now, and what a power cut would. Gives how many sectors differ.
    pub fn check_local_commits(&self) -> usize {
        let (found, now) = (self.check_without_log(), self.history.borrow_mut().tick());
        let history = self.history.borrow();
        let behind = (0..).zip(found).filter(|(sector, value)| !history.allows(*sector, *value, now, true));
        let behind: Vec<_> = behind.map(|(sector, _)| sector).collect();
        if !behind.is_empty() && !self.commits.fate.borrow().is_damaged {
            let logged = &self.log_disk.synced_data() - &self.commits.overtaken.borrow();
            for sector in &behind {
                let is_logged = logged.iter().any(|(value, at)| at == sector && history.allows(*at, *value, now, true));
                assert!(
                    is_logged,
                    "a flushed write to sector {sector} is neither in the journal nor synced in the log"
                );
            }
        }
        behind.len()
    }

    /// The log is not going to be replayed any further. Gives whether a flushed write is lost with it.
    fn give_up_log(&self) -> bool {
        self.commits.fate.borrow_mut().is_doubtful = true;
        let found = self.check_without_log();
        self.history.borrow_mut().excuse_missing(&found)
    }

    pub fn cut_power(&self) {
        self.count("power cuts");
        self.log_disk.cut_power(self);
        let is_in_newest = if self.one_in(3) { self.log_disk.damage(self) } else { None };
        if let Some(is_in_newest) = is_in_newest {
            let fate = &mut *self.commits.fate.borrow_mut();
            // Two faults could hide the last two frames.
            fate.may_lose_silently |= is_in_newest || fate.is_damaged;
            fate.needs_refusal &= !fate.may_lose_silently;
            (fate.is_doubtful, fate.is_damaged) = (true, true);
            self.count("damaged logs");
        }
    }

    pub fn lose_node(&self) {
        if self.has_marker() && self.give_up_log() {
            self.count("commits lost with the node");
        }
        self.log_disk.replace();
        self.commits.fate.replace(LogFate {
            is_doubtful: true,
            needs_refusal: self.has_marker(),
            ..LogFate::default()
        });
    }

    /// It cannot be read, or cannot be removed. One that stays behind looks like one that a peer has discarded.
    pub fn on_log_fault(&self) {
        let fate = &mut *self.commits.fate.borrow_mut();
        fate.is_doubtful = true;
        fate.needs_refusal &= self.has_marker();
    }

    /// `client` is about to add its first entry to the journal, or has disabled the journal.
    pub fn on_going_on(&self, client: u64) {
        if self.is_worker(client) {
            return assert!(
                !self.commits.fate.borrow().needs_refusal,
                "a worker is not refused after another client has written, or the log is lost"
            );
        }
        assert!(!self.has_marker() || self.role_of(client) == Some(LogRole::Stock), "a peer ignores the marker");
        self.overtake_log();
    }

    fn overtake_log(&self) {
        if self.has_marker() || self.log_disk.has_log() {
            let has_lost = self.give_up_log();
            let fate = &mut *self.commits.fate.borrow_mut();
            fate.needs_refusal |= has_lost && !fate.may_lose_silently;
            self.commits.overtaken.borrow_mut().extend(self.log_disk.cached_data());
            if has_lost {
                self.count("commits overtaken by a peer");
            }
        }
    }

    /// A write to this sector has reached the journal.
    pub fn check_not_overtaken(&self, value: u64, sector: u64) {
        let is_overtaken = self.commits.overtaken.borrow().contains(&(value, sector));
        assert!(!is_overtaken, "write {value} is replayed after another client has written");
    }

    pub fn on_marker_removal(&self, client: u64) {
        self.count("removed markers");
        let LogFate { is_doubtful, may_lose_silently, .. } = *self.commits.fate.borrow();
        match self.role_of(client) {
            Some(LogRole::Worker { may_discard }) => {
                if is_doubtful && may_discard || may_lose_silently {
                    self.give_up_log();
                    self.count("discarded logs");
                }
                self.commits.fate.borrow_mut().needs_refusal &= !may_discard && self.log_disk.has_log();
            }
            Some(LogRole::Peer { may_discard: true }) => {
                self.overtake_log();
                let fate = &mut *self.commits.fate.borrow_mut();
                fate.needs_refusal &= self.log_disk.has_log();
            }
            _ => panic!("a peer removes the marker unasked"),
        }
        self.check_store(false);
    }

    /// A worker removes the log, or makes a new one in its place.
    pub fn on_log_removal(&self, client: u64) {
        let fate = self.commits.fate.take();
        assert!(!self.has_marker(), "a log is removed while the image names it");
        let may_discard = self.role_of(client) == Some(LogRole::Worker { may_discard: true });
        assert!(!fate.needs_refusal || may_discard, "a log with commits is not kept");
        if fate.is_doubtful {
            self.commits.cleared_by.set(Some(client));
        }
    }

    /// Refusing is safe, but must have its reason.
    pub fn check_refusal(&self, client: u64, error: &Error) {
        let has_reason = self.commits.fate.borrow().is_doubtful || self.commits.cleared_by.get() == Some(client);
        assert!(has_reason || !is_refusal(error), "refused for no reason: {error}");
    }
}
