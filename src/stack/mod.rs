//! Puts the layers over one image: what `nbd serve` and a mapping's worker export.
//!
//! [`Stack::open`] opens the image in its store, and starts the cache and decryption as Ceph's options and the user's
//! flags say. [`Stack::complete`] adds QoS limits and meters. All of it runs on one thread, in [`event_loop`]. This
//! folder may use every folder below it, and is the only one that sees both the layers and RBD's settings.

mod cache_group;
mod embed;
mod memory;
mod on_demand;
mod sampler;
mod selection;
mod served;
mod shares;
mod tuning;

use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::timeout;

pub use self::embed::serve;
pub use self::memory::{budget, limit_memory};
pub use self::on_demand::OnDemand;
pub use self::selection::ExportSelection;
pub use self::served::ExportOptions;
pub use self::shares::{CacheUsage, SHARE_PERIOD, UsageMeter, shares};
use crate::commit_log::CommitOptions;
use crate::disk::{ClientId, Disk, RecoveryState, VolumeNames, WatchEvidence};
use crate::layers::cache::{Cache, Mode, Slots, Tuning};
use crate::layers::crypt::{Crypt, Encryption, Keys};
use crate::layers::qos::{Limits, Throttle};
use crate::layers::stats::{Metered, Requests};
use crate::rbd::format::{Header, Settings, SettingsSource};
use crate::store::Store;
use crate::store::{self, Access, Decryption, Identity, Image, Opened};
use crate::support::error::{Context, Kind, Result};
use crate::support::log::RateLimitedLog;
use crate::support::spec::Spec;

/// Nobody announces a change of a pool's options, or of the monitors'.
const SETTINGS_PERIOD: Duration = Duration::from_secs(30);

/// What to open, and how. It may hold a key, so it has no `Debug`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Config {
    /// Where the image is.
    pub store: Store,
    /// With its pool filled in.
    pub spec: Spec,
    /// Whether to refuse writes.
    pub read_only: bool,
    /// Whether to keep the lock from other writers.
    pub exclusive: bool,
    /// What the user asked for.
    pub cache_mode: Mode,
    /// For dirty and clean data together, if the user has said.
    pub cache_bytes: Option<u64>,
    /// Where flushed writes are. Release b501713 does not say.
    #[serde(default)]
    pub commit: CommitOptions,
}

impl Config {
    /// How a first server opens the image.
    pub fn access(&self) -> Access {
        Access {
            read_only: self.read_only,
            exclusive: self.exclusive,
            commit: self.commit.clone(),
            ..Access::default()
        }
    }
}

/// The open layers.
pub struct Stack {
    image: Rc<Image>,
    /// Which image it is.
    pub identity: Identity,
    /// Who we are to the store.
    pub client: ClientId,
    /// The cache.
    pub cache: Rc<Cache>,
    /// What clients see.
    pub top: Rc<dyn Disk>,
    /// If it is decrypted.
    pub keys: Option<Keys>,
    settings: Option<(Settings, SettingsSource)>,
    /// For an image in Ceph.
    header: Option<Header>,
    /// With the task that keeps its limits up to date.
    throttle: Option<(Rc<Throttle>, JoinHandle<()>)>,
    requests: Rc<Requests>,
}

impl Stack {
    /// Opens the image, its cache and its decryption. `slots` makes the place for dirty pages, and may hold the cache to
    /// less if there is none.
    pub async fn open(
        config: &Config,
        access: Access,
        encryption: Option<Encryption>,
        slots: impl FnOnce(&mut Tuning) -> Result<Slots>,
    ) -> Result<Self> {
        let exclusive = access.exclusive;
        let (opened, decryption) = store::open(&config.store, &config.spec, access, encryption).await?;
        Ok(Self::over(opened, config, exclusive, slots).await?.with_decryption(decryption))
    }

    /// Adds the decryption, if any, above the cache.
    pub fn with_decryption(mut self, decryption: Option<Decryption>) -> Self {
        if let Some(Decryption { keys, ciphers }) = decryption {
            self.top = Rc::new(Crypt::new(self.cache.clone(), &ciphers, self.image.layout().set_bytes()));
            self.keys = Some(keys);
        }
        self
    }

    /// The same for a plain image that is open. With `exclusive` it waits for the lock.
    pub async fn over(
        Opened { image, identity, client, events, settings, may_have_commits }: Opened,
        config: &Config,
        exclusive: bool,
        slots: impl FnOnce(&mut Tuning) -> Result<Slots>,
    ) -> Result<Self> {
        let cache = async {
            let mut tuning = settings
                .as_ref()
                .map_or(Ok(Tuning::default()), |(settings, _)| tuning::of(settings, config.commit.mode))?;
            tuning.bytes = config.cache_bytes.unwrap_or(tuning.bytes);
            if config.cache_mode != Mode::Auto {
                (tuning.mode, tuning.origin) = (config.cache_mode, "--cache or NBD_CACHE says so");
            }
            let slots = slots(&mut tuning)?;
            let cache = Cache::start(image.clone(), events, tuning, slots);
            memory::fit(&image, &cache);
            if may_have_commits {
                // An owner that keeps the lock has dealt with them.
                image.wait_until_writable().await.unless(Kind::ReadOnly)?;
            }
            if exclusive { image.wait_until_writable().await.map(|()| cache) } else { Ok(cache) }
        };
        match cache.await.context(|| format!("cannot open {}", config.spec)) {
            Ok(cache) => Ok(Self {
                image,
                identity,
                client,
                top: cache.clone(),
                cache,
                keys: None,
                header: settings.as_ref().map(|(_, source)| source.1.clone()),
                settings,
                throttle: None,
                requests: Rc::default(),
            }),
            Err(error) => {
                let _ = image.close().await;
                Err(error)
            }
        }
    }

    /// Adds the layers above the cache and its decryption.
    pub fn complete(mut self) -> Self {
        if let Some((settings, source)) = self.settings.take() {
            let throttle = Rc::new(Throttle::new(self.top));
            throttle.set(Limits::of(|option| settings.get(option)));
            let follower = spawn_local(follow_limits(self.image.clone(), source, throttle.clone()));
            (self.top, self.throttle) = (throttle.clone(), Some((throttle, follower)));
        }
        self.top = Rc::new(Metered(self.top, self.requests.clone()));
        self
    }

    /// What ends the QoS limits for good. A server that takes no more requests must not wait for minutes with the last.
    pub fn qos_remover(&self) -> impl FnOnce() + use<> {
        let throttle = self.throttle.as_ref().map(|(throttle, follower)| (throttle.clone(), follower.abort_handle()));
        move || {
            if let Some((throttle, follower)) = throttle {
                follower.abort();
                throttle.lift();
            }
        }
    }

    /// Takes the lock, and from now on keeps it from other writers. The last server may have left it to us.
    pub async fn take_over_exclusively(&self, recovery: RecoveryState) -> Result<()> {
        self.image.coordinator().take_over_exclusively(recovery).await.context(|| "cannot have the image exclusively")
    }

    /// Only format 2 has features and metadata.
    fn format_2_header(&self) -> Option<&Header> {
        self.header.as_ref().filter(|header| !header.is_format_1())
    }

    /// What Kubernetes calls the image.
    pub fn volume_names(&self) -> impl Future<Output = Result<VolumeNames>> + use<> {
        let header = self.format_2_header().cloned();
        async move {
            let Some(header) = header else { return Ok(VolumeNames::default()) };
            let [volume, claim, namespace] =
                VolumeNames::KEYS.map(async |key| header.metadata(key).await.map(Option::unwrap_or_default));
            let (volume, claim, namespace) = tokio::try_join!(volume, claim, namespace)?;
            Ok(VolumeNames { volume, claim, namespace })
        }
    }

    /// What tells the monitors' addresses, and for an image without a lock what our watch has seen.
    pub fn observer(&self) -> impl Fn() -> (Option<String>, Option<WatchEvidence>) + use<> {
        let (image, cluster) = (self.image.clone(), self.header.as_ref().map(Header::cluster));
        move || (cluster.and_then(|cluster| cluster.monitors()), image.coordinator().watch_evidence())
    }

    /// Whether a server with our rights could take our place if we died.
    pub async fn can_blocklist(&self) -> Result<bool> {
        self.image.coordinator().can_blocklist().await
    }

    /// As `close`, but a lock that is kept from other writers stays, for the next server to take over. It says whether so.
    pub async fn hand_over(self) -> Result<bool> {
        if !self.image.coordinator().is_exclusive() {
            return self.close().await.map(|()| false);
        }
        self.qos_remover()();
        self.cache.close().await?;
        self.image.coordinator().retire().await.map(|()| true)
    }

    /// Writes everything back, then lets go of the image. An error means that answered writes may be lost.
    ///
    /// In that case the lock is kept, since writes may be in flight: its next owner then blocklists us first.
    pub async fn close(self) -> Result<()> {
        self.close_for_reuse().await.map(drop)
    }

    /// The same, and it says whether the store's client has surely left no lock behind.
    async fn close_for_reuse(self) -> Result<bool> {
        self.qos_remover()();
        self.cache.close().await?;
        match self.image.close().await {
            Err(error) if error.kind() == Kind::Fenced => self.cache.fence(&error),
            Err(error) => tracing::warn!("all writes are stored, but the image was not closed: {error}"),
            Ok(()) => return Ok(true),
        }
        Ok(false)
    }
}

async fn follow_limits(image: Rc<Image>, source: SettingsSource, throttle: Rc<Throttle>) {
    let warnings = RateLimitedLog::default();
    loop {
        let _ = timeout(SETTINGS_PERIOD, image.refreshed()).await;
        match source.read().await {
            Err(error) if error.kind() == Kind::Fenced => return,
            Ok(settings) => throttle.set(Limits::of(|option| settings.get(option))),
            Err(error) => warnings.warn(format_args!("cannot read the QoS limits: {error}")),
        }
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
