//! What a request costs inside this process, with no store: `cargo bench --features internals`.

use std::hint::black_box;
use std::ops::Range;
use std::rc::Rc;
use std::time::Instant;

use async_trait::async_trait;
use bytes::{Bytes, BytesMut};
use criterion::{Criterion, Throughput};
use rados_nbd::internals::*;
use tokio::task::{LocalSet, spawn_local};

const SIZE: u64 = 1 << 40;
/// An area that the cache can hold.
const HOT: u64 = 64 << 20;
const OBJECT: u64 = 4 << 20;
const PAGE: u64 = 4096;

/// A disk that takes no time, so that only the cache is measured.
struct Zeros;

#[async_trait(?Send)]
impl Disk for Zeros {
    fn geometry(&self) -> Geometry {
        Geometry::new(SIZE)
    }

    async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        Ok(vec![0; (range.end - range.start) as usize].into())
    }

    async fn write(&self, _: Vec<Extent>, _: Durability) -> Result<()> {
        Ok(())
    }

    async fn flush(&self) -> Result<()> {
        Ok(())
    }
}

fn page_at(offset: u64) -> Extent {
    Extent { offset, data: Bytes::from_static(&[1; PAGE as usize]) }
}

fn random_page(area: u64) -> Range<u64> {
    let offset = fastrand::u64(..area / PAGE) * PAGE;
    offset..offset + PAGE
}

fn codec(criterion: &mut Criterion) {
    const DEPTH: u64 = 32;
    let mut wire = BytesMut::new();
    (0..DEPTH).for_each(|cookie| Query::Write(page_at(cookie * PAGE)).encode(cookie, &mut wire));
    let (mut decoder, mut group) = (Decoder::new(Session::default()), criterion.benchmark_group("codec"));
    group.throughput(Throughput::Elements(DEPTH)).bench_function("decode-4k-writes", |bencher| {
        let decode_all = |input: &mut BytesMut| {
            while let Ok(Some(frame)) = decoder.decode(input, Export { size: SIZE, read_only: false }) {
                black_box(frame);
            }
        };
        bencher.iter_batched_ref(|| wire.clone(), decode_all, criterion::BatchSize::LargeInput);
    });
    group.bench_function("encode-4k-replies", |bencher| {
        bencher.iter(|| {
            wire.clear();
            for cookie in 0..DEPTH {
                let reply = Reply::Data { offset: 0, data: page_at(0).data, rest: 0 };
                reply.encode(ReplyTo { cookie, offset: 0 }, Session::default(), &mut wire, |_, data| {
                    drop(black_box(data))
                });
            }
        });
    });
}

fn stripe(criterion: &mut Criterion) {
    let layout = Layout::new(22, Some((64 << 10, 8))).expect("a valid layout");
    criterion.bench_function("layout/1m-striped", |bencher| {
        bencher.iter(|| layout.objects(black_box(&(12345..12345 + (1 << 20)))).map(black_box).count());
    });
}

/// A cache of the default size, and a client of a server over it.
struct Rig {
    cache: Rc<Cache>,
    client: Rc<Client>,
}

impl Rig {
    async fn start() -> Result<Self> {
        let tuning = Tuning::default();
        let cache = Cache::start(Rc::new(Zeros), EventSender::alone(), tuning, Slots::anonymous(tuning.bytes)?);
        let ((servers, clients), client) = (pair()?, Rc::new(Client::default()));
        let (served, asking) = (cache.clone(), client.clone());
        spawn_local(async move { serve(servers, &*served).await });
        spawn_local(async move { asking.converse(clients).await });
        Ok(Self { cache, client })
    }
}

fn time(criterion: &mut Criterion, name: &str, request: impl AsyncFn(&Rig) -> Result<()>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
    let tasks = LocalSet::new();
    let rig = tasks.block_on(&runtime, Rig::start()).expect("a cache");
    criterion.bench_function(name, |bencher| {
        bencher.iter_custom(|count| {
            let start = Instant::now();
            tasks.block_on(&runtime, async {
                for _ in 0..count {
                    request(&rig).await.expect("this disk cannot fail");
                }
            });
            start.elapsed()
        });
    });
}

async fn write_within(rig: &Rig, area: u64) -> Result<()> {
    rig.cache.write(vec![page_at(random_page(area).start)], Durability::OnFlush).await
}

fn main() {
    fastrand::seed(1);
    let criterion = &mut Criterion::default().configure_from_args();
    codec(criterion);
    stripe(criterion);
    time(criterion, "cache/4k-read-hit", async |rig| rig.cache.read(random_page(HOT)).await.map(drop));
    time(criterion, "cache/4k-read-miss", async |rig| rig.cache.read(random_page(SIZE)).await.map(drop));
    // Each write is also picked, sealed and committed, in a batch of many pages or of one.
    time(criterion, "write-back/4k-among-512-objects", async |rig| write_within(rig, 512 * OBJECT).await);
    time(criterion, "write-back/4k-anywhere", async |rig| write_within(rig, SIZE).await);
    time(criterion, "socket/4k-read-round-trip", async |rig| rig.client.call(Query::Read(random_page(HOT))).await);
    criterion.final_summary();
}
