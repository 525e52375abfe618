//! What a request costs inside this process, with no socket and no store: `cargo bench --features internals`.

use std::hint::black_box;
use std::ops::Range;
use std::rc::Rc;
use std::time::Instant;

use async_trait::async_trait;
use bytes::{BufMut, Bytes, BytesMut};
use criterion::{Criterion, Throughput};
use rados_nbd::internals::*;
use tokio::task::LocalSet;

const SIZE: u64 = 64 << 20;
const PAGE: u64 = 4096;

/// A disk that takes no time, so that only the cache is measured.
struct Zeros;

#[async_trait(?Send)]
impl Disk for Zeros {
    fn geometry(&self) -> Geometry {
        Geometry { size: SIZE, read_only: false, batch_bytes: 4 << 20 }
    }

    async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        Ok(vec![0; (range.end - range.start) as usize].into())
    }

    async fn write(&self, _: Vec<Extent>, _: Durability) -> Result<()> {
        Ok(())
    }

    async fn clear(&self, _: Range<u64>, _: Clear, _: Durability) -> Result<()> {
        Ok(())
    }

    async fn flush(&self) -> Result<()> {
        Ok(())
    }

    async fn allocation(&self, range: Range<u64>) -> Result<Vec<Run>> {
        Ok(vec![Run { length: range.end - range.start, hole: true }])
    }
}

fn decode(criterion: &mut Criterion) {
    const DEPTH: u64 = 32;
    let mut wire = BytesMut::new();
    for cookie in 0..DEPTH {
        wire.put_slice(&[0x25, 0x60, 0x95, 0x13, 0, 0, 0, 1]);
        wire.put_u64(cookie);
        wire.put_u64(cookie * PAGE);
        wire.put_u32(PAGE as u32);
        wire.put_bytes(1, PAGE as usize);
    }
    let mut decoder = Decoder::new(Session::default());
    criterion.benchmark_group("protocol").throughput(Throughput::Elements(DEPTH)).bench_function(
        "4k-writes",
        |bencher| {
            let decode_all = |input: &mut BytesMut| {
                while let Ok(Some(frame)) = decoder.decode(input, Export { size: SIZE, read_only: false }) {
                    black_box(frame);
                }
            };
            bencher.iter_batched_ref(|| wire.clone(), decode_all, criterion::BatchSize::LargeInput);
        },
    );
}

fn stripe(criterion: &mut Criterion) {
    let layout = Layout::new(22, Some((64 << 10, 8))).expect("a valid layout");
    criterion.bench_function("layout/1m-striped", |bencher| {
        bencher.iter(|| layout.objects(black_box(&(12345..12345 + (1 << 20)))).map(black_box).count());
    });
}

/// Times `request` at random pages of a cache that is larger than the disk.
fn cached(criterion: &mut Criterion, name: &str, request: impl AsyncFn(&Cache, u64) -> Result<()>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().expect("a runtime");
    let (tasks, (upstream, events)) = (LocalSet::new(), Upstream::channel());
    let cache = tasks.block_on(&runtime, async {
        let cache = Cache::start(
            Rc::new(Zeros),
            events,
            Tuning { bytes: 2 * SIZE, ..Tuning::default() },
            Slots::anonymous(2 * SIZE)?,
        );
        upstream.send(Event::Sharing(Sharing::Exclusive)).await?;
        upstream.send(Event::Resume).await.map(|()| cache)
    });
    let (cache, mut random) = (cache.expect("a cache"), fastrand::Rng::with_seed(1));
    criterion.bench_function(name, |bencher| {
        bencher.iter_custom(|count| {
            let start = Instant::now();
            tasks.block_on(&runtime, async {
                for _ in 0..count {
                    request(&cache, random.u64(..SIZE / PAGE) * PAGE).await.expect("this disk cannot fail");
                }
            });
            start.elapsed()
        });
    });
}

fn main() {
    let criterion = &mut Criterion::default().configure_from_args();
    decode(criterion);
    stripe(criterion);
    cached(criterion, "cache/4k-read-hit", async |cache, offset| cache.read(offset..offset + PAGE).await.map(drop));
    let data = Bytes::from(vec![1; PAGE as usize]);
    cached(criterion, "cache/4k-write-and-write-back", async |cache, offset| {
        cache.write(vec![Extent { offset, data: data.clone() }], Durability::OnFlush).await
    });
    criterion.final_summary();
}
