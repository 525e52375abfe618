//! Recording how far the image has followed the journal, and removing the objects that every client is done with.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::sleep;

use super::Journal;
use super::reader::advance;
use crate::rbd::format::{EntryId, EntryPosition};
use crate::support::error::{Kind, Result};

/// After a crash, the next owner replays about this much.
const COMMIT_EVERY: Duration = Duration::from_secs(1);

impl Journal {
    pub(super) async fn keep_committing(self: Rc<Self>) {
        let mut trimmed_at = Vec::new();
        loop {
            let appended = self.recorder.borrow().next;
            sleep(COMMIT_EVERY).await;
            if self.is_closed.get() {
                return;
            }
            if self.recorder.borrow().next == appended {
                self.append_flush();
            }
            match async {
                self.commit().await?;
                self.trim_unless_at(&mut trimmed_at).await
            }
            .await
            {
                Err(error) if error.kind() == Kind::Fenced => return,
                Err(error) => self.warnings.warn(format_args!("cannot commit or trim the journal: {error}")),
                Ok(()) => {}
            }
        }
    }

    /// Commits every entry so far, but for those from the first change that has not been applied.
    pub async fn commit_all(&self) -> Result<()> {
        let end = self.recorder.borrow().next;
        self.wait(|recorder| recorder.safe_before() >= end).await?;
        self.commit().await
    }

    /// Commits the entries that are safe and applied.
    pub async fn commit(&self) -> Result<()> {
        let mut committed = self.committed.lock().await;
        let position = self.advanced(committed.clone());
        if position != *committed && !self.is_closed.get() {
            self.header.commit(&position).await?;
            *committed = position;
            self.header.announce();
        }
        Ok(())
    }

    fn advanced(&self, mut position: Vec<EntryPosition>) -> Vec<EntryPosition> {
        let (mut recorder, width) = (self.recorder.borrow_mut(), self.objects.width());
        let end = recorder.safe_before().min(self.unapplied.borrow().first().copied().unwrap_or(u64::MAX));
        let start = end.saturating_sub(width);
        while recorder.sets.get(1).is_some_and(|(_, first)| *first <= start) {
            recorder.sets.pop_front();
        }
        for number in start..end {
            let (set, _) = recorder.sets.iter().rfind(|(_, first)| *first <= number).expect("its set is kept");
            let entry = EntryPosition { object: set * width + number % width, id: EntryId { tag: self.tag, number } };
            advance(&mut position, entry, width);
        }
        position
    }

    /// Trims if we have committed since the last time. A mirror that catches up later trims by itself.
    async fn trim_unless_at(&self, trimmed_at: &mut Vec<EntryPosition>) -> Result<()> {
        let committed = self.committed.lock().await;
        if *committed != *trimmed_at && !self.is_closed.get() {
            self.trim().await?;
            trimmed_at.clone_from(&committed);
        }
        Ok(())
    }

    async fn trim(&self) -> Result<()> {
        let (minimum, active) = self.header.sets().await?;
        if minimum == active {
            return Ok(());
        }
        let mut needed = active;
        for client in self.header.clients().await?.iter().filter(|client| client.is_connected) {
            let sets = client.position.iter().map(|entry| entry.object / self.objects.width());
            let lag = active.saturating_sub(sets.clone().next().unwrap_or(0));
            if !client.id.is_empty() && self.header.lag_sets_max().is_some_and(|most| lag > most) {
                self.warnings.warn("a mirror has fallen too far behind, and is disconnected; it needs a resync");
                self.header.disconnect(client).await?;
                self.header.announce();
            } else {
                needed = needed.min(sets.min().unwrap_or(minimum));
            }
        }
        for set in minimum..needed {
            self.objects.remove_set(set).await?;
            self.header.set_minimum(set + 1).await?;
        }
        Ok(())
    }
}
