//! `--watch`: one report after another, until Ctrl-C or until the reader has gone.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Write};

use console::{Term, truncate_str};

use super::report::IntervalReport;
use super::table;
use crate::cli::output::{columns, figure};
use crate::support::error::Result;
use crate::support::limits::MIB;

const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const POINTS: usize = 48;
const GRAPHS: [&str; 4] = ["IOPS", "MiB/s", "p99 µs", "dirty MiB"];

/// The latest values of each graph.
type GraphPoints = VecDeque<[f64; GRAPHS.len()]>;

fn repeat(mut frame: impl FnMut() -> Result<String>) -> Result<()> {
    loop {
        match io::stdout().write_all(frame()?.as_bytes()).and_then(|()| io::stdout().flush()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
            written => written?,
        }
    }
}

pub fn lines(mut next: impl FnMut() -> Result<Vec<IntervalReport>>) -> Result<()> {
    repeat(|| Ok(serde_json::to_string(&next()?)? + "\n"))
}

pub fn screen(mut next: impl FnMut() -> Result<Vec<IntervalReport>>) -> Result<()> {
    let mut histories = BTreeMap::<(String, String), GraphPoints>::new();
    repeat(|| {
        let mut earlier = std::mem::take(&mut histories);
        let text = table::all(&next()?, |report| {
            let key = (report.image.clone(), report.endpoint().into());
            let history = histories.entry(key.clone()).or_insert(earlier.remove(&key).unwrap_or_default());
            history.push_back(point(report));
            history.drain(..history.len().saturating_sub(POINTS));
            graphs(history)
        });
        Ok(Term::stdout().size_checked().map_or(format!("{text}\n"), |size| fit(&text, size)))
    })
}

/// Draws over the last frame from the top, which does not flicker as clearing does.
fn fit(text: &str, (rows, columns): (u16, u16)) -> String {
    let (rows, mut lines) = (usize::from(rows).max(2) - 1, text.lines().collect::<Vec<_>>());
    if lines.len() > rows {
        lines.truncate(rows - 1);
        lines.push("… and more; name a device or an image to see only that");
    }
    let width = usize::from(columns).max(2) - 1;
    let lines: String = lines.iter().map(|line| format!("{}\x1b[K\n", truncate_str(line, width, "…"))).collect();
    format!("\x1b[H{lines}\x1b[J")
}

fn point(report: &IntervalReport) -> [f64; GRAPHS.len()] {
    let all = || report.requests.values();
    let data = ["read", "write"].iter().filter_map(|name| report.requests.get(*name));
    [
        all().fold(0.0, |sum, rates| sum + rates.iops),
        data.fold(0.0, |sum, rates| sum + rates.bytes_per_second) / MIB as f64,
        all().filter_map(|rates| Some(rates.latency_us.as_ref()?.p99)).max().unwrap_or(0) as f64,
        report.cache.dirty_bytes as f64 / MIB as f64,
    ]
}

fn graphs(history: &GraphPoints) -> String {
    let graph = |(index, name): (usize, &&str)| {
        let values = || history.iter().map(|point| point[index]);
        let peak = values().fold(0.0, f64::max);
        // Zero divided by zero is NaN, which the cast turns into 0, the empty bar.
        let bars: String = values().map(|value| BARS[(value / peak * 8.0).ceil() as usize]).collect();
        [name.to_string(), format!("│{bars:>POINTS$}│ peak"), figure(peak)]
    };
    format!("\n{}", columns(&GRAPHS.iter().enumerate().map(graph).collect::<Vec<_>>(), 2))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_graph_is_scaled_to_its_peak() {
        let text = graphs(&[0.0, 1.0, 400.0, 800.0].map(|iops| [iops, 0.0, 0.0, 0.0]).into());
        assert!(text.lines().nth(1).unwrap().ends_with("  ▁▄█│ peak  800"), "{text}");
        assert!(text.lines().nth(2).unwrap().ends_with("    │ peak  0.0"), "{text}");
    }

    #[test]
    fn a_frame_never_scrolls_or_wraps() {
        assert_eq!(fit("abcdefgh\nb\nc\nd\n", (4, 6)), "\x1b[Habcd…\x1b[K\nb\x1b[K\n… an…\x1b[K\n\x1b[J");
    }
}
