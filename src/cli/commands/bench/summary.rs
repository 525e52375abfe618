//! The results of `bench` as JSON or as a table.

use serde::Serialize;

use crate::bench::{BenchPlan, BenchReport, Measurement, Path, Pattern};
use crate::cli::output;
use crate::support::limits::MIB;
use crate::support::spec::human_size;

/// The JSON output. Programs rely on these names.
#[derive(Serialize)]
pub struct Summary {
    image: String,
    scratch: bool,
    size: u64,
    read_percent: u8,
    sequential: bool,
    block_size: u64,
    depth: u16,
    flush_every: Option<u64>,
    paths: Vec<PathSummary>,
}

#[derive(Serialize)]
struct PathSummary {
    path: Path,
    requests: u64,
    seconds: f64,
    iops: f64,
    bytes_per_second: f64,
    cpu_us_per_request: f64,
    latency_us: PathLatencies,
}

#[derive(Serialize)]
struct PathLatencies {
    p50: f64,
    p90: f64,
    p99: f64,
    p99_9: f64,
    max: f64,
}

impl Summary {
    pub fn of(plan: &BenchPlan, report: &BenchReport) -> Self {
        let Pattern { read_percent, sequential, block_size, depth, flush_every, .. } = plan.pattern;
        let row = |(path, Measurement { latencies, elapsed, cpu }): &(Path, Measurement)| {
            let (requests, seconds) = (latencies.len(), elapsed.as_secs_f64());
            let [p50, p90, p99, p99_9, max] =
                [50.0, 90.0, 99.0, 99.9, 100.0].map(|percent| latencies.value_at_percentile(percent) as f64 / 1e3);
            let iops = requests as f64 / seconds;
            PathSummary {
                path: *path,
                requests,
                seconds,
                iops,
                bytes_per_second: iops * block_size as f64,
                cpu_us_per_request: cpu.as_secs_f64() * 1e6 / requests as f64,
                latency_us: PathLatencies { p50, p90, p99, p99_9, max },
            }
        };
        let (image, paths) = (plan.config.spec.to_string(), report.paths.iter().map(row).collect());
        let (scratch, size) = (plan.scratch, report.area);
        Self { image, scratch, size, read_percent, sequential, block_size, depth, flush_every, paths }
    }

    pub fn title(&self) -> String {
        let requests = match self.read_percent {
            100 => "reads".into(),
            0 => "writes".into(),
            percent => format!("requests ({percent}% reads)"),
        };
        let order = if self.sequential { "sequential" } else { "random" };
        let flushes = self.flush_every.map(|every| format!(", flushed after every {every}")).unwrap_or_default();
        let [block, size] = [self.block_size, self.size].map(human_size);
        format!("{}: {order} {block} {requests} in {size}, depth {}{flushes}", self.image, self.depth)
    }

    pub fn table(&self) -> String {
        let heads = ["path", "IOPS", "MiB/s", "CPU µs/op", "p50 µs", "p90 µs", "p99 µs", "p99.9 µs", "max µs"];
        let mut lines = vec![heads.map(String::from).to_vec()];
        lines.extend(self.paths.iter().map(|row| {
            let PathLatencies { p50, p90, p99, p99_9, max } = row.latency_us;
            let figures =
                [row.iops, row.bytes_per_second / MIB as f64, row.cpu_us_per_request, p50, p90, p99, p99_9, max];
            [row.path.name().into()].into_iter().chain(figures.map(output::figure)).collect()
        }));
        format!("{}\n\n{}", self.title(), output::columns(&lines, 1))
    }
}
