//! Finds the commits that an earlier owner has left in its local log alone, and appends them to the journal.
//!
//! That is right only if nobody has changed the image since. Every change goes through the journal, under its owner's
//! tag, and a log's tags name it. So the journal must end in one of those tags, or just before one. The tag also says
//! which record its first entry is, which gives the first record that the journal lacks. The entries that are appended
//! here get such a tag too, so a crash at any point leaves the next owner the same proof.

use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};
use uuid::Uuid;

use super::{CommitPlan, Journal, JournalReader};
use crate::commit_log::{CommitMode, LogContent, LogFile, Record, Unsent, in_time, remove_log};
use crate::rbd::RETRY_AFTER;
use crate::rbd::format::{EntryId, Features, Header, JournalEvent, LogMarker, LogPosition};
use crate::support::error::{Context, Error, Kind, Result, bail};
use crate::support::spec::human_size;

/// A mapping that is refused tries again every second, and a log may be large.
const READ_AGAIN_AFTER: Duration = Duration::from_secs(30);

/// The last refusal for which a log was read.
pub(super) struct LogRefusal {
    error: Error,
    time: Instant,
    /// The log that the image named, and the journal's last entry.
    image_state: (Option<Uuid>, Option<EntryId>),
}

/// What an earlier owner has left.
#[derive(Default)]
pub struct LeftLogs {
    has_marker: bool,
    /// Each with its id, if that can be read.
    files: Vec<(Box<dyn LogFile>, Option<Uuid>)>,
    /// The records to append, and where the first is.
    unsent: Option<(LogPosition, Unsent)>,
}

impl CommitPlan {
    /// Refuses options that cannot work, and says whether an earlier owner may have left commits.
    pub async fn check(&self, header: &Header, features: Features) -> Result<bool> {
        let mode = self.options.mode;
        if mode != CommitMode::Data && !features.has(Features::JOURNALING) {
            let lacking = if features.has(Features::EXCLUSIVE_LOCK) { "" } else { "exclusive-lock " };
            // A commit then writes to one object, and not to four.
            let layout = if mode == CommitMode::Journal { " --journal-splay-width 1" } else { "" };
            let command = format!("rbd feature enable {} {lacking}journaling{layout}", self.name);
            bail!(Unsupported, "--commit {mode} needs the journaling feature; `{command}` turns it on");
        }
        let mut may_have_commits = self.marker(header).await?.is_some();
        if let Some(dir) = &self.options.dir {
            let unusable = || format!("cannot keep a commit log in {}", dir.display());
            if mode == CommitMode::Local {
                self.storage.prepare(dir).await.unless(Kind::NoSpace).context(unusable)?;
            }
            for (path, found) in self.storage.list(dir).await.context(unusable)? {
                if Some(&path) == self.path().as_ref() {
                    may_have_commits = true;
                } else if found.is_some_and(|found| found.name == self.name) {
                    warn!("{} is the commit log of another image of this name, and is not replayed", path.display());
                }
            }
        }
        self.is_opening.set(may_have_commits);
        Ok(may_have_commits)
    }

    async fn marker(&self, header: &Header) -> Result<Option<LogMarker>> {
        let marker = if header.is_format_1() { None } else { header.log_marker().await? };
        Ok(marker.filter(|marker| marker.image == self.image))
    }

    /// Commits are lost for this reason. That is an error unless the user has agreed.
    fn lose(&self, reason: impl std::fmt::Display) -> Result<()> {
        if !(self.options.may_discard && self.is_opening.get()) {
            bail!(Invalid, "{reason}; --discard-commits gives them up");
        }
        warn!("{reason}; they are given up");
        Ok(())
    }

    /// Looks at the log in our folder, and at the one that the image names. `replayed` is at the journal's end, unless
    /// the image has none.
    pub async fn find_left(&self, header: &Header, replayed: Option<&JournalReader>) -> Result<LeftLogs> {
        let marker = self.marker(header).await?;
        let last_entry = replayed.and_then(|replayed| replayed.position.first()).map(|last| last.id);
        let image_state = (marker.as_ref().map(|marker| marker.log), last_entry);
        let holds = |last: &&LogRefusal| last.image_state == image_state && last.time.elapsed() < READ_AGAIN_AFTER;
        if let Some(last) = self.refusal.borrow().as_ref().filter(holds) {
            return Err(last.error.clone());
        }
        let mut left = LeftLogs { has_marker: marker.is_some(), ..LeftLogs::default() };
        self.examine_all(marker, replayed, &mut left).await.inspect_err(|error| {
            if !left.files.is_empty() && matches!(error.kind(), Kind::Invalid | Kind::Unsupported) {
                self.refusal.replace(Some(LogRefusal { error: error.clone(), time: Instant::now(), image_state }));
            }
        })?;
        Ok(left)
    }

    async fn examine_all(
        &self,
        mut marker: Option<LogMarker>,
        replayed: Option<&JournalReader>,
        left: &mut LeftLogs,
    ) -> Result<()> {
        // While we are running, a log without metadata is our own from a disk that has failed.
        if let Some(path) = self.path().filter(|_| left.has_marker || self.is_opening.get()) {
            self.examine(&path, &mut marker, replayed, left).await?;
        }
        // Whoever can write to the image has chosen this path, so it must at least have a log's name.
        let is_other =
            |path: &PathBuf| path.ends_with(format!("{}.log", self.image)) && Some(path) != self.path().as_ref();
        if let Some(path) = marker.as_ref().map(|marker| marker.path.clone()).filter(is_other) {
            self.examine(&path, &mut marker, replayed, left).await?;
        }
        if let Some(LogMarker { host, path, .. }) = marker {
            self.lose(format_args!(
                "the log {path:?} of the host {host:?} may have commits that the image lacks, and was not found"
            ))
            .map_err(|error| error.advise("to keep them, map the image where the log is, with --commit-dir"))?;
        }
        Ok(())
    }

    /// Takes `marker` if the file is the log that it names.
    async fn examine(
        &self,
        path: &Path,
        marker: &mut Option<LogMarker>,
        replayed: Option<&JournalReader>,
        left: &mut LeftLogs,
    ) -> Result<()> {
        let log = format!("the commit log {}", path.display());
        let (file, data) = match in_time(self.storage.open(path)).await {
            Ok(opened) => opened,
            Err(error) if error.kind() == Kind::Busy && left.includes(path).await => return Ok(()),
            Err(error) if error.kind() == Kind::Busy => bail!(Invalid, "cannot open {log}: {error}"),
            Err(error) if error.kind() == Kind::NotFound => return Ok(()),
            // The image's metadata says whether that matters.
            Err(error) => {
                warn!("cannot read {log}: {error}");
                return Ok(());
            }
        };
        let content = LogContent::parse(&data);
        left.files.push((file, content.as_ref().ok().map(|content| content.header.id)));
        let content = match content {
            Ok(content) if content.header.image == self.image => content,
            Ok(LogContent { header, .. }) => {
                bail!(Invalid, "{log} is that of another image, {}; move it away", header.name)
            }
            Err(error) if error.kind() == Kind::Unsupported => {
                return Err(error.within(log).advise("use a newer nbd, or move it away"));
            }
            Err(error) => return self.lose(format_args!("{log} is damaged, and may have had commits: {error}")),
        };
        let id = content.header.id;
        let is_named = marker.take_if(|marker| marker.log == id).is_some();
        let first_missing = match replayed {
            Some(replayed) => first_missing(replayed, id).await?.filter(|first| *first >= content.safe_before()),
            None => None,
        };
        let unsent = content.unsent(first_missing.unwrap_or(content.safe_before()));
        let holds = format!("{log} holds {} of commits", human_size(unsent.bytes()));
        match first_missing {
            _ if unsent.is_empty() => {}
            None => self.lose(format_args!(
                "{holds} that the image may lack, but another client has used the image or its journal after them"
            ))?,
            Some(_) if !is_named => self.lose(format_args!("{holds}, but another client has gone on without them"))?,
            Some(position) => {
                if unsent.is_damaged {
                    let intact = human_size(unsent.bytes());
                    self.lose(format_args!(
                        "{log} is damaged, and has lost the commits that follow its first {intact}"
                    ))?;
                }
                left.unsent = Some((LogPosition { log: id, position }, unsent)).filter(|it| !it.1.records.is_empty());
            }
        }
        Ok(())
    }

    /// Removes what was left, once it is replayed or given up.
    pub async fn remove_left(&self, header: &Header, left: LeftLogs) -> Result<()> {
        if left.has_marker {
            header.remove_log_marker().await?;
        }
        for (file, id) in left.files {
            remove_log(&*file, id).await.unwrap_or_else(|error| warn!("cannot remove the last commit log: {error}"));
        }
        self.end_opening();
        Ok(())
    }

    /// Whether what was found at first may still be there.
    pub fn is_opening(&self) -> bool {
        self.is_opening.get()
    }

    /// Nothing is left of what was found at first, or an owner that is alive has it.
    pub fn end_opening(&self) {
        self.is_opening.set(false);
        self.refusal.take();
    }
}

/// The position of a log's first record that the journal lacks, unless the journal has gone on without that log.
async fn first_missing(replayed: &JournalReader, log: Uuid) -> Result<Option<u64>> {
    let last = replayed.position.first().map(|last| last.id);
    let tags = replayed.header.tags().await?.into_iter().filter(|tag| last.is_none_or(|last| tag.number >= last.tag));
    let mut sources = tags.filter_map(|tag| Some((tag.number, tag.source.filter(|source| source.log == log)?)));
    Ok(sources.next().map(|(tag, source)| {
        let entries = last.filter(|last| last.tag == tag).map_or(0, |last| last.number.saturating_add(1));
        source.position.saturating_add(entries)
    }))
}

impl LeftLogs {
    /// Whether we have that file open, under whichever name.
    async fn includes(&self, path: &Path) -> bool {
        join_all(self.files.iter().map(|(file, _)| in_time(file.is_at(path)))).await.iter().flatten().any(|is| *is)
    }

    /// Whether there is anything to append.
    pub fn has_unsent(&self) -> bool {
        self.unsent.is_some()
    }

    /// Appends it, for another replay to apply.
    pub async fn append_to(&mut self, replayed: JournalReader) -> Result<()> {
        let Some((source, unsent)) = self.unsent.take() else { return Ok(()) };
        let (journal, bytes) = (Journal::begin_tag(replayed, Some(source)).await?, unsent.bytes());
        let entries = journal.append(unsent.records.into_iter().map(|record| match record {
            Record::Write(extent) => JournalEvent::Write(extent),
            Record::Discard(range) => JournalEvent::Discard(range, 0),
            Record::Nothing => JournalEvent::Flush,
        }));
        // No other tag may begin while these are on their way.
        while let Err(error) = journal.wait_until_safe(&entries).await {
            if error.kind() == Kind::Fenced {
                return Err(error);
            }
            journal.warnings.warn(format_args!("cannot append the commit log to the journal: {error}"));
            sleep(RETRY_AFTER).await;
        }
        info!("recovered {} of commits", human_size(bytes));
        Ok(())
    }
}
