//! Makes requests, and times them.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use hdrhistogram::Histogram;
use nix::time::ClockId;

use crate::disk::{Disk, Durability, Extent};
use crate::nbd::protocol::Query;
use crate::support::concurrent::finish_all;
use crate::support::error::{Result, bail};
use crate::support::limits::MIB;

const PROGRESS_PERIOD: Duration = Duration::from_millis(100);

/// Which requests to make.
#[derive(Clone, Copy)]
pub struct Pattern {
    /// The percentage of requests that are reads.
    pub read_percent: u8,
    /// Whether each request follows the last, or goes to a random block.
    pub sequential: bool,
    /// The length of each request, in bytes.
    pub block_size: u64,
    /// How many requests are in flight.
    pub depth: u16,
    /// The number of writes between two flushes.
    pub flush_every: Option<u64>,
    /// How long each path runs.
    pub duration: Duration,
}

impl Pattern {
    /// Whether it has any writes.
    pub fn writes(self) -> bool {
        self.read_percent < 100
    }
}

/// What one path did.
pub struct Measurement {
    /// The latency of each read and write, in nanoseconds.
    pub latencies: Histogram<u64>,
    /// The time taken, including the final flush.
    pub elapsed: Duration,
    /// The processor time of this process, and for a device that of its server too.
    pub cpu: Duration,
}

/// The callbacks and the stop flag of whoever started a run. Any thread may use them.
pub struct Observer<'a> {
    /// Once it is set, the run cleans up and fails.
    pub interrupted: &'a AtomicBool,
    /// Receives the stage's name, the share of it that is done, and the requests per second.
    pub progress: &'a (dyn Fn(&str, f64, f64) + Sync),
    /// Receives messages for the user.
    pub note: &'a (dyn Fn(&str) + Sync),
}

/// Something that takes requests: a layer, a socket or a device.
pub trait Requester {
    /// Makes a request, and waits for its answer.
    fn call(&self, query: Query) -> impl Future<Output = Result<()>>;
}

impl<D: Disk> Requester for D {
    async fn call(&self, query: Query) -> Result<()> {
        match query {
            Query::Read(range) => self.read(range).await.map(drop),
            Query::Write(extent) => self.write(vec![extent], Durability::OnFlush).await,
            Query::Flush => self.flush().await,
        }
    }
}

/// One stage of a run.
pub struct Workload<'a> {
    name: &'static str,
    pub pattern: Pattern,
    area: u64,
    requests_max: u64,
    pub observer: &'a Observer<'a>,
}

impl<'a> Workload<'a> {
    /// The pattern, in whole blocks of `area`.
    pub fn timed(name: &'static str, pattern: Pattern, area: u64, observer: &'a Observer<'a>) -> Self {
        Self { name, pattern, area: area - area % pattern.block_size, requests_max: u64::MAX, observer }
    }

    /// Writes all of `area` once.
    pub fn filling(area: u64, observer: &'a Observer<'a>) -> Self {
        let (block_size, duration) = (4 * MIB, Duration::MAX);
        let pattern = Pattern { read_percent: 0, sequential: true, block_size, depth: 4, flush_every: None, duration };
        Self { name: "filling", pattern, area, requests_max: area.div_ceil(block_size), observer }
    }

    /// Runs the workload. The processor time on `clocks` is added to this process's.
    pub async fn run(&self, target: &impl Requester, clocks: &[ClockId]) -> Result<Measurement> {
        let cpu = || -> Result<Duration> {
            let all = clocks.iter().chain([&ClockId::CLOCK_PROCESS_CPUTIME_ID]);
            all.map(|clock| Ok(Duration::from(clock.now()?))).sum()
        };
        let mut data = vec![0; self.pattern.block_size as usize];
        // The data is random, since a store may compress it.
        fastrand::fill(&mut data);
        let (cpu_before, began) = (cpu()?, Instant::now());
        let run = WorkloadRun {
            workload: self,
            data: data.into(),
            began,
            last_progress: began.into(),
            requests: 0.into(),
            writes: 0.into(),
            failed: false.into(),
            latencies: Histogram::new(3).expect("three digits are allowed").into(),
        };
        let issue = async |_| run.keep_one_in_flight(target).await.inspect_err(|_| run.failed.set(true));
        finish_all((0..self.pattern.depth).map(issue)).await?;
        if self.pattern.writes() {
            target.call(Query::Flush).await?;
        }
        Ok(Measurement { latencies: run.latencies.into_inner(), elapsed: began.elapsed(), cpu: cpu()? - cpu_before })
    }
}

struct WorkloadRun<'a> {
    workload: &'a Workload<'a>,
    data: Bytes,
    began: Instant,
    /// When progress was last reported.
    last_progress: Cell<Instant>,
    requests: Cell<u64>,
    writes: Cell<u64>,
    failed: Cell<bool>,
    latencies: RefCell<Histogram<u64>>,
}

impl WorkloadRun<'_> {
    /// Keeps one request in flight until the end.
    async fn keep_one_in_flight(&self, target: &impl Requester) -> Result<()> {
        let Pattern { read_percent, flush_every, .. } = self.workload.pattern;
        while let Some((range, sent)) = self.next()? {
            let reads = fastrand::u8(..100) < read_percent;
            if reads {
                target.call(Query::Read(range)).await?;
            } else {
                let data = self.data.slice(..(range.end - range.start) as usize);
                target.call(Query::Write(Extent { offset: range.start, data })).await?;
                self.writes.update(|count| count + 1);
            }
            self.latencies.borrow_mut().record(sent.elapsed().as_nanos() as u64).expect("the histogram grows");
            if !reads && flush_every.is_some_and(|every| self.writes.get().is_multiple_of(every)) {
                target.call(Query::Flush).await?;
            }
            // The cache may answer without ever waiting, and its write-back shares this thread.
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    /// The next request's range, and the time.
    fn next(&self) -> Result<Option<(Range<u64>, Instant)>> {
        let &Workload { name, pattern, area, requests_max, observer } = self.workload;
        if observer.interrupted.load(Ordering::Relaxed) {
            bail!(Io, "interrupted");
        }
        let (now, number) = (Instant::now(), self.requests.get());
        let done = (now - self.began).div_duration_f64(pattern.duration).max(number as f64 / requests_max as f64);
        if (done >= 1.0 && number > 0) || self.failed.get() {
            return Ok(None);
        }
        if now - self.last_progress.get() >= PROGRESS_PERIOD {
            self.last_progress.set(now);
            (observer.progress)(name, done, number as f64 / (now - self.began).as_secs_f64());
        }
        self.requests.set(number + 1);
        let blocks = area.div_ceil(pattern.block_size);
        let start = if pattern.sequential { number % blocks } else { fastrand::u64(..blocks) } * pattern.block_size;
        Ok(Some((start..area.min(start + pattern.block_size), now)))
    }
}
