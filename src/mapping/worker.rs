//! The process that serves a device. Its standard input is the channel to the holder, and its standard output the
//! socket to the kernel.

use std::cell::{Cell, OnceCell};
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::parent_id;
use std::path::PathBuf;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use bytes::BytesMut;
use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use nix::sys::signal::{SigSet, Signal, raise};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::task::spawn_local;
use tracing::{error, info, warn};

use super::channel::Channel;
use super::folder::{Folder, Record};
use super::health::{Restarts, waiting};
use super::hook::Runner;
use super::label::Label;
use super::orders::{Command, Ending, Order, Ready, Report, Role};
use super::resize::{follow_resizes, stop_resizing};
use crate::disk::{Disk, Geometry};
use crate::disk::{LockRecord, QuiesceHook, RecoveryState, TakeoverCause};
use crate::layers::cache::{Cache, Mode, Slots, Tuning};
use crate::layers::crypt::{Encryption, has_header};
use crate::nbd::kernel::process;
use crate::nbd::protocol::Session;
use crate::nbd::server::{CloseReason, Halt, Socket, Stop, transmit};
use crate::stack::{Stack, budget, event_loop};
use crate::store::{Access, Lookup};
use crate::support::error::{Context, Error, Kind, Result, bail};
use crate::support::limits::WATCH_TIMEOUT;
use crate::support::log;

/// How long a worker that is told to stop may go on opening the image and recovering.
const OPEN_GRACE: Duration = Duration::from_secs(10);
const MAY_NOT_BLOCKLIST: &str = "this Ceph user may not blocklist, so the device fails for good if its worker ever dies; \
                                 give it `profile rbd` on the monitors";

/// Runs the worker of the mapping in `folder`, and gives its exit status.
pub fn work(folder: PathBuf, encrypted: bool) -> Result<i32> {
    nix::sys::prctl::set_name(c"nbd-worker")?;
    let mut holder = Channel::new(io::stdin().as_fd().try_clone_to_owned()?.into());
    let socket = UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?);
    // A library that prints must not reach the kernel.
    nix::unistd::dup2_stdout(File::options().write(true).open("/dev/null")?)?;
    let Some(mut order) = holder.receive::<Order>()?.filter(|order| order.encryption.is_some() == encrypted) else {
        bail!(Invalid, "only `nbd map` runs this command")
    };
    let pinned = process::pin_code();
    let log = Some(log::start(&order.log, &order.config.spec)?).into();
    pinned.unwrap_or_else(|error| warn!("{error}; the device may stall when memory is short"));
    let (sender, commands) = unbounded_channel();
    let holder = holder.forward(move |command| drop(command.map(|command| sender.send(command))))?;
    let hook = order.hook.clone().map(|program| Runner::new(program, Folder(folder.clone())));
    let encryption = order.encryption.take().into();
    let worker = Worker {
        folder: Folder(folder),
        order,
        encryption,
        is_luks: false.into(),
        holder,
        hook,
        dirty_file: OnceCell::new(),
        log,
    };
    event_loop(worker.live(socket, commands)).map(|ending| ending as i32).inspect_err(|error| error!("{error}"))
}

struct Worker {
    folder: Folder,
    order: Order,
    /// Until the image has been opened.
    encryption: Cell<Option<Encryption>>,
    /// Known only to an heir that has nothing but a name to go by.
    is_luks: Cell<bool>,
    holder: Channel,
    hook: Option<Rc<Runner>>,
    /// Set if we write back.
    dirty_file: OnceCell<PathBuf>,
    /// Dropping it writes the last lines.
    log: Cell<Option<log::Log>>,
}

impl Worker {
    async fn live(&self, socket: UnixStream, mut commands: UnboundedReceiver<Command>) -> Result<Ending> {
        let stop = Stop::on_signal()?;
        SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]).thread_unblock()?;
        socket.set_nonblocking(true)?;
        let (link_socket, socket) = (socket.try_clone()?, Socket::new(socket)?);
        let is_relief = self.order.role == Role::Relief;
        let (mut restarts, mut starting) = (Restarts::default(), None);
        if !is_relief {
            self.folder.enlist_worker()?;
            starting =
                self.folder.beacon(|| waiting("starting", "its worker is opening the image, and recovering writes"));
        }
        match self.order.role {
            Role::First => {}
            Role::Heir { .. } if !self.folder.clients().is_empty() => restarts.unplanned = 1,
            Role::Heir { .. } | Role::Relief => restarts.planned = 1,
        }
        let holder = self.holder.try_clone()?;
        log::listen(move |warning| drop(holder.send(&Report::Warning(warning.into()))));
        // A directory store's image has one writer at a time, and opens at once.
        let opens_early = !is_relief || self.order.config.store.directory().is_none();
        let opened = tokio::select! {
            opened = OptionFuture::from(opens_early.then(|| self.open())) => opened.transpose(),
            // This is no worse than a kill.
            () = stop.clone().wait().then(|()| tokio::time::sleep(OPEN_GRACE)) => Err(Error::new(Kind::Io, "stopped while waiting for the store")),
        };
        log::stop_listening();
        let ready = |stack: &Stack| {
            let Geometry { size, read_only, .. } = stack.top.geometry();
            Ready {
                size,
                read_only,
                identity: stack.identity.clone(),
                key: stack.key.clone(),
                is_luks: self.is_luks.get(),
            }
        };
        self.report(Report::Opened(opened.as_ref().map(|stack| stack.as_ref().map(ready)).map_err(Error::clone)));
        let stack = opened?;
        let Some(Command::Serve(record)) = commands.recv().await else {
            OptionFuture::from(stack.map(Stack::close)).await.transpose()?;
            return Ok(Ending::Stopped);
        };
        if is_relief {
            self.folder.enlist_worker()?;
        }
        let stack = match stack {
            Some(stack) => stack,
            None => self.open().await?,
        };
        let _ = std::env::set_current_dir("/");
        if is_relief && self.order.config.exclusive {
            stack.keep_lock(self.folder.recovery(Some(record.device), TakeoverCause::Restart, false)?).await?;
        }
        self.folder.enthrone(&stack.client, self.dirty_file.get().map(AsRef::as_ref))?;
        self.label(&record, self.dirty_file.get().is_some());
        drop(starting);
        super::link::publish_after_holder(*record.clone(), link_socket);
        let _beacon = self.folder.beacon(stack.sampler(&record.subject.spec, None));
        self.folder.count_restarts(restarts);
        info!("mapped on {}", record.device);
        spawn_local(follow_resizes(&self.order, *record.clone(), Rc::downgrade(&stack.top), stack.cache.resizes()));
        if let Some(hook) = self.hook.clone() {
            hook.attach(record.device);
            // The last worker may have died with something frozen.
            spawn_local(async move { hook.thaw().await });
        }
        self.report(Report::Serving);
        self.serve(&record, stack, socket, stop, commands).await
    }

    /// A holder that has died misses nothing.
    fn report(&self, report: Report) {
        let _ = self.holder.send(&report);
    }

    async fn open(&self) -> Result<Stack> {
        let Order { config, role, lookup, device, .. } = &self.order;
        let recovery = match role {
            Role::Heir { force } => {
                // Only a holder that has been there all along knows the image for certain.
                let cause =
                    if matches!(lookup, Lookup::ByIdentity(_)) { TakeoverCause::Death } else { TakeoverCause::Attach };
                let is_sole_user = config.cache_mode == Mode::Writeback;
                Some(RecoveryState { is_sole_user, ..self.folder.recovery(*device, cause, *force)? })
            }
            Role::First | Role::Relief => None,
        };
        let (hook, lookup) = (self.hook.clone().map(|hook| hook as Rc<dyn QuiesceHook>), lookup.clone());
        // A relief leaves the lock to the worker that is still serving.
        let exclusive = config.exclusive && *role != Role::Relief;
        let folder = self.folder.clone();
        let lock_record: Option<LockRecord> = Some(Box::new(move |holder| folder.record_lock(holder)));
        let access = Access { hook, lookup, recovery, exclusive, lock_record, ..config.access() };
        let open = Stack::open(config, access, |tuning| self.slots(tuning));
        let stack = open.await.inspect_err(|error| {
            if error.kind() == Kind::Fenced && matches!(role, Role::Heir { .. }) {
                let _ = self.folder.mark_fenced(error);
            }
        });
        let stack = stack?.complete(&config.spec, self.encryption.take()).await?;
        if !stack.cache.geometry().read_only && stack.can_blocklist().await.is_ok_and(|can| !can) {
            warn!("{MAY_NOT_BLOCKLIST}");
        }
        if matches!((role, &self.order.lookup), (Role::Heir { .. }, Lookup::ByName)) {
            // If that cannot be read, the stricter check applies.
            self.is_luks.set(has_header(&*stack.cache).await.unwrap_or(true));
        }
        Ok(stack)
    }

    /// The place for dirty pages. Only those of answered writes need to outlive us.
    fn slots(&self, tuning: &mut Tuning) -> Result<Slots> {
        let may_write = !self.order.config.read_only && !self.order.config.spec.is_snapshot();
        // Without a lock, the proof that lets an heir replay lasts only as long as our watch.
        tuning.early_answers_need_lock = self.order.reattach_timeout.is_none_or(|time| time > WATCH_TIMEOUT);
        if self.order.state_is_fleeting && tuning.mode == Mode::Auto && may_write {
            info!("writing through; for write-back, set NBD_STATE_DIR to a tmpfs folder that outlives this container");
            (tuning.mode, tuning.origin) =
                (Mode::Writethrough, "the state folder may not outlive this container; set NBD_STATE_DIR");
        }
        if !may_write || !matches!(tuning.mode, Mode::Auto | Mode::Writeback) {
            return Slots::anonymous(tuning.bytes);
        }
        let slots = self.folder.create_dirty_file().and_then(|(path, file)| {
            let slots = Slots::in_file(file, tuning.bytes).inspect_err(|_| drop(std::fs::remove_file(&path)))?;
            self.dirty_file.get_or_init(|| path);
            Ok(slots)
        });
        slots.or_else(|error| {
            warn!(
                "no room for dirty pages in {}, so every write waits for the store: {error}; make room or set NBD_STATE_DIR, and run `nbd restart`",
                self.folder.0.display()
            );
            (tuning.mode, tuning.origin) = (Mode::Writethrough, "the state folder has no room for dirty pages");
            Slots::anonymous(tuning.bytes)
        })
    }

    async fn serve(
        &self,
        record: &Record,
        stack: Stack,
        socket: Socket,
        stop: Stop,
        mut commands: UnboundedReceiver<Command>,
    ) -> Result<Ending> {
        let (cache, ending, close_reason) =
            (stack.cache.clone(), Cell::new(Ending::Disconnected), Cell::new(CloseReason::Broken));
        // Thawing a file system writes to it, so that comes before we stop serving.
        let thaw = async || OptionFuture::from(self.hook.as_ref().map(|hook| hook.retire())).await;
        let lift_limits = stack.qos_remover();
        let halt = async {
            let reason = tokio::select! {
                () = stop.clone().wait() => Ending::Stopped,
                () = self.make_way(&cache, &mut commands) => Ending::MadeWay,
            };
            lift_limits();
            thaw().await;
            stop_resizing().await;
            ending.set(reason);
            Halt::BetweenRequests
        };
        let served = async {
            let (input, budget) = (BytesMut::new(), budget(&cache).for_kernel());
            close_reason.set(transmit(socket, input, Session::default(), &*stack.top, &budget, halt, &|| false).await);
            if close_reason.get() == CloseReason::Broken
                && let Err(error) = self.leave_to_heir(record, &cache, &stop).await
            {
                warn!("no new worker is started while writes cannot be stored: {error}");
                // After a disconnect the holder would leave the device's requests hanging.
                ending.set(Ending::Stopped);
            }
            thaw().await;
            match (ending.get(), close_reason.get()) {
                (Ending::MadeWay, CloseReason::Halted) => stack.hand_over().await,
                _ => stack.close().await.map(|()| false),
            }
        };
        let mut served = pin!(served);
        let closed = tokio::select! {
            biased;
            fence = cache.fenced() => {
                self.mark_fenced(record, &fence);
                served.await
            }
            closed = &mut served => closed,
        };
        match cache.fenced().now_or_never() {
            Some(fence) => self.mark_fenced(record, &fence),
            None if closed.is_ok() => {
                let leaves_lock = matches!(closed, Ok(true));
                if leaves_lock { self.folder.restart_line(self.folder.clients()) } else { self.folder.end_line() }?;
                self.label(record, ending.get() == Ending::MadeWay && self.dirty_file.get().is_some());
            }
            None => {}
        }
        match (closed.map(drop), ending.get()) {
            (Ok(()), Ending::MadeWay) if close_reason.get() == CloseReason::Goodbye => Ok(Ending::Disconnected),
            (Ok(()), Ending::MadeWay) if close_reason.get() == CloseReason::Broken => {
                bail!(Io, "the socket cannot be handed over")
            }
            (Ok(()), ending) => Ok(ending),
            (Err(failure), _) => {
                // Pages that are still dirty can be recovered. Any other failure has lost something.
                if !matches!(self.folder.dirty_bytes(), Ok(1..)) {
                    let _ = self.folder.mark_failed(&failure);
                }
                error!("{failure}");
                Ok(Ending::Stranded)
            }
        }
    }

    /// Returns once the holder has asked for it and nothing is dirty. Writes go on meanwhile, but wait for the store.
    async fn make_way(&self, cache: &Cache, commands: &mut UnboundedReceiver<Command>) {
        while let Some(command) = commands.recv().await {
            let Command::MakeWay(patience) = command else { continue };
            cache.force_writethrough(true);
            match flush_within(cache, patience).await {
                Ok(()) => return,
                Err(error) => self.report(Report::Staying(error)),
            }
            cache.force_writethrough(false);
        }
        std::future::pending().await
    }

    /// Has the holder replace a broken socket, by dying once all is stored: the heir then inherits the lock, which
    /// closing the image would offer to others. It returns if there is to be no heir.
    async fn leave_to_heir(&self, record: &Record, cache: &Cache, stop: &Stop) -> Result<()> {
        let is_wanted = || {
            self.order.mends_socket
                && parent_id() == record.holder_pid
                && self.folder.may_have_server(record)
                && stop.clone().wait().now_or_never().is_none()
        };
        if is_wanted() {
            warn!("the socket to the kernel has broken; `dmesg` may say why");
            cache.flush().await?;
            if is_wanted() {
                drop(self.log.take());
                raise(Signal::SIGKILL)?;
            }
        }
        Ok(())
    }

    fn mark_fenced(&self, record: &Record, fence: &Error) {
        self.folder.mark_fenced(fence).unwrap_or_else(|error| warn!("cannot record the fence: {error}"));
        self.label(record, true);
    }

    fn label(&self, record: &Record, needs_folder: bool) {
        if record.is_connected() {
            let written = Label::write(
                record.device,
                record.subject.clone(),
                needs_folder.then(|| self.folder.0.clone()),
                self.folder.clients(),
            );
            written.unwrap_or_else(|error| warn!("{error}; `attach` will need the state folder"));
        }
    }
}

async fn flush_within(cache: &Cache, time: Duration) -> Result<()> {
    match tokio::time::timeout(time, cache.flush()).await {
        Ok(flushed) => flushed.context(|| "its writes cannot be stored"),
        Err(_) => bail!(TimedOut, "the store did not take its writes within {time:?}"),
    }
}
