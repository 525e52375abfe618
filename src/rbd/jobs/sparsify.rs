//! `rbd sparsify`.

use super::JobContext;
use super::context::OBJECTS_AT_ONCE;
use crate::disk::{Change, IfAbsent, Objects};
use crate::rbd::format::{HEAD, ObjectState};
use crate::rbd::io::CopyScope;
use crate::support::error::{Context, Kind, Result, bail};
use crate::support::limits::KIB;

impl JobContext {
    pub(super) async fn sparsify(&self, run_bytes: u64) -> Result<()> {
        let layout = self.image.layout;
        if !run_bytes.is_power_of_two() || !(4 * KIB..=layout.object_bytes()).contains(&run_bytes) {
            bail!(Invalid, "the sparse size must be a power of two, from 4 KiB to the size of an object");
        }
        let step = async |object: u64| self.sparsify_object(object, run_bytes).await;
        self.for_each_object(layout.object_count(self.metadata().size), OBJECTS_AT_ONCE, step).await
    }

    async fn sparsify_object(&self, object: u64, run_bytes: u64) -> Result<()> {
        let is_migrating = self.image.migration().is_some();
        if self.image.exists(object) == Some(false) || (is_migrating && !self.session.data.exists(object).await?) {
            return Ok(());
        }
        // Any change would make a copy that was cut short look finished.
        self.image.copy_from_source(object, CopyScope::Source).await?;
        // `rbd-mirror` would miss zeros that have been written since its last snapshot, if they became a hole.
        if let Some(snapshot) = self.image.mirror_snapshot()
            && self.session.data.stat(object, snapshot).await? != self.session.data.stat(object, HEAD).await?
        {
            return Ok(());
        }
        // An empty object hides the data of the parent, or of the source.
        let may_remove = self.image.parent_behind(object).is_none() && !is_migrating;
        let map = self.image.map();
        if let Some(map) = &map {
            map.set(object, ObjectState::Pending).await?;
        }
        if self.session.data.sparsify(object, run_bytes, may_remove).await.unless(Kind::Unsupported)?.is_none() {
            self.cut_trailing_zeros(object, run_bytes, may_remove).await?;
        }
        match &map {
            Some(map) => map.set(object, self.actual_state(map, object).await?).await,
            None => Ok(()),
        }
    }

    /// All that can be done in an erasure-coded pool.
    async fn cut_trailing_zeros(&self, object: u64, run_bytes: u64, may_remove: bool) -> Result<()> {
        let data = &self.session.data;
        let Some(stat) = data.stat(object, HEAD).await? else { return Ok(()) };
        let content = data.read(object, 0..stat.bytes).await?.unwrap_or_default();
        let end = content.iter().rposition(|byte| *byte != 0).map_or(0, |last| last as u64 + 1);
        let change = match end.next_multiple_of(run_bytes) {
            0 if may_remove => Change::Remove,
            end if end < stat.bytes => Change::Truncate(end),
            _ => return Ok(()),
        };
        data.change(object, change, IfAbsent::Skip).await.map(drop)
    }
}
