//! Makes the device follow the image's size.

use std::rc::Weak;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::sync::mpsc::UnboundedReceiver;
use tracing::{info, warn};

use crate::disk::Disk;
use crate::layers::cache::ResizeAck;
use crate::mapping::messages::WorkerConfig;
use crate::mapping::state::MappingRecord;
use crate::mapping::task::{Task, shorten_timer};
use crate::nbd::kernel::{self, BLOCK_BYTES};
use crate::support::error::Result;
use crate::support::spec::human_size;
use crate::support::system::off_loop;

/// Dropping the page cache first syncs a mounted file system. The next resize does not wait for all of that.
const DROP_TIME_MAX: Duration = Duration::from_secs(2);

/// Held while the kernel is changing the size, which it finishes only if we go on serving.
static RESIZING: Mutex<()> = Mutex::const_new(());

/// Returns once this process may stop serving. No resize begins afterwards.
pub async fn stop_resizing() {
    std::mem::forget(RESIZING.lock().await);
}

/// Keeps the device as large as the image, which may have been resized while the device had no server.
pub fn follow_resizes(
    settings: &WorkerConfig,
    record: MappingRecord,
    disk: Weak<dyn Disk>,
    mut resizes: UnboundedReceiver<ResizeAck>,
) -> impl Future<Output = ()> + use<> {
    let (has_timeout, reattach) = (!settings.replaces_broken_socket, settings.reattach_timeout);
    async move {
        let size = || disk.upgrade().map(|disk| disk.geometry().size);
        let follow =
            async || resize(&record, &size, has_timeout, reattach).await.unwrap_or_else(|error| warn!("{error}"));
        if size().is_some_and(|size| record.device.blocks() != Some(size / BLOCK_BYTES)) {
            follow().await;
        }
        while let Some(_followed) = resizes.recv().await {
            follow().await;
        }
    }
}

async fn resize(
    record: &MappingRecord,
    size: impl Fn() -> Option<u64>,
    has_timeout: bool,
    reattach: Option<Duration>,
) -> Result<()> {
    let MappingRecord { device, interface, pid, .. } = *record;
    if !record.is_connected() {
        return Ok(());
    }
    // A stall is waited out before the size is read and the lock is taken. This fails where sysfs is read-only.
    let _ = off_loop(move || Task::DrainQueue.finish(device)).await;
    let resizing = RESIZING.lock().await;
    let Some(size) = size().filter(|_| record.is_connected()) else { return Ok(()) };
    let task = Task::Resize(kernel::ResizeParams { size, interface, pid, has_timeout, reattach });
    let resized = off_loop(move || task.finish(device)).await;
    drop(resizing);
    let dropped = off_loop(move || {
        if !has_timeout {
            shorten_timer(device, DROP_TIME_MAX);
        }
        resized.and_then(|()| Task::DropPageCache.run(device, DROP_TIME_MAX))
    });
    if dropped.await? == Some(false) {
        warn!("cannot drop the page cache of {device}; `blockdev --flushbufs {device}` does it");
    }
    info!("resized to {}", human_size(size));
    Ok(())
}
