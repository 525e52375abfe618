//! Reads a file of dirty pages that another process has written. Nothing in it is taken on trust.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use bytes::{Buf, BytesMut};

use super::slots::{ENTRY_BYTES, HEADER_BYTES, MAGIC, VERSION, checksum, data_start};
use crate::disk::Extent;
use crate::layers::cache::SPAN_BYTES_MAX;
use crate::layers::cache::page::{PAGE_BYTES, SECTOR_BYTES, Sectors};
use crate::support::error::{Result, bail};
use crate::support::limits::{CACHE_BYTES_MAX, IMAGE_BYTES_MAX};

/// A slot in use.
struct PageVersion {
    sequence: u64,
    /// Where its data is in the file.
    position: u64,
    /// The whole word: the sectors that count, and above them those that it was published with.
    sectors: u64,
    checksum: u64,
}

/// The writes that a file holds.
pub struct DirtyFileReader {
    file: File,
    /// Each page's versions, oldest first.
    pages: BTreeMap<u64, Vec<PageVersion>>,
}

impl DirtyFileReader {
    /// Reads the index. The file's writer may still be alive, if only `bytes` is wanted.
    pub fn open(file: File) -> Result<Self> {
        let mut header = [0; 24];
        let whole = file.read_exact_at(&mut header, 0).is_ok();
        let Some(mut fields) = header.strip_prefix(MAGIC).filter(|_| whole) else {
            bail!(Invalid, "it is damaged: it does not begin as a file of dirty pages")
        };
        let (version, count) = (fields.get_u64_le(), fields.get_u64_le());
        if version != VERSION {
            bail!(Unsupported, "it has version {version}, and this release knows only {VERSION}");
        }
        if count > CACHE_BYTES_MAX / PAGE_BYTES || file.metadata()?.len() != data_start(count) + count * PAGE_BYTES {
            bail!(Invalid, "it is damaged: its length does not fit its {count} slots");
        }
        let mut index = vec![0; (count * ENTRY_BYTES) as usize];
        file.read_exact_at(&mut index, HEADER_BYTES)?;
        let mut pages = BTreeMap::<u64, Vec<PageVersion>>::new();
        for (slot, mut entry) in (0..).zip(index.chunks(ENTRY_BYTES as usize)) {
            let [sequence, page, sectors, checksum] = [(); 4].map(|()| entry.get_u64_le());
            if sequence != 0 {
                let position = data_start(count) + slot * PAGE_BYTES;
                pages.entry(page).or_default().push(PageVersion { sequence, position, sectors, checksum });
            }
        }
        pages.values_mut().for_each(|versions| versions.sort_by_key(|version| version.sequence));
        Ok(Self { file, pages })
    }

    /// How many bytes of the image it holds.
    pub fn bytes(&self) -> u64 {
        let sectors = |versions: &Vec<PageVersion>| versions.iter().fold(0, |all, version| all | version.sectors as u8);
        self.pages.values().map(|versions| u64::from(sectors(versions).count_ones()) * SECTOR_BYTES).sum()
    }

    /// The newest content of a page, and the sectors that have any.
    fn page(&self, number: u64, versions: &[PageVersion]) -> Result<([u8; PAGE_BYTES as usize], Sectors)> {
        let (mut page, mut data, mut all) = ([0; _], [0; PAGE_BYTES as usize], Sectors::default());
        for version in versions {
            self.file.read_exact_at(&mut data, version.position)?;
            let (sectors, published) = (Sectors(version.sectors as u8), Sectors((version.sectors >> 8) as u8));
            let is_sound = version.sectors >> 16 == 0
                && !sectors.is_empty()
                && sectors.without(published).is_empty()
                && number < IMAGE_BYTES_MAX / PAGE_BYTES
                && version.checksum == checksum(version.sequence, number, published, &data);
            if !is_sound {
                bail!(Invalid, "it is damaged: the page at byte {} fails its check", version.position);
            }
            sectors.runs().for_each(|run| page[run.clone()].copy_from_slice(&data[run]));
            all = all.with(sectors);
        }
        Ok((page, all))
    }

    /// Checks every page, so that none is stored if any is damaged.
    pub fn verify(&self) -> Result<()> {
        self.pages.iter().try_for_each(|(number, versions)| self.page(*number, versions).map(drop))
    }

    /// The writes, in groups of neighbours. No two overlap, so their order does not matter.
    pub fn into_writes(mut self) -> impl Iterator<Item = Result<Vec<Extent>>> {
        const GROUP_PAGES: u64 = SPAN_BYTES_MAX / PAGE_BYTES;
        std::iter::from_fn(move || {
            let first = self.pages.keys().next()? / GROUP_PAGES;
            let mut runs: Vec<(u64, BytesMut)> = Vec::new();
            while let Some(entry) = self.pages.first_entry().filter(|entry| entry.key() / GROUP_PAGES == first) {
                let (number, versions) = entry.remove_entry();
                let (page, sectors) = match self.page(number, &versions) {
                    Ok(page) => page,
                    Err(error) => return Some(Err(error)),
                };
                for run in sectors.runs() {
                    let offset = number * PAGE_BYTES + run.start as u64;
                    match runs.last_mut() {
                        Some((start, data)) if *start + data.len() as u64 == offset => {
                            data.extend_from_slice(&page[run])
                        }
                        _ => runs.push((offset, page[run].into())),
                    }
                }
            }
            Some(Ok(runs.into_iter().map(|(offset, data)| Extent { offset, data: data.freeze() }).collect()))
        })
    }
}
