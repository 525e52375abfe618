//! The data objects that an image is striped over, in whichever store.

use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, future, stream};

use super::Extent;
use crate::support::error::Result;

const PROBES_IN_FLIGHT: usize = 64;

/// A change to one object, in offsets within it.
#[derive(Clone, Debug)]
pub enum Change {
    /// Writes extents.
    Write(Vec<Extent>),
    /// Writes zeros that take up space.
    Provision(Range<u64>),
    /// Gives an object its parent's data, in the head and in every snapshot, unless it exists.
    CopyUp(Vec<Extent>),
    /// Makes a range read as zeros.
    Zero(Range<u64>),
    /// Makes everything from this offset on read as zeros.
    Truncate(u64),
    /// Removes the object.
    Remove,
}

/// What a change does if its object is absent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IfAbsent {
    /// It creates it.
    Create,
    /// Nothing, as the change only drops data.
    Skip,
    /// Nothing, and the caller must be told.
    Refuse,
}

/// The data objects of one image, by number.
#[async_trait(?Send)]
pub trait Objects {
    /// Exactly the bytes of `range`, with zeros past what is stored, or `None` if the object is absent.
    async fn read(&self, object: u64, range: Range<u64>) -> Result<Option<Bytes>>;

    /// Applies a change. False means that the object was absent and still is, which only `Refuse` always reports.
    async fn change(&self, object: u64, change: Change, if_absent: IfAbsent) -> Result<bool>;

    /// Whether changes preserve any snapshot.
    fn has_snapshots(&self) -> bool {
        false
    }

    /// Why operations have been waiting for seconds, if they have.
    fn stall(&self) -> Option<String> {
        None
    }

    /// Whether the object is there.
    async fn exists(&self, object: u64) -> Result<bool>;

    /// Where its data ends, if it is there.
    async fn length(&self, object: u64) -> Result<Option<u64>>;

    /// Whether it is there in a snapshot.
    async fn exists_in(&self, _object: u64, _snapshot: u64) -> Result<bool> {
        Ok(false)
    }

    /// Makes every change that has returned stable.
    async fn sync(&self) -> Result<()>;
}

/// Whether any of the first `count` objects exists.
pub async fn any_exists(objects: &dyn Objects, count: u64) -> Result<bool> {
    let probes = stream::iter(0..count).map(|object| objects.exists(object));
    probes.buffer_unordered(PROBES_IN_FLIGHT).try_any(future::ready).await
}
