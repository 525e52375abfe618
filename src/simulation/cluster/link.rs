//! Each client's link to the cluster. As librados does, a client that is cut off keeps its operations, and sends them
//! when it is back.

use std::time::Duration;

use tokio::time::Instant;

use crate::simulation::world::{Action, World};
use crate::support::limits::WATCH_TIMEOUT;

#[derive(Default)]
pub struct Link {
    pub cut_since: Option<Instant>,
    pub is_suspended: bool,
    /// The client fails its own operations.
    is_fenced: bool,
    /// When its blocklist entry expires.
    blocklisted_until: Option<Instant>,
    held: Vec<Action>,
}

impl World {
    pub fn link<T>(&self, client: u64, access: impl FnOnce(&mut Link) -> T) -> T {
        access(self.links.borrow_mut().entry(client).or_default())
    }

    /// Does something at the cluster, once a message of `client` has got there.
    pub fn send(&self, client: u64, action: impl FnOnce(&Self) + 'static) {
        self.change_link(client, |link| link.held.push(Box::new(action)));
    }

    fn change_link(&self, client: u64, change: impl FnOnce(&mut Link)) {
        let released = self.link(client, |link| {
            change(link);
            let is_held = (link.cut_since.is_some() || link.is_suspended) && !link.is_fenced;
            if is_held { Vec::new() } else { std::mem::take(&mut link.held) }
        });
        released.into_iter().filter(|_| !self.is_dead(client)).for_each(|action| self.on_arrival(action));
    }

    pub fn is_cut_off(&self, client: u64) -> bool {
        self.link(client, |link| link.cut_since.is_some())
    }

    /// Cuts a client off for a time.
    pub fn cut(&self, client: u64, time: Duration) {
        if self.is_cut_off(client) {
            return;
        }
        self.count("partitions");
        self.link(client, |link| link.cut_since = Some(Instant::now()));
        if time > WATCH_TIMEOUT {
            self.after(WATCH_TIMEOUT, move |world| world.watches.borrow_mut().expire(client));
        }
        self.after(time, move |world| {
            if world.blocklisters.borrow().contains_key(&client) && !world.is_blocklisted(client) {
                world.count("expired blocklist entries");
            }
            world.change_link(client, |link| link.cut_since = None);
        });
    }

    pub fn set_suspended(&self, client: u64, is_suspended: bool) {
        self.count(if is_suspended { "suspensions" } else { "resumptions" });
        self.change_link(client, |link| link.is_suspended = is_suspended);
    }

    pub fn fence(&self, client: u64) {
        self.change_link(client, |link| link.is_fenced = true);
    }

    pub fn blocklist(&self, client: u64, by: u64, time: Duration) {
        self.blocklisters.borrow_mut().entry(client).or_insert(by);
        self.link(client, |link| link.blocklisted_until = Some(Instant::now() + time));
        self.watches.borrow_mut().expire(client);
    }

    pub fn is_blocklisted(&self, client: u64) -> bool {
        self.link(client, |link| link.blocklisted_until.is_some_and(|time| Instant::now() < time))
    }

    /// Whether its operations fail. Like our client of librados, one that has heard of its blocklisting never recovers.
    pub fn is_fenced(&self, client: u64) -> bool {
        let is_blocklisted = self.is_blocklisted(client);
        self.link(client, |link| {
            link.is_fenced |= is_blocklisted;
            link.is_fenced
        })
    }
}
