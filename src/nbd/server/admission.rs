//! Limits the number of clients, and evicts the connections of those that have hung up.
//!
//! A request that has been started cannot be cancelled, so a connection can outlive its client for as long as the store
//! stalls. When room runs out, such connections are evicted: they lose their slot and their socket, and keep only the
//! memory of their running requests. That comes out of the private memory of all slots, so it adds nothing to the
//! bound.

use std::cell::RefCell;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::pin;
use std::rc::{Rc, Weak};
use std::time::Duration;

use tokio::sync::{Notify, Semaphore, SemaphorePermit};
use tokio::time::timeout;

use super::socket::has_disconnected;
use crate::support::error::{Context, Result, bail};
use crate::support::limits::CONNECTIONS_MAX;
use crate::support::log::RateLimitedLog;

/// How often a client that waits for memory looks for others that have hung up.
const EVICTION_PERIOD: Duration = Duration::from_secs(1);

/// The slots of one listener.
pub(super) struct Admission {
    slots: RefCell<Vec<Weak<ClientSlot>>>,
    private_bytes: u32,
    private_memory: Semaphore,
    warnings: RateLimitedLog,
}

/// One client's place, until it is dropped or evicted.
pub(super) struct ClientSlot {
    /// `None` once it is evicted.
    socket: RefCell<Option<OwnedFd>>,
    eviction: Notify,
}

impl ClientSlot {
    /// Whether its client has hung up.
    pub fn has_disconnected(&self) -> bool {
        self.socket.borrow().as_ref().is_none_or(has_disconnected)
    }

    /// Waits until the connection must let go of its socket.
    pub async fn evicted(&self) {
        while self.socket.borrow().is_some() {
            self.eviction.notified().await;
        }
    }
}

impl Admission {
    /// Each connection may hold `private_bytes` without regard to the others.
    pub fn new(private_bytes: u64) -> Self {
        Self {
            slots: RefCell::default(),
            private_bytes: private_bytes as u32,
            private_memory: Semaphore::new(CONNECTIONS_MAX * private_bytes as usize),
            warnings: RateLimitedLog::default(),
        }
    }

    /// A slot for a new client.
    pub fn admit(&self, socket: &impl AsFd) -> Result<Rc<ClientSlot>> {
        self.slots.borrow_mut().retain(|slot| slot.strong_count() > 0);
        if self.slots.borrow().len() >= CONNECTIONS_MAX {
            self.evict_disconnected();
        }
        if self.slots.borrow().len() >= CONNECTIONS_MAX {
            bail!(Busy, "{CONNECTIONS_MAX} are connected");
        }
        let socket = socket.as_fd().try_clone_to_owned().context(|| "cannot keep its socket")?;
        let slot = Rc::new(ClientSlot { socket: Some(socket).into(), eviction: Notify::new() });
        self.slots.borrow_mut().push(Rc::downgrade(&slot));
        Ok(slot)
    }

    fn evict_disconnected(&self) {
        self.slots.borrow_mut().retain(|slot| match slot.upgrade() {
            Some(slot) if slot.has_disconnected() => {
                slot.socket.take();
                slot.eviction.notify_waiters();
                false
            }
            slot => slot.is_some(),
        });
    }

    /// A connection's private memory. It waits while evicted connections hold that.
    pub async fn private_memory(&self) -> SemaphorePermit<'_> {
        if let Ok(memory) = self.private_memory.try_acquire_many(self.private_bytes) {
            return memory;
        }
        let mut waiting = pin!(self.private_memory.acquire_many(self.private_bytes));
        loop {
            self.evict_disconnected();
            match timeout(EVICTION_PERIOD, &mut waiting).await {
                Ok(memory) => return memory.expect("it is never closed"),
                Err(_) => self.warnings.warn(
                    "a client's requests wait for memory, which stalled requests of clients that have hung up still hold",
                ),
            }
        }
    }
}
