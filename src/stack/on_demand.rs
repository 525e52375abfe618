//! The exports of a server that has many. An image is opened for its first client, and closed after its last.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, Shared};
use tokio::sync::{oneshot, watch};
use tokio::task::{LocalSet, spawn_local};
use tokio::time::sleep;
use tracing::{Instrument, Span, error, error_span, warn};

use super::cache_group::CacheGroup;
use super::{ExportOptions, ExportSelection, Stack};
use crate::layers::cache::Tuning;
use crate::nbd::server::{Address, ClientHold, ExportTable, ServedDisk, Stop};
use crate::rados::trim_heap;
use crate::store::{ClientPool, Identity, Lookup, StoreClient};
use crate::support::error::{Context, Error, Kind, Result, bail};
use crate::support::limits::OPEN_IMAGES_MAX;
use crate::support::spec::Spec;

/// How long an image that is being opened may delay the server's end. One that is cut short may keep its lock.
const OPEN_AFTER_STOP_MAX: Duration = Duration::from_secs(5);

type OpenResult = Result<Rc<ServedDisk>>;

/// The clients of one image.
struct ImageUsers {
    identity: Identity,
    opened: Shared<oneshot::Receiver<OpenResult>>,
    /// Each holds a receiver.
    present: watch::Sender<()>,
    /// How many have ever come. `None` once the image takes no more.
    joined: Cell<Option<u64>>,
}

struct ImageHold {
    served: Rc<ServedDisk>,
    _presence: watch::Receiver<()>,
}

impl AsRef<ServedDisk> for ImageHold {
    fn as_ref(&self) -> &ServedDisk {
        &self.served
    }
}

/// The task of an image that is being opened, is open, or is being closed.
struct ImageTask {
    users: Rc<ImageUsers>,
    ended: Shared<LocalBoxFuture<'static, ()>>,
}

/// The images that clients may ask for, and those that are open.
pub struct OnDemand {
    options: ExportOptions,
    selection: ExportSelection,
    clients: ClientPool,
    tasks: RefCell<Vec<ImageTask>>,
    caches: Rc<CacheGroup>,
    /// The images that have lost answered writes, and how.
    losses: RefCell<Vec<(Identity, Error)>>,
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
        let clients = ClientPool::new(options.config.store.clone()).await?;
        let finder = clients.finder().await?;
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
        let caches = CacheGroup::start(options.config.cache_bytes.unwrap_or(Tuning::default().bytes));
        let (tasks, losses) = Default::default();
        Ok(Rc::new(Self { options, selection, clients, tasks, caches, losses }))
    }

    /// What the caches of all open images take together.
    pub fn cache_bytes(&self) -> u64 {
        self.caches.bytes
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
        self.losses.take().pop().map_or(Ok(()), |(_, error)| Err(error))
    }

    async fn open(&self, spec: &Spec, identity: &Identity) -> Result<(Stack, StoreClient)> {
        // A client that comes back must not get a flush answered, and go on without those writes.
        if self.losses.borrow().iter().any(|(lost, _)| lost == identity) {
            bail!(Fenced, "{spec} has lost writes; restart its clients, and then this server");
        }
        let client = self.clients.take().await?;
        match self.options.open(async { Ok(client.clone()) }, spec, Lookup::ByIdentity(identity.clone())).await {
            Ok(stack) => Ok((stack, client)),
            Err(error) => {
                let is_writer = !self.options.config.read_only && !spec.is_snapshot();
                let may_have_lock = is_writer && matches!(error.kind(), Kind::TimedOut | Kind::Io);
                if !may_have_lock {
                    self.clients.give_back(client);
                }
                Err(error)
            }
        }
    }

    /// Frees a closed image, which `opened` still holds.
    fn forget(&self, users: Rc<ImageUsers>) {
        self.tasks.borrow_mut().retain(|task| !Rc::ptr_eq(&task.users, &users));
        drop(users);
        if self.tasks.borrow().is_empty() {
            trim_heap();
        }
    }

    async fn close_image(&self, spec: &Spec, stack: Stack, client: StoreClient) {
        let identity = stack.identity.clone();
        match stack.close_for_reuse().await {
            Ok(true) => self.clients.give_back(client),
            Ok(false) => {}
            Err(error) => {
                error!("{error}");
                self.losses.borrow_mut().push((identity, error.within(spec)));
            }
        }
    }
}

impl OnDemandTable {
    async fn unless_stopped<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            result = work => result,
            () = self.stop.clone().wait().then(|()| sleep(OPEN_AFTER_STOP_MAX)) => bail!(Busy, "the server is ending"),
        }
    }

    /// An image's life, from its first client until the writes of its last are stored.
    async fn run_image(&self, spec: Spec, users: &ImageUsers, opened: oneshot::Sender<OpenResult>) {
        let (images, options) = (&self.images, &self.images.options);
        let (stack, client) = match self.unless_stopped(images.open(&spec, &users.identity)).await {
            Ok(open) => open,
            Err(error) => {
                users.joined.set(None);
                return drop(opened.send(Err(error)));
            }
        };
        // A client that finds no bitmap makes a full backup.
        let bitmap = self.unless_stopped(options.bitmap(&stack, &spec)).await;
        let bitmap = bitmap.inspect_err(|error| warn!("{error}")).ok().flatten();
        let (mut served, _stats_socket) = options.publish(&stack, &spec, bitmap, &self.address, &self.stop);
        (served.span, served.budget) = (Span::current(), served.budget.for_one_of_many());
        let cache = stack.cache.clone();
        images.caches.add(&cache);
        drop(opened.send(Ok(Rc::new(served))));
        // New clients may join while it is being stored. They may have come to free the space that it needs.
        while users.joined.get().is_some() {
            users.present.closed().await;
            let joined = users.joined.get();
            stack.store_until(&self.stop).await;
            users.joined.update(|now| now.filter(|_| now != joined));
        }
        images.close_image(&spec, stack, client).await;
        images.caches.remove(&cache);
    }

    /// Finds the task of an image that takes clients, or starts one.
    fn users_of(self: &Rc<Self>, spec: Spec, identity: Identity) -> Result<Rc<ImageUsers>> {
        let mut tasks = self.images.tasks.borrow_mut();
        let last = tasks.iter().rfind(|task| task.users.identity == identity);
        if let Some(task) = last.filter(|task| task.users.joined.get().is_some()) {
            return Ok(task.users.clone());
        }
        if tasks.len() >= OPEN_IMAGES_MAX {
            bail!(Busy, "{OPEN_IMAGES_MAX} images are open, or still have writes to store");
        }
        let ((opening, opened), present) = (oneshot::channel(), watch::Sender::new(()));
        let users = Rc::new(ImageUsers { identity, opened: opened.shared(), present, joined: Some(0).into() });
        let (this, theirs, closing) = (self.clone(), users.clone(), last.map(|task| task.ended.clone()));
        let span = error_span!("nbd", image = %spec);
        let life = async move {
            if let Some(closed) = closing {
                closed.await;
            }
            // The image's own tasks end with this set. So it must poll no future of another image, which may spawn one.
            LocalSet::new().run_until(this.run_image(spec, &theirs, opening)).await;
            this.images.forget(theirs);
        };
        let ended = spawn_local(life.instrument(span)).map(drop).boxed_local().shared();
        tasks.push(ImageTask { users: users.clone(), ended });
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
        let listed = async { self.images.clients.finder().await?.list(pool, namespace).await };
        let names = listed.await.context(|| format!("cannot list {pool}")).map_err(for_client)?;
        Ok(names.iter().map(|image| Spec::of_image(pool, namespace, image).to_string()).collect())
    }

    async fn find(self: Rc<Self>, name: &str) -> Result<ClientHold> {
        let unknown = || Error::new(Kind::NotFound, "no export has that name");
        let spec = self.images.selection.resolve(name).ok_or_else(unknown)?;
        // The name may stand for another image by now than the one that is open under it.
        let identity = async { self.images.clients.finder().await?.identify(&spec).await };
        let identity = identity.await.context(|| format!("cannot open {spec}")).unless(Kind::NotFound);
        let users = self.users_of(spec, identity.map_err(for_client)?.ok_or_else(unknown)?)?;
        users.joined.update(|count| count.map(|count| count + 1));
        let _presence = users.present.subscribe();
        let served = users.opened.clone().await.expect("an image's task answers").map_err(for_client)?;
        Ok(Rc::new(ImageHold { served, _presence }))
    }
}
