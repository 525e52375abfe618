//! How connections end, and how they share memory.

use std::cell::Cell;
use std::future::pending;
use std::io::Write;
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::task::{LocalSet, spawn_local};
use tokio::time::{Instant, sleep, timeout};

use super::*;
use crate::disk::{Disk, Durability, Extent, Geometry, total_bytes};
use crate::nbd::protocol::Session;
use crate::support::error::{Result, bail};
use crate::support::limits::{
    CONNECTION_REQUESTS_MAX, MIB, PAYLOAD_BYTES_MAX as LARGEST, PIECE_BYTES_MIN, PRIVATE_BYTES_MAX, SERVER_BYTES_MAX,
    STALL_TIME_MAX,
};

const READ: u8 = 0;
const WRITE: u8 = 1;
const FLUSH: u8 = 3;
/// A read of this length takes no time.
const CACHED: u32 = PRIVATE_BYTES_MAX as u32 / 2;

fn request(kind: u8, length: u32) -> Vec<u8> {
    [&[0x25, 0x60, 0x95, 0x13, 0, 0, 0, kind][..], &[0; 16], &length.to_be_bytes()].concat()
}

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
    let (flush, disc) = (request(FLUSH, 0), request(2, 0));
    for (last, expected) in
        [(&disc[..], CloseReason::Disconnected), (&flush, CloseReason::Broken), (&disc[..9], CloseReason::Broken)]
    {
        let (mut client, server) = UnixStream::pair().unwrap();
        client.write_all(&[&flush.repeat(3 * CONNECTION_REQUESTS_MAX), last].concat()).unwrap();
        client.shutdown(std::net::Shutdown::Both).unwrap();
        server.set_nonblocking(true).unwrap();
        let (socket, disk, budget) = (Socket::new(server).unwrap(), Flushes::default(), Budget::default());
        let close_reason =
            transmit(socket, BytesMut::new(), Session::default(), &disk, &budget, pending(), &|| false).await;
        assert_eq!((close_reason, disk.0.get()), (expected, CONNECTION_REQUESTS_MAX));
    }
}

/// Reads as zeros, and takes a second over each request. It notes the most bytes that it has had in flight.
#[derive(Default)]
struct Slow {
    in_flight: Cell<u64>,
    peak: Cell<u64>,
    /// Whatever touches this byte fails.
    bad: Cell<Option<u64>>,
}

impl Slow {
    fn check(&self, range: &Range<u64>) -> Result<()> {
        if self.bad.get().is_some_and(|bad| range.contains(&bad)) {
            bail!(NoSpace, "bad");
        }
        Ok(())
    }

    async fn work(&self, bytes: u64) {
        self.in_flight.update(|sum| sum + bytes);
        self.peak.update(|peak| peak.max(self.in_flight.get()));
        sleep(Duration::from_secs(1)).await;
        self.in_flight.update(|sum| sum - bytes);
    }
}

#[async_trait::async_trait(?Send)]
impl Disk for Slow {
    fn geometry(&self) -> Geometry {
        Geometry::new(LARGEST.into())
    }

    async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        self.check(&range)?;
        if range.end != u64::from(CACHED) {
            self.work(range.end - range.start).await;
        }
        Ok(vec![0; (range.end - range.start) as usize].into())
    }

    async fn write(&self, extents: Vec<Extent>, _: Durability) -> Result<()> {
        self.check(&extents[0].range())?;
        self.work(total_bytes(&extents)).await;
        Ok(())
    }

    async fn flush(&self) -> Result<()> {
        self.work(0).await;
        Ok(())
    }
}

/// Connections that share a budget.
struct TestServer {
    disk: Slow,
    budget: Budget,
}

impl TestServer {
    fn connect(self: &Rc<Self>) -> DuplexStream {
        let ((client, socket), server) = (duplex(MIB as usize), self.clone());
        spawn_local(async move {
            let TestServer { disk, budget } = &*server;
            transmit(socket, BytesMut::new(), Session::default(), disk, budget, pending(), &|| false).await
        });
        client
    }

    fn test(body: impl AsyncFnOnce(&Rc<Self>)) {
        Self::with(Budget::default(), body);
    }

    fn with(budget: Budget, body: impl AsyncFnOnce(&Rc<Self>)) {
        let server = Rc::new(Self { disk: Slow::default(), budget });
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        LocalSet::new().block_on(&runtime, async { timeout(Duration::from_secs(900), body(&server)).await.unwrap() });
    }
}

/// Makes one request, and gives the time that it took.
async fn time_request(client: &mut DuplexStream, kind: u8, length: u32) -> Duration {
    let (began, (sent, received)) = (Instant::now(), if kind == WRITE { (length, 0) } else { (0, length) });
    client.write_all(&request(kind, length)).await.unwrap();
    client.write_all(&vec![0; sent as usize]).await.unwrap();
    assert_eq!(client.read_u64().await.unwrap(), 0x6744_6698 << 32);
    client.read_exact(&mut vec![0; 8 + received as usize]).await.unwrap();
    began.elapsed()
}

#[test]
fn large_requests_take_turns_and_small_ones_pass_them() {
    TestServer::test(async |server| {
        let large =
            (0..24).map(async |number| time_request(&mut server.connect(), [READ, WRITE][number % 2], LARGEST).await);
        let small = async {
            sleep(Duration::from_millis(1500)).await;
            let (mut client, began) = (server.connect(), Instant::now());
            client.write_all(&request(READ, CACHED).repeat(3)).await.unwrap();
            client.read_exact(&mut vec![0; 3 * (16 + CACHED as usize)]).await.unwrap();
            began.elapsed() + time_request(&mut client, READ, PRIVATE_BYTES_MAX as u32).await
        };
        let (large, small) = tokio::join!(join_all(large), small);
        assert!(large.iter().map(Duration::as_secs).eq(1..=24));
        assert_eq!((small.as_secs(), server.disk.peak.get()), (1, u64::from(LARGEST) + PRIVATE_BYTES_MAX));
    });
}

#[test]
fn a_stalled_client_is_dropped_only_if_it_holds_up_another() {
    for (kind, taken) in [(READ, 0), (READ, LARGEST as usize - MIB as usize - 100), (WRITE, 0)] {
        TestServer::test(async |server| {
            let (mut stalled, mut other) = (server.connect(), server.connect());
            stalled.write_all(&request(kind, LARGEST)).await.unwrap();
            stalled.read_exact(&mut vec![0; taken]).await.unwrap();
            sleep(10 * STALL_TIME_MAX).await;
            assert_eq!(time_request(&mut other, WRITE, SERVER_BYTES_MAX as u32).await.as_secs(), 1);
            let waited = time_request(&mut other, WRITE, LARGEST).await;
            assert!((STALL_TIME_MAX..3 * STALL_TIME_MAX).contains(&waited), "{waited:?}");
            assert!(stalled.read_to_end(&mut Vec::new()).await.unwrap() < LARGEST as usize - taken);
        });
    }
}

#[test]
fn a_slow_client_is_waited_for_and_one_that_holds_up_only_itself_stays() {
    TestServer::test(async |server| {
        let (mut slow, mut other) = (server.connect(), server.connect());
        slow.write_all(&request(WRITE, LARGEST)).await.unwrap();
        other.write_all(&request(READ, LARGEST / 8)).await.unwrap();
        let drip = async {
            for _ in 0..8 {
                sleep(STALL_TIME_MAX - Duration::from_secs(1)).await;
                slow.write_all(&vec![0; LARGEST as usize / 8]).await.unwrap();
            }
            slow.read_u64().await.unwrap()
        };
        let blocking = async {
            let began = Instant::now();
            other.write_all(&[request(WRITE, LARGEST), vec![0; LARGEST as usize]].concat()).await.unwrap();
            other.read_exact(&mut vec![0; 32 + LARGEST as usize / 8]).await.unwrap();
            began.elapsed()
        };
        let (reply, waited) = tokio::join!(drip, blocking);
        assert!(reply == 0x6744_6698 << 32 && waited > 7 * STALL_TIME_MAX);
    });
}

#[test]
fn beside_a_small_cache_a_request_larger_than_the_pool_runs_alone() {
    TestServer::with(Budget::new(MIB, |_| None).for_kernel(), async |server| {
        // This client reads nothing until it has sent all.
        let (mut eager, small) = (server.connect(), 2 * MIB as u32);
        let all = [request(READ, small), request(WRITE, LARGEST), vec![0; LARGEST as usize]].concat();
        eager.write_all(&all).await.unwrap();
        eager.read_exact(&mut vec![0; 32 + small as usize]).await.unwrap();
        assert_eq!(server.disk.peak.take(), u64::from(LARGEST));
        join_all(
            (0..60)
                .map(async |number| time_request(&mut server.connect(), [READ, WRITE][number % 2], MIB as u32).await),
        )
        .await;
        assert_eq!(server.disk.peak.take(), 2 * MIB);
        join_all(
            [MIB as u32, LARGEST, MIB as u32]
                .map(async |length| time_request(&mut server.connect(), READ, length).await),
        )
        .await;
        assert_eq!(server.disk.peak.take(), u64::from(LARGEST));
    });
}

#[test]
fn a_request_in_pieces_has_one_reply_and_fails_if_any_piece_does() {
    TestServer::with(Budget::new(MIB, |_| None), async |server| {
        let mut client = server.connect();
        let error = async |client: &mut DuplexStream| {
            assert_eq!(client.read_u32().await.unwrap(), 0x6744_6698);
            (client.read_u32().await.unwrap(), client.read_u64().await.unwrap()).0
        };
        client.write_all(&[request(FLUSH, 0), request(READ, LARGEST), request(FLUSH, 0)].concat()).await.unwrap();
        assert_eq!((error(&mut client).await, error(&mut client).await), (0, 0));
        let mut data = vec![1; LARGEST as usize];
        client.read_exact(&mut data).await.unwrap();
        assert_eq!((data == vec![0; data.len()], error(&mut client).await), (true, 0));
        assert_eq!(time_request(&mut client, WRITE, LARGEST).await.as_secs(), u64::from(LARGEST) / PIECE_BYTES_MIN);
        assert_eq!(server.disk.peak.get(), PIECE_BYTES_MIN);

        for bad in [u64::from(LARGEST) - 1, PIECE_BYTES_MIN, 0] {
            server.disk.bad.set(Some(bad));
            client.write_all(&[&request(WRITE, LARGEST)[..], &data].concat()).await.unwrap();
            assert_eq!(error(&mut client).await, 28);
        }
        client.write_all(&request(READ, LARGEST)).await.unwrap();
        assert_eq!(error(&mut client).await, 28);
        server.disk.bad.set(Some(PIECE_BYTES_MIN));
        client.write_all(&[request(READ, LARGEST), request(FLUSH, 0)].concat()).await.unwrap();
        assert_eq!(client.read_to_end(&mut Vec::new()).await.unwrap() as u64, 16 + PIECE_BYTES_MIN);
    });
}
