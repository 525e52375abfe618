//! Reports as text and tables.

use std::time::Duration;

use indicatif::{HumanCount, HumanDuration};

use super::report::{CacheReport, CommitReport, IntervalReport, Rates};
use crate::cli::output::{columns, figure};
use crate::commit_log::CommitMode;
use crate::support::limits::MIB;
use crate::support::spec::human_size;

/// These rows come first, and are shown even if they have counted nothing.
const MAIN_OPERATIONS: [&str; 3] = ["read", "write", "flush"];
const NO_SUPERVISOR: &str = "gone, so a dead worker may not be replaced; use `detach` and then `attach`";

/// Formats all reports. The text that `more` returns follows each report's table.
pub fn all(reports: &[IntervalReport], mut more: impl FnMut(&IntervalReport) -> String) -> String {
    if reports.is_empty() {
        return "Nothing is mapped or served.\n".into();
    }
    reports
        .iter()
        .map(|report| status_lines(report) + &operations(report) + &more(report))
        .collect::<Vec<_>>()
        .join("\n")
}

fn status_lines(report: &IntervalReport) -> String {
    let CacheReport { mode, reason, size_bytes, clean_bytes, dirty_bytes, dirty_age_seconds, hit_rate } = &report.cache;
    let list = |parts: &[Option<String>]| Some(parts.iter().flatten().cloned().collect::<Vec<_>>().join(", "));
    let age = dirty_age_seconds.filter(|_| *dirty_bytes > 0);
    let uptime = report.uptime_seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let status_lines = [
        ("failed", report.failed.clone()),
        ("waiting", report.waiting.as_ref().map(|wait| wait.text.clone())),
        ("last error", report.last_error.clone().filter(|error| Some(error) != report.failed.as_ref())),
        ("supervisor", (report.supervised == Some(false) && uptime.is_some()).then(|| NO_SUPERVISOR.into())),
        ("users", (report.in_use == Some(false)).then(|| "none; nothing has the device mounted or open".into())),
        ("advice", report.advice.clone()),
        ("cache", mode.as_ref().zip(reason.as_ref()).map(|(mode, reason)| format!("{mode}, since {reason}"))),
        (
            "clean",
            size_bytes.and_then(|size| {
                let hits = hit_rate.map(|rate| format!("{:.1}% of reads hit", rate * 100.0));
                list(&[Some(format!("{} of {}", human_size(*clean_bytes), human_size(size))), hits])
            }),
        ),
        (
            "dirty",
            list(&[
                Some(human_size(*dirty_bytes)),
                age.map(|age| format!("the oldest for {age:.1} s")),
                report.extents_per_write.map(|extents| format!("{extents:.1} extents per write")),
            ]),
        ),
        ("commit", report.commit.as_ref().map(commit_line)),
        ("lock", report.lock.clone()),
        (
            "restarts",
            report
                .device
                .as_ref()
                .map(|_| format!("{} planned, {} unplanned", report.restarts.planned, report.restarts.unplanned)),
        ),
    ];
    let lines = status_lines.map(|(label, text)| text.map(|text| format!("{label:12}{text}\n")).unwrap_or_default());
    let uptime = uptime.map(|time| format!(", up {}", HumanDuration(time))).unwrap_or_default();
    format!("{} on {}: {}{uptime}\n{}", report.image, report.endpoint(), report.state, lines.concat())
}

fn commit_line(CommitReport { status, latency_us }: &CommitReport) -> String {
    let lag = format!("{} only in the local log, for {:.2} s", human_size(status.lag_bytes), status.lag_seconds);
    let parts = [
        Some(status.mode.to_string()),
        status.reason.as_ref().map(|reason| format!("since {reason}")),
        (status.mode == CommitMode::Local || status.lag_bytes > 0).then_some(lag),
        latency_us.as_ref().map(|it| format!("p50 {} µs, p99 {} µs", HumanCount(it.p50), HumanCount(it.p99))),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn operations(report: &IntervalReport) -> String {
    if report.requests.is_empty() {
        return String::new();
    }
    let heads = ["", "IOPS", "MiB/s", "p50 µs", "p99 µs", "max µs", "in flight", "total", "errors"];
    let mut lines = vec![heads.map(String::from).to_vec()];
    for (prefix, all) in [("", &report.requests), ("store ", &report.store)] {
        let main = MAIN_OPERATIONS.iter().filter_map(|name| all.get_key_value(*name));
        let others =
            all.iter().filter(|(name, it)| !MAIN_OPERATIONS.contains(&name.as_str()) && it.total + it.in_flight > 0);
        lines.extend(main.chain(others).map(|(name, rates)| row(format!("{prefix}{name}"), rates)));
    }
    format!("\n{}", columns(&lines, 1))
}

fn row(name: String, rates: &Rates) -> Vec<String> {
    let count = |count: u64| HumanCount(count).to_string();
    let latencies =
        rates.latency_us.as_ref().map_or(["-"; 3].map(String::from), |it| [it.p50, it.p99, it.max].map(count));
    let speeds = [rates.iops, rates.bytes_per_second / MIB as f64].map(figure);
    [&[name][..], &speeds, &latencies, &[rates.in_flight, rates.total, rates.total_errors].map(count)].concat()
}
