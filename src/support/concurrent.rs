//! Runs several futures at once without cancelling any, since a cancelled write may still reach the store.

use std::cell::RefCell;

use futures_util::{StreamExt, stream};

use super::error::Result;

/// Runs every future to its end, even after one has failed, and gives their values in order or the first error.
pub async fn finish_all<T>(futures: impl IntoIterator<Item = impl Future<Output = Result<T>>>) -> Result<Vec<T>> {
    futures_util::future::join_all(futures).await.into_iter().collect()
}

/// Does `work` for each item, for up to `limit` at a time. After a failure it starts no more, and finishes the others.
pub async fn for_each_bounded<T>(
    items: impl Iterator<Item = T>,
    limit: usize,
    work: impl AsyncFn(T) -> Result<()>,
) -> Result<()> {
    let failure = RefCell::new(None);
    let items = stream::iter(items.take_while(|_| failure.borrow().is_none()));
    let all = items.for_each_concurrent(limit, async |item| {
        if let Err(error) = work(item).await {
            failure.replace(Some(error));
        }
    });
    all.await;
    failure.take().map_or(Ok(()), Err)
}
