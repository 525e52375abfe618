//! Makes the device follow the image's size.

use std::rc::Weak;
use std::time::{Duration, Instant};

use tokio::sync::Mutex;
use tokio::sync::mpsc::UnboundedReceiver;
use tracing::{info, warn};

use super::folder::Record;
use super::orders::Order;
use super::task::Task;
use crate::disk::Disk;
use crate::layers::cache::ResizeAck;
use crate::nbd::kernel::{self, BLOCK_BYTES, Device, RESIZE_TIMEOUT_MIN};
use crate::support::error::Result;
use crate::support::spec::human_size;
use crate::support::system::off_loop;

/// Dropping the page cache first syncs a mounted file system. The next resize does not wait for all of that.
const DROP_TIME_MAX: Duration = Duration::from_secs(2);

/// During a resize, requests may take this many times as long as those before it.
const TIMEOUT_MARGIN: u32 = 4;

/// Held while the kernel is changing the size, which it finishes only if we go on serving.
static RESIZING: Mutex<()> = Mutex::const_new(());

/// Returns once this process may stop serving. No resize begins afterwards.
pub async fn stop_resizing() {
    std::mem::forget(RESIZING.lock().await);
}

/// Keeps the device as large as the image, which may have been resized while the device had no server.
pub fn follow_resizes(
    order: &Order,
    record: Record,
    disk: Weak<dyn Disk>,
    mut resizes: UnboundedReceiver<ResizeAck>,
) -> impl Future<Output = ()> + use<> {
    let (has_timeout, reattach) = (!order.mends_socket, order.reattach_timeout);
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
    record: &Record,
    size: impl Fn() -> Option<u64>,
    has_timeout: bool,
    reattach: Option<Duration>,
) -> Result<()> {
    let Record { device, interface, pid, .. } = *record;
    if !record.is_connected() {
        return Ok(());
    }
    let timeout = off_loop(move || Ok(drain(device, has_timeout))).await?;
    let resizing = RESIZING.lock().await;
    let Some(size) = size().filter(|_| record.is_connected()) else { return Ok(()) };
    let task = Task::Resize(kernel::Resize { size, interface, pid, timeout, reattach });
    let resized = off_loop(move || task.finish(device)).await;
    drop(resizing);
    let dropped = off_loop(move || {
        if !has_timeout {
            device.hasten(Duration::ZERO);
        }
        resized.and_then(|()| Task::DropPageCache.run(device, DROP_TIME_MAX))
    });
    if dropped.await? == Some(false) {
        warn!("cannot drop the page cache of {device}; `blockdev --flushbufs {device}` does it");
    }
    info!("resized to {}", human_size(size));
    Ok(())
}

/// Lets the requests in flight end. For a device without a timeout, it gives one that the next requests can meet with
/// ease. Where sysfs is read-only it can do neither, and the resize does the waiting.
fn drain(device: Device, has_timeout: bool) -> Option<Duration> {
    let mut timeout = RESIZE_TIMEOUT_MIN;
    loop {
        let (has_timer, start) = (!has_timeout && device.set_timer(timeout), Instant::now());
        Task::DrainQueue.finish(device).ok().filter(|()| has_timer)?;
        // Under a QoS limit, a full queue can take minutes each time.
        let needed = start.elapsed() * TIMEOUT_MARGIN;
        if needed <= timeout {
            return Some(timeout);
        }
        timeout = Duration::from_secs(2 * needed.as_secs());
    }
}
