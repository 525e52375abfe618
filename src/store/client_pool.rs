//! The clients of a process that opens and closes many images.

use std::cell::RefCell;

use tokio::sync::Mutex;
use tracing::{Instrument, Span};

use super::{Store, StoreClient};
use crate::support::error::Result;

/// One client that looks up names, and those that closed images have left for the next ones.
pub struct ClientPool {
    store: Store,
    finder: Mutex<StoreClient>,
    idle: RefCell<Vec<StoreClient>>,
}

impl ClientPool {
    /// Logs in.
    pub async fn new(store: Store) -> Result<Self> {
        Ok(Self { finder: store.connect().await?.into(), store, idle: RefCell::default() })
    }

    /// The one for names. It must open no image.
    pub async fn finder(&self) -> Result<StoreClient> {
        let mut finder = self.finder.lock().await;
        if finder.is_cut_off() {
            *finder = self.store.connect().await?;
        }
        Ok(finder.clone())
    }

    /// One that has no image open.
    pub async fn take(&self) -> Result<StoreClient> {
        let idle = self.idle.borrow_mut().pop();
        match idle {
            Some(client) => Ok(client),
            // Its lines in the log must not name the first image that it happens to serve.
            None => self.store.connect().instrument(tracing::error_span!(parent: Span::none(), "nbd")).await,
        }
    }

    /// It must hold no lock, since whoever breaks that would blocklist it along with its next image.
    pub fn give_back(&self, client: StoreClient) {
        self.idle.borrow_mut().extend((!client.is_cut_off()).then_some(client));
    }
}
