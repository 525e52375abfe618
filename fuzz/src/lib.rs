//! What the fuzz targets and the program that makes their seeds share.

pub mod commit_log;

use std::cell::RefCell;
use std::fs::File;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::{BufMut, Bytes};
use nix::sys::memfd::{MFdFlags, memfd_create};
use rados_nbd::internals::*;
use tokio::time::sleep;

/// The disk's, which ends in the middle of a sector.
pub const SIZE: u64 = (192 << 10) + 700;

/// A disk whose operations take different times, and so overtake each other.
pub struct Memory(pub RefCell<Vec<u8>>);

impl Default for Memory {
    fn default() -> Self {
        Self(vec![0; SIZE as usize].into())
    }
}

impl Memory {
    /// A small cache over it that may write back.
    pub async fn cached(self: &Rc<Self>, mode: Mode, slots: Slots) -> Rc<Cache> {
        let (upstream, events) = EventSender::channel();
        let cache = Cache::start(self.clone(), events, Tuning { mode, bytes: 128 << 10, ..Tuning::default() }, slots);
        upstream.send(Event::Sharing(Sharing::Exclusive)).await.unwrap();
        upstream.send(Event::Resume).await.unwrap();
        cache
    }
}

#[async_trait(?Send)]
impl Disk for Memory {
    fn geometry(&self) -> Geometry {
        let mut geometry = Geometry::new(SIZE);
        geometry.batch_bytes = 16 << 10;
        geometry
    }

    async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        let data = Bytes::copy_from_slice(&self.0.borrow()[range.start as usize..range.end as usize]);
        sleep(Duration::from_millis(range.end % 11)).await;
        Ok(data)
    }

    async fn write(&self, extents: Vec<Extent>, _: Durability) -> Result<()> {
        for Extent { offset, data } in extents {
            sleep(Duration::from_millis(offset % 7)).await;
            self.0.borrow_mut()[offset as usize..][..data.len()].copy_from_slice(&data);
        }
        Ok(())
    }

    async fn flush(&self) -> Result<()> {
        Ok(())
    }
}

/// Runs `work` on a virtual clock, and panics if it hangs.
pub fn run(work: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let limited = async { tokio::time::timeout(Duration::from_secs(3600), work).await };
    tokio::task::LocalSet::new().block_on(&runtime, limited).expect("it hangs");
}

/// An empty file that is in no folder.
pub fn memory_file() -> File {
    memfd_create("fuzz", MFdFlags::MFD_CLOEXEC).unwrap().into()
}

/// A request's header.
pub fn request(flags: u16, kind: u16, cookie: u64, offset: u64, length: u32) -> Vec<u8> {
    let mut header = 0x2560_9513u32.to_be_bytes().to_vec();
    header.put_u16(flags);
    header.put_u16(kind);
    header.put_u64(cookie);
    header.put_u64(offset);
    header.put_u32(length);
    header
}
