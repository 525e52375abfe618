//! How a connection ends when its client has closed the socket with requests unanswered.

use std::cell::Cell;
use std::future::pending;
use std::io::Write;
use std::ops::Range;
use std::os::unix::net::UnixStream;

use bytes::{Bytes, BytesMut};

use super::*;
use crate::disk::{Disk, Durability, Extent, Geometry};
use crate::limits::CONNECTION_REQUESTS_MAX;
use crate::protocol::Session;

#[derive(Default)]
struct Flushes(Cell<usize>);

#[async_trait::async_trait(?Send)]
impl Disk for Flushes {
    fn geometry(&self) -> Geometry {
        Geometry::new(512)
    }

    async fn read(&self, _: Range<u64>) -> Result<Bytes> {
        unreachable!()
    }

    async fn write(&self, _: Vec<Extent>, _: Durability) -> Result<()> {
        unreachable!()
    }

    async fn flush(&self) -> Result<()> {
        self.0.update(|count| count + 1);
        Ok(())
    }
}

#[tokio::test]
async fn disc_is_found_behind_requests_that_can_no_longer_be_answered() {
    let request = |kind: u8| [&[0x25, 0x60, 0x95, 0x13, 0, 0, 0, kind][..], &[0; 20]].concat();
    let (flush, disc) = (request(3), request(2));
    for (last, expected) in [(&disc[..], Parting::Goodbye), (&flush, Parting::Broken), (&disc[..9], Parting::Broken)] {
        let (mut client, server) = UnixStream::pair().unwrap();
        client.write_all(&[&flush.repeat(3 * CONNECTION_REQUESTS_MAX), last].concat()).unwrap();
        client.shutdown(std::net::Shutdown::Both).unwrap();
        server.set_nonblocking(true).unwrap();
        let (socket, disk, budget) = (Socket::new(server).unwrap(), Flushes::default(), Budget::default());
        let parting = transmit(socket, BytesMut::new(), Session::default(), &disk, &budget, pending(), &|| false).await;
        assert_eq!((parting, disk.0.get()), (expected, CONNECTION_REQUESTS_MAX));
    }
}
