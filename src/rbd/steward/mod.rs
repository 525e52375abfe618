//! The task that keeps an open RBD image in step with its header, its lock and its other clients.
//!
//! News only updates the steward's picture of what should be. [`Steward::reconcile`] then does whatever is missing,
//! and is simply run again if it fails. Writes are paused from any failure until a run succeeds.

mod grow;
mod presence;
mod quiesce;
mod refresh;
mod renewal;
mod request;
mod responder;
mod standing;
mod succession;
mod suspension;
mod tenure;
mod watchers;

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, Shared};
use tokio::sync::{mpsc, oneshot};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, timeout_at};

use self::presence::Presence;
use self::quiesce::{Frost, Quiesce};
use self::responder::Responder;
use self::tenure::Tenure;
use super::Image;
use super::open::{Access, check_supported, objects};
use crate::disk::RecoveryState;
use crate::disk::{Event, EventReceiver, EventSender, Sharing};
use crate::rados::Notification;
use crate::rbd::format::{Features, HEAD, Header, Job, Lease, Message, MutableMetadata, RequestId, ends_waiting};
use crate::support::error::{Error, Kind, Result, bail};

const RETRY_AFTER: Duration = Duration::from_secs(1);
const PROBE_EVERY: Duration = Duration::from_secs(2);

type Waiter = oneshot::Sender<Result<()>>;

/// What the steward hears.
pub enum News {
    /// A write is waiting.
    Claim(Waiter),
    Close(Waiter),
    /// The last server has made way, and left us its lock.
    Inherit(Box<RecoveryState>, Waiter),
    /// The lock that we have asked for is free, or else why we cannot have it.
    Asked(Result<()>),
    /// From another client, with its notification if that is still to be answered.
    Message(Message, Option<Notification>),
    /// We have promised to grow the image to this size.
    Grow(u64, RequestId),
    /// The header, as somebody else has just read it.
    Seen(MutableMetadata),
    /// The watch was lost and is back.
    Rewatched,
    /// Whether any other client is watching.
    Company(bool),
    Hook(Frost),
    /// The lease has ended for good.
    Fenced,
}

/// The image's line to its steward.
pub(super) struct Handle(Rc<Presence>);

impl Handle {
    pub fn lease(&self) -> &Lease {
        &self.0.lease
    }

    pub fn header(&self) -> &Header {
        &self.0.header
    }

    pub fn insist(&self) {
        self.0.exclusive.set(true);
    }

    pub fn keeps_lock(&self) -> bool {
        self.0.exclusive.get() && self.0.owns_lock.get()
    }

    pub async fn acquire_lock(&self) -> Result<()> {
        self.ask(News::Claim).await
    }

    pub async fn close(&self) -> Result<()> {
        self.ask(News::Close).await
    }

    pub async fn inherit(&self, recovery: RecoveryState) -> Result<()> {
        self.ask(|waiter| News::Inherit(recovery.into(), waiter)).await
    }

    async fn ask(&self, news: impl FnOnce(Waiter) -> News) -> Result<()> {
        let (waiter, answered) = oneshot::channel();
        let _ = self.0.steward.send(news(waiter));
        answered.await.unwrap_or_else(|_| Err(Error::new(Kind::Fenced, "the image is closed")))
    }
}

pub(super) struct Steward {
    image: Rc<Image>,
    upstream: EventSender,
    presence: Rc<Presence>,
    tenure: Tenure,
    quiesce: Quiesce,

    revision: MutableMetadata,
    /// The header may have changed since `revision` was read.
    stale: bool,
    /// Writes that were sent for an older revision may still be in flight.
    unsettled: bool,
    /// The image's object map was loaded for this revision and this tenure, or there is none to load.
    map_ready: bool,
    /// Ends when the layers above have followed the latest resize.
    followed: Shared<LocalBoxFuture<'static, ()>>,

    /// We want to know whether we are alone: the image has no lock, or its borrower may have died.
    probing: Rc<Cell<bool>>,
    company: bool,
    /// What the cache was last told.
    sharing: Sharing,

    claims: Vec<Waiter>,
    /// The task that asks for the lock.
    request: Option<JoinHandle<()>>,
    recovery: Option<(Box<RecoveryState>, Waiter)>,
    growths: VecDeque<(u64, RequestId)>,
    /// Notifications to answer after the next refresh.
    awaiting_refresh: Vec<Notification>,
}

impl Steward {
    /// Opens the image. The lock is taken if it is free.
    pub async fn start(header: Header, snapshot: u64, access: Access) -> Result<(Rc<Image>, EventReceiver)> {
        let lease = Rc::new(Lease::default());
        let header = header.under(lease.clone());
        let revision = header.revision(snapshot).await?;
        check_supported(&revision, access.read_only)?;
        if access.exclusive && !revision.features.has(Features::EXCLUSIVE_LOCK) {
            bail!(Unsupported, "--exclusive needs the exclusive-lock feature; `rbd feature enable` turns it on");
        }
        let (layout, data) = objects(&header, snapshot, &revision).await?;
        let ((sender, inbox), (watch, notifications)) = (mpsc::unbounded_channel(), header.watch()?);
        let image = Rc::new_cyclic(|image| {
            let presence = Presence {
                header,
                snapshot,
                read_only: access.read_only,
                image: image.clone(),
                features: revision.features.into(),
                data: data.clone(),
                watch,
                lease,
                steward: sender,
                exclusive: access.exclusive.into(),
                owns_lock: false.into(),
                tenures: 0.into(),
                lock_record: access.lock_record,
                is_lockless: false.into(),
                watchers: Default::default(),
                is_rewatching: false.into(),
                has_given_up: false.into(),
                seat: Default::default(),
                standing: Default::default(),
                warnings: Default::default(),
            };
            Image::new(data, layout, revision.size, access.read_only, Some(Handle(Rc::new(presence))))
        });
        let presence = image.steward.as_ref().expect("it was just given one").0.clone();
        spawn_local(Responder::new(presence.clone()).run(notifications));
        let quiesce = Quiesce::new(access.hook);
        let mut steward = Self {
            image: image.clone(),
            // No cache is listening yet.
            upstream: EventSender::channel().0,
            presence: presence.clone(),

            // A hook cannot freeze anything for a client that finds the lock free and takes it unannounced.
            tenure: Tenure::new(Instant::now(), quiesce.has_hook()),
            quiesce,

            revision,
            // It was read before the watch began.
            stale: true,
            unsettled: false,
            map_ready: false,
            followed: async {}.boxed_local().shared(),
            probing: Rc::default(),
            company: true,
            sharing: Sharing::Yielded,
            claims: Vec::new(),
            request: None,
            recovery: None,
            growths: VecDeque::new(),
            awaiting_refresh: Vec::new(),
        };
        let mut recovery = access.recovery;
        let inherits_writes = recovery.as_ref().is_some_and(|recovery| recovery.writes.is_some());
        let mut has_cut_off = true;
        let started = async {
            presence.renew().await?;
            spawn_local(presence.clone().keep());
            spawn_local(presence.clone().guard());
            image.check_readable()?;
            let Some(recovery) = &mut recovery else { return steward.reconcile().await };
            // No news is heard before this is done, so nobody gets the lock or a snapshot in between.
            let me = presence.header.client_id()?;
            steward.succeed(recovery, &me).await.inspect_err(|_| has_cut_off = false)?;
            steward.reconcile().await?;
            steward
                .check_writable()
                .or_else(|refusal| if recovery.writes.is_some() { Err(refusal) } else { Ok(()) })?;
            recovery.replay(&*image, &me).await
        };
        if let Err(error) = started.await {
            // Our lock and our watch are the next heir's proof, and a free lock would let others write at once.
            let must_stay = inherits_writes || (!has_cut_off && presence.may_hold_lock().await);
            if !must_stay || error.kind() == Kind::Fenced {
                let _ = steward.close().await;
            }
            return Err(error);
        }
        let events;
        (steward.upstream, events) = EventSender::channel();
        steward.sharing = Sharing::Yielded;
        spawn_local(probe(presence.clone(), steward.probing.clone()));
        steward.publish(None);
        spawn_local(steward.run(inbox));
        Ok((image, events))
    }

    async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<News>) {
        loop {
            let reconciled = self.reconcile().await;
            self.publish(reconciled.as_ref().err());
            let wake = match reconciled {
                Ok(()) => self.lock_deadline(),
                Err(error) => self.fail(error).await,
            };
            let mut next = match wake.into_iter().chain(self.quiesce.deadline()).min() {
                Some(time) => timeout_at(time, inbox.recv()).await.ok().flatten(),
                None => inbox.recv().await,
            };
            while let Some(news) = next {
                if let Some(waiter) = self.note(news) {
                    let fence = self.presence.lease.fence();
                    let closed = self.close().await;
                    return drop(waiter.send(fence.map_or(closed, Err)));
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
            News::Inherit(recovery, waiter) => self.recovery = Some((recovery, waiter)),
            News::Asked(answer) => self.note_answer(answer),
            News::Grow(size, request) => self.growths.push_back((size, request)),
            News::Seen(revision) => self.stale |= revision != self.revision,
            News::Rewatched => {
                self.stale = true;
                self.tenure.try_soon(Instant::now());
            }
            News::Company(company) => {
                self.company = company;
                if !company {
                    self.tenure.end_job(Instant::now());
                }
            }
            News::Hook(frost) => self.quiesce.hook_ended(frost),
            News::Fenced => {}
            News::Message(message, notification) => {
                self.tenure.note(message, Instant::now());
                match message {
                    Message::Job(Job::Snapshot { quiesce: true }) => self.quiesce.expect(),
                    Message::ReleasedLock(_) => self.quiesce.expect_none(),
                    Message::Unquiesce(request) => self.quiesce.end(request),
                    _ => {}
                }
                match (message, notification) {
                    (Message::Quiesce(request), Some(notification)) => self.quiesce.begin(request, notification),
                    // UNQUIESCE comes before HEADER_UPDATE, so it too must bring the new snapshot into our writes.
                    (_, Some(notification)) => {
                        self.stale = true;
                        self.awaiting_refresh.push(notification);
                    }
                    (_, None) => {}
                }
            }
        }
        None
    }

    async fn reconcile(&mut self) -> Result<()> {
        self.relieve().await;
        self.presence.lease.fence().map_or(Ok(()), Err)?;
        self.hold_still().await?;
        self.refresh().await?;
        self.grow().await?;
        self.settle_lock().await?;
        self.load_map().await?;
        self.probing.set(!self.image.read_only && (!self.needs_lock() || self.tenure.waits_for_job()));
        let owner = self.presence.owns_lock.get();
        let sharing = match () {
            () if owner || self.presence.snapshot != HEAD => Sharing::Exclusive,
            () if self.needs_lock() => Sharing::Yielded,
            () if self.company => Sharing::Watched,
            () => Sharing::Unwatched,
        };
        self.tell_sharing(sharing).await?;

        if let Err(refusal) = self.check_writable() {
            self.upstream.send(Event::Pause).await?;
            self.answer_claims(&Err(refusal));
        } else if !self.quiesce.stops_writes() && (owner || !self.needs_lock()) {
            self.upstream.send(Event::Resume).await?;
            self.answer_claims(&Ok(()));
        }
        Ok(())
    }

    /// Pauses writes or ends all I/O, answers whoever would wait in vain, and says when to try again.
    async fn fail(&mut self, error: Error) -> Option<Instant> {
        let event = if error.kind() == Kind::Fenced {
            self.presence.owns_lock.set(false);
            self.presence.give_up(&error);
            self.stop_asking();
            self.probing.set(false);
            Event::Fenced(error.clone())
        } else {
            self.presence.warnings.warn(format_args!("writes are paused: {error}"));
            Event::Pause
        };
        let _ = self.upstream.send(event).await;
        if ends_waiting(&error) {
            self.answer_claims(&Err(error));
        }
        self.refuse_snapshots();
        self.answer_updates();
        self.presence.lease.fence().is_none().then(|| Instant::now() + RETRY_AFTER)
    }

    fn answer_claims(&mut self, answer: &Result<()>) {
        self.claims.drain(..).for_each(|claim| drop(claim.send(answer.clone())));
    }

    fn check_writable(&self) -> Result<()> {
        check_supported(&self.revision, false).and(self.image.check_readable())
    }

    fn needs_lock(&self) -> bool {
        self.revision.features.has(Features::EXCLUSIVE_LOCK)
    }

    async fn tell_sharing(&mut self, sharing: Sharing) -> Result<()> {
        if std::mem::replace(&mut self.sharing, sharing) == sharing {
            return Ok(());
        }
        self.upstream.send(Event::Sharing(sharing)).await
    }

    async fn close(&mut self) -> Result<()> {
        self.probing.set(false);
        self.stop_asking();
        let released = self.release().await;
        released.and(self.presence.leave().await)
    }
}

/// Looks for other watchers now and then. A client that opens an image tells nobody.
async fn probe(presence: Rc<Presence>, probing: Rc<Cell<bool>>) {
    while !presence.steward.is_closed() {
        if probing.get() {
            let replies = presence.header.notify(Message::Progress).await;
            replies.iter().for_each(|replies| presence.watchers.note(replies));
            let alone = replies.is_ok_and(|replies| replies.other_than(presence.header.instance()).is_none());
            let _ = presence.steward.send(News::Company(!alone));
        }
        tokio::time::sleep(PROBE_EVERY).await;
    }
}
