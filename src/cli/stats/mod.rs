//! `nbd stats`.

mod metrics;
mod report;
mod survey;
mod table;
mod watch;

use std::thread::sleep;
use std::time::Duration;

use clap::{Args, ValueEnum};

use self::report::Report;
use self::survey::{Sighting, Survey};
use super::state::StateArgs;
use super::store_args::StoreArgs;
use super::values::interval;
use super::{note, output, print};
use crate::support::error::{Result, bail};

#[derive(Args)]
pub struct StatsArgs {
    /// Only this device, or the mappings and exports of this image
    #[arg(value_name = "DEV|SPEC")]
    target: Option<String>,
    /// How to print them. Prometheus gets counters and histograms, at once
    #[arg(long, value_enum, default_value = "table")]
    format: Format,
    /// Go on until Ctrl-C: a table with graphs, or a line of JSON for each interval
    #[arg(short, long)]
    watch: bool,
    /// The time that rates and percentiles are taken over. 0 means since the server started
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = interval)]
    interval: Duration,
    #[command(flatten)]
    state: StateArgs,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    #[value(alias = "plain")]
    Table,
    Json,
    Prometheus,
}

pub fn stats(store: StoreArgs, args: StatsArgs) -> Result<()> {
    let StatsArgs { format, interval, watch, .. } = args;
    if watch && (format == Format::Prometheus || interval.is_zero()) {
        bail!(Invalid, "--watch needs --format table or json, and an --interval above 0");
    }
    let survey = Survey::new(store.without_key()?, args.state, args.target.as_deref())?;
    let mut earlier = survey.first(&note)?;
    if format == Format::Prometheus {
        return print(&metrics::text(&earlier)?);
    }
    let mut next = || -> Result<Vec<Report>> {
        if interval.is_zero() || (earlier.is_empty() && !watch) {
            return Ok(reports(&earlier, &[]));
        }
        sleep(interval);
        let before = std::mem::replace(&mut earlier, survey.again()?);
        Ok(reports(&earlier, &before))
    };
    match (format, watch) {
        (Format::Json, true) => watch::lines(next),
        (Format::Json, false) => print(&output::pretty_json(&next()?)?),
        (_, true) => watch::screen(next),
        (_, false) => print(&table::all(&next()?, |_| String::new())),
    }
}

fn reports(now: &[Sighting], before: &[Sighting]) -> Vec<Report> {
    let key = |it: &Sighting| (it.device, it.sample.address.clone(), it.sample.server);
    let earlier = |now: &Sighting| before.iter().find(|it| key(it) == key(now)).map(|it| &it.sample);
    now.iter().map(|now| Report::of(now, earlier(now))).collect()
}
