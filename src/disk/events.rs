//! What travels up from an image: events for the cache, and the calls of a quiesce hook.

use async_trait::async_trait;
use tokio::sync::{mpsc, oneshot};

use crate::support::error::{Error, Result};

/// Who else may be changing the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// Nobody: we hold the lock, or the data is a snapshot.
    Exclusive,
    /// The image has no lock to hold, and nobody else seems to have it open.
    Unwatched,
    /// The image has no lock to hold, and another client has it open.
    Watched,
    /// The image has a lock, and we do not hold it.
    Unlocked,
}

/// What an image tells the cache above it. A cache starts out paused, and [`Sharing::Unlocked`].
#[derive(Debug)]
pub enum Event {
    /// Admit no more writes.
    Pause,
    /// Pause, and answer once nothing is dirty or in flight.
    Drain,
    /// Answer once all that is dirty now has been stored. Writes and later events go on meanwhile.
    WriteBack,
    /// Admit writes.
    Resume,
    /// Forget clean data.
    Invalidate,
    /// Forget clean data, and cache as far as this allows.
    Sharing(Sharing),
    /// The size has changed. The sender is dropped once everything above has followed.
    Resized(oneshot::Sender<()>),
    /// Fail all I/O from now on.
    Fenced(Error),
}

/// The receiving end of an image's events. Each comes with the place for its answer.
pub type EventReceiver = mpsc::UnboundedReceiver<(Event, oneshot::Sender<Result<()>>)>;

/// The sending end of an image's events.
#[derive(Clone)]
pub struct EventSender(mpsc::UnboundedSender<(Event, oneshot::Sender<Result<()>>)>);

impl EventSender {
    /// Both ends of a new channel.
    pub fn channel() -> (Self, EventReceiver) {
        let (sender, events) = mpsc::unbounded_channel();
        (Self(sender), events)
    }

    /// All the events of a disk that nobody else uses.
    pub fn alone() -> EventReceiver {
        let (sender, events) = Self::channel();
        drop((sender.send(Event::Sharing(Sharing::Exclusive)), sender.send(Event::Resume)));
        events
    }

    /// Queues the event now. The future ends when it has taken effect, or at once if nobody listens.
    pub fn send(&self, event: Event) -> impl Future<Output = Result<()>> + use<> {
        let (answer, answered) = oneshot::channel();
        let _ = self.0.send((event, answer));
        async { answered.await.unwrap_or(Ok(())) }
    }
}

/// Makes what is above the disk consistent for a snapshot. I/O goes on while its methods run.
#[async_trait(?Send)]
pub trait QuiesceHook {
    /// An error fails the snapshot.
    async fn freeze(&self) -> Result<()>;

    /// Follows every `freeze` that succeeded.
    async fn thaw(&self);
}
