//! The exports of a server that has many. An image is opened for its first client, and closed after its last.

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, Shared};
use tokio::sync::{Mutex, oneshot};
use tokio::task::{LocalSet, spawn_local};
use tracing::{Instrument, Span, error, error_span, warn};

use super::{ExportOptions, ExportSelection, Stack, limit_memory};
use crate::layers::cache::{Cache, Tuning};
use crate::nbd::server::{Address, ClientHold, ExportTable, ServedDisk, Stop};
use crate::store::{Identity, Lookup, StoreClient};
use crate::support::error::{Context, Error, Kind, Result, bail};
use crate::support::limits::{CACHE_SHARE_BYTES_MIN, OPEN_IMAGES_MAX};
use crate::support::spec::Spec;

const STORE_AGAIN_AFTER: Duration = Duration::from_secs(1);

type OpenResult = Result<Rc<ServedDisk>>;

/// What the clients of one image share. Dropping it tells the image's task to close it.
struct ImageUse {
    opened: Shared<oneshot::Receiver<OpenResult>>,
    _release: oneshot::Sender<()>,
}

struct ImageHold {
    served: Rc<ServedDisk>,
    _users: Rc<ImageUse>,
}

impl AsRef<ServedDisk> for ImageHold {
    fn as_ref(&self) -> &ServedDisk {
        &self.served
    }
}

/// The task of an image that is being opened, is open, or is being closed.
struct ImageTask {
    identity: Identity,
    users: Weak<ImageUse>,
    ended: Shared<LocalBoxFuture<'static, ()>>,
}

/// The images that clients may ask for, and those that are open.
pub struct OnDemand {
    options: ExportOptions,
    selection: ExportSelection,
    /// Only looks up names.
    finder: Mutex<StoreClient>,
    /// Those of images that have been closed, for the next ones.
    idle_clients: RefCell<Vec<StoreClient>>,
    tasks: RefCell<Vec<ImageTask>>,
    caches: RefCell<Vec<Rc<Cache>>>,
    /// The first failure that has lost answered writes.
    loss: RefCell<Option<Error>>,
}

/// [`OnDemand`] for the clients of one address.
struct OnDemandTable {
    images: Rc<OnDemand>,
    address: Address,
    stop: Stop,
}

impl OnDemand {
    /// Logs in, and checks that what is selected exists.
    pub async fn new(options: ExportOptions, selection: ExportSelection) -> Result<Rc<Self>> {
        let finder = options.config.store.connect().await?;
        match &selection {
            ExportSelection::Pool(pool, namespace) => {
                finder.list(pool, namespace).await.context(|| format!("cannot list {pool}"))?;
            }
            ExportSelection::Specs(specs, _) => {
                for spec in specs {
                    finder.identify(spec).await.context(|| format!("cannot open {spec}"))?;
                }
            }
        }
        let (idle_clients, tasks, caches, loss) = Default::default();
        Ok(Rc::new(Self { options, selection, finder: finder.into(), idle_clients, tasks, caches, loss }))
    }

    /// What the caches of all open images take together.
    pub fn cache_bytes(&self) -> u64 {
        self.options.config.cache_bytes.unwrap_or(Tuning::default().bytes)
    }

    /// What a server on `address` offers until `stop`.
    pub fn table(self: &Rc<Self>, address: Address, stop: Stop) -> Rc<dyn ExportTable> {
        Rc::new(OnDemandTable { images: self.clone(), address, stop })
    }

    /// Waits until all images are closed, once no client is left. An error means that answered writes were lost.
    pub async fn close(&self) -> Result<()> {
        for task in self.tasks.take() {
            task.ended.await;
        }
        self.loss.take().map_or(Ok(()), Err)
    }

    async fn finder(&self) -> Result<StoreClient> {
        let mut finder = self.finder.lock().await;
        if finder.is_fenced() {
            *finder = self.options.config.store.connect().await?;
        }
        Ok(finder.clone())
    }

    async fn open(&self, spec: &Spec, identity: Identity) -> Result<(Stack, StoreClient)> {
        let idle = self.idle_clients.borrow_mut().pop();
        let client = match idle {
            Some(client) => client,
            None => self.options.config.store.connect().await?,
        };
        match self.options.open(async { Ok(client.clone()) }, spec, Lookup::ByIdentity(identity)).await {
            Ok(stack) => Ok((stack, client)),
            Err(error) => {
                // Whoever breaks a lock that it has left behind would blocklist it, along with its next image.
                let is_writer = !self.options.config.read_only && !spec.is_snapshot();
                if !is_writer || !matches!(error.kind(), Kind::TimedOut | Kind::Io) {
                    self.keep_for_reuse(client);
                }
                Err(error)
            }
        }
    }

    fn keep_for_reuse(&self, client: StoreClient) {
        self.idle_clients.borrow_mut().extend((!client.is_fenced()).then_some(client));
    }

    /// Changes which caches are open, and gives each an even share.
    fn share_memory(&self, change: impl FnOnce(&mut Vec<Rc<Cache>>)) {
        let mut caches = self.caches.borrow_mut();
        change(&mut caches);
        for cache in caches.iter() {
            limit_memory(cache, (self.cache_bytes() / caches.len() as u64).max(CACHE_SHARE_BYTES_MIN));
        }
    }

    /// A client has left writes that were answered, and nobody could ask for them again. So only `stop` gives them up.
    async fn close_image(&self, spec: &Spec, stack: Stack, client: StoreClient, stop: &Stop) {
        let store_all = async {
            while stack.cache.store_answered().await.is_err_and(|error| error.kind() != Kind::Fenced) {
                tokio::time::sleep(STORE_AGAIN_AFTER).await;
            }
        };
        tokio::select! {
            () = store_all => {}
            () = stop.clone().wait() => {}
        }
        match stack.close_for_reuse().await {
            Ok(true) => self.keep_for_reuse(client),
            Ok(false) => {}
            Err(error) => {
                error!("{error}");
                self.loss.borrow_mut().get_or_insert(error.within(spec));
            }
        }
    }
}

impl OnDemandTable {
    /// An image's life, from its first client until it is `released`.
    async fn run_image(
        &self,
        spec: Spec,
        identity: Identity,
        opened: oneshot::Sender<OpenResult>,
        released: oneshot::Receiver<()>,
    ) {
        let (images, options) = (&self.images, &self.images.options);
        let (stack, client) = match images.open(&spec, identity).await {
            Ok(open) => open,
            Err(error) => return drop(opened.send(Err(error))),
        };
        // A client that finds no bitmap makes a full backup.
        let bitmap = options.bitmap(&stack, &spec).await.inspect_err(|error| warn!("{error}")).ok().flatten();
        let (served, _stats_socket) = options.publish(&stack, &spec, &self.address, &self.stop);
        let cache = stack.cache.clone();
        images.share_memory(|caches| caches.push(cache.clone()));
        drop(opened.send(Ok(Rc::new(ServedDisk { bitmap, span: Span::current(), ..served }))));
        let _ = released.await;
        images.close_image(&spec, stack, client, &self.stop).await;
        images.share_memory(|caches| caches.retain(|other| !Rc::ptr_eq(other, &cache)));
    }

    /// Joins the image's other clients, or starts its task.
    fn use_image(self: &Rc<Self>, spec: Spec, identity: Identity) -> Result<Rc<ImageUse>> {
        let mut tasks = self.images.tasks.borrow_mut();
        tasks.retain(|task| task.ended.clone().now_or_never().is_none());
        let last = tasks.iter().rfind(|task| task.identity == identity);
        if let Some(users) = last.and_then(|task| task.users.upgrade()) {
            return Ok(users);
        }
        if tasks.len() >= OPEN_IMAGES_MAX {
            bail!(Busy, "{OPEN_IMAGES_MAX} images are open, or still have writes to store");
        }
        let ((opening, opened), (_release, released)) = (oneshot::channel(), oneshot::channel());
        let (this, closing, key) = (self.clone(), last.map(|task| task.ended.clone()), identity.clone());
        let span = error_span!("nbd", image = %spec);
        let life = async move {
            if let Some(closed) = closing {
                closed.await;
            }
            // The image's own tasks end with this set.
            LocalSet::new().run_until(this.run_image(spec, identity, opening, released)).await;
        };
        let ended = spawn_local(life.instrument(span)).map(drop).boxed_local().shared();
        let users = Rc::new(ImageUse { opened: opened.shared(), _release });
        tasks.push(ImageTask { identity: key, users: Rc::downgrade(&users), ended });
        Ok(users)
    }
}

/// Logs a failure, and tells the client no more than that.
fn for_client(error: Error) -> Error {
    warn!("{error}");
    Error::new(error.kind(), "the server's log says why that has failed")
}

#[async_trait(?Send)]
impl ExportTable for OnDemandTable {
    async fn names(&self) -> Result<Vec<String>> {
        let (pool, namespace) = match &self.images.selection {
            ExportSelection::Specs(specs, _) => return Ok(specs.iter().map(Spec::to_string).collect()),
            ExportSelection::Pool(pool, namespace) => (pool, namespace),
        };
        let listed = async { self.images.finder().await?.list(pool, namespace).await };
        let names = listed.await.context(|| format!("cannot list {pool}")).map_err(for_client)?;
        Ok(names.iter().map(|image| Spec::of_image(pool, namespace, image).to_string()).collect())
    }

    async fn find(self: Rc<Self>, name: &str) -> Result<ClientHold> {
        let unknown = || Error::new(Kind::NotFound, "no export has that name");
        let spec = self.images.selection.resolve(name).ok_or_else(unknown)?;
        // The name may stand for another image by now than the one that is open under it.
        let identity = async { self.images.finder().await?.identify(&spec).await };
        let identity = identity.await.context(|| format!("cannot open {spec}")).unless(Kind::NotFound);
        let users = self.use_image(spec, identity.map_err(for_client)?.ok_or_else(unknown)?)?;
        let served = users.opened.clone().await.expect("an image's task answers").map_err(for_client)?;
        Ok(Rc::new(ImageHold { served, _users: users }))
    }
}
