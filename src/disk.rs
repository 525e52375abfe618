//! The seam between layers. Data goes down through [`Disk`]; news comes up as [`Event`]s.

use std::cell::RefCell;
use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tokio::sync::{mpsc, oneshot};

use crate::error::{Error, Result, bail};
use crate::limits::MIB;

/// A disk's shape, as of now.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Geometry {
    /// In bytes.
    pub size: u64,
    /// Whether every write is refused.
    pub read_only: bool,
    /// Writes within one aligned run of this many bytes are cheapest when sent together. A power of two.
    pub batch_bytes: u64,
}

impl Geometry {
    /// A writable disk of `size` bytes, with batches of 4 MiB.
    pub fn new(size: u64) -> Self {
        Self { size, read_only: false, batch_bytes: 4 * MIB }
    }
}

/// Bytes and where they belong.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extent {
    /// Where the first byte goes.
    pub offset: u64,
    /// The bytes.
    pub data: Bytes,
}

impl Extent {
    /// The bytes covered.
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.data.len() as u64
    }
}

/// How many bytes the extents hold.
pub fn total_bytes(extents: &[Extent]) -> u64 {
    extents.iter().map(|extent| extent.data.len() as u64).sum()
}

/// Whether a change must be on stable storage before it is answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// The next flush makes it stable.
    OnFlush,
    /// Stable when the call returns.
    Now,
}

/// The ways to drop a range's content.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Clear {
    /// The content is no longer needed. It must read as zeros all the same.
    Discard,
    /// It must read as zeros, and may become a hole.
    Zero,
    /// The same, unless that is no faster than a write.
    FastZero,
    /// It must read as zeros and stay allocated.
    Provision,
}

/// A run of bytes that are all holes, or that may all hold data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// In bytes.
    pub length: u64,
    /// A hole is unallocated and reads as zeros.
    pub hole: bool,
}

impl Run {
    /// Adds this run to a list, merged with the last one if they are alike.
    pub(crate) fn append_to(self, runs: &mut Vec<Run>) {
        match runs.last_mut() {
            _ if self.length == 0 => {}
            Some(last) if last.hole == self.hole => last.length += self.length,
            _ => runs.push(self),
        }
    }
}

/// A range of bytes to read and write, used from one thread.
///
/// Implement it under [`#[async_trait(?Send)]`](crate::async_trait). Callers pass non-empty ranges within the size, and
/// poll every call to its end. Calls may run at the same time, in any order. A disk below the cache is never given two
/// changes that overlap at once.
#[async_trait(?Send)]
pub trait Disk {
    /// The shape.
    fn geometry(&self) -> Geometry;

    /// False while it is unknown whether the last [`Sharing`] still holds. Copies of the data must not be used then,
    /// and no write may be answered.
    #[doc(hidden)]
    fn is_current(&self) -> bool {
        true
    }

    /// Waits until it is current again, or gives the reason why writes must fail instead.
    #[doc(hidden)]
    async fn confirm(&self) -> Result<()> {
        Ok(())
    }

    /// Exactly the bytes of `range`.
    async fn read(&self, range: Range<u64>) -> Result<Bytes>;

    /// Writes extents that do not overlap each other.
    async fn write(&self, extents: Vec<Extent>, durability: Durability) -> Result<()>;

    /// Makes a range read as zeros. By default it writes them.
    async fn clear(&self, range: Range<u64>, how: Clear, durability: Durability) -> Result<()> {
        if how == Clear::FastZero {
            bail!(Unsupported, "zeros are no faster than a write");
        }
        let zeros = Bytes::from(vec![0; MIB.min(range.end - range.start) as usize]);
        for (_, part) in split(&range, MIB) {
            self.write(vec![Extent { offset: part.start, data: zeros.slice(relative(&part, part.start)) }], durability)
                .await?;
        }
        Ok(())
    }

    /// Makes every change that has returned stable.
    async fn flush(&self) -> Result<()>;

    /// Describes the start of `range`: at least one byte of it, and no more than all. By default it has no holes.
    async fn allocation(&self, range: Range<u64>) -> Result<Vec<Run>> {
        Ok(vec![Run { length: range.end - range.start, hole: false }])
    }

    /// A hint that `range` will be read soon. The cache does not pass it on.
    #[doc(hidden)]
    async fn prefetch(&self, _range: Range<u64>) -> Result<()> {
        Ok(())
    }

    /// Asks for the right to write. It returns after [`Event::Resume`], or with the reason why none is coming.
    #[doc(hidden)]
    async fn claim(&self) -> Result<()> {
        Ok(())
    }
}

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
    Yielded,
}

/// What an image tells the cache above it. A cache starts out paused, and [`Sharing::Yielded`].
#[derive(Debug)]
pub enum Event {
    /// Admit no more writes.
    Pause,
    /// Pause, and answer once nothing is dirty or in flight.
    Drain,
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
pub type Events = mpsc::UnboundedReceiver<(Event, oneshot::Sender<Result<()>>)>;

/// The sending end of an image's events.
pub struct Upstream(mpsc::UnboundedSender<(Event, oneshot::Sender<Result<()>>)>);

impl Upstream {
    /// Both ends of a new channel.
    pub fn channel() -> (Self, Events) {
        let (sender, events) = mpsc::unbounded_channel();
        (Self(sender), events)
    }

    /// All the news of a disk that nobody else uses.
    pub fn alone() -> Events {
        let (upstream, events) = Self::channel();
        drop((upstream.send(Event::Sharing(Sharing::Exclusive)), upstream.send(Event::Resume)));
        events
    }

    /// Queues the event now. The future ends when it has taken effect, or at once if nobody listens.
    pub fn send(&self, event: Event) -> impl Future<Output = Result<()>> + use<> {
        let (answer, answered) = oneshot::channel();
        let _ = self.0.send((event, answer));
        async { answered.await.unwrap_or(Ok(())) }
    }
}

/// The bytes that two ranges share, if any.
pub fn overlap(a: &Range<u64>, b: &Range<u64>) -> Option<Range<u64>> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|shared| !shared.is_empty())
}

/// `range` as indices into a buffer that begins at offset `base`.
pub fn relative(range: &Range<u64>, base: u64) -> Range<usize> {
    (range.start - base) as usize..(range.end - base) as usize
}

/// The numbers of the `unit`-sized blocks that `range` touches.
pub fn blocks(range: &Range<u64>, unit: u64) -> Range<u64> {
    range.start / unit..range.end.div_ceil(unit)
}

/// Each `unit`-sized block that `range` touches, with the part of `range` inside it.
pub fn split(range: &Range<u64>, unit: u64) -> impl Iterator<Item = (u64, Range<u64>)> + use<> {
    let Range { start, end } = *range;
    blocks(range, unit).map(move |block| (block, start.max(block * unit)..end.min((block + 1).saturating_mul(unit))))
}

/// Joins buffers, without a copy if there is only one.
pub fn concat(mut parts: Vec<Bytes>) -> Bytes {
    if parts.len() == 1 {
        return parts.swap_remove(0);
    }
    let mut whole = Vec::with_capacity(parts.iter().map(Bytes::len).sum());
    // Each part is freed as soon as it has been copied.
    parts.into_iter().for_each(|part| whole.extend_from_slice(&part));
    whole.into()
}

/// Runs every future to its end, even after one has failed, and gives their values in order or the first error.
pub async fn finish_all<T>(futures: impl IntoIterator<Item = impl Future<Output = Result<T>>>) -> Result<Vec<T>> {
    futures_util::future::join_all(futures).await.into_iter().collect()
}

/// Does `work` for each item, for up to `limit` at a time. After a failure it starts no more, and finishes the others.
pub async fn for_each_bounded<T>(
    items: impl Iterator<Item = T>,
    limit: usize,
    work: impl AsyncFn(T) -> Result<()>,
) -> Result<()> {
    let failure = RefCell::new(None);
    let items = stream::iter(items.take_while(|_| failure.borrow().is_none()));
    let all = items.for_each_concurrent(limit, async |item| {
        if let Err(error) = work(item).await {
            failure.replace(Some(error));
        }
    });
    all.await;
    failure.take().map_or(Ok(()), Err)
}
