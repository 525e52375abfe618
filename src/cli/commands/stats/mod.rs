//! `nbd stats`.
//!
//! `collect` takes a sample from each server's stats socket, `report` subtracts two samples, and the other files print.
//! It only reads, and never opens an image.

mod collect;
mod metrics;
mod report;
mod table;
mod watch;

use std::thread::sleep;

pub use collect::Collector;
pub use metrics::daemon_metrics;

use self::collect::ServerSample;
use self::report::IntervalReport;
use crate::cli::args::stats::{StatsArgs, StatsFormat};
use crate::cli::args::store::StoreArgs;
use crate::cli::output::{note, pretty_json, print};
use crate::support::error::{Result, bail};

pub fn stats(store: StoreArgs, args: StatsArgs) -> Result<()> {
    let StatsArgs { format, interval, watch, .. } = args;
    if watch && (format == StatsFormat::Prometheus || interval.is_zero()) {
        bail!(Invalid, "--watch needs --format table or json, and an --interval above 0");
    }
    let collector = Collector::new(store.without_key()?, args.state, args.target.as_deref())?;
    let mut earlier = collector.first(&note)?;
    if format == StatsFormat::Prometheus {
        return print(&metrics::text(&earlier)?);
    }
    let mut next = || -> Result<Vec<IntervalReport>> {
        if interval.is_zero() || (earlier.is_empty() && !watch) {
            return Ok(reports(&earlier, &[]));
        }
        sleep(interval);
        let before = std::mem::replace(&mut earlier, collector.next()?);
        Ok(reports(&earlier, &before))
    };
    match (format, watch) {
        (StatsFormat::Json, true) => watch::lines(next),
        (StatsFormat::Json, false) => print(&pretty_json(&next()?)?),
        (_, true) => watch::screen(next),
        (_, false) => print(&table::all(&next()?, |_| String::new())),
    }
}

fn reports(now: &[ServerSample], before: &[ServerSample]) -> Vec<IntervalReport> {
    let key = |it: &ServerSample| (it.device, it.health.sample.address.clone(), it.health.sample.server);
    let earlier = |now: &ServerSample| before.iter().find(|it| key(it) == key(now)).map(|it| &it.health.sample);
    now.iter().map(|now| IntervalReport::of(now, earlier(now))).collect()
}
