//! Read-ahead for sequential streams.
//!
//! What is read ahead waits here in large chunks, apart from the clean pages, so a scan cannot evict the hot set and
//! its data reaches the socket without a copy.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, Shared};
use tokio::time::Instant;

use crate::disk::{Disk, blocks, concat, relative, split};
use crate::layers::cache::page::PAGE_BYTES;
use crate::support::limits::MIB;

const STREAMS_MAX: usize = 16;
const CHUNKS_MAX: usize = 16;
/// Reads in a row that make a stream.
const STREAM_READS_MIN: u64 = 3;
/// What a stream must have read to count as long.
const LONG_BYTES: u64 = 8 * MIB;
/// A chunk that nobody has wanted for this long makes way for another.
const ABANDONED_AFTER: Duration = Duration::from_millis(500);

/// A chunk's data, when it comes. A failed read gives `None`, and whoever needs the data asks again.
type Arrival = Shared<LocalBoxFuture<'static, Option<Bytes>>>;

struct Chunk {
    arrival: Arrival,
    wanted: Instant,
}

#[derive(Default)]
struct Stream {
    next: u64,
    reads: u64,
    bytes: u64,
}

pub struct ReadAhead {
    chunk_bytes: u64,
    /// Most recently read first.
    streams: VecDeque<Stream>,
    /// Chunks whose range has not changed in the store since they were asked for.
    chunks: BTreeMap<u64, Chunk>,
    /// Each read in flight holds a clone, also after its chunk was dropped.
    in_flight: Rc<()>,
}

impl ReadAhead {
    /// Uses at most an eighth of `cache_bytes`.
    pub fn new(cache_bytes: u64) -> Self {
        let chunk_bytes = (1 << (cache_bytes / 8 / CHUNKS_MAX as u64).ilog2()).clamp(PAGE_BYTES, MIB);
        Self { chunk_bytes, streams: VecDeque::new(), chunks: BTreeMap::new(), in_flight: Rc::new(()) }
    }

    /// Fits it to a cache of another size.
    pub fn resize(&mut self, cache_bytes: u64) {
        let resized = Self { in_flight: self.in_flight.clone(), ..Self::new(cache_bytes) };
        if resized.chunk_bytes != self.chunk_bytes {
            *self = resized;
        }
    }

    /// The most memory that chunks take.
    pub fn capacity_bytes(&self) -> u64 {
        self.chunk_bytes * CHUNKS_MAX as u64
    }

    /// Notes a read. If it continues a stream, says how far past it to read: as far as the stream has come.
    pub fn observe(&mut self, range: &Range<u64>) -> Option<u64> {
        let known = self.streams.iter().position(|stream| stream.next == range.start);
        let Stream { reads, bytes, .. } = known.and_then(|index| self.streams.remove(index)).unwrap_or_default();
        let (reads, bytes) = (reads + 1, bytes + (range.end - range.start));
        self.streams.truncate(STREAMS_MAX - 1);
        self.streams.push_front(Stream { next: range.end, reads, bytes });
        (reads >= STREAM_READS_MIN && bytes >= self.chunk_bytes / 4).then_some(bytes)
    }

    /// Whether the read that was observed last is far into its stream, and repeats no other that fits in `room` bytes.
    pub fn is_in_new_long_stream(&self, range: &Range<u64>, room: u64) -> bool {
        let has_read =
            |stream: &Stream| stream.bytes <= room && (stream.next - stream.bytes..stream.next).contains(&range.start);
        self.streams.front().is_some_and(|stream| stream.bytes > LONG_BYTES)
            && !self.streams.iter().skip(1).any(has_read)
    }

    /// Starts to read the chunks of `range`, while there is room, but for those that `is_cached` vouches for.
    pub fn start(&mut self, range: &Range<u64>, disk: &Rc<dyn Disk>, is_cached: impl Fn(&Range<u64>) -> bool) {
        let size = disk.geometry().size;
        for number in blocks(range, self.chunk_bytes) {
            let range = number * self.chunk_bytes..size.min((number + 1) * self.chunk_bytes);
            if range.is_empty() || self.chunks.contains_key(&number) || is_cached(&range) {
                continue;
            }
            if !self.make_room() {
                break;
            }
            let (disk, in_flight) = (disk.clone(), self.in_flight.clone());
            let task = tokio::task::spawn_local(async move {
                let _in_flight = in_flight;
                disk.read(range).await.ok()
            });
            let arrival = task.map(|data| data.ok().flatten()).boxed_local().shared();
            self.chunks.insert(number, Chunk { arrival, wanted: Instant::now() });
        }
    }

    fn make_room(&mut self) -> bool {
        if self.chunks.len() == CHUNKS_MAX {
            let oldest = self.chunks.iter().min_by_key(|(_, chunk)| chunk.wanted);
            if let Some((&number, _)) = oldest.filter(|(_, chunk)| chunk.wanted.elapsed() >= ABANDONED_AFTER) {
                self.chunks.remove(&number);
            }
        }
        self.chunks.len() < CHUNKS_MAX && Rc::strong_count(&self.in_flight) <= CHUNKS_MAX
    }

    /// The bytes of `range`, if chunks cover it. Chunks that end by `consumed` are done with.
    pub fn take(&mut self, range: &Range<u64>, consumed: u64) -> Option<impl Future<Output = Option<Bytes>> + use<>> {
        let mut parts = Vec::new();
        for (number, part) in split(range, self.chunk_bytes) {
            let chunk = self.chunks.get_mut(&number)?;
            chunk.wanted = Instant::now();
            parts.push((chunk.arrival.clone(), relative(&part, number * self.chunk_bytes)));
        }
        for number in range.start / self.chunk_bytes..consumed / self.chunk_bytes {
            self.chunks.remove(&number);
        }
        Some(async move {
            let mut data = Vec::new();
            for (arrival, within) in parts {
                data.push(arrival.await.filter(|chunk| chunk.len() >= within.end)?.slice(within));
            }
            Some(concat(data))
        })
    }

    pub fn forget(&mut self, is_stale: impl Fn(&Range<u64>) -> bool) {
        self.chunks.retain(|number, _| !is_stale(&(number * self.chunk_bytes..(number + 1) * self.chunk_bytes)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_stream_is_new_unless_it_repeats_one_that_fits() {
        let mut read_ahead = ReadAhead::new(128 * MIB);
        let mut pass = |end: u64| {
            let is_new = |(_, range): &(u64, Range<u64>)| {
                read_ahead.observe(range);
                read_ahead.is_in_new_long_stream(range, 11 * MIB)
            };
            Vec::from_iter(split(&(0..end * MIB), MIB).filter(is_new).map(|(number, _)| number))
        };
        assert_eq!((pass(10), pass(12)), (vec![8, 9], vec![10, 11]));
        assert_eq!(pass(12), [10, 11]);
    }
}
