//! Keeps the cache within its share of the daemon's budget.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tracing::warn;

use crate::layers::cache::Cache;
use crate::mapping::state::{CacheUsage, MappingDir, ShareFile};
use crate::stack::limit_memory;
use crate::support::limits::CACHE_SHARE_BYTES_MIN;

const PERIOD: Duration = Duration::from_millis(500);
/// A cache counts as active for this long after a request.
const ACTIVE_TIME: Duration = Duration::from_secs(10);

/// Follows the share, and reports the cache's usage. Every worker does, since a daemon may start at any time.
pub async fn follow_share(folder: MappingDir, cache: Rc<Cache>) {
    let file = match ShareFile::create(&folder) {
        Ok(file) => file,
        Err(error) => return warn!("no daemon can limit this cache: {error}"),
    };
    let (mut requests, mut active_until, mut reported) = (0, Instant::now(), None);
    loop {
        limit_memory(&cache, file.share().map_or(cache.size(), |share| share.max(CACHE_SHARE_BYTES_MIN)));
        if std::mem::replace(&mut requests, cache.request_count()) != requests {
            active_until = Instant::now() + ACTIVE_TIME;
        }
        let (size, limit, used) = (cache.size(), cache.limit(), cache.used_bytes());
        let usage = CacheUsage { size, limit, used, is_active: Instant::now() < active_until };
        if reported != Some(usage) && file.set_usage(usage).is_ok() {
            reported = Some(usage);
        }
        sleep(PERIOD).await;
    }
}
