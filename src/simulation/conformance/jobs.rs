//! What the jobs rely on: versions, sparsify, and the records of snapshots, parents, features and metadata.

use std::ffi::CStr;

use nix::errno::Errno;

use super::{SNAPSHOT, Suite, digits, errno, kind};
use crate::rados::WriteOp::*;
use crate::rados::{Compression, SnapContext, View, WriteOp};
use crate::rbd::format::{Encoder, Features, HEAD, Header, MapObject, ObjectState, SnapshotKind, SnapshotName};
use crate::simulation::cluster::CLONE_CHILD;
use crate::support::error::{Context, Kind, Result};

fn sparsify(may_remove: bool) -> WriteOp<'static> {
    Call(Encoder::new().u64(4096).u8(may_remove.into()).rbd(c"sparsify"))
}

impl Suite {
    /// Whether the head has the version that it had in `SNAPSHOT`.
    async fn is_unchanged(&self, object: &CStr) -> Result<bool> {
        let stat = async |view: View<'_>| self.pool(1, view).stat(object).await.unless(Kind::NotFound);
        Ok(stat(View::Plain).await? == stat(View::Snapshot(SNAPSHOT)).await?)
    }

    /// A rebuild of the object map tells from the versions whether an object has changed since a snapshot.
    pub(super) async fn versions(&self) -> Result<()> {
        let snapshots = SnapContext { sequence: SNAPSHOT, ids: vec![SNAPSHOT] };
        let (plain, later) = (self.pool(0, View::Plain), self.pool(0, View::Preserving(&snapshots)));
        // A copy-up that finds the object changes nothing.
        let object = &*self.name("late-copy");
        plain.write(object, &[Write(0, b"before")]).await?;
        assert_eq!(errno(later.write(object, &[CreateNew, Write(0, b"p")]).await), Some(Errno::EEXIST));
        assert!(self.is_unchanged(object).await?);
        // Each operation after the snapshot, and whether it is a change.
        let script: [(&[_], _); 8] = [
            (&[AssertExists], false),
            (&[sparsify(true)], false),
            (&[Write(0, b"before")], true),
            (&[Write(0, b"after!")], true),
            (&[Hint(Compression::Unknown), Zero(100..200)], true),
            (&[Zero(1..2)], true),
            (&[Truncate(3)], true),
            (&[Remove], true),
        ];
        for (number, (ops, changes)) in script.into_iter().enumerate() {
            let object = &*self.name(&format!("version{number}"));
            plain.write(object, &[Write(0, b"before")]).await?;
            let before = plain.stat(object).await?;
            assert!(before.bytes == 6 && self.is_unchanged(object).await?, "step {number}");
            later.write(object, ops).await?;
            assert_eq!(self.is_unchanged(object).await?, !changes, "step {number}");
            assert_eq!(self.pool(1, View::Snapshot(SNAPSHOT)).stat(object).await?, before, "step {number}");
            later.roll_back(object, SNAPSHOT).await?;
            assert_eq!(self.read(View::Plain, object).await.unwrap(), b"before", "step {number}");
            assert!(!self.is_unchanged(object).await?, "step {number}");
        }
        let new = &*self.name("younger");
        later.write(new, &[Write(0, b"new")]).await?;
        assert!(!self.is_unchanged(new).await?);
        later.roll_back(new, SNAPSHOT).await?;
        assert_eq!(kind(plain.stat(new).await), Some(Kind::NotFound));
        Ok(())
    }

    pub(super) async fn sparsify(&self) -> Result<()> {
        let (pool, object) = (self.pool(0, View::Plain), &*self.name("sparse"));
        assert_eq!(kind(pool.write(object, &[sparsify(true)]).await), Some(Kind::NotFound));
        // What is written, whether the object may then be removed, its length afterwards, and whether it has changed.
        let script: [(&[_], _, _, _); 5] = [
            (&[Write(0, b"a"), WriteZeros(1..9000)], true, Some(4096), true),
            (&[Write(8192, b"b")], true, Some(8193), true),
            (&[Write(4096, b"c")], true, Some(8193), false),
            (&[WriteZeros(0..9000)], false, Some(0), true),
            (&[Truncate(0)], true, None, true),
        ];
        for (number, (ops, may_remove, length, changes)) in script.into_iter().enumerate() {
            pool.write(object, ops).await?;
            let before = pool.stat(object).await?;
            pool.write(object, &[sparsify(may_remove)]).await?;
            let after = pool.stat(object).await.unless(Kind::NotFound)?;
            assert_eq!((after.map(|stat| stat.bytes), after != Some(before)), (length, changes), "step {number}");
        }
        Ok(())
    }

    pub(super) async fn maps_of_snapshots(&self, header: &Header) -> Result<()> {
        let (head, snapshot) = (MapObject::new(header, HEAD)?, MapObject::new(header, SNAPSHOT)?);
        assert_eq!(errno(head.resize(4).await), Some(Errno::ESTALE));
        head.resize(5).await.and(head.lock().await)?;
        assert_eq!(digits(&head).await, "33122");
        let kept = head.load().await?;
        snapshot.save(&kept).await.and(head.follow_snapshot().await)?;
        assert_eq!((&*digits(&snapshot).await, &*digits(&head).await), ("33122", "33322"));
        // An object that the removed snapshot had no room for counts as changed.
        head.resize(7).await?;
        head.update(6..7, ObjectState::Unchanged, None).await?;
        head.absorb(&kept).await?;
        assert_eq!(digits(&head).await, "3312201");
        snapshot.remove().await?;
        assert_eq!(kind(snapshot.absorb(&kept).await), Some(Kind::NotFound));
        head.unlock().await
    }

    pub(super) async fn snapshot_records(&self, header: &Header) -> Result<()> {
        let pool = header.snapshot_pool().await?;
        let (first, second) = (pool.allocate_snapshot().await?, pool.allocate_snapshot().await?);
        assert!(first < second && header.snapshot_limit().await? == u64::MAX);
        pool.release_snapshot(first).await.and(pool.release_snapshot(second).await)?;

        let (id, [taken, name]) = (SNAPSHOT + 5, ["s", "t"].map(|name| SnapshotName::of_user(name.into())));
        assert_eq!(kind(header.add_snapshot(id, &taken).await), Some(Kind::Exists));
        header.invalidate_map(HEAD, Features::OBJECT_MAP).await?;
        header.add_snapshot(id, &name).await.and(header.validate_map(HEAD).await)?;
        assert!(header.mutable_metadata(id).await?.map_invalid && !header.mutable_metadata(HEAD).await?.map_invalid);
        assert_eq!(kind(header.add_snapshot(id, &name).await), Some(Kind::Exists));
        assert_eq!(errno(header.add_snapshot(id - 1, &name).await), Some(Errno::ESTALE));
        let found = header.find_snapshot(&name).await?.unwrap();
        assert_eq!((found.id, found.size, found.children, found.has_parent), (id, 600_000, 0, true));

        let child = Encoder::new().u64(self.pool_id as u64).bytes("child").bytes("").versioned(2);
        let link = |method: &'static CStr| [Call(Encoder::new().u64(id).raw(&child.0).rbd(method))];
        pool.write(&header.object(), &link(c"child_attach")).await?;
        header.trash_snapshot(id).await.and(header.trash_snapshot(id).await)?;
        let trashed = header.snapshot(id).await?;
        assert_eq!((trashed.name.kind(), trashed.children), (SnapshotKind::Trash, 1));
        assert!(header.find_snapshot(&name).await?.is_none() && header.has_children(id).await?);
        assert_eq!(kind(header.remove_snapshot(id).await), Some(Kind::Busy));
        pool.write(&header.object(), &link(c"child_detach")).await?;
        assert_eq!(kind(pool.write(&header.object(), &link(c"child_detach")).await), Some(Kind::NotFound));
        assert!(!header.has_children(id).await?);
        header.remove_snapshot(id).await?;
        assert_eq!(kind(header.snapshot(id).await), Some(Kind::NotFound));
        assert_eq!(header.mutable_metadata(HEAD).await?.snapshots, SnapContext { sequence: id, ids: vec![SNAPSHOT] });
        Ok(())
    }

    /// `shallow` lacks deep-flatten.
    pub(super) async fn flatten(&self, shallow: &Header) -> Result<()> {
        let deep = self.create_clone(&format!("deep{}", self.unique), 15 | Features::DEEP_FLATTEN.0).await?;
        let pool = self.pool(0, View::Plain);
        for (header, is_kept) in [(shallow, true), (&deep, false)] {
            let mark = Encoder::new().u64(CLONE_CHILD).u64(CLONE_CHILD).rbd(c"op_features_set");
            pool.write(&header.object(), &[Call(mark)]).await?;
            header.remove_parent().await.and(header.remove_parent().await)?;
            assert_eq!(header.mutable_metadata(HEAD).await?.parent, None);
            assert_eq!(header.mutable_metadata(SNAPSHOT).await?.parent.is_some(), is_kept);
            let [features] = pool.call(&header.object(), [Encoder::new().rbd(c"op_features_get")]).await?;
            assert_eq!(features[0] == CLONE_CHILD as u8, is_kept);
        }
        Ok(())
    }

    pub(super) async fn features_and_metadata(&self, header: &Header) -> Result<()> {
        for enable in [true, false] {
            header.set_features(Features::FAST_DIFF, enable).await?;
            assert_eq!(header.mutable_metadata(HEAD).await?.features.0 & 0xff, if enable { 31 } else { 15 });
        }
        for value in [Some("1"), Some("2"), None, None] {
            header.update_metadata(b"key", value.map(str::as_bytes)).await?;
            assert_eq!(header.metadata("key").await?.as_deref(), value);
        }
        Ok(())
    }
}
