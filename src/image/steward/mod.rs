//! The task that keeps an open RBD image in step with its header, its lock and its other clients.
//!
//! News only updates the steward's picture of what should be. [`Steward::reconcile`] then does whatever is missing,
//! and is simply run again if it fails. Writes are paused from any failure until a run succeeds.

mod refresh;
mod responder;
mod tenure;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use nix::errno::Errno;
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_local;
use tokio::time::{Instant, timeout_at};
use tracing::warn;

use self::tenure::Tenure;
use super::open::check_size;
use super::{Image, Layout};
use crate::disk::{Event, Events, Sharing, Upstream};
use crate::error::{Error, Kind, Result, bail};
use crate::store::rados::{Notification, Registration, Watch};
use crate::store::rbd::{Answer, DataObjects, Features, HEAD, Header, Message, RequestId, Revision};

const RETRY_AFTER: Duration = Duration::from_secs(1);
/// A client that has died in the middle of a snapshot holds up writes for this long, as with librbd.
const QUIESCE_TIME_MAX: Duration = Duration::from_secs(10);

type Waiter = oneshot::Sender<Result<()>>;

/// What the steward hears.
enum News {
    /// A write is waiting.
    Claim(Waiter),
    Close(Waiter),
    /// From another client, with its notification if that is still to be answered.
    Message(Message, Option<Notification>),
    WatchLost(Errno),
    /// Whether any other client is watching.
    Company(bool),
}

/// The image's line to its steward.
pub(super) struct Handle(mpsc::UnboundedSender<News>);

impl Handle {
    pub async fn claim(&self) -> Result<()> {
        self.ask(News::Claim).await
    }

    pub async fn close(&self) -> Result<()> {
        self.ask(News::Close).await
    }

    async fn ask(&self, news: fn(Waiter) -> News) -> Result<()> {
        let (waiter, answered) = oneshot::channel();
        let _ = self.0.send(news(waiter));
        answered.await.unwrap_or_else(|_| Err(Error::new(Kind::Fenced, "the image is closed")))
    }
}

/// What the tasks that answer and probe other clients need to know at once, while the steward may be busy.
#[derive(Default)]
struct Role {
    owns_lock: Cell<bool>,
    /// We write to an image that has no lock, so we want to know whether we are alone.
    probes: Cell<bool>,
}

pub(super) struct Steward {
    image: Rc<Image>,
    upstream: Upstream,
    header: Header,
    data: Rc<DataObjects>,
    snapshot: u64,
    role: Rc<Role>,

    watch: Watch,
    registration: Option<Registration>,
    watch_lost: bool,
    company: bool,

    revision: Revision,
    /// The header may have changed since `revision` was read.
    stale: bool,
    /// Writes that were sent for an older revision may still be in flight.
    unsettled: bool,
    /// The image's object map was loaded for this revision and this tenure, or there is none to load.
    map_ready: bool,
    tenure: Tenure,

    /// What the cache was last told.
    sharing: Sharing,
    claims: Vec<Waiter>,
    /// Snapshots under way, and when to give up on each.
    quiesces: BTreeMap<RequestId, Instant>,
    /// Notifications to answer after the next refresh, and after the next drain.
    awaiting_refresh: Vec<Notification>,
    awaiting_drain: Vec<(RequestId, Notification)>,
}

impl Steward {
    /// Opens the image. The lock is taken if it is free, but not asked for.
    pub async fn start(header: Header, snapshot: u64, read_only: bool) -> Result<(Rc<Image>, Events)> {
        let revision = header.revision(snapshot).await?;
        check_supported(&revision, read_only)?;
        let shape = header.shape(revision.features).await?;
        let layout = Layout::new(revision.order, shape.striping)?;
        let data = Rc::new(DataObjects::new(&header, shape, snapshot, &revision.snapshots)?);
        let (sender, inbox) = mpsc::unbounded_channel();
        let image = Image::new(data.clone(), layout, revision.size, read_only, Some(Handle(sender.clone())));
        let (watch, notifications) = header.watch();
        let (role, registration) = (Rc::<Role>::default(), Some(watch.register().await?));
        spawn_local(responder::respond(watch.clone(), notifications, header.instance(), role.clone(), sender.clone()));
        let mut steward = Self {
            image: image.clone(),
            // No cache is listening yet.
            upstream: Upstream::channel().0,
            header: header.clone(),
            data,
            snapshot,
            role: role.clone(),
            watch,
            registration,
            watch_lost: false,
            company: true,
            revision,
            // It was read before the watch began.
            stale: true,
            unsettled: false,
            map_ready: false,
            tenure: Tenure::new(),
            sharing: Sharing::Yielded,
            claims: Vec::new(),
            quiesces: BTreeMap::new(),
            awaiting_refresh: Vec::new(),
            awaiting_drain: Vec::new(),
        };
        if let Err(error) = steward.reconcile().await {
            let _ = steward.close().await;
            return Err(error);
        }
        let events;
        (steward.upstream, events) = Upstream::channel();
        steward.sharing = Sharing::Yielded;
        spawn_local(steward.run(inbox));
        spawn_local(responder::probe(header, role, sender));
        Ok((image, events))
    }

    async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<News>) {
        let mut fence = None;
        loop {
            let result = match &fence {
                None => self.reconcile().await,
                Some(error) => Err(Error::clone(error)),
            };
            let wake = match result {
                Ok(()) => self.quiesces.values().copied().chain(self.lock_deadline()).min(),
                Err(error) => {
                    self.fail(&error).await;
                    fence = (error.kind() == Kind::Fenced).then_some(error);
                    fence.is_none().then(|| Instant::now() + RETRY_AFTER)
                }
            };
            let mut next = match wake {
                Some(time) => timeout_at(time, inbox.recv()).await.ok().flatten(),
                None => inbox.recv().await,
            };
            while let Some(news) = next {
                if let Some(waiter) = self.note(news) {
                    let _ = waiter.send(self.close().await.or_else(|error| fence.map(drop).ok_or(error)));
                    return;
                }
                next = inbox.try_recv().ok();
            }
        }
    }

    /// Updates the picture. If the news is that the image is closing, it gives who is waiting for that.
    fn note(&mut self, news: News) -> Option<Waiter> {
        match news {
            News::Close(waiter) => return Some(waiter),
            News::Claim(waiter) => self.claims.push(waiter),
            News::Company(company) => self.company = company,
            News::WatchLost(errno) => {
                warn!("the watch on the image's header was lost: {}", errno.desc());
                self.watch_lost = true;
            }
            News::Message(Message::Quiesce(request), notification) => {
                self.awaiting_drain.extend(notification.map(|notification| (request, notification)));
            }
            News::Message(message @ (Message::HeaderUpdate | Message::Unquiesce(_)), notification) => {
                // UNQUIESCE comes before HEADER_UPDATE, so it too must bring the new snapshot into our writes.
                if let Message::Unquiesce(request) = message {
                    self.quiesces.remove(&request);
                    self.awaiting_drain.retain(|(waiting, _)| *waiting != request);
                }
                self.stale = true;
                self.awaiting_refresh.extend(notification);
            }
            News::Message(message, _) => self.tenure.note(message),
        }
        None
    }

    async fn reconcile(&mut self) -> Result<()> {
        if self.watch_lost {
            self.rewatch().await?;
        }
        self.quiesce().await?;
        self.refresh().await?;
        self.settle_lock().await?;
        self.load_map().await?;
        self.role.probes.set(!self.image.read_only && !self.needs_lock());
        self.announce_sharing().await?;

        if let Err(refusal) = check_supported(&self.revision, false) {
            self.upstream.send(Event::Pause).await?;
            self.answer_claims(&Err(refusal));
        } else if self.quiesces.is_empty() && (self.role.owns_lock.get() || !self.needs_lock()) {
            self.upstream.send(Event::Resume).await?;
            self.answer_claims(&Ok(()));
        }
        Ok(())
    }

    /// Makes everything that was answered stable before a snapshot, and lets go of snapshots that never end.
    async fn quiesce(&mut self) -> Result<()> {
        if !self.awaiting_drain.is_empty() {
            self.upstream.send(Event::Drain).await?;
        }
        for (request, notification) in self.awaiting_drain.drain(..) {
            self.quiesces.insert(request, Instant::now() + QUIESCE_TIME_MAX);
            self.watch.acknowledge(&notification, &Answer::Yes.encode());
        }
        let before = self.quiesces.len();
        self.quiesces.retain(|_, deadline| *deadline > Instant::now());
        self.stale |= self.quiesces.len() < before;
        Ok(())
    }

    async fn fail(&mut self, error: &Error) {
        let event = if error.kind() == Kind::Fenced {
            self.role.owns_lock.set(false);
            self.role.probes.set(false);
            Event::Fenced(error.clone())
        } else {
            warn!("writes are paused: {error}");
            Event::Pause
        };
        let _ = self.upstream.send(event).await;
        // A failure that may pass makes writes wait, as an outage does.
        if matches!(error.kind(), Kind::Fenced | Kind::TimedOut | Kind::Denied) {
            self.answer_claims(&Err(error.clone()));
        }
        for (_, notification) in self.awaiting_drain.drain(..) {
            self.watch.acknowledge(&notification, &Answer::No(Errno::EIO).encode());
        }
        self.awaiting_refresh.drain(..).for_each(|notification| self.watch.acknowledge(&notification, &[]));
    }

    fn answer_claims(&mut self, answer: &Result<()>) {
        self.claims.drain(..).for_each(|claim| drop(claim.send(answer.clone())));
    }

    fn needs_lock(&self) -> bool {
        self.revision.features.has(Features::EXCLUSIVE_LOCK)
    }

    async fn announce_sharing(&mut self) -> Result<()> {
        let sharing = match () {
            () if self.snapshot != HEAD => Sharing::Exclusive,
            () if self.watch_lost => Sharing::Yielded,
            () if self.needs_lock() && self.role.owns_lock.get() => Sharing::Exclusive,
            () if self.needs_lock() => Sharing::Yielded,
            () if self.company => Sharing::Watched,
            () => Sharing::Unwatched,
        };
        self.tell_sharing(sharing).await
    }

    async fn tell_sharing(&mut self, sharing: Sharing) -> Result<()> {
        if std::mem::replace(&mut self.sharing, sharing) == sharing {
            return Ok(());
        }
        self.upstream.send(Event::Sharing(sharing)).await
    }

    async fn close(&mut self) -> Result<()> {
        self.role.probes.set(false);
        let released = self.release().await;
        match self.registration.take() {
            Some(registration) => released.and(self.watch.unregister(registration).await),
            None => released,
        }
    }
}

/// Refuses, by name, what we would misread or harm.
fn check_supported(revision: &Revision, read_only: bool) -> Result<()> {
    revision.features.check_readable(revision.essential)?;
    check_size(revision.size)?;
    if revision.overlap.is_some() {
        bail!(
            Unsupported,
            "the image is a clone, which nbd cannot open yet; `rbd flatten` detaches it from its parent"
        );
    }
    if read_only { Ok(()) } else { revision.features.check_writable() }
}
