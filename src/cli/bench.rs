//! `nbd bench`.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::{Args, ValueEnum, value_parser};
use indicatif::{HumanCount, ProgressBar, ProgressStyle};
use serde::Serialize;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::flag;

use super::args::CacheArgs;
use super::state::StateArgs;
use super::store_args::StoreArgs;
use super::values::{block_size, duration};
use super::{note, output, plot, print};
use crate::bench::{self, Audience, Measurement, Path, Pattern, Plan, Report};
use crate::support::error::{Context, Result, bail};
use crate::support::limits::{BENCH_BYTES_MAX, BENCH_DEPTH_MAX, MIB};
use crate::support::log;
use crate::support::spec::{Spec, human_size, parse_size};

const MIXED_READ_PERCENT: u8 = 70;
const PROGRESS_STEPS: u64 = 1000;

#[derive(Args)]
pub struct BenchArgs {
    /// The image to read, or to model the scratch image on
    spec: Spec,
    /// Which requests to make
    #[arg(long, value_enum, default_value = "read")]
    pattern: Mix,
    /// How many of a hundred mixed requests are reads [default: 70]
    #[arg(long, value_name = "PERCENT", value_parser = value_parser!(u8).range(0..=100))]
    read_percent: Option<u8>,
    /// Make each request follow the last
    #[arg(long, overrides_with = "random")]
    sequential: bool,
    /// Make requests anywhere, which is the default
    #[arg(long)]
    random: bool,
    /// The length of each request: a multiple of 512 bytes, up to 32M
    #[arg(long, value_name = "SIZE", default_value = "4K", value_parser = block_size)]
    block_size: u64,
    /// How many requests are in flight, up to 256
    #[arg(long, value_name = "COUNT", default_value = "16", value_parser = value_parser!(u16).range(1..=BENCH_DEPTH_MAX.into()))]
    depth: u16,
    /// Flush after each so many writes, and not only at the end
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u64).range(1..))]
    flush_every: Option<u64>,
    /// How long each path runs
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = duration)]
    duration: Duration,
    /// How much of the image to use. A bare number means MiB [default: all, up to 1G]
    #[arg(short, long, value_parser = |text: &str| parse_size(text, MIB))]
    size: Option<u64>,
    /// Which paths, separated by commas [default: all, but the device only if the image is mapped]
    #[arg(long, value_enum, value_delimiter = ',')]
    paths: Vec<Path>,
    /// Use a scratch image for reads too
    #[arg(long)]
    scratch: bool,
    /// Write to the image itself, which DESTROYS its data
    #[arg(long, conflicts_with = "scratch")]
    overwrite: bool,
    /// How to print the results
    #[arg(long, value_enum, default_value = "table")]
    format: Format,
    /// Draw the latencies in this SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    #[command(flatten)]
    cache: CacheArgs,
    #[command(flatten)]
    state: StateArgs,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Mix {
    Read,
    Write,
    Mixed,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    #[value(alias = "plain")]
    Table,
    Json,
}

impl BenchArgs {
    fn pattern(&self) -> Result<Pattern> {
        let &Self { sequential, block_size, depth, flush_every, duration, .. } = self;
        let read_percent = match (self.pattern, self.read_percent) {
            (Mix::Mixed, percent) => percent.unwrap_or(MIXED_READ_PERCENT),
            (_, Some(_)) => bail!(Invalid, "--read-percent needs --pattern mixed"),
            (Mix::Read, None) if flush_every.is_some() => bail!(Invalid, "--flush-every needs a pattern with writes"),
            (Mix::Read, None) => 100,
            (Mix::Write, None) => 0,
        };
        if block_size * u64::from(depth) > BENCH_BYTES_MAX {
            bail!(Invalid, "--block-size times --depth may be at most {}", human_size(BENCH_BYTES_MAX));
        }
        Ok(Pattern { read_percent, sequential, block_size, depth, flush_every, duration })
    }
}

pub fn bench(store: StoreArgs, args: BenchArgs) -> Result<()> {
    let pattern = args.pattern()?;
    let scratch = args.scratch || (pattern.writes() && !args.overwrite);
    if pattern.writes() && args.overwrite && args.spec.is_snapshot() {
        bail!(ReadOnly, "a snapshot cannot be overwritten");
    }
    let (host, store) = (args.state.host(store.without_key()?)?, store.resolve()?);
    let spec = args.spec.in_pool(|| store.default_pool())?;
    let _log = log::start(&args.cache.log(log::Destination::Stderr)?, &spec)?;
    let config = args.cache.config(store, spec, !pattern.writes());
    let plan = Plan { config, pattern, area: args.size, paths: args.paths, scratch };
    // A bad path is better found now than after the run. What is there stays until then.
    let open = |path: &PathBuf| {
        let file = File::options().write(true).create(true).truncate(false).open(path);
        file.context(|| format!("cannot write {}", path.display()))
    };
    args.plot.as_ref().map(open).transpose()?;

    let interrupted = Arc::default();
    // A signal lets us clean up. A second Ctrl-C does not wait for that, but the others often come twice.
    flag::register_conditional_shutdown(SIGINT, 1, Arc::clone(&interrupted))?;
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        flag::register(signal, Arc::clone(&interrupted))?;
    }
    // It draws only on a terminal.
    let style = ProgressStyle::with_template("{prefix:8} {wide_bar} {msg:>16}").expect("the template is valid");
    let bar = ProgressBar::new(PROGRESS_STEPS).with_style(style);
    let progress = |stage: &str, done: f64, rate: f64| {
        bar.set_prefix(stage.to_owned());
        bar.set_message(format!("{} IOPS", HumanCount(rate as u64)));
        bar.set_position((done * PROGRESS_STEPS as f64) as u64);
    };
    let audience =
        Audience { interrupted: &interrupted, progress: &progress, note: &|text| bar.suspend(|| note(text)) };
    let report = bench::run(&plan, &host, &audience);
    bar.finish_and_clear();

    let report = report?;
    let summary = Summary::of(&plan, &report);
    print(&match args.format {
        Format::Table => summary.table(),
        Format::Json => output::pretty_json(&summary)?,
    })?;
    let Some(path) = args.plot else { return Ok(()) };
    let svg = plot::latencies(&summary.title(), &report.paths)?;
    File::create(&path).and_then(|mut file| file.write_all(svg.as_bytes())).context(|| path.display())
}

/// The JSON output. Programs rely on these names.
#[derive(Serialize)]
struct Summary {
    image: String,
    scratch: bool,
    size: u64,
    read_percent: u8,
    sequential: bool,
    block_size: u64,
    depth: u16,
    flush_every: Option<u64>,
    paths: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    path: Path,
    requests: u64,
    seconds: f64,
    iops: f64,
    bytes_per_second: f64,
    cpu_us_per_request: f64,
    latency_us: Latencies,
}

#[derive(Serialize)]
struct Latencies {
    p50: f64,
    p90: f64,
    p99: f64,
    p99_9: f64,
    max: f64,
}

impl Summary {
    fn of(plan: &Plan, report: &Report) -> Self {
        let Pattern { read_percent, sequential, block_size, depth, flush_every, .. } = plan.pattern;
        let row = |(path, Measurement { latencies, elapsed, cpu }): &(Path, Measurement)| {
            let (requests, seconds) = (latencies.len(), elapsed.as_secs_f64());
            let [p50, p90, p99, p99_9, max] =
                [50.0, 90.0, 99.0, 99.9, 100.0].map(|percent| latencies.value_at_percentile(percent) as f64 / 1e3);
            let iops = requests as f64 / seconds;
            Row {
                path: *path,
                requests,
                seconds,
                iops,
                bytes_per_second: iops * block_size as f64,
                cpu_us_per_request: cpu.as_secs_f64() * 1e6 / requests as f64,
                latency_us: Latencies { p50, p90, p99, p99_9, max },
            }
        };
        let (image, paths) = (plan.config.spec.to_string(), report.paths.iter().map(row).collect());
        let (scratch, size) = (plan.scratch, report.area);
        Self { image, scratch, size, read_percent, sequential, block_size, depth, flush_every, paths }
    }

    fn title(&self) -> String {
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

    fn table(&self) -> String {
        let heads = ["path", "IOPS", "MiB/s", "CPU µs/op", "p50 µs", "p90 µs", "p99 µs", "p99.9 µs", "max µs"];
        let mut lines = vec![heads.map(String::from).to_vec()];
        lines.extend(self.paths.iter().map(|row| {
            let Latencies { p50, p90, p99, p99_9, max } = row.latency_us;
            let figures =
                [row.iops, row.bytes_per_second / MIB as f64, row.cpu_us_per_request, p50, p90, p99, p99_9, max];
            [row.path.name().into()].into_iter().chain(figures.map(output::figure)).collect()
        }));
        format!("{}\n\n{}", self.title(), output::columns(&lines, 1))
    }
}
