//! The file in which a worker says how much memory its cache uses, and the daemon how much it may.
//!
//! Each side overwrites its own few words in place, so neither waits for the other, and neither needs room in a full
//! folder. `docs/formats.md` has the layout.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, SystemTime};

use super::MappingDir;
use crate::stack::CacheUsage;
use crate::support::error::Result;

const FILE: &str = "share";
const SHARE_OFFSET: u64 = 0;
const USAGE_OFFSET: u64 = 16;
/// A share outlasts a restart of the daemon. One that is gone for good limits nobody.
const SHARE_LIFETIME: Duration = Duration::from_secs(60);

pub struct ShareFile(File);

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

impl ShareFile {
    /// Opens the file, and makes it if need be.
    pub fn create(folder: &MappingDir) -> Result<Self> {
        Ok(Self(File::options().read(true).write(true).create(true).truncate(false).open(folder.0.join(FILE))?))
    }

    /// For the daemon, which must add nothing to a folder that `unmap` may be removing.
    pub fn open(folder: &MappingDir) -> Option<Self> {
        File::options().read(true).write(true).open(folder.0.join(FILE)).ok().map(Self)
    }

    fn read<const N: usize>(&self, offset: u64) -> Option<[u64; N]> {
        let mut words = [[0; 8]; N];
        self.0.read_exact_at(words.as_flattened_mut(), offset).ok().map(|()| words.map(u64::from_le_bytes))
    }

    fn write<const N: usize>(&self, offset: u64, words: [u64; N]) -> Result<()> {
        Ok(self.0.write_all_at(words.map(u64::to_le_bytes).as_flattened(), offset)?)
    }

    /// How many bytes the cache may use, if a daemon has said so lately.
    pub fn share(&self) -> Option<u64> {
        let [bytes, time] = self.read(SHARE_OFFSET)?;
        (now().abs_diff(time) < SHARE_LIFETIME.as_secs()).then_some(bytes)
    }

    pub fn set_share(&self, bytes: u64) -> Result<()> {
        self.write(SHARE_OFFSET, [bytes, now()])
    }

    /// `None` until a worker has served.
    pub fn usage(&self) -> Option<CacheUsage> {
        let [size, limit, used, is_active] = self.read(USAGE_OFFSET)?;
        Some(CacheUsage { size, limit, used, is_active: is_active != 0 })
    }

    pub fn set_usage(&self, CacheUsage { size, limit, used, is_active }: CacheUsage) -> Result<()> {
        self.write(USAGE_OFFSET, [size, limit, used, is_active.into()])
    }
}
