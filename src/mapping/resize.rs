//! Makes the device follow the image's size.

use std::rc::Weak;

use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::spawn_blocking;
use tracing::{info, warn};

use super::folder::Record;
use crate::cache::Resize;
use crate::disk::Disk;
use crate::kernel::BLOCK_BYTES;
use crate::spec::human_size;

/// Keeps the device as large as the image, which may have been resized while the device had no server.
pub async fn follow_resizes(record: Record, disk: Weak<dyn Disk>, mut resizes: UnboundedReceiver<Resize>) {
    let resize = async |size: u64| {
        let record = record.clone();
        match spawn_blocking(move || record.is_connected().then(|| record.device.resize(record.interface, size))).await
        {
            Ok(Some(Ok(()))) => info!("resized to {}", human_size(size)),
            Ok(Some(Err(error))) => warn!("{error}"),
            Ok(None) | Err(_) => {}
        }
    };
    let size = || disk.upgrade().map(|disk| disk.geometry().size);
    if let Some(size) = size().filter(|size| record.device.blocks() != Some(size / BLOCK_BYTES)) {
        resize(size).await;
    }
    while let Some((_followed, size)) = resizes.recv().await.zip(size()) {
        resize(size).await;
    }
}
