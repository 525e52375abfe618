//! Puts a job in the journal, if the image has one.
//!
//! A mirror stops for good at a job that has failed. So a job is recorded only once it has passed its checks, and is
//! then seen through.

use std::rc::Rc;

use super::JobContext;
use crate::rbd::format::{Answer, Job, JournalEvent};
use crate::rbd::journal::{Appended, Journal};
use crate::support::error::{Kind, Result};

/// A job that the next owner would replay.
pub(super) struct RecordedJob {
    journal: Rc<Journal>,
    entries: Appended,
}

impl RecordedJob {
    /// It need not be replayed any more.
    pub fn finish(self) {
        self.journal.applied(&self.entries);
    }
}

impl JobContext {
    /// Records `job`, runs `step` until it is answered, and records that answer.
    pub(super) async fn recorded(&self, job: &Job, step: impl AsyncFn() -> Result<()>) -> Result<()> {
        let Some(journal) = self.image.journal() else { return self.until_answered(step).await };
        let number = journal.job_number();
        let recorded = self.record(journal.clone(), [JournalEvent::Begin(number, job.clone())]).await?;
        let result = self.until_answered(step).await;
        if !result.as_ref().is_err_and(|error| error.kind() == Kind::Fenced) {
            journal.applied(&journal.append([JournalEvent::End(number, Answer::from(&result))]));
            recorded.finish();
        }
        result
    }

    /// Records `job` as done before it is, for one that writes must follow in the journal while it runs. A mirror holds
    /// those back between a resize's two events. The caller must see it through.
    pub(super) async fn record_ahead(&self, job: &Job) -> Result<Option<RecordedJob>> {
        let Some(journal) = self.image.journal() else { return Ok(None) };
        let number = journal.job_number();
        let events = [JournalEvent::Begin(number, job.clone()), JournalEvent::End(number, Answer::Yes)];
        self.record(journal, events).await.map(Some)
    }

    /// What has been applied is committed too: a write that was replayed after a snapshot would show up in its diff.
    async fn record(
        &self,
        journal: Rc<Journal>,
        events: impl IntoIterator<Item = JournalEvent>,
    ) -> Result<RecordedJob> {
        let entries = journal.append(events);
        let stored = async || {
            let (safe, committed) = tokio::join!(journal.wait_until_safe(&entries), journal.commit());
            safe.and(committed)
        };
        self.until_done(stored).await?;
        Ok(RecordedJob { journal, entries })
    }
}
