//! Keeps the cache within its share of the daemon's budget.

use std::rc::Rc;

use tokio::time::sleep;
use tracing::warn;

use crate::layers::cache::Cache;
use crate::mapping::state::{MappingDir, ShareFile};
use crate::stack::{SHARE_PERIOD, UsageMeter, limit_memory};
use crate::support::limits::CACHE_SHARE_BYTES_MIN;

/// Follows the share, and reports the cache's usage. Every worker does, since a daemon may start at any time.
pub async fn follow_share(folder: MappingDir, cache: Rc<Cache>) {
    let file = match ShareFile::create(&folder) {
        Ok(file) => file,
        Err(error) => return warn!("no daemon can limit this cache: {error}"),
    };
    let (mut meter, mut reported) = (UsageMeter::new(cache.clone()), None);
    loop {
        limit_memory(&cache, file.share().map_or(cache.size(), |share| share.max(CACHE_SHARE_BYTES_MIN)));
        let usage = meter.measure();
        if reported != Some(usage) && file.set_usage(usage).is_ok() {
            reported = Some(usage);
        }
        sleep(SHARE_PERIOD).await;
    }
}
