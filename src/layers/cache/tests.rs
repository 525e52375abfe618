//! The cache over a disk that delays, reorders and fails operations, on a virtual clock.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::task::LocalSet;
use tokio::time::{Instant, sleep, timeout};

use super::*;
use crate::disk::{Event, EventSender, WriteAheadLog, relative, split};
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

/// One client of several. It owns `region`, whose ends share pages and sectors with its neighbours' regions.
async fn client(rig: &CacheRig, seed: u64, region: Range<u64>) {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut model = vec![0u8; (region.end - region.start) as usize];
    let mut next = region.start;
    for step in 0..150 {
        let unit = random.choice([1, 512, 512, 4096, 4096]).unwrap();
        let near = [region.start, next, next, random.u64(region.clone())][random.usize(..4)];
        let start = (near + random.u64(0..2) * random.u64(0..9000)).next_multiple_of(unit).min(region.end - 1);
        let longest = random.choice([600, 9000, 9000, 200_000]).unwrap();
        let range = start..(start + random.u64(1..longest)).next_multiple_of(unit).min(region.end);
        next = range.end;
        let within = relative(&range, region.start);
        let durability = if random.u8(..8) == 0 { Durability::Now } else { Durability::OnFlush };
        let is_stable = |range: &Range<u64>, model: &[u8]| {
            rig.disk.stable.borrow()[relative(range, 0)] == model[relative(range, region.start)]
        };
        let what = format!("seed {seed}, step {step}, {range:?}");
        match random.u8(..20) {
            kind @ 0..9 => {
                model[within.clone()].fill(if kind < 7 { random.u8(1..) } else { 0 });
                let extent = Extent { offset: start, data: Bytes::copy_from_slice(&model[within]) };
                match kind {
                    0..7 => rig.cache.write(vec![extent], durability).await.unwrap(),
                    _ => rig.cache.clear(range.clone(), Clear::Zero, durability).await.unwrap(),
                }
                assert!(durability == Durability::OnFlush || is_stable(&range, &model), "{what}");
            }
            9..16 => assert!(rig.cache.read(range).await.unwrap() == model[within], "{what}"),
            16 => {
                rig.cache.flush().await.unwrap();
                assert!(is_stable(&region, &model), "{what}");
            }
            17 => {
                let mut rest = &model[within];
                for run in rig.cache.allocation(range).await.unwrap() {
                    let described = rest.split_off(..run.length as usize).unwrap();
                    assert!(!run.hole || described.iter().all(|byte| *byte == 0), "{what}");
                }
                assert!(rest.is_empty(), "{what}");
            }
            // Nobody waits for this one, so later writes are committed while it is in flight.
            18 => drop(spawn_local({
                let cache = rig.cache.clone();
                async move { cache.read(range).await.unwrap() }
            })),
            _ => sleep(Duration::from_millis(random.u64(..700))).await,
        }
    }
    assert!(rig.cache.read(region).await.unwrap() == model, "seed {seed}");
}

#[test]
fn concurrent_clients_match_a_byte_model() {
    let policies = [
        (Mode::Auto, Sharing::Exclusive),
        (Mode::Auto, Sharing::Exclusive),
        (Mode::Auto, Sharing::Unwatched),
        (Mode::Writethrough, Sharing::Exclusive),
        (Mode::None, Sharing::Exclusive),
    ];
    for (seed, (mode, sharing)) in (0..60).zip(policies.into_iter().cycle()) {
        run(seed, mode, sharing, async |rig| {
            let edges = [0, 30_000, 70_000, MIB + 100, 2 * MIB + 512, SIZE];
            // Every other cache has a share that keeps changing.
            let (cache, mut random) = (rig.cache.clone(), fastrand::Rng::with_seed(seed));
            spawn_local(async move {
                while seed % 2 == 1 && !cache.state().closed {
                    cache.set_limit(random.u64(MIB / 8..2 * MIB));
                    sleep(Duration::from_millis(random.u64(1..200))).await;
                }
            });
            join_all(edges.windows(2).map(|edge| client(rig, seed * SIZE + edge[0], edge[0]..edge[1]))).await;
            rig.cache.close().await.unwrap();
            assert_eq!(rig.dirty_bytes(), 0);
        });
    }
}

#[test]
fn a_limit_frees_memory_and_loses_no_write() {
    run_alone(async |rig| {
        for page in (0..200).rev() {
            rig.cache.read(MIB + page * 8192..MIB + page * 8192 + 4096).await.unwrap();
        }
        rig.disk.full.set(true);
        rig.burst(BURST_BYTES).await;
        rig.cache.set_limit(MIB / 4);
        let status = rig.cache.status();
        assert_eq!((status.size_bytes, status.clean_bytes, status.dirty_bytes), (MIB / 4, 0, BURST_BYTES));
        assert!(rig.cache.used_bytes() > BURST_BYTES);

        rig.disk.full.set(false);
        rig.cache.flush().await.unwrap();
        rig.cache.set_limit(MIB / 4);
        assert!(rig.cache.used_bytes() <= MIB / 4 && rig.file.metadata().unwrap().blocks() * 512 <= MIB / 8);
        assert_eq!(rig.stable(BURST_BYTES as usize - 1), 1);
        rig.cache.set_limit(u64::MAX);
        assert_eq!(rig.cache.limit(), MIB);
    });
}

#[test]
fn scattered_writes_to_one_object_leave_together_within_a_second() {
    run_alone(async |rig| {
        for page in [6, 0, 2, 4, 3] {
            rig.write(page * 4096, 1, 4096).await.unwrap();
        }
        assert_eq!(rig.dirty_bytes(), 5 * 4096);
        sleep(Duration::from_millis(1002)).await;
        assert_eq!(*rig.disk.writes.borrow(), [3]);
    });
}

#[test]
fn a_batch_is_due_once_the_log_keeps_128_mib_for_it() {
    run_alone(async |rig| {
        let settle = || sleep(Duration::from_millis(50));
        rig.disk.log_end.set(Some(0));
        rig.write(SPAN, 2, REWRITE_BYTES as usize).await.unwrap();
        rig.fill_log(128 * MIB - REWRITE_BYTES).await;
        settle().await;
        assert_eq!((rig.disk.writes.borrow().len(), rig.disk.oldest_dirty.get()), (0, Some(0)));
        // The second batch is one write younger.
        for (batches, oldest_dirty) in [(1, Some(REWRITE_BYTES)), (2, None)] {
            rig.write(0, 1, REWRITE_BYTES as usize).await.unwrap();
            settle().await;
            assert_eq!((rig.disk.writes.borrow().len(), rig.disk.oldest_dirty.get()), (batches, oldest_dirty));
            assert_eq!(rig.disk.data.borrow()[SPAN as usize], 2);
        }
    });
}

#[test]
fn writes_wait_while_the_log_keeps_512_mib() {
    run_alone(async |rig| {
        rig.disk.log_end.set(Some(0));
        rig.disk.full.set(true);
        timeout(Duration::from_secs(1), rig.fill_log(512 * MIB)).await.unwrap();
        let free_space = async {
            sleep(Duration::from_secs(5)).await;
            rig.cache.flush().await.unwrap();
            assert_eq!((rig.disk.log_end.get(), rig.disk.oldest_dirty.get()), (Some(512 * MIB), Some(0)));
            rig.disk.full.set(false);
            Ok(())
        };
        tokio::try_join!(rig.write(SPAN, 2, 512), free_space).unwrap();
        assert!(rig.disk.oldest_dirty.get() >= Some(128 * MIB));
    });
}

#[test]
fn a_steady_writer_does_not_starve_a_flush() {
    run_alone(async |rig| {
        let writer = async {
            loop {
                rig.write(0, 1, 4096).await.unwrap();
                sleep(Duration::from_millis(1)).await;
            }
        };
        let flushes = async {
            for _ in 0..20 {
                timeout(Duration::from_millis(50), rig.cache.flush()).await.unwrap().unwrap();
            }
        };
        tokio::select! { biased; _ = writer => {} () = flushes => {} }
        assert_eq!(rig.stable(0), 1);
    });
}

#[test]
fn the_writes_of_a_client_that_flushes_each_do_not_wait_for_the_flush() {
    run_alone(async |rig| {
        for round in 0..6 {
            rig.write(0, round + 1, 4096).await.unwrap();
            sleep(Duration::from_millis(50)).await;
            assert_eq!(rig.dirty_bytes() == 0, round >= 4);
            rig.cache.flush().await.unwrap();
            assert_eq!(rig.stable(0), round + 1);
        }
    });
}

#[test]
fn flushes_that_wait_together_each_end_with_their_own_writes() {
    run_alone(async |rig| {
        let commit = async |span: u64| {
            sleep(Duration::from_millis(span)).await;
            rig.write(span * SPAN, 1, 4096).await.unwrap();
            timeout(Duration::from_millis(16), rig.cache.flush()).await.unwrap().unwrap();
            assert!((0..=span).all(|earlier| rig.stable((earlier * SPAN) as usize) == 1));
        };
        join_all((0..40).map(commit)).await;
    });
}

#[test]
fn written_pages_are_kept_only_for_a_client_that_reads() {
    run_alone(async |rig| {
        let is_kept = async |page: u64| {
            rig.write(page * 4096, 1, 4096).await.and(rig.cache.flush().await).unwrap();
            rig.cache.state().clean.contains(page)
        };
        for page in 0..300 {
            assert_eq!(is_kept(page).await, page < 256);
        }
        rig.cache.read(2 * MIB..2 * MIB + 512).await.unwrap();
        assert!(is_kept(300).await);
    });
}

#[test]
fn a_small_write_passes_a_large_one_that_is_paced() {
    run_alone(async |rig| {
        // The store seems to take 300 ms for a page.
        rig.cache.state().throttle.note_commit(1, true);
        sleep(Duration::from_millis(300)).await;
        rig.cache.state().throttle.note_commit(1, true);
        rig.disk.full.set(true);
        rig.burst(MIB / 4).await;
        let began = Instant::now();
        let wait = async |offset: u64, length: usize| rig.write(offset, 1, length).await.map(|()| began.elapsed());
        let (large, small) = tokio::try_join!(wait(MIB, 128 << 10), wait(2 * MIB, 4096)).unwrap();
        assert_eq!((large.as_millis(), small.as_millis()), (18, 0));
    });
}

#[test]
fn fua_waits_only_for_its_own_object() {
    run_alone(async |rig| {
        rig.write(0, 1, 4096).await.unwrap();
        rig.cache.write(vec![Extent { offset: SPAN, data: vec![2; 512].into() }], Durability::Now).await.unwrap();
        assert_eq!((rig.stable(SPAN as usize), rig.dirty_bytes()), (2, 4096));
    });
}

#[test]
fn a_failed_write_back_fails_flushes_and_stays_dirty() {
    run_alone(async |rig| {
        rig.disk.fault.set(Some(Kind::NoSpace));
        rig.write(0, 1, 8192).await.unwrap();
        for _ in 0..3 {
            assert_eq!(rig.cache.flush().await.unwrap_err().kind(), Kind::NoSpace);
        }
        rig.write(4096, 2, 512).await.unwrap();
        assert_eq!(rig.write(MIB, 3, 2 * MIB as usize).await.unwrap_err().kind(), Kind::NoSpace);
        assert_eq!(rig.cache.read(4095..4097).await.unwrap(), [1, 2][..]);
        rig.disk.fault.set(None);
        sleep(Duration::from_millis(100)).await;
        rig.cache.flush().await.unwrap();
        assert_eq!([0, 4096, 4608].map(|offset| rig.stable(offset)), [1, 2, 1]);
    });
}

#[test]
fn a_write_that_has_failed_is_never_sent_again() {
    use Durability::{Now, OnFlush};
    // The writes that are answered before it, and then the one that fails.
    for (mode, answered, durability, length) in [
        (Mode::None, 0, OnFlush, 4096),
        (Mode::Writethrough, 0, OnFlush, 512),
        (Mode::Auto, 0, Now, 4096),
        (Mode::Auto, 1, Now, 4096),
        (Mode::Auto, 11, OnFlush, 2 * SPAN),
        (Mode::Auto, 0, OnFlush, MIB),
    ] {
        run(0, mode, Sharing::Exclusive, async |rig| {
            rig.disk.fault.set(Some(Kind::TimedOut));
            rig.burst(answered * SPAN / 2).await;
            let failing = vec![Extent { offset: 8192, data: vec![2; length as usize].into() }];
            assert!(rig.cache.write(failing, durability).await.is_err(), "{mode:?} {length}");
            rig.disk.fault.set(None);
            sleep(Duration::from_secs(1)).await;
            rig.cache.flush().await.unwrap();
            assert!(!rig.disk.data.borrow().contains(&2), "{mode:?} {length}");
            assert_eq!(rig.cache.read(8192..8193).await.unwrap()[0], u8::from(answered > 0));
        });
    }
}

#[test]
fn a_write_that_waits_behind_a_refused_one_fails_and_is_dropped() {
    run_alone(async |rig| {
        rig.disk.fault.set(Some(Kind::NoSpace));
        rig.write(0, 1, 4096).await.unwrap();
        assert!(rig.cache.flush().await.is_err());
        assert!(rig.cache.write(vec![Extent { offset: 0, data: vec![2; 512].into() }], Durability::Now).await.is_err());
        rig.disk.fault.set(None);
        rig.cache.flush().await.unwrap();
        assert_eq!(rig.stable(0), 1);
    });
}

#[test]
fn only_answered_writes_are_left_to_recover() {
    run(0, Mode::Auto, Sharing::Watched, async |rig| {
        rig.disk.full.set(true);
        let looked = async {
            sleep(Duration::from_secs(1)).await;
            assert_eq!(rig.dirty_bytes(), 0);
            rig.disk.full.set(false);
            Ok(())
        };
        tokio::try_join!(rig.write(0, 1, 4096), looked).unwrap();
    });
}

#[test]
fn no_write_is_answered_while_the_lock_is_in_doubt() {
    run_alone(async |rig| {
        rig.disk.current.set(false);
        let confirmed = async {
            sleep(Duration::from_secs(5)).await;
            assert_eq!(rig.dirty_bytes(), 0);
            rig.disk.current.set(true);
            Ok(())
        };
        tokio::try_join!(rig.write(0, 1, 4096), confirmed).unwrap();
    });
}

#[test]
fn a_fence_is_for_good() {
    run_alone(async |rig| {
        rig.write(0, 1, 4096).await.unwrap();
        rig.disk.fault.set(Some(Kind::Fenced));
        assert!(rig.cache.flush().await.is_err());
        rig.disk.fault.set(None);
        sleep(Duration::from_secs(10)).await;
        assert!(rig.cache.read(0..1).await.is_err() && rig.write(0, 1, 512).await.is_err());
        assert!(rig.cache.close().await.unwrap_err().to_string().starts_with("4 KiB of writes did not reach"));
        assert_eq!(rig.disk.data.borrow()[0], 0);
    });
}

#[test]
fn a_drain_holds_back_later_writes_until_resume() {
    run_alone(async |rig| {
        let (large, drained) = tokio::join!(biased; rig.write(0, 1, 2 * MIB as usize), rig.sender.send(Event::Drain));
        assert_eq!((large.is_ok(), drained.is_ok(), rig.stable(2 * MIB as usize - 1)), (true, true, 1));
        let resume = async {
            sleep(Duration::from_secs(3)).await;
            assert_eq!(rig.dirty_bytes(), 0);
            rig.sender.send(Event::Resume).await
        };
        let start = Instant::now();
        let later = async { rig.write(0, 2, 512).await.map(|()| start.elapsed().as_secs()) };
        assert_eq!(tokio::try_join!(later, resume).unwrap().0, 3);

        rig.sender.send(Event::Drain).await.unwrap();
        rig.disk.fault.set(Some(Kind::ReadOnly));
        assert_eq!(rig.write(0, 3, 512).await.unwrap_err().kind(), Kind::ReadOnly);
    });
}

#[test]
fn a_discard_passes_writes_that_wait_for_space_unless_they_overlap() {
    run_alone(async |rig| {
        rig.disk.full.set(true);
        let discards = async {
            rig.cache.clear(2 * MIB..3 * MIB, Clear::Discard, Durability::OnFlush).await?;
            let overlapping = rig.cache.clear(2 * MIB - 512..3 * MIB, Clear::Discard, Durability::OnFlush);
            let free_space = async { rig.disk.full.set(false) };
            tokio::join!(biased; overlapping, free_space).0
        };
        tokio::try_join!(biased; rig.write(0, 1, 2 * MIB as usize), discards).unwrap();
        assert_eq!(rig.cache.read(2 * MIB - 513..2 * MIB - 511).await.unwrap(), [1, 0][..]);
    });
}

#[test]
fn a_discard_passes_a_drain_that_waits_for_space() {
    for (mode, length) in [(Mode::Auto, 512), (Mode::Writethrough, MIB as usize)] {
        run(0, mode, Sharing::Exclusive, async |rig| {
            rig.disk.full.set(true);
            let discard = async {
                sleep(Duration::from_secs(5)).await;
                rig.cache
                    .clear(MIB..2 * MIB, Clear::Discard, Durability::OnFlush)
                    .await
                    .map(|()| rig.disk.full.set(false))
            };
            tokio::try_join!(biased; rig.write(0, 1, length), rig.sender.send(Event::Drain), discard).unwrap();
            assert_eq!(rig.stable(0), 1);
        });
    }
}

#[test]
fn a_large_write_around_the_cache_replaces_older_copies() {
    run_alone(async |rig| {
        rig.cache.read(8192..12288).await.unwrap();
        rig.write(0, 1, 8192).await.unwrap();
        let data = vec![2; MIB as usize].into();
        rig.cache.write(vec![Extent { offset: 512, data }], Durability::Now).await.unwrap();
        assert_eq!((rig.stable(512), rig.dirty_bytes()), (2, 512));
        assert_eq!(rig.cache.read(0..12288).await.unwrap(), [[1; 512].as_slice(), &[2; 11776]].concat());
    });
}

#[test]
fn a_batch_gives_the_same_bytes_however_its_slots_lie() {
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..20 {
        let mut dirty = Dirty::new(Slots::anonymous(32 * MIB).unwrap(), 4 * MIB);
        let mut model = vec![0; 4 * MIB as usize];
        for _ in 0..random.u8(1..30) {
            let start = random.usize(..8192) * 512;
            let longest = random.choice([8, 400, 4000]).unwrap();
            let range = start..(start + 512 * random.usize(1..longest)).min(model.len());
            model[range.clone()].fill(random.u8(1..));
            assert!(dirty.slots.reserve(range.len() as u64 / PAGE_BYTES + 2));
            dirty.stage(&Extent { offset: start as u64, data: model[range].to_vec().into() }, dirty::AnswerTime::Early);
        }
        let id = dirty.pick(&dirty::Due { flushed_before: u64::MAX, opened_by: None, is_nearly_full: false }).unwrap();
        dirty.seal(id);
        let mut sent = vec![0; model.len()];
        for extent in dirty.extents(id).0 {
            assert!(extent.data.len() <= MIB as usize && !extent.data.contains(&0));
            sent[relative(&extent.range(), 0)].copy_from_slice(&extent.data);
        }
        assert!(sent == model);
        dirty.commit(id);
    }
}

#[test]
fn reclaiming_frees_slots_once_their_pages_are_stored_and_does_not_wait_for_ever() {
    run_alone(async |rig| {
        let allocated = || rig.file.metadata().unwrap().blocks() * 512;
        rig.disk.full.set(true);
        rig.burst(BURST_BYTES).await;
        rig.cache.reclaim(MIB).unwrap().await;
        assert_eq!((rig.dirty_bytes(), rig.stable(0)), (BURST_BYTES, 0));
        assert!(rig.cache.reclaim(MIB).is_none());
        rig.disk.full.set(false);
        sleep(Duration::from_secs(1)).await;
        rig.cache.reclaim(MIB).unwrap().await;
        assert!(allocated() <= MIB / 6 && rig.cache.reclaim(MIB).is_none());
        rig.cache.flush().await.unwrap();
        assert!(rig.disk.stable.borrow()[..BURST_BYTES as usize].iter().all(|byte| *byte == 1));
    });
}

#[test]
fn the_memory_of_a_burst_goes_back_while_a_trickle_goes_on() {
    run_alone(async |rig| {
        let allocated = || rig.file.metadata().unwrap().blocks() * 512;
        rig.burst(2 * MIB).await;
        assert!(allocated() >= BURST_BYTES);
        for step in 0..40 {
            rig.write(step * 4096, 2, 4096).await.unwrap();
            sleep(Duration::from_millis(400)).await;
        }
        assert!(allocated() <= MIB / 8);
        rig.cache.flush().await.unwrap();
        assert!(rig.disk.stable.borrow()[..40 * 4096].iter().all(|byte| *byte == 2));
    });
}

#[test]
fn only_misses_that_crowd_together_are_read_by_the_region() {
    for (area, reads) in [(SPAN, 8), (3 * MIB, 16)] {
        run_alone(async |rig| {
            for step in 0..16 {
                let start = step * 7 % 16 * (area / 16);
                rig.cache.read(start..start + 4096).await.unwrap();
            }
            assert_eq!(rig.disk.reads.get(), reads);
        });
    }
}

#[test]
fn copies_are_not_used_while_the_lock_is_in_doubt() {
    run_alone(async |rig| {
        rig.cache.read(0..512).await.unwrap();
        rig.disk.current.set(false);
        rig.disk.data.borrow_mut()[0] = 1;
        assert_eq!(rig.cache.read(0..512).await.unwrap()[0], 1);
    });
}

#[test]
fn a_scan_is_read_ahead_and_spares_the_hot_set() {
    run_alone(async |rig| {
        let hot = || (0..100).map(|page| page * 8192..page * 8192 + 4096);
        for range in hot().chain(hot()) {
            rig.cache.read(range).await.unwrap();
        }
        let (reads, start) = (rig.disk.reads.get(), Instant::now());
        for (_, range) in split(&(MIB..3 * MIB), 4096) {
            rig.cache.read(range).await.unwrap();
        }
        // On the virtual clock the disk takes 20 ms for a read, on average.
        assert!(start.elapsed() < (rig.disk.reads.get() - reads) as u32 * Duration::from_millis(5));
        let reads = rig.disk.reads.get();
        for range in hot() {
            rig.cache.read(range).await.unwrap();
        }
        assert_eq!(rig.disk.reads.get(), reads);
    });
}

#[test]
fn nothing_clean_is_kept_without_the_lock() {
    for sharing in [Sharing::Unwatched, Sharing::Watched, Sharing::Unlocked] {
        run_alone(async |rig| {
            rig.cache.read(0..512).await.unwrap();
            rig.sender.send(Event::Sharing(sharing)).await.unwrap();
            for byte in 1..3 {
                rig.disk.data.borrow_mut()[0] = byte;
                assert_eq!(rig.cache.read(0..512).await.unwrap()[0], byte);
            }
        });
    }
}
