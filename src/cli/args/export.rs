//! The flags for an image and its cache, which `map` and `serve` share.

use std::ffi::OsString;

use clap::Args;

use super::commit::CommitArgs;
use super::values::cache_size;
use crate::commit_log::CommitOptions;
use crate::layers::cache::Mode;
use crate::stack::Config;
use crate::store::Store;
use crate::support::error::Result;
use crate::support::log;
use crate::support::spec::Spec;

#[derive(Args)]
pub struct ExportArgs {
    /// Refuse writes
    #[arg(long)]
    pub read_only: bool,
    /// The snapshot with this id, which may be one that has no name of its own
    #[arg(long, value_name = "ID")]
    pub snap_id: Option<u64>,
    /// Take the image's lock now, and give it to nobody
    #[arg(long)]
    pub exclusive: bool,
    #[command(flatten)]
    pub cache: CacheArgs,
    #[command(flatten)]
    pub commit: CommitArgs,
}

#[derive(Args)]
pub struct CacheArgs {
    /// When writes are answered
    #[arg(long, value_enum, env = "NBD_CACHE", default_value = "auto")]
    pub cache: Mode,
    /// The most memory for cached data. A bare number means bytes [default: 128M, or rbd_cache_size if that is set]
    #[arg(long, env = "NBD_CACHE_SIZE", value_name = "SIZE", value_parser = cache_size)]
    pub cache_size: Option<u64>,
    /// Append the log to this file
    #[arg(long, env = "NBD_LOG_FILE", value_name = "FILE")]
    pub log_file: Option<OsString>,
}

impl ExportArgs {
    /// Returns what to open and where to log.
    pub fn resolve(
        self,
        store: Store,
        spec: Spec,
        default_log: log::Destination,
    ) -> Result<(Config, log::Destination)> {
        let spec = spec.with_snap_id(self.snap_id)?.in_pool(|| store.default_pool())?;
        let (exclusive, commit) = (self.exclusive, self.commit.resolve()?);
        let config = Config { exclusive, commit, ..self.cache.config(store, spec, self.read_only) };
        Ok((config, self.cache.log(default_log)?))
    }
}

impl CacheArgs {
    pub fn config(&self, store: Store, spec: Spec, read_only: bool) -> Config {
        let (cache_mode, cache_bytes) = (self.cache, self.cache_size);
        Config { store, spec, read_only, exclusive: false, cache_mode, cache_bytes, commit: CommitOptions::default() }
    }

    pub fn log(&self, default: log::Destination) -> Result<log::Destination> {
        let file = self.log_file.as_ref().filter(|path| !path.is_empty());
        Ok(file.map(std::path::absolute).transpose()?.map_or(default, log::Destination::File))
    }
}
