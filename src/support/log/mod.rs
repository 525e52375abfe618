//! The log: `tracing` events go to standard error, the system log or a file.
//!
//! A thread of its own writes the lines, and they are dropped if it falls behind, so that a slow log never holds up
//! I/O. `warnings` also passes warnings to the user who is waiting for a command. This folder uses only `error` and
//! `spec`.

mod warnings;

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::libc::{LOG_DAEMON, LOG_ERR, LOG_NOTICE, LOG_WARNING};
use serde::{Deserialize, Serialize};
use tracing::Level;
use tracing::span::EnteredSpan;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

pub use warnings::{forward_warning, listen, only_listen, stop_listening};

use self::warnings::Warnings;
use crate::support::error::{Context, Result};
use crate::support::spec::Spec;

const QUEUED_LINES_MAX: usize = 1024;
const REPEAT_AFTER: Duration = Duration::from_secs(60);

/// A place for the log.
#[derive(Clone, Serialize, Deserialize)]
pub enum Destination {
    /// For a command in the foreground.
    Stderr,
    /// The system log.
    System,
    /// A file to append to.
    File(PathBuf),
}

impl Destination {
    /// The system log in place of a file that cannot be opened. As with rbd-nbd, that must not fail a mapping.
    pub fn usable(self, note: impl Fn(&str)) -> Self {
        if let Self::File(path) = &self
            && let Err(error) = open(path)
        {
            note(&format!("{error}; using the system log"));
            return Self::System;
        }
        self
    }
}

/// Names the image in this thread's lines, and writes out the last ones when dropped.
pub struct Log {
    _span: Option<EnteredSpan>,
    _writer: WorkerGuard,
}

/// Starts this process's log, whose lines name the image.
pub fn start(target: &Destination, spec: &Spec) -> Result<Log> {
    start_unnamed(target).map(|log| Log { _span: Some(tracing::error_span!("nbd", image = %spec).entered()), ..log })
}

/// The same for a process that has no image.
pub fn start_unnamed(target: &Destination) -> Result<Log> {
    let sink: Box<dyn Write + Send> = match target {
        Destination::Stderr => Box::new(io::stderr()),
        Destination::System => Box::new(SystemLog(UnixDatagram::unbound()?)),
        Destination::File(path) => {
            open(path)?;
            Box::new(AppendedFile(std::path::absolute(path)?))
        }
    };
    let (writer, _writer) = NonBlockingBuilder::default().buffered_lines_limit(QUEUED_LINES_MAX).finish(sink);
    let level = if std::env::var_os("NBD_DEBUG").is_some() { Level::DEBUG } else { Level::INFO };
    let format = tracing_subscriber::fmt().with_writer(writer).with_target(false).with_max_level(level);
    if let Destination::System = target {
        format.without_time().finish().with(Warnings).init()
    } else {
        format.finish().with(Warnings).init()
    }
    Ok(Log { _span: None, _writer })
}

/// A log for a failure that may repeat with every request or attempt. Each cause gets one line a minute.
#[derive(Default)]
pub struct RateLimitedLog(RefCell<HashMap<String, (Instant, u64)>>);

impl RateLimitedLog {
    /// Logs the text, or counts it for a later line about the same cause. The cause is the text after the last colon,
    /// which names no object.
    pub fn warn(&self, text: impl Display) {
        self.admit(&text.to_string(), Instant::now(), |line| tracing::warn!("{line}"));
    }

    fn admit(&self, text: &str, now: Instant, mut log: impl FnMut(&str)) {
        let (mut causes, cause) = (self.0.borrow_mut(), text.rsplit(": ").next().unwrap_or_default());
        causes.retain(|other, (logged, skipped)| {
            let keep = other == cause || now - *logged < REPEAT_AFTER;
            if !keep && *skipped > 0 {
                log(&format!("{other} ({skipped} more like the last)"));
            }
            keep
        });
        match causes.get_mut(cause) {
            Some((logged, skipped)) if now - *logged < REPEAT_AFTER => *skipped += 1,
            _ => match causes.insert(cause.into(), (now, 0)) {
                Some((_, skipped @ 1..)) => log(&format!("{text} (after {skipped} more like the last)")),
                _ => log(text),
            },
        }
    }
}

/// Opens a log file, and creates it if need be.
pub fn open(path: &Path) -> Result<File> {
    let file = File::options().create(true).append(true).open(path);
    file.context(|| format!("cannot open the log file {}", path.display()))
}

/// The file is opened for each line, so it can be rotated with or without a signal.
struct AppendedFile(PathBuf);

impl Write for AppendedFile {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        open(&self.0).map_err(io::Error::other)?.write(line)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct SystemLog(UnixDatagram);

impl Write for SystemLog {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let severity = match line.trim_ascii_start() {
            text if text.starts_with(b"ERROR") => LOG_ERR,
            text if text.starts_with(b"WARN") => LOG_WARNING,
            _ => LOG_NOTICE,
        };
        let prefix = format!("<{}>nbd[{}]: ", LOG_DAEMON | severity, std::process::id());
        // A machine may have no system log.
        let _ = self.0.send_to(&[prefix.as_bytes(), line].concat(), "/dev/log");
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_that_take_turns_are_all_counted() {
        let (limited, start, mut lines) = (RateLimitedLog::default(), Instant::now(), Vec::new());
        for second in [0, 1, 2, 60] {
            for text in ["read: broken", "write: full"] {
                limited.admit(text, start + Duration::from_secs(second), |line| lines.push(line.to_owned()));
            }
        }
        assert_eq!(lines[..2], ["read: broken", "write: full"]);
        assert_eq!(
            lines[2..],
            ["full (2 more like the last)", "read: broken (after 2 more like the last)", "write: full"]
        );
    }
}
