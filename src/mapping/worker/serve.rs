//! Serves the kernel's requests, and records how that has ended.

use std::cell::Cell;
use std::os::unix::process::parent_id;
use std::pin::pin;
use std::time::Duration;

use bytes::BytesMut;
use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use nix::sys::signal::{Signal, raise};
use tokio::sync::mpsc::UnboundedReceiver;
use tracing::{error, warn};

use super::Worker;
use super::resize::stop_resizing;
use crate::layers::cache::Cache;
use crate::mapping::messages::{WorkerCommand, WorkerExit, WorkerReport};
use crate::mapping::state::MappingRecord;
use crate::nbd::protocol::Session;
use crate::nbd::server::{CloseReason, Socket, Stop, StopMode, transmit};
use crate::stack::{Stack, budget};
use crate::support::error::{Context, Error, Result, bail};

impl Worker {
    /// Serves until the device is disconnected, a signal comes or the socket is handed over. It then closes the image.
    pub(super) async fn serve(
        &self,
        record: &MappingRecord,
        stack: Stack,
        socket: Socket,
        stop: Stop,
        mut commands: UnboundedReceiver<WorkerCommand>,
    ) -> Result<WorkerExit> {
        let (cache, exit, close_reason) =
            (stack.cache.clone(), Cell::new(WorkerExit::Disconnected), Cell::new(CloseReason::Broken));
        // Thawing a file system writes to it, so that comes before we stop serving.
        let thaw = async || OptionFuture::from(self.hook.as_ref().map(|hook| hook.shut_down())).await;
        let lift_limits = stack.qos_remover();
        let stopped = async {
            let reason = tokio::select! {
                () = stop.clone().wait() => WorkerExit::Stopped,
                () = self.wait_for_handover(&cache, &mut commands) => WorkerExit::HandedOver,
            };
            lift_limits();
            thaw().await;
            stop_resizing().await;
            exit.set(reason);
            StopMode::BetweenRequests
        };
        let served = async {
            let (input, budget) = (BytesMut::new(), budget(&cache).for_kernel());
            close_reason
                .set(transmit(socket, input, Session::default(), &*stack.top, &budget, stopped, &|| false).await);
            if close_reason.get() == CloseReason::Broken
                && let Err(error) = self.exit_for_replacement(record, &cache, &stop).await
            {
                warn!("no new worker is started while writes cannot be stored: {error}");
                // After a disconnect the supervisor would leave the device's requests hanging.
                exit.set(WorkerExit::Stopped);
            }
            thaw().await;
            match (exit.get(), close_reason.get()) {
                (WorkerExit::HandedOver, CloseReason::Stopped) => stack.hand_over().await,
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
                if leaves_lock {
                    self.folder.reset_history(self.folder.clients())
                } else {
                    self.folder.clear_history()
                }?;
                self.label(record, exit.get() == WorkerExit::HandedOver && self.dirty_file.get().is_some());
            }
            None => {}
        }
        match (closed.map(drop), exit.get()) {
            (Ok(()), WorkerExit::HandedOver) if close_reason.get() == CloseReason::Disconnected => {
                Ok(WorkerExit::Disconnected)
            }
            (Ok(()), WorkerExit::HandedOver) if close_reason.get() == CloseReason::Broken => {
                bail!(Io, "the socket cannot be handed over")
            }
            (Ok(()), exit) => Ok(exit),
            (Err(failure), _) => {
                // Pages that are still dirty can be recovered. Any other failure has lost something.
                if !matches!(self.folder.dirty_bytes(), Ok(1..)) {
                    let _ = self.folder.mark_failed(&failure);
                }
                error!("{failure}");
                Ok(WorkerExit::FlushFailed)
            }
        }
    }

    /// Returns once the supervisor has asked for it and nothing is dirty. Writes go on meanwhile, but wait for the
    /// store.
    async fn wait_for_handover(&self, cache: &Cache, commands: &mut UnboundedReceiver<WorkerCommand>) {
        while let Some(command) = commands.recv().await {
            let WorkerCommand::Handover(drain_timeout) = command else { continue };
            cache.force_writethrough(true);
            match flush_within(cache, drain_timeout).await {
                Ok(()) => return,
                Err(error) => self.report(WorkerReport::HandoverFailed(error)),
            }
            cache.force_writethrough(false);
        }
        std::future::pending().await
    }

    /// Has the supervisor replace a broken socket, by dying once all is stored. The new worker then takes over the
    /// lock, which closing the image would offer to others. It returns if there is to be no new worker.
    async fn exit_for_replacement(&self, record: &MappingRecord, cache: &Cache, stop: &Stop) -> Result<()> {
        let is_wanted = || {
            self.settings.replaces_broken_socket
                && parent_id() == record.supervisor_pid
                && self.folder.may_have_server(record)
                && stop.clone().wait().now_or_never().is_none()
        };
        if is_wanted() {
            warn!("the socket to the kernel has broken; `dmesg` may say why");
            cache.store_answered().await?;
            if is_wanted() {
                drop(self.log.take());
                raise(Signal::SIGKILL)?;
            }
        }
        Ok(())
    }

    fn mark_fenced(&self, record: &MappingRecord, fence: &Error) {
        self.folder.mark_fenced(fence).unwrap_or_else(|error| warn!("cannot record the fence: {error}"));
        self.label(record, true);
    }
}

async fn flush_within(cache: &Cache, time: Duration) -> Result<()> {
    match tokio::time::timeout(time, cache.store_answered()).await {
        Ok(flushed) => flushed.context(|| "its writes cannot be stored"),
        Err(_) => bail!(TimedOut, "the store did not take its writes within {time:?}"),
    }
}
