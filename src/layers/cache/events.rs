//! What the cache does when the image below sends an event.

use std::ops::Range;
use std::rc::Rc;

use tokio::task::spawn_local;

use super::Cache;
use super::policy::Policy;
use crate::disk::{Event, EventReceiver};
use crate::support::error::Result;

const EVERYTHING: Range<u64> = 0..u64::MAX;

impl Cache {
    pub(super) async fn follow(self: Rc<Self>, mut events: EventReceiver) {
        while let Some((event, answer)) = events.recv().await {
            if let Event::WriteBack = event {
                let this = self.clone();
                spawn_local(async move { answer.send(this.apply(event).await) });
                continue;
            }
            let _ = answer.send(self.apply(event).await);
            self.progress.notify_waiters();
            self.work.notify_one();
        }
    }

    async fn apply(&self, event: Event) -> Result<()> {
        match event {
            Event::Pause => self.state().open = false,
            Event::Drain => self.drain().await?,
            Event::WriteBack => self.write_back_answered().await?,
            Event::Resume => self.state().open = true,
            Event::Invalidate => self.state().forget(&EVERYTHING),
            Event::Sharing(sharing) => {
                let mut state = self.state();
                (state.policy, state.sharing) = (Policy::new(self.tuning, sharing), sharing);
                state.forget(&EVERYTHING);
            }
            Event::Resized(followed) => {
                let (mut state, size) = (self.state(), self.disk.geometry().size);
                state.dirty.supersede(&(size..u64::MAX), None);
                state.forget(&EVERYTHING);
                if let Some(follower) = &*self.resizes.borrow() {
                    let _ = follower.send(followed);
                }
            }
            Event::Fenced(error) => self.fence(&error),
        }
        Ok(())
    }
}
