//! A parent's data as its clone would store it: behind the clone's header, and under the clone's key.
//!
//! The clone's reads and copy-ups take these bytes as they are, so the cache and the image see one cipher text whatever
//! the chain looks like. What the parent has never stored stays unwritten, so that a flatten leaves a thin image thin.
//! Zeros that it has stored are encrypted, since other readers must find zeros there.

use std::ops::Range;
use std::rc::Rc;

use async_trait::async_trait;
use bytes::{Bytes, BytesMut};

use super::align_outward;
use super::cipher::{Direction, Engine, is_unwritten};
use crate::disk::{Disk, Durability, Extent, Geometry, Run, concat, overlap, relative, split};
use crate::support::error::{Result, bail};

/// Except in its `Disk` methods, offsets count from the start of the data, where parent and clone agree.
pub struct ParentView {
    parent: Rc<dyn Disk>,
    /// `None` if the parent is plain.
    theirs: Option<Rc<Engine>>,
    ours: Rc<Engine>,
    /// The length of the parent's header.
    their_offset: u64,
    /// How much of the parent's data shows through.
    visible: u64,
    size: u64,
}

/// The plain text of a range, and for each of the clone's sectors in it whether the parent has nothing there.
type ParentData = (Bytes, Vec<bool>);

impl ParentView {
    /// `overlap` counts from the start of the clone's header.
    pub fn new(parent: Rc<dyn Disk>, theirs: Option<Rc<Engine>>, ours: Rc<Engine>, overlap: u64) -> Self {
        let their_offset = theirs.as_ref().map_or(0, |theirs| theirs.data_offset);
        let visible = overlap.saturating_sub(ours.data_offset).min(parent.geometry().size.saturating_sub(their_offset));
        let size = overlap.min(ours.data_offset) + visible.next_multiple_of(ours.sector_bytes);
        Self { parent, theirs, ours, their_offset, visible, size }
    }

    /// A clone that was never formatted has its parent's header. The parent's data must never pass for a part of it.
    async fn read_header(&self, range: Range<u64>) -> Result<Bytes> {
        let mut header = match overlap(&range, &(0..self.their_offset.min(self.parent.geometry().size))) {
            Some(shared) => BytesMut::from(self.parent.read(shared).await?),
            None => BytesMut::new(),
        };
        header.resize((range.end - range.start) as usize, 0);
        Ok(header.freeze())
    }

    async fn read_data(&self, range: Range<u64>) -> Result<Bytes> {
        let sectors = align_outward(&range, self.ours.sector_bytes);
        let (shown, length) = (sectors.start..sectors.end.min(self.visible), (sectors.end - sectors.start) as usize);
        let (plain, holes) = match &self.theirs {
            Some(theirs) => self.read_encrypted(theirs, shown).await?,
            None => self.read_plain(shown).await?,
        };
        let mut stored = BytesMut::from(plain);
        stored.resize(length, 0);
        if holes.contains(&false) {
            stored = self.ours.convert(Direction::Encrypt, sectors.start, stored.freeze()).await?.into();
            let each = stored.chunks_mut(self.ours.sector_bytes as usize).zip(holes);
            each.filter(|(_, is_hole)| *is_hole).for_each(|(sector, _)| sector.fill(0));
        }
        Ok(stored.freeze().slice(relative(&range, sectors.start)))
    }

    /// librbd stores a last sector whole even if the image ends inside it, so this may read a little past the end.
    async fn read_encrypted(&self, theirs: &Engine, range: Range<u64>) -> Result<ParentData> {
        let sectors = align_outward(&range, theirs.sector_bytes);
        let stored = self.parent.read(theirs.stored_at(&sectors)).await?;
        let is_hole = |part| is_unwritten(&stored[relative(&align_outward(&part, theirs.sector_bytes), sectors.start)]);
        let holes = split(&range, self.ours.sector_bytes).map(|(_, part)| is_hole(part)).collect();
        let plain = theirs.convert(Direction::Decrypt, sectors.start, stored).await?;
        Ok((plain.slice(relative(&range, sectors.start)), holes))
    }

    async fn read_plain(&self, range: Range<u64>) -> Result<ParentData> {
        let (plain, sector_bytes) = (self.parent.read(range.clone()).await?, self.ours.sector_bytes);
        let mut holes: Vec<bool> = plain.chunks(sector_bytes as usize).map(is_unwritten).collect();
        let mut start = range.start;
        while start < range.end && holes.contains(&true) {
            for Run { length, hole } in self.parent.rough_allocation(start..range.end).await? {
                if !hole {
                    let touched = start / sector_bytes..(start + length).div_ceil(sector_bytes);
                    holes[relative(&touched, range.start / sector_bytes)].fill(false);
                }
                start += length;
            }
        }
        Ok((plain, holes))
    }

    /// `query` takes the parent's offsets.
    async fn allocation_by(
        &self,
        range: Range<u64>,
        query: impl AsyncFnOnce(Range<u64>) -> Result<Vec<Run>>,
    ) -> Result<Vec<Run>> {
        let offset = self.ours.data_offset;
        let end = range.end.min(offset + self.visible);
        if !(offset..end).contains(&range.start) {
            // This is the header, or what pads the last sector.
            let end = if range.start < offset { range.end.min(offset) } else { range.end };
            return Ok(vec![Run { length: end - range.start, hole: false }]);
        }
        query(range.start - offset + self.their_offset..end - offset + self.their_offset).await
    }
}

#[async_trait(?Send)]
impl Disk for ParentView {
    fn geometry(&self) -> Geometry {
        Geometry { size: self.size, read_only: true, ..self.parent.geometry() }
    }

    async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        let (offset, mut parts) = (self.ours.data_offset, Vec::new());
        if range.start < offset {
            parts.push(self.read_header(range.start..range.end.min(offset)).await?);
        }
        if range.end > offset {
            parts.push(self.read_data(range.start.saturating_sub(offset)..range.end - offset).await?);
        }
        Ok(concat(parts))
    }

    async fn write(&self, _: Vec<Extent>, _: Durability) -> Result<()> {
        bail!(ReadOnly, "a parent is never written")
    }

    async fn flush(&self) -> Result<()> {
        Ok(())
    }

    async fn allocation(&self, range: Range<u64>) -> Result<Vec<Run>> {
        self.allocation_by(range, async |theirs| self.parent.allocation(theirs).await).await
    }

    async fn rough_allocation(&self, range: Range<u64>) -> Result<Vec<Run>> {
        self.allocation_by(range, async |theirs| self.parent.rough_allocation(theirs).await).await
    }
}
