//! The memory of clean pages. They are kept side by side, so that what is given up really goes back to the system,
//! which the heap would not ensure.

use memmap2::{MmapMut, MmapOptions};

use crate::layers::cache::meminfo;
use crate::layers::cache::page::PAGE_BYTES;

const PAGE: usize = PAGE_BYTES as usize;
/// Memory is mapped this many frames at a time.
const CHUNK_FRAMES: usize = 128;

/// A list of frames, each of which holds one page.
#[derive(Default)]
pub struct Frames {
    chunks: Vec<MmapMut>,
    /// By frame.
    pages: Vec<u64>,
}

impl Frames {
    pub fn data(&self, frame: usize) -> &[u8] {
        &self.chunks[frame / CHUNK_FRAMES][frame % CHUNK_FRAMES * PAGE..][..PAGE]
    }

    pub fn data_mut(&mut self, frame: usize) -> &mut [u8] {
        &mut self.chunks[frame / CHUNK_FRAMES][frame % CHUNK_FRAMES * PAGE..][..PAGE]
    }

    /// Sees to it that one more frame is at hand, unless there is no memory for it.
    fn reserve(&mut self, options: &mut MmapOptions) -> Option<()> {
        if self.pages.len() == self.chunks.len() * CHUNK_FRAMES {
            if meminfo::is_short() {
                return None;
            }
            self.chunks.push(options.len(CHUNK_FRAMES * PAGE).map_anon().ok()?);
        }
        Some(())
    }

    /// Gets the memory of the next frame alone, which is quick. That of a chunk takes as long as a read from the store.
    pub fn prepare(&mut self) {
        if self.reserve(&mut MmapOptions::new()).is_some() {
            self.data_mut(self.pages.len())[0] = 0;
        }
    }

    /// A new frame for `page`, with any content, unless there is no memory for it.
    pub fn push(&mut self, page: u64) -> Option<usize> {
        self.reserve(MmapOptions::new().populate())?;
        self.pages.push(page);
        Some(self.pages.len() - 1)
    }

    pub fn reassign(&mut self, frame: usize, page: u64) {
        self.pages[frame] = page;
    }

    /// Frees a frame. The last one takes its place, and its page is returned.
    pub fn swap_remove(&mut self, frame: usize) -> Option<u64> {
        self.pages.swap_remove(frame);
        let moved = self.pages.get(frame).copied();
        if moved.is_some() {
            let last: [u8; PAGE] = self.data(self.pages.len()).try_into().expect("a frame is a page long");
            self.data_mut(frame).copy_from_slice(&last);
        }
        // Up to one chunk stays spare, so that a page that comes and goes does not map and unmap it.
        self.chunks.truncate(self.pages.len() / CHUNK_FRAMES + 2);
        moved
    }
}
