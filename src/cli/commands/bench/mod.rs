//! `nbd bench`.
//!
//! It turns the flags into a plan for the folder `bench`, which does the measuring, and shows the progress. `summary`
//! and `plot` then present the results. This folder may use what `commands` may.

mod plot;
mod summary;

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use indicatif::{HumanCount, ProgressBar, ProgressStyle};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::flag;

use self::summary::Summary;
use crate::bench::{self, BenchPlan, Observer};
use crate::cli::args::bench::{BenchArgs, BenchFormat};
use crate::cli::args::store::StoreArgs;
use crate::cli::host::host;
use crate::cli::output::{note, pretty_json, print};
use crate::support::error::{Context, Result, bail};
use crate::support::log;

const PROGRESS_STEPS: u64 = 1000;

pub fn bench(store: StoreArgs, args: BenchArgs) -> Result<()> {
    let pattern = args.pattern()?;
    let scratch = args.scratch || (pattern.writes() && !args.overwrite);
    if pattern.writes() && args.overwrite && args.spec.is_snapshot() {
        bail!(ReadOnly, "a snapshot cannot be overwritten");
    }
    let (host, store) = (host(&args.state, store.without_key()?)?, store.resolve()?);
    let spec = args.spec.in_pool(|| store.default_pool())?;
    let _log = log::start(&args.cache.log(log::Destination::Stderr)?, &spec)?;
    let config = args.cache.config(store, spec, !pattern.writes());
    let plan = BenchPlan { config, pattern, area: args.size, paths: args.paths, scratch };
    // Check the plot's path before the run, but keep an existing file's content until there is a new plot.
    let open = |path: &PathBuf| {
        let file = File::options().write(true).create(true).truncate(false).open(path);
        file.context(|| format!("cannot write {}", path.display()))
    };
    args.plot.as_ref().map(open).transpose()?;

    let interrupted = Arc::default();
    // A signal stops the run, which then cleans up. A second Ctrl-C ends the process at once. A second SIGTERM or
    // SIGHUP does not, since those are often sent twice.
    flag::register_conditional_shutdown(SIGINT, 1, Arc::clone(&interrupted))?;
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        flag::register(signal, Arc::clone(&interrupted))?;
    }
    // The bar is drawn only on a terminal.
    let style = ProgressStyle::with_template("{prefix:8} {wide_bar} {msg:>16}").expect("the template is valid");
    let bar = ProgressBar::new(PROGRESS_STEPS).with_style(style);
    let progress = |stage: &str, done: f64, rate: f64| {
        bar.set_prefix(stage.to_owned());
        bar.set_message(format!("{} IOPS", HumanCount(rate as u64)));
        bar.set_position((done * PROGRESS_STEPS as f64) as u64);
    };
    let observer =
        Observer { interrupted: &interrupted, progress: &progress, note: &|text| bar.suspend(|| note(text)) };
    let report = bench::run(&plan, &host, &observer);
    bar.finish_and_clear();

    let report = report?;
    let summary = Summary::of(&plan, &report);
    print(&match args.format {
        BenchFormat::Table => summary.table(),
        BenchFormat::Json => pretty_json(&summary)?,
    })?;
    let Some(path) = args.plot else { return Ok(()) };
    let svg = plot::latencies(&summary.title(), &report.paths)?;
    File::create(&path).and_then(|mut file| file.write_all(svg.as_bytes())).context(|| path.display())
}
