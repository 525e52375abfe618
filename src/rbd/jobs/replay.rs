//! Replays what earlier owners of the lock have appended to the journal and not committed, whoever they were.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use nix::errno::Errno;
use tracing::info;

use super::JobContext;
use crate::disk::{Clear, Disk, Extent};
use crate::rbd::format::{Answer, Job, JournalEvent};
use crate::rbd::io::{DataChange, Image};
use crate::rbd::journal::JournalReader;
use crate::rbd::lock::HeaderSession;
use crate::support::error::{Context, Result};
use crate::support::limits::MIB;

/// Writes that do not overlap are made together, up to these limits.
const GROUP_BYTES_MAX: u64 = 8 * MIB;
const GROUP_WRITES_MAX: usize = 1024;

struct JournalReplay {
    context: JobContext,
    /// By offset.
    writes: BTreeMap<u64, Bytes>,
    write_bytes: u64,
    /// The jobs that have begun and not ended, in that order.
    jobs: Vec<(u64, Job)>,
}

/// Brings the image up to the journal's end, and gives the reader that has got there. No write is admitted meanwhile.
pub async fn replay_journal(session: &Rc<HeaderSession>, image: &Rc<Image>) -> Result<JournalReader> {
    let context = JobContext::new(session.clone(), image.clone(), None, Rc::default());
    let mut replay = JournalReplay { context, writes: BTreeMap::new(), write_bytes: 0, jobs: Vec::new() };
    let mut reader = JournalReader::open(&session.header).await?;
    let (mut last_tag, mut count) = (None, 0_u64);
    while let Some((tag, event)) = reader.next().await? {
        if last_tag.replace(tag) != Some(tag) {
            replay.end_tag().await?;
        }
        replay.apply(event).await?;
        count += 1;
    }
    replay.end_tag().await?;
    image.flush().await?;
    if count > 0 {
        info!("replayed {count} entries of the journal");
    }
    Ok(reader)
}

impl JournalReplay {
    async fn apply(&mut self, event: JournalEvent) -> Result<()> {
        let image = self.context.image.clone();
        let size = image.geometry().size;
        match event {
            JournalEvent::Flush => {}
            JournalEvent::Write(extent) => self.write(extent).await?,
            JournalEvent::WriteSame(_, pattern) if pattern.is_empty() => {}
            JournalEvent::WriteSame(range, pattern) => {
                let run = Bytes::from(pattern.repeat((MIB as usize).div_ceil(pattern.len())));
                for offset in (range.start..range.end.min(size)).step_by(run.len()) {
                    let length = (range.end - offset).min(run.len() as u64);
                    self.write(Extent { offset, data: run.slice(..length as usize) }).await?;
                }
            }
            JournalEvent::CompareAndWrite(extent, expected) => {
                self.store_writes().await?;
                if extent.range().end <= size && image.read_stored(&extent.range()).await? == expected {
                    self.write(extent).await?;
                }
            }
            JournalEvent::Discard(range, unit) => {
                self.store_writes().await?;
                self.discard(range.start.min(size)..range.end.min(size), unit.into()).await?;
            }
            JournalEvent::Begin(number, job) => self.jobs.push((number, job)),
            JournalEvent::End(number, answer) => {
                let ended = self.jobs.extract_if(.., |(begun, _)| *begun == number).last();
                if let Some((_, job)) = ended.filter(|_| answer == Answer::Yes) {
                    self.run(&job).await?;
                }
            }
        }
        Ok(())
    }

    async fn write(&mut self, extent: Extent) -> Result<()> {
        let before = self.writes.range(..extent.range().end).next_back();
        let overlaps = before.is_some_and(|(offset, data)| offset + data.len() as u64 > extent.offset);
        if overlaps || self.write_bytes >= GROUP_BYTES_MAX || self.writes.len() >= GROUP_WRITES_MAX {
            self.store_writes().await?;
        }
        if !extent.data.is_empty() {
            self.write_bytes += extent.data.len() as u64;
            self.writes.insert(extent.offset, extent.data);
        }
        Ok(())
    }

    async fn store_writes(&mut self) -> Result<()> {
        self.write_bytes = 0;
        let extents = std::mem::take(&mut self.writes).into_iter().map(|(offset, data)| Extent { offset, data });
        self.context.image.apply_change(DataChange::Write(extents.collect())).await
    }

    /// Leaves the parts of units at its ends in each object, as librbd has, so that a mirror gets the same.
    async fn discard(&self, range: Range<u64>, unit: u64) -> Result<()> {
        let image = &self.context.image;
        let (object_bytes, unit) = (image.layout.object_bytes(), unit.clamp(1, image.layout.object_bytes()));
        let parts = image.layout.objects(&range).map(|(object, part)| match part {
            part if unit == object_bytes && part.end == object_bytes => (object, part),
            part => (object, part.start.next_multiple_of(unit)..part.end / unit * unit),
        });
        image.clear_objects(parts.filter(|(_, part)| !part.is_empty()), Clear::Discard).await
    }

    /// Its owner has died, or the journal ends here.
    async fn end_tag(&mut self) -> Result<()> {
        for (_, job) in std::mem::take(&mut self.jobs) {
            self.run(&job).await?;
        }
        self.store_writes().await
    }

    async fn run(&mut self, job: &Job) -> Result<()> {
        self.store_writes().await?;
        if *job == Job::Flatten && self.context.metadata().parent.is_none() {
            return Ok(());
        }
        match self.context.run(job).await {
            Err(error) if is_settled(job, error.errno()) => Ok(()),
            result => result.context(|| format!("cannot replay `{job}`")),
        }
    }
}

/// Whether a job that is refused so has been done already, or was refused the first time too.
fn is_settled(job: &Job, errno: Errno) -> bool {
    use Errno::*;
    let settled: &[Errno] = match job {
        Job::CreateSnapshot(..) => &[EEXIST, EDQUOT],
        Job::Rename(_) | Job::RenameSnapshot { .. } => &[EEXIST, ENOENT],
        Job::RemoveSnapshot(_) | Job::Protect(_) => &[ENOENT, EBUSY],
        Job::Unprotect(_) => &[ENOENT, EBUSY, EINVAL],
        Job::LimitSnapshots(_) => &[ERANGE],
        Job::SetMetadata(_, None) => &[ENOENT],
        _ => &[],
    };
    settled.contains(&errno)
}
