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
        loop {
            let appended = self.queue.borrow().next;
            sleep(COMMIT_EVERY).await;
            if self.is_closed.get() {
                return;
            }
            if self.queue.borrow().next == appended {
                self.append_flush();
            }
            self.log().inspect(|log| log.checkpoint());
            match async {
                self.end_failed_log().await?;
                self.commit().await?;
                self.trim_if_committed().await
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
    pub async fn commit_all(self: &Rc<Self>) -> Result<()> {
        self.send_now();
        let end = self.queue.borrow().next;
        self.wait_for_entries(end).await?;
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
        let (mut queue, width) = (self.queue.borrow_mut(), self.objects.width());
        let waiting = [self.unapplied.borrow().first().copied(), self.oldest_dirty.get()];
        let end = waiting.into_iter().flatten().fold(queue.safe_before(), u64::min);
        let start = end.saturating_sub(width);
        while queue.sets.get(1).is_some_and(|(_, first)| *first <= start) {
            queue.sets.pop_front();
        }
        for number in start..end {
            let (set, _) = queue.sets.iter().rfind(|(_, first)| *first <= number).expect("its set is kept");
            let entry = EntryPosition { object: set * width + number % width, id: EntryId { tag: self.tag, number } };
            advance(&mut position, entry, width);
        }
        position
    }

    /// Trims if we have committed since the last time. A mirror that catches up later trims by itself.
    async fn trim_if_committed(&self) -> Result<()> {
        let mut trimmed_at = self.trimmed_at.lock().await;
        let committed = self.committed.lock().await.clone();
        if committed != *trimmed_at && !self.is_closed.get() {
            self.trim().await?;
            *trimmed_at = committed;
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
        for set in (minimum..needed).take_while(|_| !self.is_closed.get()) {
            self.objects.remove_set(set).await?;
            self.header.set_minimum(set + 1).await?;
        }
        Ok(())
    }
}
