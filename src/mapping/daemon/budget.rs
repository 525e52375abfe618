//! Shares one amount of memory among the caches of a node.

use crate::mapping::state::{MappingDir, ShareFile};
use crate::stack::shares;
use crate::support::error::Result;
use crate::support::limits::MIB;

/// An eighth of the machine's memory.
pub fn default_memory_budget() -> Result<u64> {
    Ok(nix::sys::sysinfo::sysinfo()?.ram_total() / 8 / MIB * MIB)
}

/// Gives each of these mappings its share.
pub fn share<'a>(budget: u64, folders: impl Iterator<Item = &'a MappingDir>) -> Result<()> {
    // The files are opened twice, so that any number of mappings takes one descriptor.
    let usage = |folder| Some((folder, ShareFile::open(folder)?.usage().unwrap_or_default()));
    let (folders, caches): (Vec<_>, Vec<_>) = folders.filter_map(usage).unzip();
    let set = |(folder, bytes)| ShareFile::open(folder).map_or(Ok(()), |file| file.set_share(bytes));
    folders.into_iter().zip(shares(budget, &caches)).map(set).fold(Ok(()), Result::and)
}
