//! Clients that are off the network. As librados does, each keeps its operations and sends them when it is back.

use std::time::Duration;

use tokio::time::Instant;

use super::world::{Action, WATCH_TIMEOUT, World};

#[derive(Default)]
pub struct Link {
    pub cut_since: Option<Instant>,
    is_suspended: bool,
    /// The client fails its own operations.
    pub is_fenced: bool,
    /// Its blocklist entry has expired.
    pub is_pardoned: bool,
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

    /// Cuts a client off for a time. If it is blocklisted meanwhile, the entry may have expired by the end.
    pub fn cut(&self, client: u64, time: Duration) {
        if self.link(client, |link| link.cut_since.is_some()) {
            return;
        }
        self.count("partitions");
        self.link(client, |link| link.cut_since = Some(Instant::now()));
        if time > WATCH_TIMEOUT {
            self.after(WATCH_TIMEOUT, move |world| world.drop_watches(client));
        }
        self.after(time, move |world| {
            let expires = time > 2 * WATCH_TIMEOUT && world.blocklist.borrow().contains_key(&client);
            if expires {
                world.count("expired blocklist entries");
            }
            world.change_link(client, |link| (link.cut_since, link.is_pardoned) = (None, expires));
        });
    }

    pub fn set_suspended(&self, client: u64, is_suspended: bool) {
        self.count(if is_suspended { "suspensions" } else { "resumptions" });
        self.change_link(client, |link| link.is_suspended = is_suspended);
    }

    pub fn fence(&self, client: u64) {
        self.change_link(client, |link| link.is_fenced = true);
    }

    pub fn is_blocklisted(&self, client: u64) -> bool {
        self.blocklist.borrow().contains_key(&client) && !self.link(client, |link| link.is_pardoned)
    }
}
