//! Opens an image: registers its watch, recovers a dead worker's writes, and starts the tasks.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::task::spawn_local;
use tokio::time::Instant;

use super::events::CoordinatorEvent;
use super::handle::CoordinatorHandle;
use super::notify_handler::NotifyHandler;
use super::peer_jobs::PeerJobs;
use super::quiesce::Quiesce;
use super::refresh::HeaderView;
use super::{ImageCoordinator, Inbox};
use crate::commit_log::{CommitMode, CommitOptions, LogFiles, LogStorage};
use crate::disk::{
    EventReceiver, EventSender, ImageEncryption, LockRecord, Lookup, QuiesceHook, RecoveryState, Sharing, TakeoverCause,
};
use crate::rbd::format::{Features, Header, Message};
use crate::rbd::io::{Image, open_objects};
use crate::rbd::journal::CommitPlan;
use crate::rbd::lease::Lease;
use crate::rbd::lock::{HeaderSession, LockMachine, LockNotifier, note_demotion};
use crate::support::error::{Error, Kind, Result, bail};
use crate::support::spec::Spec;

const POLL_WATCHERS_EVERY: Duration = Duration::from_secs(2);

/// How an image is to be used.
#[derive(Default)]
pub struct Access {
    /// Refuse writes. A snapshot always does.
    pub read_only: bool,
    /// Give the lock to nobody.
    pub exclusive: bool,
    /// What to run around snapshots.
    pub hook: Option<Rc<dyn QuiesceHook>>,
    /// It must be known before the first copy-up, which a recovery or a job may cause.
    pub encryption: Option<Rc<dyn ImageEncryption>>,
    /// Which image is meant.
    pub lookup: Lookup,
    /// What to take over before anything else is done.
    pub recovery: Option<RecoveryState>,
    /// Where to keep whether we hold the lock.
    pub lock_record: Option<LockRecord>,
    /// Where flushed writes are to be.
    pub commit: CommitOptions,
    /// Where commit logs are, unless in this machine's files.
    pub log_storage: Option<Rc<dyn LogStorage>>,
    /// We take the place of a device's worker without anybody asking, so the options were accepted before.
    pub is_replacement: bool,
}

impl ImageCoordinator {
    /// Opens the image. The lock is taken if it is free. It also says whether a commit log may have been left.
    pub async fn start(
        header: Header,
        snapshot: u64,
        spec: &Spec,
        mut access: Access,
    ) -> Result<(Rc<Image>, EventReceiver, bool)> {
        let (recovery, storage) = (access.recovery.take(), access.log_storage.take().unwrap_or(Rc::new(LogFiles)));
        let commit_plan = CommitPlan::new(access.commit.clone(), storage, &header.identity(snapshot).await?, spec);
        let (mut this, inbox, may_have_commits) = Self::new(header, snapshot, access, commit_plan).await?;
        let (session, has_writes) = (this.session.clone(), recovery.as_ref().is_some_and(|it| it.writes.is_some()));
        // The end of our watch would change the header, which the next attempt takes for another client's doing.
        let needs_watch =
            recovery.as_ref().is_some_and(|it| it.cause == TakeoverCause::Death && it.watch_evidence.is_some());
        if let Err((error, has_cut_off)) = this.make_ready(recovery).await {
            // Our lock and our watch are the next worker's proof, and a free lock would let others write at once.
            let must_stay = has_writes || needs_watch || (!has_cut_off && session.may_hold_lock().await);
            if !must_stay || error.kind() == Kind::Fenced {
                let _ = this.close().await;
            }
            return Err(error);
        }
        let (image, events);
        (this.cache, events) = EventSender::channel();
        (image, this.sharing) = (this.image.clone(), Sharing::Unlocked);
        spawn_local(poll_watchers(session, this.sender.clone(), this.is_polling_watchers.clone()));
        this.publish_status(None);
        spawn_local(this.run(inbox));
        Ok((image, events, may_have_commits))
    }

    async fn new(
        header: Header,
        snapshot: u64,
        access: Access,
        commit_plan: CommitPlan,
    ) -> Result<(Self, Inbox, bool)> {
        let lease = Rc::new(Lease::new(header.cluster()));
        let header = header.with_lease(lease.clone());
        let mut metadata = header.mutable_metadata(snapshot).await?;
        if !access.read_only {
            note_demotion(&header, &mut metadata).await?;
        }
        metadata.check_supported(access.read_only)?;
        if access.exclusive && !metadata.features.has(Features::EXCLUSIVE_LOCK) {
            bail!(Unsupported, "--exclusive needs the exclusive-lock feature; `rbd feature enable` turns it on");
        }
        let is_new_writer = !access.read_only && !access.is_replacement;
        let may_have_commits = is_new_writer && commit_plan.check(&header, metadata.features).await?;
        if let Some(plan) = metadata.migration_plan().filter(|_| is_new_writer) {
            commit_plan.check_migration(&header, plan).await?;
        }
        let (layout, data) = open_objects(&header, snapshot, &metadata).await?;
        let (watch, notifications) = header.watch()?;
        let ((sender, events), (session_sender, session_events)) = (unbounded_channel(), unbounded_channel());
        let (mut shared, status) = (None, Rc::default());
        let image = Rc::new_cyclic(|image| {
            let session = shared.insert(Rc::new(HeaderSession {
                notifier: LockNotifier::new(header.clone()),
                header,
                snapshot,
                read_only: access.read_only,
                image: image.clone(),
                metadata: metadata.clone().into(),
                reading: Default::default(),
                map_metadata: Default::default(),
                data: data.clone(),
                watch,
                lease,
                events: session_sender,
                exclusive: access.exclusive.into(),
                is_owner: false.into(),
                released_version: Default::default(),
                lock_record: access.lock_record,
                is_lockless: false.into(),
                watchers: Default::default(),
                is_rewatching: false.into(),
                is_fenced: false.into(),
                watch_state: Default::default(),
                warnings: Default::default(),
            }));
            let handle =
                CoordinatorHandle { session: session.clone(), sender: sender.clone(), status: Rc::clone(&status) };
            Image::new(data, layout, metadata.size, access.read_only, Box::new(handle))
                .with_encryption(access.encryption)
                .with_commit_mode(if access.read_only { CommitMode::Data } else { access.commit.mode })
        });
        let session = shared.expect("it was made with the image");
        spawn_local(NotifyHandler { session: session.clone(), coordinator: sender.clone() }.run(notifications));
        let this = Self {
            image,
            session,
            // No cache is listening yet.
            cache: EventSender::channel().0,
            sender,
            status,
            commit_plan,
            header: HeaderView::new(metadata),
            lock: LockMachine::new(Instant::now(), access.hook.is_some()),
            quiesce: Quiesce::new(access.hook),
            sharing: Sharing::Unlocked,
            is_polling_watchers: Rc::default(),
            has_other_watchers: true,
            writers: Vec::new(),
            lock_request: None,
            handover: None,
            jobs: PeerJobs::default(),
            closing: None,
            retiring: None,
        };
        Ok((this, Inbox { events, session: session_events }, may_have_commits))
    }

    /// No event is heard before this is done, so no other client gets the lock or a snapshot in the middle of a
    /// recovery. An error comes with whether the earlier workers, if there were any to replace, have been cut off.
    async fn make_ready(&mut self, mut recovery: Option<RecoveryState>) -> Result<(), (Error, bool)> {
        let mut has_cut_off = true;
        let ready = async {
            if let Some(recovery) = &mut recovery {
                self.session.compare_header(recovery).await?;
            }
            self.session.renew().await?;
            spawn_local(self.session.clone().keep_renewing());
            spawn_local(self.session.clone().suspend_when_cut_off());
            self.image.check_readable()?;
            self.clear_log_without_journal().await?;
            let Some(mut recovery) = recovery else { return self.reconcile().await };
            let me = self.session.header.client_id()?;
            self.take_over(&mut recovery, &me).await.inspect_err(|_| has_cut_off = false)?;
            self.reconcile().await?;
            if recovery.writes.is_some() {
                self.check_writable()?;
            }
            recovery.replay(&*self.image, &me).await
        };
        ready.await.map_err(|error| (error, has_cut_off))
    }
}

/// Looks for other watchers now and then, since a client that opens an image tells nobody.
async fn poll_watchers(session: Rc<HeaderSession>, sender: UnboundedSender<CoordinatorEvent>, is_on: Rc<Cell<bool>>) {
    while !session.is_closed() {
        if is_on.get() {
            let replies = session.header.notify(Message::PING).await;
            replies.iter().for_each(|replies| session.watchers.note(replies));
            let is_alone = replies.is_ok_and(|replies| replies.other_than(session.header.instance()).is_none());
            let _ = sender.send(CoordinatorEvent::OtherWatchers(!is_alone));
        }
        tokio::time::sleep(POLL_WATCHERS_EVERY).await;
    }
}
