//! An image with its cache on top: what `serve` and a mapping's worker export.

use std::rc::Rc;

use serde::{Deserialize, Serialize};

use crate::cache::{Cache, Mode, Slots};
use crate::error::Result;
use crate::image::{self, Image, Opened};
use crate::spec::Spec;
use crate::store::Store;

/// What to open, and how. It may hold a key, so it has no `Debug`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Config {
    /// Where the image is.
    pub store: Store,
    /// With its pool filled in.
    pub spec: Spec,
    /// Whether to refuse writes.
    pub read_only: bool,
    /// What the user asked for.
    pub cache_mode: Mode,
    /// For dirty and clean data together.
    pub cache_bytes: u64,
}

/// The open layers.
pub struct Stack {
    image: Rc<Image>,
    /// The top layer.
    pub cache: Rc<Cache>,
}

impl Stack {
    /// Opens the image, with dirty pages kept in `slots`.
    pub async fn open(config: &Config, slots: Slots) -> Result<Self> {
        let Opened { image, events, cache_wanted } = image::open(&config.store, &config.spec, config.read_only).await?;
        let mode = if config.cache_mode == Mode::Auto && !cache_wanted { Mode::None } else { config.cache_mode };
        Ok(Self { cache: Cache::start(image.clone(), events, mode, config.cache_bytes, slots), image })
    }

    /// Writes everything back, then lets go of the image. An error means that answered writes may be lost.
    ///
    /// In that case the lock is kept, since writes may be in flight: its next owner then blocklists us first.
    pub async fn close(self) -> Result<()> {
        self.cache.close().await?;
        if let Err(error) = self.image.close().await {
            tracing::warn!("all writes are stored, but the image was not closed: {error}");
        }
        Ok(())
    }
}

/// Runs `work` on this thread's event loop, which owns the image, the cache and every connection.
pub fn event_loop<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(16).build()?;
    let result = tokio::task::LocalSet::new().block_on(&runtime, work);
    // A thread may still be waiting for a cluster that does not answer.
    runtime.shutdown_background();
    result
}
