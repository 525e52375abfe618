//! The library's server: our cache and our NBD server over somebody else's disk.

use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

use async_trait::async_trait;
use bytes::Bytes;

use crate::disk::{Clear, Disk, Durability, EventSender, Extent, Geometry, Run};
use crate::layers::cache::{Cache, Slots, Tuning};
use crate::nbd::server::{Address, Listener, ServedDisk, Service, Stop};
use crate::stack::{budget, event_loop};
use crate::support::error::{Result, bail};
use crate::support::limits::IMAGE_BYTES_MAX;

/// Serves `disk` to NBD clients on a Unix socket, which only its owner may use, until SIGTERM or Ctrl-C.
///
/// It has the cache of `nbd serve` in front: 128 MiB, with writes answered at once and passed on in batches within a
/// second, or when a client flushes. So nothing else may change the disk or its geometry meanwhile.
/// A write that fails is tried again.
///
/// The disk's methods run on this thread, in a Tokio runtime that it starts, so it must not be called from one. From
/// the first call on, the two signals no longer end the process.
///
/// # Errors
/// The socket cannot be made, or at the end the disk has not taken every write that was answered.
pub fn serve(disk: impl Disk + 'static, socket: impl AsRef<Path>) -> Result<()> {
    let geometry = disk.geometry();
    if geometry.size > IMAGE_BYTES_MAX || !geometry.batch_bytes.is_power_of_two() {
        bail!(Invalid, "a disk must be smaller than 8 EiB, and its batch_bytes a power of two");
    }
    event_loop(async {
        let (stop, listener) = (Stop::on_signal()?, Listener::bind(&Address::Unix(socket.as_ref().into())).await?);
        let tuning = Tuning::default();
        let cache = Cache::start(Rc::new(Foreign(disk)), EventSender::alone(), tuning, Slots::anonymous(tuning.bytes)?);
        let served = ServedDisk::new(String::new(), cache.clone(), budget(&cache));
        Service::of(served).serve(listener, cache.size(), stop).await;
        cache.close().await
    })
}

/// Our own disks give back the bytes that the cache lends them, and are trusted with lengths. This one need not be.
struct Foreign<D>(D);

#[async_trait(?Send)]
impl<D: Disk> Disk for Foreign<D> {
    fn geometry(&self) -> Geometry {
        self.0.geometry()
    }

    async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        match self.0.read(range.clone()).await? {
            data if data.len() as u64 == range.end - range.start => Ok(data),
            data => bail!(Io, "the disk has given {} bytes for {range:?}", data.len()),
        }
    }

    async fn write(&self, extents: Vec<Extent>, durability: Durability) -> Result<()> {
        let copy = |Extent { offset, data }| Extent { offset, data: Bytes::copy_from_slice(&data) };
        self.0.write(extents.into_iter().map(copy).collect(), durability).await
    }

    async fn clear(&self, range: Range<u64>, how: Clear, durability: Durability) -> Result<()> {
        self.0.clear(range, how, durability).await
    }

    async fn flush(&self) -> Result<()> {
        self.0.flush().await
    }

    async fn allocation(&self, range: Range<u64>) -> Result<Vec<Run>> {
        let runs = self.0.allocation(range.clone()).await?;
        match runs.iter().try_fold(range.start, |end, run| end.checked_add(run.length)) {
            Some(end) if range.start < end && end <= range.end => Ok(runs),
            _ => bail!(Io, "the disk has described nothing of {range:?}, or more than that"),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;
    use crate::support::limits::MIB;

    /// It keeps the buffers that it is given, and reads nothing.
    struct Hoarder(Rc<RefCell<Vec<Extent>>>);

    #[async_trait(?Send)]
    impl Disk for Hoarder {
        fn geometry(&self) -> Geometry {
            Geometry::new(8 * MIB)
        }

        async fn read(&self, _: Range<u64>) -> Result<Bytes> {
            Ok(Bytes::new())
        }

        async fn write(&self, extents: Vec<Extent>, _: Durability) -> Result<()> {
            self.0.borrow_mut().extend(extents);
            Ok(())
        }

        async fn flush(&self) -> Result<()> {
            Ok(())
        }
    }

    #[test]
    fn a_disk_may_keep_its_buffers_and_a_short_read_is_an_error() {
        let (kept, tuning) = (Rc::default(), Tuning::default());
        let mebibyte = |byte| Extent { offset: 0, data: vec![byte; MIB as usize].into() };
        let story = async {
            let disk = Rc::new(Foreign(Hoarder(Rc::clone(&kept))));
            let cache = Cache::start(disk, EventSender::alone(), tuning, Slots::anonymous(tuning.bytes)?);
            for byte in [1, 2] {
                cache.write(vec![mebibyte(byte)], Durability::OnFlush).await.and(cache.flush().await)?;
            }
            cache.clear(0..MIB, Clear::Discard, Durability::OnFlush).await?;
            cache.read(4 * MIB..5 * MIB).await
        };
        assert!(event_loop(story).unwrap_err().to_string().contains("has given 0 bytes"));
        assert!(*kept.borrow() == [1, 2, 0].map(mebibyte));
    }
}
