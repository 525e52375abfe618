//! The cache over a disk that delays, reorders and fails operations, on a virtual clock.

mod log;
mod memory;
mod model;
mod reads;
mod write_failures;
mod writes;

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::task::LocalSet;
use tokio::time::{Instant, sleep, timeout};

use super::*;
use crate::disk::{Event, EventSender, WriteAheadLog, is_grouped, relative, split};
use crate::support::error::bail;

const SIZE: u64 = 3 * MIB + 700;
const SPAN: u64 = 64 << 10;
/// About as much as may be dirty in the cache of these tests.
const BURST_BYTES: u64 = 3 * MIB / 8;
/// Too little to fill a batch or the cache.
const REWRITE_BYTES: u64 = SPAN / 2;

struct FaultyDisk {
    data: RefCell<Vec<u8>>,
    /// What `data` was at the last flush.
    stable: RefCell<Vec<u8>>,
    random: RefCell<fastrand::Rng>,
    /// Changes fail with this kind while it is set.
    fault: Cell<Option<Kind>>,
    /// Writes wait while this is set, and clears do not.
    full: Cell<bool>,
    current: Cell<bool>,
    changing: RefCell<Vec<Range<u64>>>,
    reads: Cell<usize>,
    /// How many extents each write had.
    writes: RefCell<Vec<usize>>,
    grouped_writes: Cell<usize>,
    /// Once this is set it has a log, whose positions count bytes.
    log_end: Cell<Option<u64>>,
    oldest_dirty: Cell<Option<u64>>,
}

impl FaultyDisk {
    async fn delay(&self) {
        let millis = self.random.borrow_mut().u64(1..8);
        sleep(Duration::from_millis(millis)).await;
    }

    async fn change(&self, extents: Vec<Extent>) -> Result<()> {
        for range in extents.iter().map(Extent::range) {
            assert!(
                self.changing.borrow().iter().all(|other| overlap(other, &range).is_none()),
                "overlap at {range:?}"
            );
            self.changing.borrow_mut().push(range);
        }
        self.delay().await;
        let fault = self.fault.get();
        for extent in extents.iter().filter(|_| fault.is_none()) {
            self.data.borrow_mut()[relative(&extent.range(), 0)].copy_from_slice(&extent.data);
        }
        self.delay().await;
        self.changing.borrow_mut().retain(|range| extents.iter().all(|extent| extent.range() != *range));
        fault.map_or(Ok(()), |kind| Err(Error::new(kind, "injected")))
    }
}

#[async_trait(?Send)]
impl Disk for FaultyDisk {
    fn geometry(&self) -> Geometry {
        Geometry { size: SIZE, read_only: false, batch_bytes: SPAN }
    }

    fn has_lease(&self) -> bool {
        self.current.get()
    }

    async fn wait_for_lease(&self) -> Result<()> {
        while !self.current.get() {
            self.delay().await;
        }
        Ok(())
    }

    async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        self.reads.set(self.reads.get() + 1);
        self.delay().await;
        let data = Bytes::copy_from_slice(&self.data.borrow()[relative(&range, 0)]);
        for _ in 0..4 {
            self.delay().await;
        }
        Ok(data)
    }

    async fn write(&self, extents: Vec<Extent>, durability: Durability) -> Result<()> {
        self.writes.borrow_mut().push(extents.len());
        self.grouped_writes.update(|count| count + usize::from(is_grouped()));
        while self.full.get() && extents[0].data[0] != 0 {
            self.delay().await;
        }
        self.change(extents).await?;
        if durability == Durability::Now { self.flush().await } else { Ok(()) }
    }

    async fn clear(&self, range: Range<u64>, _: Clear, durability: Durability) -> Result<()> {
        let data = vec![0; (range.end - range.start) as usize].into();
        self.write(vec![Extent { offset: range.start, data }], durability).await
    }

    async fn flush(&self) -> Result<()> {
        self.stable.borrow_mut().copy_from_slice(&self.data.borrow());
        Ok(())
    }

    async fn allocation(&self, range: Range<u64>) -> Result<Vec<Run>> {
        let is_zero =
            |part: &Range<u64>| self.data.borrow()[relative(part, 0)] == [0; 4096][relative(part, part.start)];
        let runs = split(&range, 4096).map(|(_, part)| Run { length: part.end - part.start, hole: is_zero(&part) });
        let runs = runs.collect();
        self.delay().await;
        Ok(runs)
    }

    async fn wait_until_writable(&self) -> Result<()> {
        self.delay().await;
        match self.fault.get() {
            Some(Kind::ReadOnly) => bail!(ReadOnly, "injected"),
            _ => Ok(()),
        }
    }

    fn write_ahead_log(&self) -> Option<&dyn WriteAheadLog> {
        self.log_end.get().map(|_| self as _)
    }
}

#[async_trait(?Send)]
impl WriteAheadLog for FaultyDisk {
    fn has_room(&self) -> bool {
        true
    }

    async fn wait_for_room(&self) -> Result<()> {
        Ok(())
    }

    fn append(&self, extent: &Extent) -> Range<u64> {
        let start = self.log_end.get().unwrap();
        let end = start + extent.data.len() as u64;
        self.log_end.set(Some(end));
        start..end
    }

    async fn commit(&self) -> Result<()> {
        Ok(())
    }

    fn send_now(&self) {}

    async fn write_back(&self, extents: Vec<Extent>, _: u64) -> Result<()> {
        self.write(extents, Durability::OnFlush).await
    }

    fn set_oldest_dirty(&self, position: Option<u64>) {
        self.oldest_dirty.set(position);
    }
}

struct CacheRig {
    cache: Rc<Cache>,
    disk: Rc<FaultyDisk>,
    sender: EventSender,
    file: std::fs::File,
}

impl CacheRig {
    async fn write(&self, offset: u64, byte: u8, length: usize) -> Result<()> {
        self.cache.write(vec![Extent { offset, data: vec![byte; length].into() }], Durability::OnFlush).await
    }

    /// In writes that are small enough to be cached.
    async fn burst(&self, length: u64) {
        for offset in (0..length).step_by(SPAN as usize / 2) {
            self.write(offset, 1, SPAN as usize / 2).await.unwrap();
        }
    }

    /// Writes the same few pages until the log has this length. That takes no time, so no batch is due for its age.
    async fn fill_log(&self, end: u64) {
        let extent = Extent { offset: 0, data: vec![1; REWRITE_BYTES as usize].into() };
        while self.disk.log_end.get() < Some(end) {
            self.cache.write(vec![extent.clone()], Durability::OnFlush).await.unwrap();
        }
    }

    fn stable(&self, offset: usize) -> u8 {
        self.disk.stable.borrow()[offset]
    }

    fn dirty_bytes(&self) -> u64 {
        DirtyFileReader::open(self.file.try_clone().unwrap()).unwrap().bytes()
    }
}

fn run(seed: u64, mode: Mode, sharing: Sharing, test: impl AsyncFnOnce(&CacheRig)) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    LocalSet::new().block_on(&runtime, async {
        let disk = Rc::new(FaultyDisk {
            data: vec![0; SIZE as usize].into(),
            stable: vec![0; SIZE as usize].into(),
            random: fastrand::Rng::with_seed(seed).into(),
            fault: Cell::new(None),
            full: Cell::new(false),
            current: Cell::new(true),
            changing: RefCell::default(),
            reads: Cell::new(0),
            writes: RefCell::default(),
            grouped_writes: Cell::new(0),
            log_end: Cell::new(None),
            oldest_dirty: Cell::new(None),
        });
        let (sender, events) = EventSender::channel();
        let file = tempfile::tempfile().unwrap();
        let slots = Slots::in_file(file.try_clone().unwrap(), MIB).unwrap();
        let cache = Cache::start(disk.clone(), events, Tuning { mode, bytes: MIB, ..Tuning::default() }, slots);
        sender.send(Event::Sharing(sharing)).await.unwrap();
        sender.send(Event::Resume).await.unwrap();
        let rig = CacheRig { cache, disk, sender, file };
        timeout(Duration::from_secs(3600), test(&rig)).await.unwrap_or_else(|_| panic!("seed {seed} hangs"));
    });
}

fn run_alone(test: impl AsyncFnOnce(&CacheRig)) {
    run(0, Mode::Auto, Sharing::Exclusive, test);
}
