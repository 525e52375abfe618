//! The read path.
//!
//! A read copies the dirty data of its range before it waits for anything. Every write answered by then is either in
//! that copy or already in the store, so the store's answer with the copy laid over it is right.

use std::ops::Range;

use bytes::{Bytes, BytesMut};
use futures_util::future::join;
use tokio::time::Instant;

use super::clean::Priority;
use super::page::PAGE_BYTES;
use super::{Cache, CacheState, meminfo};
use crate::disk::{RangeSet, Run, blocks, relative, split};
use crate::support::error::Result;
use crate::support::limits::{KIB, MIB};

/// A read this long counts as a scan even if it stands alone.
const SCAN_BYTES: u64 = 256 * KIB;
/// No region is read whole while this much is being read.
const FILLING_BYTES_MAX: u64 = 4 * MIB;

impl CacheState {
    fn holds(&self, range: &Range<u64>) -> bool {
        split(range, PAGE_BYTES).all(|(page, part)| self.clean.contains(page) || self.dirty.covers(page, &part))
    }

    fn hit(&mut self, range: &Range<u64>) -> Bytes {
        let mut data = Vec::with_capacity((range.end - range.start) as usize);
        for (page, part) in split(range, PAGE_BYTES) {
            match self.clean.get(page) {
                Some(clean) => data.extend_from_slice(&clean[relative(&part, page * PAGE_BYTES)]),
                None => data.resize((part.end - range.start) as usize, 0),
            }
        }
        lay_over(&mut data, range.start, self.dirty.runs(range));
        data.into()
    }
}

fn lay_over(data: &mut [u8], base: u64, runs: impl IntoIterator<Item = (u64, impl AsRef<[u8]>)>) {
    for (offset, run) in runs {
        data[(offset - base) as usize..][..run.as_ref().len()].copy_from_slice(run.as_ref());
    }
}

impl Cache {
    pub(super) async fn read_range(&self, range: Range<u64>) -> Result<Bytes> {
        let (window, dirty) = {
            let mut state = self.state();
            state.check()?;
            let window = state.read_ahead.observe(&range);
            state.clean.note_read();
            if state.holds(&range) && self.disk.has_lease() {
                state.hits += 1;
                return Ok(state.hit(&range));
            }
            (window, state.dirty.runs(&range).map(|(offset, data)| (offset, data.to_vec())).collect::<Vec<_>>())
        };
        let room = self.state().pages * PAGE_BYTES;
        let priority = match window {
            Some(_) if self.state().read_ahead.is_in_new_long_stream(&range, room) => Priority::LongScan,
            None if range.end - range.start < SCAN_BYTES => Priority::Normal,
            _ => Priority::Scan,
        };
        let (stored, was_ahead) = self.fetch(&range, window, priority).await?;
        if was_ahead {
            self.state().hits += 1
        } else {
            self.state().misses += 1;
            self.state().pacer.note_miss(Instant::now());
        }
        if dirty.is_empty() {
            return Ok(stored);
        }
        let mut data = BytesMut::from(stored);
        lay_over(&mut data, range.start, dirty);
        Ok(data.freeze())
    }

    /// What the store holds in `range`, and whether it was read ahead. It is kept if that is allowed, and `window` more
    /// bytes are read ahead.
    async fn fetch(&self, range: &Range<u64>, window: Option<u64>, priority: Priority) -> Result<(Bytes, bool)> {
        if !self.state().policy.keeps_clean || !self.disk.has_lease() {
            return Ok((self.check_fenced(self.disk.read(range.clone()).await)?, false));
        }
        let end = range.end.next_multiple_of(PAGE_BYTES).min(self.disk.geometry().size).max(range.end);
        let pages = range.start / PAGE_BYTES * PAGE_BYTES..end;
        let (fill, arrival, region) = {
            let CacheState { read_ahead, clean, region_prefetch, .. } = &mut *self.state();
            let is_cached = |chunk: &Range<u64>| blocks(chunk, PAGE_BYTES).all(|page| clean.contains(page));
            if let Some(window) = window {
                // A client that keeps its own reads in flight needs less, and more would only lengthen their queue.
                let window = window.min((read_ahead.capacity_bytes() / 2).saturating_sub(clean.filling_bytes()));
                read_ahead.start(&(range.start..range.end + window), &self.disk, is_cached);
            }
            let arrival = read_ahead.take(&pages, range.end);
            let may_widen = priority == Priority::Normal && arrival.is_none() && !clean.is_full();
            let region = may_widen
                .then(|| region_prefetch.miss(&pages))
                .flatten()
                .filter(|_| clean.filling_bytes() < FILLING_BYTES_MAX && !meminfo::is_short());
            (clean.begin_fill(&pages), arrival, region)
        };
        let mut was_ahead = arrival.is_some();
        let prefetched = match (arrival, region) {
            (Some(arrival), _) => arrival.await,
            (None, Some(region)) => self.read_around(&pages, region).await,
            (None, None) => None,
        };
        was_ahead &= prefetched.is_some();
        let result = match prefetched {
            Some(data) => Ok(data),
            // Memory for the answer is got while the store works.
            None => self.check_fenced(
                join(self.disk.read(pages.clone()), async { self.state().clean.prepare(priority) }).await.0,
            ),
        };
        self.state().clean.end_fill(fill, result.as_deref().unwrap_or_default(), priority);
        Ok((result?.slice(relative(range, pages.start)), was_ahead))
    }

    /// Reads `pages` with the rest of their region, which is kept in room that is free. A failure is not reported.
    async fn read_around(&self, pages: &Range<u64>, region: Range<u64>) -> Option<Bytes> {
        let region = region.start..region.end.min(self.disk.geometry().size).max(pages.end);
        let fill = self.state().clean.begin_fill(&region);
        let data = self.disk.read(region.clone()).await.ok();
        self.state().clean.end_fill(fill, data.as_deref().unwrap_or_default(), Priority::Scan);
        // A slice would keep all of it in memory until the client has taken the reply.
        data.map(|data| Bytes::copy_from_slice(&data[relative(pages, region.start)]))
    }

    /// Brings the start of `range` into the cache, up to half of it.
    pub(super) async fn load(&self, range: Range<u64>) -> Result<()> {
        let end = range.end.min(range.start + self.state().pages * PAGE_BYTES / 2);
        for (_, part) in split(&(range.start..end), MIB) {
            self.state().check()?;
            if self.state().policy.keeps_clean && !self.state().holds(&part) {
                self.fetch(&part, None, Priority::Normal).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn allocation_with_dirty(&self, range: Range<u64>) -> Result<Vec<Run>> {
        self.state().check()?;
        let dirty: Vec<Range<u64>> =
            self.state().dirty.runs(&range).map(|(offset, data)| offset..offset + data.len() as u64).collect();
        let stored = RangeSet::of_data(range.start, &self.check_fenced(self.disk.allocation(range).await)?);
        Ok(RangeSet::new(stored.within(), stored.parts().chain(dirty)).runs())
    }
}
