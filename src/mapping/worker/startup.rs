//! The steps from the start of a worker to its first request.

use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use nix::sys::signal::{SigSet, Signal};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::spawn_local;
use tracing::info;

use super::Worker;
use super::container_end::write_through_on;
use super::last_seen::keep_recording;
use super::resize::follow_resizes;
use super::share::follow_share;
use crate::disk::{Geometry, QuiesceHook, TakeoverCause};
use crate::mapping::health::{Restarts, waiting};
use crate::mapping::link;
use crate::mapping::messages::{OpenedImage, Role, WorkerCommand, WorkerExit, WorkerReport};
use crate::nbd::server::{Socket, Stop};
use crate::stack::Stack;
use crate::support::error::{Error, Kind, Result};
use crate::support::log;

/// How long a worker that is told to stop may go on opening the image and recovering.
const OPEN_GRACE: Duration = Duration::from_secs(10);

impl Worker {
    /// Opens the image, waits for the supervisor's `Serve`, records this worker in the folder, and serves.
    pub(super) async fn run(
        &self,
        socket: UnixStream,
        mut commands: UnboundedReceiver<WorkerCommand>,
    ) -> Result<WorkerExit> {
        let (stop, container_ends) = (Stop::on_signal()?, signal(SignalKind::user_defined1())?);
        SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]).thread_unblock()?;
        socket.set_nonblocking(true)?;
        let (link_socket, socket) = (socket.try_clone()?, Socket::new(socket)?);
        let is_upgrade = self.settings.role == Role::Upgrade;
        let (mut restarts, mut starting) = (Restarts::default(), None);
        if !is_upgrade {
            self.folder.lock_as_worker()?;
            starting = self
                .folder
                .start_stats_socket(|| waiting("starting", "its worker is opening the image, and recovering writes"));
        }
        match self.settings.role {
            Role::First => {}
            Role::Recovery { .. } if !self.folder.clients().is_empty() => restarts.unplanned = 1,
            Role::Recovery { .. } | Role::Upgrade => restarts.planned = 1,
        }
        let supervisor = self.supervisor.try_clone()?;
        log::listen(move |warning| drop(supervisor.send(&WorkerReport::Warning(warning.into()))));
        // A directory store's image has one writer at a time, and opens at once.
        let opens_early = !is_upgrade || self.settings.config.store.directory().is_none();
        let opened = tokio::select! {
            opened = OptionFuture::from(opens_early.then(|| self.open())) => opened.transpose(),
            // This is no worse than a kill.
            () = stop.clone().wait().then(|()| tokio::time::sleep(OPEN_GRACE)) => Err(Error::new(Kind::Io, "stopped while waiting for the store")),
        };
        log::stop_listening();
        let ready = |stack: &Stack| {
            let Geometry { size, read_only, .. } = stack.top.geometry();
            OpenedImage {
                size,
                read_only,
                identity: stack.identity.clone(),
                key: stack.keys.as_ref().map(|keys| keys.own.clone()),
                ancestor_keys: stack.keys.as_ref().and_then(|keys| keys.ancestors.clone()),
                is_luks: self.is_luks.get(),
            }
        };
        self.report(WorkerReport::Opened(opened.as_ref().map(|stack| stack.as_ref().map(ready)).map_err(Error::clone)));
        let stack = opened?;
        let Some(WorkerCommand::Serve(record)) = commands.recv().await else {
            OptionFuture::from(stack.map(Stack::close)).await.transpose()?;
            return Ok(WorkerExit::Stopped);
        };
        if is_upgrade {
            self.folder.lock_as_worker()?;
        }
        let stack = match stack {
            Some(stack) => stack,
            None => self.open().await?,
        };
        let _ = std::env::set_current_dir("/");
        if is_upgrade && self.settings.config.exclusive {
            stack
                .take_over_exclusively(self.folder.recovery(Some(record.device), TakeoverCause::Restart, false)?)
                .await?;
        }
        let several_keys = stack.keys.as_ref().is_some_and(|keys| keys.ancestors.is_some());
        self.folder.record_worker(&stack.client, self.dirty_file.get().map(AsRef::as_ref), several_keys)?;
        self.label(&record, self.dirty_file.get().is_some());
        drop(starting);
        link::publish_after_supervisor(*record.clone(), link_socket);
        let _stats_socket = self.folder.start_stats_socket(stack.sampler(&record.subject.spec, None));
        self.folder.count_restarts(restarts);
        info!("mapped on {}", record.device);
        spawn_local(follow_resizes(&self.settings, *record.clone(), Rc::downgrade(&stack.top), stack.cache.resizes()));
        spawn_local(follow_share(self.folder.clone(), stack.cache.clone()));
        spawn_local(keep_recording(self.folder.clone(), &stack));
        spawn_local(write_through_on(container_ends, stack.cache.clone()));
        let folder = self.folder.clone();
        spawn_local(stack.volume_names().map(move |names| folder.record_names(names)));
        if let Some(hook) = self.hook.clone() {
            hook.attach(record.device);
            // The last worker may have died with something frozen.
            spawn_local(async move { hook.thaw().await });
        }
        self.report(WorkerReport::Serving);
        self.serve(&record, stack, socket, stop, commands).await
    }
}
