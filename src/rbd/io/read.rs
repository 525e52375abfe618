//! Reads. Where an object is absent, they go on to the parent or a migration's source.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;

use super::layout::ObjectExtent;
use super::{Image, Parent};
use crate::disk::{concat, relative};
use crate::support::concurrent::finish_all;
use crate::support::error::Result;

impl Image {
    pub(super) async fn read_through(&self, range: &Range<u64>, parent: Option<&Parent>) -> Result<Bytes> {
        let mut pieces = self.layout.pieces(range);
        if let (Some(ObjectExtent { object, object_offset, .. }), None) = (pieces.next(), pieces.next()) {
            return match self.read_object(object, object_offset..object_offset + (range.end - range.start)).await? {
                Some(data) => Ok(data),
                None => read_absent(range.clone(), parent).await,
            };
        }
        // Its state is large, and most reads do not need it.
        Box::pin(self.read_pieces(range, parent)).await
    }

    async fn read_object(&self, object: u64, part: Range<u64>) -> Result<Option<Bytes>> {
        if self.is_known_absent(object) {
            return Ok(None);
        }
        let migration = self.migration();
        let may_read = match &migration {
            Some(migration) => Box::pin(migration.may_read(object)).await?,
            None => true,
        };
        let data = if may_read { self.read_existing(object, part).await? } else { None };
        if data.is_none() {
            migration.inspect(|migration| migration.note_fallback());
            self.note_missing(object);
        }
        Ok(data)
    }

    async fn read_existing(&self, object: u64, part: Range<u64>) -> Result<Option<Bytes>> {
        let running = self.meters.read.start();
        let result = self.objects.read(object, part).await;
        running.end(if let Ok(Some(data)) = &result { data.len() as u64 } else { 0 }, result)
    }

    async fn read_pieces(&self, range: &Range<u64>, parent: Option<&Parent>) -> Result<Bytes> {
        let reads = self
            .layout
            .objects(range)
            .map(async |(object, part)| Ok((object, (part.start, self.read_object(object, part).await?))));
        let parts: BTreeMap<u64, (u64, Option<Bytes>)> = finish_all(reads).await?.into_iter().collect();
        // Each run is the data of an object, or a range for which there is none.
        let mut runs: Vec<Result<Bytes, Range<u64>>> = Vec::new();
        for piece in self.layout.pieces(range) {
            match (&parts[&piece.object], runs.last_mut()) {
                ((start, Some(data)), _) => {
                    let data = data.slice((piece.object_offset - start) as usize..);
                    runs.push(Ok(data.slice(relative(&piece.range, piece.range.start))));
                }
                (_, Some(Err(absent))) => absent.end = piece.range.end,
                _ => runs.push(Err(piece.range)),
            }
        }
        drop(parts);
        let filled = runs.into_iter().map(async |run| match run {
            Ok(data) => Ok(data),
            Err(absent) => read_absent(absent, parent).await,
        });
        finish_all(filled).await.map(concat)
    }

    /// Runs a query again if the parent or the source was let go meanwhile: once deleted, it reads as zeros.
    pub(super) async fn with_parent<T>(&self, query: impl AsyncFn(Option<&Parent>) -> Result<T>) -> Result<T> {
        loop {
            self.check_readable()?;
            if let Some(migration) = self.migration() {
                // An object that our own map lacks is yet to be copied, or has nothing in the source.
                let (fallbacks, result) = (migration.fallbacks.get(), Box::pin(query(Some(&migration.behind))).await);
                let is_current = self.migration().is_some_and(|current| Rc::ptr_eq(&current, &migration));
                if (is_current && migration.fallbacks.get() == fallbacks)
                    || Box::pin(migration.is_still_needed()).await?
                {
                    return result;
                }
                continue;
            }
            let parent = self.parent.borrow().clone();
            let unconfirmed_count = || parent.as_deref().map(Parent::unconfirmed_count);
            let (before, result) = (unconfirmed_count(), query(parent.as_deref()).await);
            if parent.as_ref().map(Rc::as_ptr) != self.parent.borrow().as_ref().map(Rc::as_ptr) {
                continue;
            }
            // Any other image follows its header.
            let must_confirm = self.as_ancestor.is_some() && (result.is_err() || unconfirmed_count() != before);
            let Some(parent) = parent.filter(|_| must_confirm) else { return result };
            if Box::pin(self.confirm_parent(&parent)).await? {
                return result;
            }
        }
    }
}

/// What a range reads as where it has no object.
async fn read_absent(range: Range<u64>, parent: Option<&Parent>) -> Result<Bytes> {
    match parent {
        Some(parent) => parent.read(range).await,
        None => Ok(vec![0; (range.end - range.start) as usize].into()),
    }
}
