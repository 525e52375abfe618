//! Serves a disk of 64 MiB that lives in memory: `cargo run --example memory /tmp/memory.sock`.

use std::cell::RefCell;
use std::ops::Range;

use rados_nbd::{Bytes, Disk, Durability, Extent, Geometry, Result, async_trait};

struct Memory(RefCell<Vec<u8>>);

#[async_trait(?Send)]
impl Disk for Memory {
    fn geometry(&self) -> Geometry {
        Geometry::new(self.0.borrow().len() as u64)
    }

    async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        Ok(Bytes::copy_from_slice(&self.0.borrow()[range.start as usize..range.end as usize]))
    }

    async fn write(&self, extents: Vec<Extent>, _: Durability) -> Result<()> {
        for Extent { offset, data } in extents {
            self.0.borrow_mut()[offset as usize..][..data.len()].copy_from_slice(&data);
        }
        Ok(())
    }

    async fn flush(&self) -> Result<()> {
        Ok(())
    }
}

fn main() -> Result<()> {
    let socket = std::env::args_os().nth(1).unwrap_or("memory.sock".into());
    rados_nbd::serve(Memory(vec![0; 64 << 20].into()), socket)
}
