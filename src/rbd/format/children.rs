//! The records that tie a clone to its parent.
//!
//! A clone of the first format is listed in `rbd_children` in its own pool, and one of the second in its parent's header.

use std::ffi::CStr;

use bytes::Buf;

use super::codec::{Decode, Encoder};
use super::{Header, ParentSpec};
use crate::rados::{Call, View, WriteOp};
use crate::support::error::{Context, Kind, Result};

const CHILDREN: &CStr = c"rbd_children";
/// Among the operation features: it is a clone of the second format.
const CLONE_CHILD: u64 = 2;

fn detach(snapshot: u64, pool: i64, id: &str, namespace: &str) -> Call {
    let child = Encoder::new().u64(pool as u64).bytes(id).bytes(namespace).versioned(2);
    Encoder::new().u64(snapshot).raw(&child.0).rbd(c"child_detach")
}

impl Header {
    /// Takes this image off the list of its parent's clones. The parent may be removed from then on.
    pub async fn detach_from(&self, parent: &ParentSpec) -> Result<()> {
        let detached = if self.op_features().await? & CLONE_CHILD != 0 {
            let call = detach(parent.snapshot, self.pool_id, &self.id, &self.namespace);
            async { self.writable_parent(parent)?.change(call).await }.await
        } else {
            let call = Encoder::new().u64(parent.pool as u64).bytes(&parent.id).u64(parent.snapshot).bytes(&self.id);
            self.change_object(CHILDREN, &[WriteOp::Call(call.rbd(c"remove_child"))]).await
        };
        detached.unless(Kind::NotFound).map(drop).context(|| format!("cannot detach from its parent {parent}"))
    }

    /// Makes the head an image without a parent, and with deep-flatten the snapshots too.
    pub async fn remove_parent(&self) -> Result<()> {
        self.change(Encoder::new().rbd(c"parent_detach")).await.unless(Kind::NotFound).map(drop)
    }

    /// Whether a snapshot has clones of the second format. Those whose pool was deleted are taken off its list.
    pub async fn has_children(&self, snapshot: u64) -> Result<bool> {
        let listed = self.get(Encoder::new().u64(snapshot).rbd(c"children_list")).await.unless(Kind::NotFound)?;
        let Some(mut listed) = listed else { return Ok(false) };
        let children = listed.take_list(|list| {
            let mut child = list.take_versioned()?;
            Ok((child.try_get_i64_le()?, child.take_string()?, child.take_string().unwrap_or_default()))
        })?;
        let pools = self.cluster().pool_ids().await?;
        for (pool, id, namespace) in children.iter().filter(|(pool, ..)| !pools.contains(pool)) {
            self.change(detach(snapshot, *pool, id, namespace)).await.unless(Kind::NotFound)?;
        }
        Ok(children.iter().any(|(pool, ..)| pools.contains(pool)))
    }

    /// Whether it has any of the first format, in any pool.
    pub async fn has_format_1_children(&self, snapshot: u64) -> Result<bool> {
        for pool in self.cluster().pool_ids().await? {
            let call = Encoder::new().u64(self.pool_id as u64).bytes(&self.id).u64(snapshot).rbd(c"get_children");
            let listed =
                async { self.cluster().open_pool(pool, &self.namespace, View::Plain)?.call(CHILDREN, [call]).await };
            if listed.await.unless(Kind::NotFound)?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
