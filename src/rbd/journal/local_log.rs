//! Answering flushes from the journal, or from a local log that has the entries which are not safe yet.
//!
//! A log lasts for one tag, and a record's position is its entry's number. The log is made before the image's metadata
//! names it, and removed after that name. So metadata without its log always means that commits may be missing.

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use tracing::{error, warn};
use uuid::Uuid;

use super::Journal;
use super::unsent::LogRefusal;
use crate::commit_log::{
    CommitMode, CommitOptions, CommitStatus, LogFile, LogHeader, LogStorage, LogWriter, Record, in_time,
};
use crate::disk::Identity;
use crate::rbd::format::{JournalEvent, LogMarker};
use crate::support::error::{Error, Kind, Result, bail};
use crate::support::spec::Spec;

/// How one image's flushes are to be answered, and where its log would be.
pub struct CommitPlan {
    pub(super) options: CommitOptions,
    pub(super) storage: Rc<dyn LogStorage>,
    /// It stands for the image's identity.
    pub(super) image: Uuid,
    pub(super) name: String,
    /// Something was found when the image was opened, and has not been dealt with. Only that may be given up.
    pub(super) is_opening: Cell<bool>,
    pub(super) refusal: RefCell<Option<LogRefusal>>,
}

/// What a journal has of a local log.
#[derive(Default)]
pub(super) enum LocalLog {
    #[default]
    Unused,
    Open(Rc<LogWriter>),
    Failed(Error),
}

/// A job's events need no record: the job begins only once its first is safe, and a replay sees it through.
pub(super) fn record_of(event: &JournalEvent) -> Record {
    match event {
        JournalEvent::Write(extent) => Record::Write(extent.clone()),
        JournalEvent::Discard(range, _) => Record::Discard(range.clone()),
        _ => Record::Nothing,
    }
}

impl CommitPlan {
    /// For the image that `spec` names now.
    pub fn new(options: CommitOptions, storage: Rc<dyn LogStorage>, identity: &Identity, spec: &Spec) -> Self {
        let Identity { cluster, pool, namespace, image, .. } = identity;
        let image = Uuid::new_v5(&Uuid::nil(), format!("{cluster}/{pool}/{namespace}/{image}").as_bytes());
        Self { options, storage, image, name: spec.to_string(), is_opening: false.into(), refusal: None.into() }
    }

    pub(super) fn path(&self) -> Option<PathBuf> {
        self.options.dir.as_ref().map(|dir| dir.join(format!("{}.log", self.image)))
    }

    /// A new log if the mode has one, and the metadata that must name it before it is used.
    pub(super) async fn create_log(&self) -> (LocalLog, Option<LogMarker>) {
        let Some(path) = self.path().filter(|_| self.options.mode == CommitMode::Local) else {
            return (LocalLog::Unused, None);
        };
        let (id, image) = (Uuid::new_v4(), self.image);
        let header = LogHeader { id, image, name: self.name.clone(), bytes: self.options.log_bytes };
        match self.create_file(&path, &header).await {
            Ok(file) => {
                let host = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into();
                (LocalLog::Open(LogWriter::new(&header, file)), Some(LogMarker { host, path, log: id, image }))
            }
            Err(failure) => {
                error!("cannot create {}, so commits wait for the journal: {failure}", path.display());
                (LocalLog::Failed(failure), None)
            }
        }
    }

    /// The folder may have changed since the image was mapped, and a worker that replaces another has not looked at it.
    async fn create_file(&self, path: &Path, header: &LogHeader) -> Result<Box<dyn LogFile>> {
        let dir = path.parent().unwrap_or(path);
        in_time(self.storage.prepare(dir)).await?;
        let found = in_time(self.storage.list(dir)).await?.into_iter().find(|(found, _)| found == path);
        if let Some(other) = found.and_then(|(_, header)| header).filter(|other| other.image != self.image) {
            bail!(Invalid, "the log of another image, {}, is in its place; move that away", other.name);
        }
        in_time(self.storage.create(path, header)).await
    }
}

impl Journal {
    pub(super) fn log(&self) -> Option<Rc<LogWriter>> {
        if let LocalLog::Open(log) = &*self.local.borrow() { Some(log.clone()) } else { None }
    }

    /// Answers a client's flush.
    pub async fn flush(self: &Rc<Self>) -> Result<()> {
        self.flushes.borrow_mut().note_flush();
        self.commit_appended().await
    }

    /// Waits until all entries so far are safe, or in the local log.
    pub(super) async fn commit_appended(self: &Rc<Self>) -> Result<()> {
        let end = self.queue.borrow().next;
        let safe = || self.wait_for_entries(end);
        if let Some(log) = self.log() {
            // The log can stand in for a journal that fails, but not for one that is no longer ours.
            let ended =
                async { Some(safe().await).filter(|it| !it.as_ref().is_err_and(|it| it.kind() != Kind::Fenced)) };
            tokio::select! {
                biased;
                Some(result) = ended => return result,
                is_logged = log.commit(end) => if is_logged {
                    return Ok(());
                },
            }
            if log.failure().is_none() {
                self.warnings.warn("the commit log is full or too far ahead, so commits wait for the journal");
            }
        }
        self.send_now();
        safe().await
    }

    /// Whether the local log has any commit that the journal lacks.
    pub fn depends_on_log(&self) -> bool {
        self.log().is_some_and(|log| log.is_needed())
    }

    /// Gives up the local log. All that it has committed must be safe.
    pub async fn end_log(&self) -> Result<()> {
        // Two removals of the metadata must not overlap, or the later could take the next owner's.
        let _alone = self.committed.lock().await;
        let Some(log) = self.log() else { return Ok(()) };
        let reason = log.close();
        self.header.image().remove_log_marker().await?;
        self.local.replace(LocalLog::Failed(reason));
        log.remove().await.unwrap_or_else(|error| warn!("cannot remove the commit log, which is empty: {error}"));
        Ok(())
    }

    /// The next owner must not depend on a disk that has failed.
    pub(super) async fn end_failed_log(&self) -> Result<()> {
        match self.log() {
            Some(log) if log.failure().is_some() && !log.is_needed() => self.end_log().await,
            _ => Ok(()),
        }
    }

    /// How [`Self::flush`] answers.
    pub fn commit_status(&self) -> CommitStatus {
        let ((lag_bytes, lag), failure) = match &*self.local.borrow() {
            LocalLog::Unused => return CommitStatus { mode: CommitMode::Journal, ..CommitStatus::default() },
            LocalLog::Open(log) => (log.lag(), log.failure()),
            LocalLog::Failed(failure) => (Default::default(), Some(failure.clone())),
        };
        CommitStatus {
            mode: if failure.is_some() { CommitMode::Journal } else { CommitMode::Local },
            reason: failure.map(|failure| format!("the commit log has failed: {failure}")),
            lag_bytes,
            lag_seconds: lag.as_secs_f64(),
        }
    }
}
